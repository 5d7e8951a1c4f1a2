"""The Triton code that inductor writes for a GPU gives eager's values, under Triton's interpreter."""

import random
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from tests.null_gpu.device import in_process, null_gpu
from tests.null_gpu.interpreter import SETTINGS, interpreting
from tests.tiny import SPECIAL, make_model, random_batch
from tests.todays import make_todays
from tests.trainer.reference import assert_trains_like_one_process
from trainer import Plan
from trainer.blocks.attention import kernels as attention

REFERENCE = SimpleNamespace(rank=0, device=torch.device("cpu"), report=lambda: None)


def batch_of(kind, length):
    batch = random_batch(random.Random(length), 2, length)
    if kind == "packed":
        return batch | {"position_ids": torch.stack([torch.arange(length) % size for size in (length - 3, 11)])}
    if kind == "holes":
        mask = torch.rand(2, length, generator=torch.manual_seed(0)) > 0.1
        return batch | {"attention_mask": mask.long(), "labels": batch["labels"].masked_fill(~mask.roll(1, 1), -100)}
    return batch


def interpreted_steps(case, fields, batches):
    """Returns the kernels that ran. In fp32, so that every gradient and weight can be held to one process's."""
    model, kernels, run = (make_model if case in SPECIAL else make_todays)(case, **fields), set(), CachingAutotuner.run
    attention.has_flex = lambda query, _: query.shape[-1] >= 16

    def noted(kernel, *args, **kwargs):
        kernels.add(kernel.inductor_meta["kernel_name"])
        return run(kernel, *args, **kwargs)

    with null_gpu(), interpreting(), patch.object(CachingAutotuner, "run", noted):
        assert_trains_like_one_process(REFERENCE, model, Plan(world_size=1), [batch_of(*own) for own in batches])
    return " ".join(kernels)


@pytest.mark.parametrize(
    ("case", "regions"),
    [("qwen3", ("rsqrt", "silu", "neg", "logsumexp")), ("gpt2", ("layer_norm", "tanh")), ("mixtral", ("silu",))],
)
def test_norms_rotations_activations_and_the_loss(case, regions):
    """The second length takes the graphs for any shape."""
    kernels = in_process(SETTINGS, interpreted_steps, case, {"num_hidden_layers": 1}, [("plain", 9), ("plain", 14)])
    assert all(name in kernels for name in regions), kernels


@pytest.mark.parametrize(("case", "kind"), [("gpt-oss", "packed"), ("gemma2", "packed"), ("qwen2", "holes")])
def test_flex_attention_with_sinks_capped_scores_and_holes(case, kind):
    """The rows are long enough for blocks that are seen whole, in part and not at all."""
    heads = {"head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
    kernels = in_process(SETTINGS, interpreted_steps, case, heads | {"sliding_window": 50}, [(kind, 300)])
    assert "triton_tem_fused" in kernels and "flex_attention_backward" in kernels, kernels
