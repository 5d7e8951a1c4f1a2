"""Trained rows of a frozen embedding and head, on the CUDA branch."""

import random

import pytest

from tests.cuda.steps import assert_one_wait, calls_of_a_step, packed_batch
from tests.null_gpu.device import null_gpu
from tests.tiny import write_config
from trainer import Plan, Trainer
from trainer.models.source import find_model


@pytest.mark.parametrize(("tied", "fields"), [(True, {"zero": 3}), (False, {"default": {"tp": 2}})])
def test_token_rows_mix_no_devices_and_add_no_wait(tmp_path, tied, fields):
    plan = Plan(world_size=2, compile=False, lora={"rank": 4}, **fields)
    source = find_model(write_config(tmp_path / "tiny.json", hidden_size=72, tie_word_embeddings=tied), lora=plan.lora)
    with null_gpu(1, 2), Trainer(source.with_token_rows((3, 100, 130)), plan) as trainer:
        assert_one_wait(calls_of_a_step(trainer, packed_batch(random.Random(0), 4, 16)))
