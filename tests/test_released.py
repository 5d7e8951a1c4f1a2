"""A program that was written against 86ca739 keeps working. test_formats.py opens the files that it stored."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from autotune.dashboard import server as dashboard
from tests import interface
from tests.autotune.commands.conftest import brief_profiles  # noqa: F401
from tests.profiles.test_nccl_tests import log
from tests.tiny import write_config

FIXTURES = Path(__file__).parent / "fixtures/v1"
RELEASED = json.loads((FIXTURES / "interface.json").read_text())
NEW_DEFAULTS = {("train", "--lr"): "None"}  # CHANGELOG.md gives the step for each.


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_takes_the_same_arguments(name):
    before, now = RELEASED["names"][name], interface.names()[name]
    assert before.items() <= now.items()
    by_place = [key for key, (kind, _) in before.items() if kind.startswith("POSITIONAL")]
    assert list(now)[: len(by_place)] == by_place
    assert all(default != "required" for key, (_, default) in now.items() if key not in before)


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_takes_the_same_flags(name):
    before, now = RELEASED["commands"][name], interface.commands()[name]
    for flag, was in before.items():
        was = [*was[:2], NEW_DEFAULTS.get((name, flag), was[2])]
        assert now[flag] in (was, [False, *was[1:]]), flag  # A required one may become optional.
    assert not any(required for flag, (required, *_) in now.items() if flag not in before)


OWN = "--families own.py --trust-remote-code"
JOB = "--model tiny.json --seq-len 8 --global-batch 4"
STORAGE = "--storage sqlite:///studies.db"
HARDWARE = "--hardware h100-sxm --memory-limit 1GiB --node-size 2 --network 100 --links links.json"
TRAIN = "train --plan run/plan.json --steps 4 --out trained"
# Each with its exit status.
SESSION = {
    f"profile {JOB} --nproc 2 --out profile.json {OWN}": 0,
    "profile --from-nccl-tests nccl.log --skip-failed --out logs.json": 0,
    "profile --from-nccl-tests nccl.log --op no_such_op --out logs.json": 2,
    f"plan {JOB} {HARDWARE} --world-size 2 --tokens 1B --out planned.json {OWN}": 0,
    f"predict --plan planned.json {JOB} {HARDWARE} --tokens 1B --json {OWN}": 0,
    f"run {JOB} --nproc 2 --trials 2 --budget 1h --memory-limit 1GiB --profile profile.json --seed 1 --out run "
    f"--trial-timeout 5m --no-compile --mtbf 6h {STORAGE} --start-from planned.json {OWN}": 0,
    f"run {JOB} --compile --out run": 2,  # It has another seed.
    f"verify --plan run/plan.json --model tiny.json --memory-limit 1GiB --seed 1 {OWN}": 0,
    f"trials run --format csv {STORAGE}": 0,
    f"dashboard run --port 0 --host 127.0.0.1 {STORAGE}": 0,
    f"report run --out page.html {STORAGE}": 0,
    f"export --plan run/plan.json --to megatron --model tiny.json --out args.sh {STORAGE} {OWN}": 0,
    f"{TRAIN} {JOB} --nproc 2 --data text.jsonl --text-column body --tokenizer demo --token-dtype uint16 --lr 0.01 "
    "--warmup-steps 1 --decay-steps 3 --min-lr 0.001 --weight-decay 0.1 --max-grad-norm 0.5 --eval-data ids.bin "
    "--eval-every 2 --eval-batches 1 --checkpoint-every 2 --keep-checkpoints 1 --tensorboard --hang-timeout 5m "
    f"--rejoin-after 1m --no-rebalance --memory-limit 1GiB --profile profile.json --seed 1 {OWN}": 0,
    f"{TRAIN} --rebalance": 0,
    "rejoin trained --worker 1": 2,  # It has ended.
    "goodput --gpus 64 --tp 8 --replica-gpus 16 --replica-batch 4 --failed-fraction 0.01 --repair 1d --spares 8 --pack "
    "--straggler-fraction 0.01 --straggler-slowdown 2 --power-boost 0.1 --regroup 1s --restart 1m --days 3 --seed 1 "
    "--checkpoint-stall 1s --checkpoint-interval 1h --rollback-share 0.5 --json --out goodput.html": 0,
    "goodput --gpus 64 --tp 8 --failure-rate 0.001 --no-pack": 0,
    "goodput --gpus 64 --tp 8 --trace trace.json --trace-nodes 8": 0,
    f"goodput --plan planned.json --model tiny.json {HARDWARE} --mtbf 30d {OWN}": 0,
}


@pytest.mark.usefixtures("brief_profiles")
def test_every_flag_is_used_in_one_session(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr(dashboard._Server, "serve_forever", lambda _: None)
    write_config(tmp_path / "tiny.json", "mistral", vocab_size=400)
    shutil.copy(FIXTURES / "links.json", tmp_path)
    np.arange(100, dtype="<u2").tofile("ids.bin")
    Path("own.py").touch()
    Path("nccl.log").write_text(log())
    Path("text.jsonl").write_text(json.dumps({"body": "Some words. " * 20}))
    Path("trace.json").write_text('[{"node_id": "a", "event_time": 1, "event_type": "fault_start"}]')
    unused = {(name, flag) for name, flags in RELEASED["commands"].items() for flag in flags if flag.startswith("--")}
    for line, status in SESSION.items():
        ended = cli(*(words := line.split()))
        assert ended.status == status and "Usage:" not in ended.err, (line, ended)
        unused -= {(words[0], word) for word in words}
    assert not unused
    assert [json.loads(line)["lr"] for line in Path("trained/metrics.jsonl").read_text().splitlines()] == pytest.approx(
        [0.01, 0.0055, 0.001, 0.001]
    )
