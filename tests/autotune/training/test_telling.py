"""What a run says before it starts, as it goes and at its end, and how soon a mistake is refused."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from autotune.tuner import run_setup
from tests.autotune.training.runs import metrics, passed, saved_base, write_chats, write_pairs, write_texts
from tests.test_docs import PAGES, ROOT, blocks
from tests.todays import write_todays
from trainer.checkpoint.format import newest_index

TRAIN = ["train", "--model", "base", "--data", "a.jsonl", "--nproc", 2, "--out", "run"]
SHORT_RUN = run_setup.SHORT_RUN


@pytest.fixture(autouse=True)
def _job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved_base(), write_texts("a.jsonl", 200, "abc")


def tree():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*") if path.is_file()}


def test_a_dry_run_says_what_a_run_does_and_writes_nothing(cli):
    job = [*TRAIN, "--no-tune", "--schedule", "linear", "--warmup-ratio", 0.25, "--lora-rank", 2, "--epochs"]
    for epochs, steps in ((0.3, "for 5 steps"), (0.6, "for 4 steps, to step 9")):
        before = tree()
        dry = passed(cli(*job, epochs, "--dry-run"))
        assert tree() == before and Path("run").exists() == (epochs > 0.3) and "dry run" in dry.out
        said = dry.err.replace("Tokenizing...\n", "")
        assert said in (real := passed(cli(*job, epochs))).err
        assert all(each in said for each in ("2 ranks", "0.0001", "falls linearly", "256 tokens a step", steps)), said
        assert re.search(r"It trains [\d,]+ of [\d,]+ parameters with AdamW", said)
    assert re.search(r"step 6/9 .* s left", real.err) and "step 1/" not in real.err


def test_each_held_out_set_has_its_loss_from_before_step_1_and_the_best_weights_are_kept(cli):
    """The training data has only letters that the second set lacks, so the loss there rises."""
    write_texts("near.jsonl", 30, "abc"), write_texts("far.jsonl", 12, "xyz")
    held = ["--eval-data", "near.jsonl", "--eval-data", "far.jsonl", "--no-tune", "--keep-checkpoints", 1]
    ended = passed(cli(*TRAIN, *held, "--lr", 1e-2, "--steps", 20))
    lines = [line for line in metrics() if "eval_loss" in line]
    assert [line["step"] for line in lines] == [5, 10, 15, 20]
    first, last = metrics()[0]["start_eval_loss_by_set"], lines[-1]["eval_loss_by_set"]
    assert last["near.jsonl"] < lines[-1]["eval_loss"] < last["far.jsonl"]
    assert f"On near.jsonl it fell from {first['near.jsonl']:.4f}" in ended.out
    assert "On far.jsonl it did not fall" in ended.out and "before step 1: held-out loss" in ended.err
    ended = passed(cli("train", "--out", "run", "--lr", 1.0, "--steps", 22))
    best = min(lines, key=lambda line: line["eval_loss"])
    assert f"lowest at step {best['step']}, with {best['eval_loss']:.4f}" in ended.out
    passed(cli(*shlex.split(re.search(r"autotune (export .*)", ended.out)[1])))
    passed(cli("train", "--model", "FOLDER", *TRAIN[3:-1], "again", *held, "--steps", 1))
    assert metrics("again")[0]["start_eval_loss_by_set"] == pytest.approx(best["eval_loss_by_set"], rel=1e-4)


def test_best_weights_that_cannot_be_compared_are_kept_apart_and_so_are_losses(cli):
    write_texts("near.jsonl", 30, "abc"), write_texts("far.jsonl", 12, "xyz")
    job = [*TRAIN, "--eval-data", "near.jsonl", "--eval-data", "far.jsonl", "--no-tune", "--eval-every", 2]
    passed(cli(*job, "--lr", 1e-2, "--steps", 2))
    write_texts("far.jsonl", 12, "uvw")
    ended = passed(cli(*job, "--lr", 1.0, "--steps", 4))
    assert "now in run/best.1" in ended.err and "On near.jsonl the held-out loss" in ended.out
    assert "far.jsonl" not in ended.out and "The held-out loss" not in ended.out
    shutil.rmtree("run/checkpoints"), shutil.rmtree("run/model")  # As if it was killed before its first save.
    assert "now in run/best.2" in passed(cli(*job, "--lr", 1e-4, "--steps", 2)).err
    kept = {str(path.parent): int(path.name[5:]) for path in Path("run").glob("best*/step-*")}
    assert kept == {"run/best.1": 2, "run/best.2": 4, "run/best": 2}


def test_a_short_run_profiles_only_if_asked_or_if_it_needs_a_plan_to_fit(cli, monkeypatch):
    real = run_setup.is_too_short

    def as_released(*arguments):
        monkeypatch.setattr(run_setup, "SHORT_RUN", SHORT_RUN)
        return real(*arguments)

    def tunes(*options):
        with monkeypatch.context() as patch:
            patch.setattr("autotune.training.start.is_too_short", as_released)
            return "too short to gain from tuning" not in passed(cli(*TRAIN, *options)).err

    assert tunes("--steps", 7, "--tune", "--dry-run") and tunes("--steps", SHORT_RUN, "--dry-run")
    assert tunes("--steps", 7, "--memory-limit", "1MiB", "--dry-run")
    assert not tunes("--steps", 7) and len(metrics()) == 7 and not Path("run/profile.json").exists()


def test_routers_from_random_weights_are_balanced_by_their_bias(cli):
    job = ["train", "--model", write_todays(Path("moe.json"), "deepseek-v3"), "--steps", 2, "--nproc", 1, "--no-tune"]
    assert "routing bias by 0.001" in passed(cli(*job, "--out", "run")).err
    assert "bias stays as it is" in passed(cli(*job, "--router-bias-rate", 0, "--out", "still")).err
    moved, still = (
        AutoModelForCausalLM.from_pretrained(f"{out}/model").model.layers[1].mlp for out in ("run", "still")
    )
    assert 0 < moved.gate.e_score_correction_bias.abs().max() < 0.0021 and not still.gate.e_score_correction_bias.any()


def in_a_process(*words, **environment):
    """It fails if torch is imported."""
    script = "import sys; sys.modules['torch'] = None; from autotune.cli import main; main()"
    command = [sys.executable, "-c", script, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train --model ./bse --steps 1", "Check the path"),
        ("train --model bse --steps 1", "is not a file, a folder or 'demo'"),
        ("train --model base --data b.jsonl --steps 1", "b.jsonl: No such file"),
        ("train --model base --data a.jsonl:1 --data b.jsonl:2 --steps 1", "b.jsonl: No such file"),
        ("train --model base --data a.jsonl --eval-data b.jsonl --steps 1", "b.jsonl: No such file"),
        ("train --adapter mine --steps 1", "--adapter mine: No such"),
        ("train --adapter base --steps 1", "has no adapter_config.json"),
        ("train --model base --steps 1 --optimiser muon", "--optimizer"),
        ("train --model base --steps 1 --schedule liner", "linear"),
        ("train --model base --steps 1 --unset rate", "--unset is 'rate'"),
        ("train --model base --steps 1 --eval-every 2", "needs --eval-data"),
        ("run --model base --chat-template mine.jinja", "--chat-template mine.jinja: No such"),
        ("profile --model base --tokenizer ./mine --data a.jsonl --out p.json", "--tokenizer ./mine: No such"),
        ("plan --model base --hardware h10 --out p.json", "no known card"),
        ("export --checkpoint nowhere --to adapter --out a", "nowhere: No such folder"),
    ],
)
def test_a_mistake_is_refused_before_torch_is_imported(words, cause):
    ended = in_a_process(*words.split(), HF_HUB_OFFLINE="1")
    assert ended.returncode == 2 and cause in ended.stderr, ended.stderr


def test_short_help_and_completion_need_no_torch():
    assert "--dry-run" in in_a_process("train", "-h").stdout and "--install-completion" in in_a_process("-h").stdout
    typed = {"_AUTOTUNE_COMPLETE": "complete_bash", "COMP_WORDS": "autotune train --sch", "COMP_CWORD": "2"}
    assert in_a_process(**typed).stdout.split() == ["--schedule"]


def test_the_manuals_recipes(cli):
    """Its own commands, with a small model and few steps. Each later one goes on from an earlier one's result."""
    Path("docs").symlink_to(ROOT / "docs")
    write_chats("chats.jsonl", 100), write_pairs("pairs.jsonl", 100)
    for name, letters in (("web", "abc"), ("domain", "def"), ("textbooks", "ghi")):
        write_texts(f"{name}.jsonl", 60, letters), write_texts(f"{name}-test.jsonl", 5, letters)
    model, schedule = ["--model", "base"], ["--decay-steps", 10, "--warmup-steps", 2]
    smaller = {
        "chat": [*model, "--epochs", 0.3],
        "dpo": ["--epochs", 0.2],
        "pretrain": [*model, *schedule, "--steps", 8],
        "anneal": ["--steps", 10],
    }
    script = "".join(blocks(PAGES[ROOT / "docs/recipes.md"], "sh"))
    commands = re.findall(r"autotune (train --config docs/recipes/(\w+)\.yaml)\n", script)
    assert [name for _, name in commands] == list(smaller)
    for words, name in commands:
        passed(cli(*words.split(), *smaller[name], "--batch-tokens", 300, "--seq-len", 128, "--nproc", 2, "--no-tune"))
    assert metrics("runs/dpo")[-1]["margin"] > 0 and newest_index(Path("runs/pretrain/checkpoints")).step == 10
    assert [line["lr"] / 2e-4 for line in metrics("runs/pretrain")] == pytest.approx([0.5, *[1] * 8, 0.5])
