"""LoRA runs that were stored in each version of the checkpoint go on as if they had never stopped."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks.faults.chaos import read_lines
from trainer.checkpoint.format import list_checkpoints, read_index

FIXTURES = Path(__file__).parents[2] / "fixtures"
# Each was stored at step 2, version 2 by 4e08594. The losses are of steps 3 and 4, where the same code did not stop.
STORED = {
    "v2/lora-named": ("base", [2.8651259541511536, 2.793624128614153]),
    "v2/lora-random": ("narrow.json", [2.523221330983298, 2.7582302434103827]),
    "v3/lora-named": ("base", [2.8651259541511536, 2.793624128614153]),
    "v3/lora-random": ("wide.json", [3.8337453263146535, 3.629429817199707]),  # It is in nf4.
}


@pytest.mark.parametrize("name", STORED)
def test_a_stored_lora_run_exports_and_resumes(cli, name):
    model, losses = FIXTURES / "v2/models" / STORED[name][0], STORED[name][1]
    shutil.copytree(FIXTURES / name, "run")
    np.save("ids.npy", np.arange(400) ** 2 // 7 % 16)
    exported = cli("export", "--checkpoint", "run", "--to", "hf", "--model", model, "--out", "merged")
    assert exported.status == 0, exported.err
    for steps in (3, 4):  # The second start reads what the first has stored.
        ended = cli("train", "--model", model, "--data", "ids.npy", "--steps", steps, "--out", "run")
        assert ended.status == 0, ended.err
    assert [line["loss"] for line in read_lines(Path("run/metrics.jsonl"))] == pytest.approx(losses, rel=1e-4)
    index = read_index(list_checkpoints(Path("run/checkpoints"))[4])
    assert all(".lora_" in param for param in index.params) and bool(index.base.folder) == name.endswith("random")
