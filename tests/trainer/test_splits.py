"""Plans that split blocks by width, by expert and by sequence train the same model as one process."""

import random

import pytest
import torch

from tests.tiny import SPECIAL, make_model, random_batch
from tests.todays import CASES, make_todays, plan_for, with_splits
from tests.trainer.reference import adamw, assert_trains_like_one_process, sgd
from trainer.layout import order, splits
from trainer.models.describe import describe
from trainer.parallel import grouped

EVERY = [*SPECIAL, *CASES]
ROUTED = ["mixtral", "qwen3_moe", "qwen3.5-moe", "gpt-oss", "deepseek-v3", "gemma4-moe", "nemotron-h-latent"]


def build(case, seed=0, **changes):
    return (make_model if case in SPECIAL else make_todays)(case, seed, **changes)


def as_on_a_gpu(on):
    """Buffers have room for any routing, and the rows that no expert takes are left as garbage."""

    def poisoned(left, right, offs):
        result = torch.nn.functional.grouped_mm(left, right, offs=offs)
        if right.ndim == 3:
            result[offs[-1] :] = torch.nan
        return result

    grouped.READABLE, grouped.grouped_mm = ((), poisoned) if on else (("cpu",), torch.nn.functional.grouped_mm)


def random_cases(worker, cases, count):
    order.BUCKET_ELEMENTS, splits.OVERLAP_ROWS, used = 2000, 4, set()
    for case in cases:
        for draw in range(count):
            rng = random.Random(f"splits {case} {worker.world_size} {draw}")
            as_on_a_gpu(rng.random() < 0.5)
            shape = describe(model := build(case, draw, tie_word_embeddings=rng.random() < 0.5))
            stages = 2 if shape.pipelines and worker.world_size > 2 and rng.random() < 0.25 else 1
            plan = with_splits(rng, plan_for(rng, worker.world_size, shape, stages), shape)
            print(f"{case}: {plan.model_dump_json(exclude_none=True)}", flush=True)
            used |= {entry._split for entry in plan.blocks.values()}
            batches = [random_batch(rng, max(rng.randint(1, 6), 1 + pads), rng.randint(5, 13), pads) for pads in (0, 1)]
            optimizer, clip = rng.choice([sgd, adamw]), rng.choice([None, 0.01, 1.0])
            native = worker.device.type == "cuda" or rng.random() < 0.5
            assert_trains_like_one_process(worker, model, plan, batches, optimizer, clip, native)
    assert used == {"tp", "ep", "ep_all_to_all", "cp"}


@pytest.mark.parametrize(
    ("world_size", "cases", "count"),
    [
        (3, EVERY, 1),
        (5, ROUTED, 2),
        pytest.param(2, EVERY, 2, marks=pytest.mark.slow),
        pytest.param(4, ROUTED, 4, marks=pytest.mark.slow),
        pytest.param(5, EVERY, 1, marks=pytest.mark.slow),
    ],
)
def test_random_plans(on_ranks, world_size, cases, count):
    on_ranks(world_size, random_cases, cases, count)
