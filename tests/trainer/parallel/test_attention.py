"""Attention over packed rows, padding and windows: the stock model's result, with no mask of a row's length squared."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.tiny import make_model, random_batch
from tests.trainer.reference import assert_trains_like_one_process, sgd
from trainer import Plan, Trainer
from trainer.blocks.attention import kernels as attention
from trainer.blocks.attention import visibility


def batches_of_each_kind(length):
    rng = random.Random(0)
    ids = random_batch(rng, 4, length)["input_ids"]
    packed = torch.stack([torch.arange(length) % size for size in (length, 5, 1, 11)])
    long = torch.stack([torch.arange(length) % size for size in (length, 9, 10, 11)])
    padded, holes = (
        random_batch(rng, 4, length, padded=True),
        torch.rand(ids.shape, generator=torch.manual_seed(0)) > 0.3,
    )
    return {
        "plain": {"input_ids": ids, "labels": ids},
        "packed": {"input_ids": ids, "labels": ids, "position_ids": packed},
        "long documents": {"input_ids": ids, "labels": ids, "position_ids": long},
        "padded": padded,
        "scored padding": padded | {"labels": padded["input_ids"]},
        "holes": {"input_ids": ids, "labels": ids.masked_fill(~holes, -100), "attention_mask": holes.long()},
        "packed and padded": padded | {"position_ids": packed},
    }


def small_tiles(worker):
    visibility.TILE[worker.device.type] = 6
    blocks = {"*.0.attn": {"tp": 2, "recompute": "light"}, "*.1.attn": {"recompute": True}}
    for family in ("llama", "qwen2", "gemma2", "gemma3_text", "gpt2"):
        batches = batches_of_each_kind(20).values()
        assert_trains_like_one_process(worker, make_model(family), Plan(world_size=2, blocks=blocks), batches)


def test_every_kind_of_row_matches_the_stock_model_across_tiles(on_ranks):
    on_ranks(2, small_tiles)


def documented_varlen(query, key, value, query_edges, key_edges, longest, _, scale, window_size, **__):
    """What torch's docs say of varlen_attn, a document at a time."""
    assert query_edges.dtype == torch.int32 and longest == query_edges.diff().max() and window_size[1] == 0
    documented_varlen.calls += 1
    outputs = []
    for parts in zip(*(t.split(key_edges.diff().tolist()) for t in (query, key, value)), strict=True):
        ago = torch.arange(len(parts[0]))[:, None] - torch.arange(len(parts[0]))
        mask = (ago >= 0) & ((ago <= window_size[0]) | (window_size[0] == -1))
        heads = (part.transpose(0, 1) for part in parts)
        outputs.append(F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


def flash_branch(worker):
    attention.has_flash, attention.varlen_attn, documented_varlen.calls = lambda *_: True, documented_varlen, 0
    plan = Plan(world_size=2, blocks={"*.0.attn": {"tp": 2}})
    for family in ("llama", "qwen2"):
        assert_trains_like_one_process(worker, make_model(family), plan, batches_of_each_kind(20).values())
    return documented_varlen.calls


@pytest.mark.parametrize("device_type", ["cpu"])
def test_the_documents_and_windows_that_flash_attention_is_given(on_ranks):
    assert min(on_ranks(2, flash_branch)) >= 8


def in_bf16(worker):
    """On a GPU, only bf16 reaches the flash kernel."""
    for family in ("llama", "qwen2"):
        model = make_model(family)
        for kind, batch in batches_of_each_kind(40).items():
            grads = []
            for precision in ("fp32", "bf16"):
                with Trainer(model, Plan(world_size=1), sgd, None, precision=precision) as trainer:
                    trainer.step(batch)
                    grads.append(
                        torch.cat([master.grad.flatten() for master in trainer._engine.state.masters.values()])
                    )
            assert 0 < (grads[1] - grads[0]).norm() < 0.05 * grads[0].norm(), (family, kind)


def test_bf16_follows_fp32_on_every_kind_of_row(on_ranks):
    on_ranks(1, in_bf16)


class Squares(TorchDispatchMode):
    """Counts the tensors that have two sides of a row's length."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.count += isinstance(result, torch.Tensor) and result.shape.count(600) > 1
        return result


def squares(worker):
    counts = []
    for family in ("llama", "mistral", "gemma2"):
        with Trainer(model := make_model(family), Plan(world_size=1)) as trainer, Squares() as ours:
            for batch in batches_of_each_kind(600).values():
                trainer.step(batch)
        with Squares() as stock:
            model(**batch)
        counts.append((ours.count, stock.count > 0))
    return counts


def test_no_mask_or_score_has_a_rows_length_squared(on_ranks):
    assert on_ranks(1, squares) == [[(0, True)] * 3]
