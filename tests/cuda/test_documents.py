"""Placed documents on the CUDA and NCCL branch."""

import random

import pytest
import torch
from torch._dynamo.utils import counters

from tests.cuda.steps import assert_one_wait, tiny_config
from tests.null_gpu.device import null_gpu, recording
from tests.trainer.documents.alone import packed, random_documents
from trainer import Plan, Trainer
from trainer.private.pytorch import live_groups

STEPS = [200] * 8, [900, 40, 30, 200], [50, 700, 300, 3], [130] * 8, [1500, 20], [333, 444, 555, 70, 80], [90] * 12


@pytest.mark.parametrize(
    ("case", "kernel"), [("llama", "flash"), ("mistral", "flash"), ("gpt-oss", ""), ("qwen3.5", "")]
)
def test_new_lengths_add_no_wait_communicator_or_compilation(tmp_path, case, kernel):
    """The first steps make the graphs that serve any length. Flex attention has one more for the pieces."""
    torch.compiler.reset()
    rng, plan = random.Random(0), Plan(world_size=4, blocks={"*.mlp": {"tp": 2}})
    with null_gpu(1, 4), Trainer(tiny_config(tmp_path, case), plan) as trainer:
        groups, sent = len(live_groups()), 0
        for lengths in STEPS[:4]:
            trainer.step(packed(random_documents(rng, lengths)))
        graphs = counters["stats"]["unique_graphs"]
        for lengths in STEPS[4:]:
            with recording() as calls:
                trainer.step(packed(random_documents(rng, lengths)))
            assert_one_wait(calls)
            sent += any("send" in call.name for call in calls.of("collective"))
            assert not kernel or calls.launched(kernel)
        assert sent and (len(live_groups()), counters["stats"]["unique_graphs"]) == (groups, graphs)
