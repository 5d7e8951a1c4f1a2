"""What `autotune train` checks before it believes it: the model, the data, its own folder and its settings."""

import cProfile
import errno
import json
import os
import pstats
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from autotune.study.record import Study
from tests.autotune.commands.test_train import metrics
from tests.autotune.faults.test_resume import command, losses  # noqa: F401
from tests.autotune.tuner.test_interruptions import autotune, until
from tests.tiny import config_fields, make_model, write_config
from trainer import Plan
from trainer.checkpoint.format import damage, list_checkpoints
from trainer.engine.engine import Engine
from trainer.files import replacing, write_text
from trainer.models.finding import find_model
from trainer.resilience.fallback import Fallbacks
from trainer.run.controller import policy, recovery
from trainer.run.worker import loop

# ruff: noqa: F811
FIXTURES = Path(__file__).parents[2] / "fixtures"


def bare(ranks, steps, *options, out="out"):
    return ["train", "--plan", f"{ranks}.json", "--steps", steps, "--out", out, *options]


def weights(out):
    return (Path(out) / "model/model.safetensors").read_bytes()


UNBROKEN = []


@pytest.fixture
def unbroken(cli, command):
    """Returns the first losses of `command` on one rank. The longest such run so far serves every test."""

    def first(steps):
        if len(UNBROKEN) < steps:
            assert cli(*command(1, max(steps, 12), out="unbroken")).status == 0
            UNBROKEN[:] = losses("unbroken")
        return UNBROKEN[:steps]

    return first


def test_a_model_that_differs_anywhere_is_another_run(cli, refused, command):
    make_model().save_pretrained("a")
    assert cli(*command(1, 1, "--model", "a")).status == 0
    for name in ("model.layers.0.self_attn.q_proj.weight", "model.norm.weight"):
        model = make_model()
        model.get_parameter(name).data.view(-1)[-1] += 1e-3
        model.save_pretrained("b")
        assert f"the start weights differ in 1 of 35 tensors, {name}" in refused(*command(1, 2, "--model", "b"))
    for change, words in [
        ({"hidden_act": "gelu"}, 'hidden_act is "silu" there and "gelu" here'),
        ({"rope_theta": 5e5}, "rope_theta is 10000 there and 500000 here"),
        ({"rms_norm_eps": 1e-3}, "rms_norm_eps is"),
    ]:
        make_model(**change).save_pretrained("b")
        assert words in refused(*command(1, 2, "--model", "b"))
    make_model(attention_dropout=0.1, use_cache=False).save_pretrained("sharded", max_shard_size="20KB")
    ended = cli(*command(1, 2, "--model", "sharded"))
    assert ended.status == 0 and "Resuming" in ended.err and "attention_dropout is 0 there and 0.1 here" in ended.err


@pytest.mark.parametrize(
    "rope", [{"rope_type": "dynamic"}, {"rope_type": "yarn", "original_max_position_embeddings": 4}]
)
def test_a_longest_position_that_the_rotary_table_depends_on_must_stay(cli, refused, command, rope):
    write_config(Path("tiny.json"), rope_parameters=rope | {"factor": 2.0}, max_position_embeddings=8)
    assert cli(*command(1, 1)).status == 0
    write_config(Path("tiny.json"), rope_parameters=rope | {"factor": 2.0}, max_position_embeddings=16)
    assert "max_position_embeddings is 8 there and 16 here" in refused(*command(1, 2))


