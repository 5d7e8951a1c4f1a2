"""The commands, end to end on one null GPU, with real workers."""

from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from autotune.study.record import Study
from autotune.tuner.sampler import Choice, PlanSampler
from benchmarks.faults.chaos import read_lines
from tests.corpora import byte_tokenizer, write_lines
from tests.tiny import make_model
from trainer import load_plan

SIZE = ["--seq-len", 64, "--global-batch", 2]


@pytest.fixture(autouse=True)
def workers_without_values(launcher, monkeypatch):
    def serve(launch, stock=launcher.serve):
        return stock(replace(launch, preload=(*launch.preload, "tests.cuda.no_values")))

    monkeypatch.setattr(launcher, "serve", serve)
    yield
    launcher.close()  # The patches would stay in its server.


@pytest.fixture
def model(tmp_path):
    sizes = {"vocab_size": 264, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    make_model("mistral", **sizes, head_dim=16, sliding_window=None).save_pretrained(folder := tmp_path / "model")
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def chats(tmp_path):
    turns = ([("user", f"What is {n} + 1?"), ("assistant", str(n + 1))] for n in range(200))
    rows = [{"messages": [{"role": role, "content": words} for role, words in chat]} for chat in turns]
    write_lines(path := tmp_path / "chats.jsonl", rows)
    return path


def succeeds(ended):
    assert ended.status == 0, "\n".join([ended.out, ended.err, *map(Path.read_text, Path().glob("*/logs/*.log"))])
    return ended.err


def column(name, key):
    return [line[key] for line in read_lines(Path("out", f"{name}.jsonl"))]


def test_train_under_a_plan_saves_resumes_and_writes_the_model(cli, model, chats):
    Path("plan.json").write_text('{"world_size": 1}')
    job = ["--model", model, "--plan", "plan.json", "--data", chats, "--eval-fraction", 0.1, *SIZE, "--out", "out"]
    succeeds(cli("train", *job, "--steps", 3, "--checkpoint-every", 2, "--audit-every", 2))
    assert "Resuming" in succeeds(cli("train", *job, "--steps", 5))
    assert column("metrics", "step") == [1, 2, 3, 4, 5] and set(column("events", "event")) == {"checkpoint"}
    _, problems = AutoModelForCausalLM.from_pretrained("out/model", output_loading_info=True)
    assert not any(problems.values())


def test_train_tunes_on_its_own_steps_and_changes_its_plan(cli, model, chats, monkeypatch):
    def with_a_rival(sampler, *args, stock=PlanSampler.choose):
        """So short a run would otherwise settle on its first plan."""
        if len(sampler.evidence.turns) != 1:
            return stock(sampler, *args)
        first = sampler.evidence.turns[0].plan
        return Choice(replace(first, step=first.step._replace(micro_batches=3 - first.step.micro_batches)), 3)

    monkeypatch.setattr(PlanSampler, "choose", with_a_rival)
    succeeds(cli("train", "--model", model, "--data", chats, *SIZE, "--steps", 16, "--out", "out"))
    assert column("events", "event") == ["trial", "trial", "tuned"], column("events", "message")
    assert column("metrics", "step") == list(range(1, 17))
    assert load_plan("out/plan.json").tuned_on.precision == "bf16"


def test_run_finds_a_plan_that_train_takes(cli, model):
    succeeds(cli("run", "--model", model, *SIZE, "--trials", 2, "--out", "search"))
    assert [trial.state for trial in Study(Path("search")).trials()] == ["complete"] * 2
    plan = load_plan("search/plan.json")
    assert plan.tuned_on.precision == "bf16" and plan.measured.peak_memory_bytes and plan.verified
    succeeds(cli("train", "--plan", "search/plan.json", "--random-tokens", "--steps", 2, "--out", "out"))
    assert column("metrics", "step") == [1, 2]
