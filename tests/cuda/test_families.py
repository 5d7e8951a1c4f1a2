"""Every built-in family, and every kind of GPU."""

import random
import warnings

import pytest
import torch

from tests.cuda.steps import assert_one_wait, calls_of_a_step, packed_batch, tiny_config
from tests.null_gpu.device import in_process, null_gpu
from tests.tiny import SPECIAL, config_fields, random_batch, write_config
from tests.todays import CASES, fields_of
from trainer import InputError, Plan, Trainer
from trainer.comm.world import default_precision
from trainer.families import FAMILIES
from trainer.models.finding import find_model

CLIPPED = {"max_grad_norm": 1e-9}  # The norm reads as 0, and is clipped as if it were 1e-6.


def steps_of_each_kind(config):
    """Yields the calls of a plain step, of a packed one, and of one under LoRA. A recurrent model's rows are padded."""
    rng, plan = random.Random(0), Plan(world_size=2, blocks={"*.attn": {"tp": 2}, "*.mlp": {"tp": 2}})
    plain = random_batch(rng, 2, 48)
    uneven = packed_batch(rng, 2, 48) if find_model(config).shape.packs else random_batch(rng, 2, 48, padded=True)
    for lora, batches in ((None, (plain, uneven)), ({"rank": 8}, (uneven,))):
        own = Plan.model_validate(plan.model_dump() | {"lora": lora})
        with null_gpu(1, 2), warnings.catch_warnings(action="ignore"), Trainer(config, own, **CLIPPED) as trainer:
            yield from ((calls_of_a_step(trainer, batch), trainer._engine.model.dtype) for batch in batches)


def test_the_cases_cover_every_built_in_family():
    tested = [*map(config_fields, SPECIAL), *map(fields_of, CASES)]
    assert {fields["model_type"] for fields in tested} >= FAMILIES.keys()


@pytest.mark.parametrize("case", [*SPECIAL, *CASES])
def test_plain_packed_and_lora_steps_are_fused_and_wait_once(tmp_path, case):
    for calls, dtype in steps_of_each_kind(tiny_config(tmp_path, case)):
        assert_one_wait(calls)
        assert calls.of("triton") and dtype == torch.bfloat16 and not calls.of("cudnn_plan")


def steps_on_this_gpu(folder):
    assert not torch.cuda.is_initialized()
    expected, found = default_precision("cuda"), {}  # As a supervisor asks.
    assert not torch.cuda.is_initialized()
    for case in ("llama", "qwen3.5-moe", "gpt-oss"):
        steps = list(steps_of_each_kind(tiny_config(folder, case)))
        assert all(calls.of("triton") for calls, _ in steps)
        layers = sum(bool(block.experts) for block in find_model(folder / f"{case}.json").shape.blocks)
        found[case] = {((calls.waits.total() - 1) / max(layers, 1), dtype) for calls, dtype in steps}
    return expected, found


@pytest.mark.parametrize(
    ("capability", "precision", "dtype", "waits_a_layer"),
    [
        (75, "fp32", torch.float32, 1),
        (80, "bf16", torch.bfloat16, 1),
        (89, "bf16", torch.bfloat16, 1),
        (100, "bf16", torch.bfloat16, 0),
    ],
)
def test_other_gpus(tmp_path, capability, precision, dtype, waits_a_layer):
    """Where grouped_mm is a loop on the host, a block of experts reads their sizes once."""
    expected, found = in_process({"NULL_GPU_SM": str(capability)}, steps_on_this_gpu, tmp_path)
    assert expected == precision and found.pop("llama") == {(0, dtype)}
    assert list(found.values()) == [{(waits_a_layer, dtype)}] * 2


def in_bf16(config):
    with null_gpu():
        Trainer(config, Plan(world_size=1), precision="bf16")


def test_bf16_is_refused_on_a_t4(tmp_path):
    with pytest.raises(InputError, match="older than Ampere"):
        in_process({"NULL_GPU_SM": "75"}, in_bf16, tiny_config(tmp_path, "llama"))


@pytest.mark.parametrize(("tied", "fields"), [(True, {"zero": 3}), (False, {"default": {"tp": 2}})])
def test_token_rows_mix_no_devices_and_add_no_wait(tmp_path, tied, fields):
    plan = Plan(world_size=2, compile=False, lora={"rank": 4}, **fields)
    source = find_model(write_config(tmp_path / "tiny.json", hidden_size=72, tie_word_embeddings=tied), lora=plan.lora)
    with null_gpu(1, 2), Trainer(source.with_token_rows((3, 100, 130)), plan) as trainer:
        assert_one_wait(calls_of_a_step(trainer, packed_batch(random.Random(0), 4, 16)))