def test_a_tied_head_is_compared_in_every_row(refused, command):
    make_model(vocab_size=2000, tie_word_embeddings=True).save_pretrained("a")
    tensors = load_file("a/model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].index_fill(0, torch.tensor([1999]), 0)
    save_file(tensors, "a/model.safetensors")
    assert "different weights for them" in refused(*command(1, 1, "--model", "a"))


def test_a_run_keeps_its_settings(cli, refused, command, tmp_path, monkeypatch):
    options = ["--keep-checkpoints", 20, "--checkpoint-every", 1, "--seed", 3, "--max-grad-norm", 0.1, "--no-rebalance"]
    np.save("held.npy", np.load("ids.npy")[::-1].copy())
    options += ["--eval-data", "held.npy", "--eval-every", 2, "--hang-timeout", "5m"]
    assert cli(*command(1, 6, *options, out="unbroken")).status == cli(*command(1, 4, *options)).status == 0
    (tmp_path / "elsewhere").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("elsewhere")
        Path("1.json").write_text('{"world_size": 1}')
        ended = cli(*bare(1, 6, out="../out"))
    assert ended.status == 0 and "warning" not in ended.err and weights("out") == weights("unbroken")
    for flag in ("--lr 0.001", "--keep-checkpoints 20", "--no-rebalance", "--hang-timeout 300s"):
        assert flag in ended.err.partition("Taken over")[2]
    assert len(list_checkpoints(Path("out/checkpoints"))) == 6 and "eval_loss" in metrics(Path("out"))[-1]

    ended = cli(*bare(1, 7, "--lr", 1e-4, "--unset", "decay-steps,eval-data"))
    assert "--lr changes from 0.001 to 0.0001" in ended.err and "--decay-steps changes from 20 to unset" in ended.err
    assert cli(*bare(1, 8)).status == 0
    assert [(line["lr"], "eval_loss" in line) for line in metrics(Path("out"))[6:]] == [(1e-4, False)] * 2
    assert "seed is 3 there and 0 here" in refused(*command(1, 9, "--unset", "all"))
    assert "lr, betas" in refused(*bare(1, 9, "--unset", "rate"))
    assert "both given and unset" in refused(*bare(1, 9, "--unset", "lr", "--lr", 1))
    os.rename("ids.npy", "moved.npy")
    assert "Taken over from the checkpoint" in refused(*bare(1, 9))


def test_a_run_of_version_1_says_that_it_has_no_settings_and_loses_no_checkpoint(cli, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    shutil.copytree(FIXTURES / "v1/checkpoints", "out/checkpoints")
    np.save("ids.npy", np.arange(40) % 11)
    Path("1.json").write_text('{"world_size": 1, "seq_len": 4, "global_batch": 3}')
    ended = cli(*bare(1, 3, "--model", FIXTURES / "v1/config.json", "--data", "ids.npy", "--lr", 0.01))
    assert ended.status == 0 and "stores no settings" in ended.err and cli(*bare(1, 5)).status == 0
    assert [line["loss"] for line in metrics(Path("out"))] == pytest.approx([2.2465196, 2.1784205, 2.0852722], rel=1e-5)


def test_no_file_of_a_model_is_passed_over(cli, refused, command):
    make_model().save_pretrained("a")
    for folder in ("a", "adapter-alone"):
        os.makedirs(folder, exist_ok=True)
        Path(folder, "adapter_config.json").write_text('{"peft_type": "LORA"}')
        assert "holds an adapter (adapter_config.json)" in refused(*command(1, 1, "--model", folder))
    os.remove("a/adapter_config.json")
    Path("a/tokenizer.model").write_bytes(b"pieces")
    Path("a/generation_config.json").write_text("{")
    Path("a/model.safetensors.index.json").write_text("{}")
    assert "generation_config.json: cannot be read as JSON" in refused(*command(1, 1, "--model", "a"))
    os.remove("a/generation_config.json")
    ended = cli(*bare(1, 1, "--model", "a", "--random-tokens"))
    assert ended.status == 0 and Path("out/model/tokenizer.model").read_bytes() == b"pieces"

    make_model(seed=1).save_pretrained("b")
    shutil.copy("b/model.safetensors", "a/other.safetensors")
    Path("a/config.json").write_text(json.dumps(config_fields(transformers_weights="other.safetensors")))
    assert [cli(*command(1, 1, "--model", name, out=f"of-{name}")).status for name in "ab"] == [0, 0]
    assert weights("of-a") == weights("of-b")


@pytest.mark.parametrize("words", [["--text-column", "a", "--text-column=b"], ["--families", "a", "--families", "b"]])
def test_a_repeated_option_is_refused(refused, command, words):
    assert f"{words[0]} is given more than once, as a and b" in refused(*bare(1, 1, *words))


@pytest.mark.parametrize("change", [{"attention_dropout": 1.5}, {"rms_norm_eps": -1.0}, {"rope_theta": 0}])
def test_a_config_out_of_range_is_refused(refused, command, change):
    write_config(Path("tiny.json"), **change)
    assert f"{next(iter(change))} is {next(iter(change.values()))}. It must be" in refused(*command(1, 1))


def test_a_config_is_read_as_transformers_writes_it(cli, command):
    written = make_model("granite").config
    written.time_step_limit = [0.0, float("inf")]
    written.save_pretrained("granite")
    assert find_model("granite/config.json").config.time_step_limit == [0.0, float("inf")]
    for key, kernel in [("attn_implementation", "flash_attention_2"), ("_attn_implementation", "flash_attention_3")]:
        write_config(Path("tiny.json"), **{key: kernel})
        assert cli("predict", "--plan", "1.json", "--model", "tiny.json", "--hardware", "h100-sxm").status == 0


@dataclass
class Meddle:
    """Does each of `actions` in a worker, just before the step that it is listed under."""

    actions: dict
    worker: int = 0

    def __call__(self, worker, job):
        commit = Engine.forward_backward

        def meddled(trainer, *args):
            if worker.number == self.worker and (action := self.actions.pop(trainer.steps + 1, None)):
                trainer.checkpoints.wait()
                action(worker)
            return commit(trainer, *args)

        Engine.forward_backward = meddled
        return loop.work(worker, job)


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def write_over(_):
    np.load("ids.npy", "r+")[:] = 1


def cut_short(_):
    os.truncate("ids.npy", 200)


def replace_and_die(worker):
    np.save("new.npy", np.ones(14 * 8, int))
    os.rename("new.npy", "ids.npy")
    die(worker)


@pytest.mark.parametrize("action", [write_over, cut_short, replace_and_die])
def test_data_that_changes_is_never_trained_on(cli, command, monkeypatch, unbroken, action):
    expected = unbroken(8)
    shutil.copy("ids.npy", "kept.npy")
    with monkeypatch.context() as patch:
        patch.setattr(recovery, "work", Meddle({4: action}, worker=1))
        ended = cli(*command("dp", 8))
    if action is not replace_and_die:  # The survivor has the first file open still.
        assert ended.status == 1 and "ids.npy has changed since the run started" in ended.err
        assert f"Step {len(losses('out'))} is saved" in ended.err
        ended = cli(*bare(2, 8, "--data", "kept.npy"))
    assert ended.status == 0 and losses("out") == pytest.approx(expected, rel=1e-5)


def test_a_file_name_need_not_be_utf8(cli, refused, command):
    shutil.copy("ids.npy", name := os.fsdecode(b"donn\xe9es.npy"))
    assert cli(*bare(1, 1, "--model", "tiny.json", "--data", name)).status == cli(*bare(1, 2)).status == 0
    assert list(list_checkpoints(Path("out/checkpoints"))) == [1, 2]
    assert "cannot take checkpoints" in refused(*command(1, 1, out=os.fsdecode(b"r\xe9sultat")))


@pytest.mark.parametrize(("rate", "steps"), [(1e38, 9), (1e38, 3), (1e18, 9), (1e18, 3)])
def test_a_run_that_overflows_keeps_a_checkpoint_to_go_on_from(cli, command, rate, steps):
    np.save("held.npy", np.load("ids.npy")[::-1].copy())
    options = ["--checkpoint-every", 1, "--keep-checkpoints", 1, "--eval-data", "held.npy", "--eval-every", 1]
    assert cli(*command(2, 2, *options)).status == 0
    before = weights("out")
    assert cli(*command(2, steps, *options, "--lr", rate)).status == 1 and weights("out") == before
    assert list(list_checkpoints(Path("out/checkpoints"))) == [2]
    for line in Path("out/metrics.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    assert json.loads(Path("out/goodput.json").read_text())["ending"]["how"] == "diverged"
    assert cli(*command(2, 4)).status == 0 and np.isfinite(losses("out")).all()


def rename(_):
    os.rename("out", "moved")


def remove(_):
    while os.path.exists("out"):
        shutil.rmtree("out", ignore_errors=True)


def remove_and_reuse(worker):
    remove(worker)
    os.makedirs("out/generations")
    Path("out/generations/1").write_text("another run's")


@pytest.mark.parametrize("action", [rename, remove, remove_and_reuse])
def test_a_run_whose_folder_goes_saves_where_it_can(cli, command, monkeypatch, unbroken, action):
    with monkeypatch.context() as patch:
        patch.setattr(recovery, "work", Meddle({4: action}))
        ended = cli(*command(2, 10**4, "--checkpoint-every", 2))
    (folder,) = [*Path().glob("moved"), *Path().glob("out.rescued-*")]
    *_, (step, newest) = list_checkpoints(folder / "checkpoints").items()
    assert ended.status == 1 and str(folder) in ended.err and f"Step {step} is saved" in ended.err
    assert step >= 3 and damage(newest) is None
    assert [path.name for path in Path().glob("out/*")] == ["generations"] * (action is remove_and_reuse)
    assert cli(*command(2, step + 2, out=folder)).status == 0
    found = [line["loss"] for line in metrics(folder)]
    assert found[-2:] == pytest.approx(unbroken(step + 2)[-2:], rel=1e-4)
    assert action is not rename or len(found) == step + 2


def test_a_full_disk_and_then_a_lost_rank(cli, command, monkeypatch, unbroken):
    Path("tp.json").write_text('{"world_size": 2, "default": {"tp": 2}, "seq_len": 8, "global_batch": 4}')
    expected = unbroken(8)
    assert cli(*command("tp", 2)).status == 0
    make, open_path, worlds = tempfile.mkdtemp, Path.open, []

    def full():
        if len(worlds) == 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    def opened(path, mode="r", *args, **options):
        return (mode[0] in "aw" and full()) or open_path(path, mode, *args, **options)

    order = policy._join
    monkeypatch.setattr(policy, "_join", lambda *args: (worlds.append(1), order(*args))[1])
    monkeypatch.setattr(tempfile, "mkdtemp", lambda *args, **options: full() or make(*args, **options))
    monkeypatch.setattr(Path, "open", opened)
    monkeypatch.setattr(recovery, "work", Meddle({6: die}, worker=1))
    ended = cli(*command("tp", 8))
    assert ended.status == 0 and "3 steps are repeated" in ended.err
    assert losses("out") == pytest.approx(expected, rel=1e-5)


def test_a_run_outlives_its_temporary_folder_and_its_scratch_files(command, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    make_model().save_pretrained(tmp_path / "a")
    with autotune(*command("dp", 10**6, "--model", tmp_path / "a")) as run:
        until((tmp_path / "out/metrics.jsonl").exists)
        for folder in (tmp_path / "tmp", *tmp_path.glob("out/.scratch.*")):
            shutil.rmtree(folder)
        os.kill(json.loads((tmp_path / "out/workers.json").read_text())[1]["pid"], signal.SIGKILL)
        until(lambda: '"world_size": 1' in (tmp_path / "out/metrics.jsonl").read_text())
        run.terminate()
        run.communicate(timeout=60)
    assert run.returncode == 143
    assert list(list_checkpoints(tmp_path / "out/checkpoints")) == [len(losses(tmp_path / "out"))]


def test_sigterm_before_the_first_step_has_its_own_status(command, tmp_path):
    with autotune(*command(2, 10**6)) as run:
        until((tmp_path / "out").exists)
        run.terminate()
        output = run.communicate(timeout=60)[0]
    assert run.returncode == 143 and "Traceback" not in output


def test_the_users_own_modules_do_not_hide_ours(command, tmp_path):
    for name in ("trainer.py", "profiles.py", "optuna.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module')")
    subprocess.run([sys.executable, "-m", "autotune", *map(str, command(1, 1))], cwd=tmp_path, check=True, timeout=240)
    assert len(losses(tmp_path / "out")) == 1


def test_what_a_killed_writer_left_is_swept_but_not_a_live_ones(tmp_path):
    code = "import os, sys, pathlib, trainer.files as f\nwith f.replacing(pathlib.Path(sys.argv[1])): os._exit(0)"
    subprocess.run([sys.executable, "-c", code, path := tmp_path / "report[1].html"], check=True)
    (tmp_path / f".{path.name}.mine").mkdir()
    with replacing(path) as made:
        made.write_text("first")
        write_text(path, "second")
    assert path.read_text() == "first" and sorted(os.listdir(tmp_path)) == [f".{path.name}.mine", path.name]


def stop(_):
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    ("actions", "options", "words"),
    [
        ({}, [], ["The run finished, at step 6.", "No fault befell it."]),
        ({3: stop}, [], ["The run was stopped after step 3 of 6.", "SIGTERM"]),
        ({}, ["--lr", 1e30], ["The run diverged after step 1 of 6.", "has the loss nan"]),
        ({3: die}, [], ["The run finished, at step 6.", "It lost a rank once. That cost", " s of recovery"]),
    ],
)
def test_a_report_opens_with_how_the_run_ended(cli, command, monkeypatch, actions, options, words):
    monkeypatch.setattr(recovery, "work", Meddle(actions, worker=1))
    cli(*command("dp", 6, *options))
    top = Path("out/report.html").read_text().partition('id="account"')[2].partition("Goodput")[0]
    assert [each for each in words if each not in top] == [], top


def test_a_search_with_a_long_timeout_prints_a_command_with_a_place_for_the_data(cli, refused, searched):
    make_model(vocab_size=400).save_pretrained("a")
    ended = cli("run", *searched.profiled, "--model", "a", "--trials", 1, "--trial-timeout", "30d", "--out", "s")
    printed = "autotune train --plan s/plan.json --data YOUR_DATA --steps 100"
    assert ended.status == 0 and printed in ended.out and printed in Path("s/report.html").read_text()
    assert "YOUR_DATA: No such file" in refused(*printed.split()[1:])


@pytest.mark.parametrize("cause", ["disk is full", "moved, removed or replaced"])
def test_a_study_that_cannot_be_written_is_one_message(cli, searched, monkeypatch, cause):
    connect, start = sqlite3.connect, Study.ask

    def full(*args, **options):
        (connection := connect(*args, **options)).execute("PRAGMA max_page_count = 1")
        return connection

    def troubled(study, *args, **attrs):
        monkeypatch.setattr(sqlite3, "connect", full) if "full" in cause else os.remove("s/study.db")
        start(study, *args, **attrs, padding="x" * 10**5)

    monkeypatch.setattr(Study, "ask", troubled)
    ended = cli("run", *searched.profiled, "--trials", 1, "--out", "s")
    assert ended.status == 1 and ended.err.splitlines()[-1].startswith("error: The study of s cannot")
    assert cause in ended.err and Path("s/study.db").exists() == ("full" in cause)


def calls(function):
    profiler = cProfile.Profile()
    profiler.runcall(function)
    return pstats.Stats(profiler).total_calls


def test_planning_does_not_grow_with_the_batch_nor_a_fallback_with_the_square_of_the_ranks(cli, command):
    def predict(rows):
        Path("p.json").write_text(
            json.dumps({"world_size": 1, "seq_len": 8, "global_batch": rows, "micro_batches": rows})
        )
        return calls(lambda: cli("predict", "--plan", "p.json", "--model", "tiny.json", "--hardware", "h100-sxm"))

    def fall_back(ranks):
        fallbacks = Fallbacks(Plan(world_size=ranks, default={"tp": 2}, zero=1), shape, (ranks, 8), 1, lambda _: ())
        return calls(lambda: fallbacks.choose(range(1, ranks), ()))

    shape, _ = find_model("tiny.json").shape, predict(4)
    assert predict(2**16) < 1.05 * predict(4) and fall_back(64) < 5 * fall_back(16)
