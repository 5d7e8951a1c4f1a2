import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from safetensors.torch import load_file

from autotune import tune
from benchmarks.faults.chaos import Saboteur, read_lines
from tests.tiny import write_config
from trainer.run.controller import policy, recovery
from trainer.run.records.ledger import load_account
from trainer.run.worker import loop


@pytest.fixture(scope="session")
def searched(sharing, tmp_path_factory):
    """One real search of a tiny model, on the CPU. Tests must not change its folder."""
    root = tmp_path_factory.mktemp("searched")
    model, folder = write_config(root / "tiny.json", vocab_size=400), root / "out"
    with sharing(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda.device_count", lambda: 0)
        patch.setattr("autotune.tuner.search.HORIZON", 10**12)
        patch.setattr("autotune.tuner.sampler.MOST_TURNS", 9)
        plan = tune(model, nproc=2, seq_len=16, global_batch=4, trials=7, out=folder, quiet=True)
    job = ["--model", model, "--nproc", 2, "--seq-len", 16, "--global-batch", 4]
    return SimpleNamespace(
        model=model, folder=folder, plan=plan, job=job, profiled=[*job, "--profile", folder / "profile.json"]
    )


@pytest.fixture
def copied(searched, tmp_path):
    return shutil.copytree(searched.folder, tmp_path / "copy")


@pytest.fixture(scope="package", autouse=True)
def _cpu_ranks():
    """These tests are of the search, not of the device. test_end_to_end covers GPUs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda.device_count", lambda: 0)
        yield


@pytest.fixture(scope="session")
def references():
    """The folders of undisturbed runs, by all that decides their results."""
    return {}


@pytest.fixture
def train(cli, device_type, monkeypatch, tmp_path, references):
    """Runs a plan with faults, and checks that they all struck and that no process is left."""
    gpus = 8 if device_type == "cuda" else 0  # Where there are fewer, the ranks share them.
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("trainer.workers.supervisor.STOPPED_S", 0.5)
    monkeypatch.setitem(policy.CONNECT_S, "cpu", 20)  # A test beside this one must not make it time out.
    monkeypatch.setattr(recovery, "have_own_devices", lambda *_: False)
    write_config(tmp_path / "tiny.json", "mistral")
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(131, size=400))

    def words(fields, steps, *options, out="out"):
        (tmp_path / "plan.json").write_text(json.dumps({"seq_len": 8, "global_batch": 6, "compile": False, **fields}))
        files = ["--plan", "plan.json", "--model", "tiny.json", "--data", "ids.npy", "--out", out]
        return ["train", *files, "--lr", 1e-3, "--warmup-steps", 5, "--steps", steps, *options]

    def run(fields, steps, *options, faults=(), work=None, out="out"):
        (marks := tmp_path / f"marks-{time.monotonic()}").mkdir()
        saboteur, before = Saboteur(list(faults), marks), set(psutil.Process().children(recursive=True))
        monkeypatch.setattr(recovery, "work", work or (saboteur if faults else loop.work))
        ended = cli(*words(fields, steps, *options, out=out))
        assert saboteur.struck == len(faults), ended.err
        left = set(psutil.Process().children(recursive=True)) - before
        assert len(left) <= 1 and left <= set(psutil.Process().children()), "only the session's server may have begun"
        return ended

    def reference(steps, options):
        inputs = (path.read_bytes() for path in (tmp_path / "tiny.json", *sorted(tmp_path.glob("*.npy"))))
        if (key := (device_type, steps, options, *inputs)) not in references:
            assert run({"world_size": 1}, steps, *options, out="unbroken").status == 0
            references[key] = tmp_path / "unbroken"
        return references[key]

    def assert_undisturbed(*options):
        lines, tolerance = read_lines(Path("out/metrics.jsonl")), 1e-4 if device_type == "cpu" else 3e-2  # Or bf16.
        unbroken = reference(len(lines), options)
        for ours, theirs in zip(lines, read_lines(unbroken / "metrics.jsonl"), strict=True):
            compared = theirs.keys() & {"step", "loss", "grad_norm", "eval_loss"}
            assert {k: ours[k] for k in compared} == pytest.approx({k: theirs[k] for k in compared}, rel=tolerance)
        ours, theirs = (load_file(next(Path(out).glob("[am]*/*model.safetensors"))) for out in ("out", unbroken))
        if len(lines) < 10:  # In so few steps bf16 rounds by 0.003, and a lost update would show as 0.02.
            tolerance = min(tolerance, 8e-3)
        assert all((ours[name] - weight).norm() <= tolerance * weight.norm() for name, weight in theirs.items())
        account = load_account(Path("out"))
        assert sum(account.seconds.values()) == pytest.approx(account.wall_s, rel=1e-3)

    run.words, run.assert_undisturbed = words, assert_undisturbed
    return run
