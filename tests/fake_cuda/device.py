"""One rank of a world of H100s: torch.cuda and NCCL, answered from the counter."""

import os
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor
from torch.testing._internal.distributed import fake_pg  # noqa: F401  It registers the back end.
from transformers import masking_utils

from tests.fake_cuda import compiler
from tests.fake_cuda.counter import Gpu
from trainer.parallel import fusion, groups
from trainer.parallel.world import start_world

MEMORY_BYTES = 81559 * 2**20
OUTSIDE_BYTES = 2**31  # For CUDA's context and NCCL's buffers.
H100 = SimpleNamespace(name="Fake H100", total_memory=MEMORY_BYTES, uuid="0", major=9, minor=0)
vars(H100).update(multi_processor_count=132, memory_clock_rate=2_619_000, memory_bus_width=5120)
aten = torch.ops.aten
_current = []
_backend = compiler.backend(lambda: _current[-1])  # One for all worlds, so that they share their graphs.


class Event:
    def __init__(self, **_):
        pass

    def record(self, *_):
        pass

    def elapsed_time(self, _):
        return 1.0


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """The kernels that a GPU would choose. With no driver, torch would take the one that keeps every score."""
    if torch.is_autocast_enabled("cuda"):
        query, key, value = query.bfloat16(), key.bfloat16(), value.bfloat16()
    assert query.dtype == key.dtype == value.dtype and (enable_gqa or query.shape[1] == key.shape[1])
    if attn_mask is None:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    assert query.shape[1] == key.shape[1], "no fused kernel takes both a mask and grouped heads"
    bias = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype).expand(*query.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout_p, scale=scale)[0]


def _move(module, convert, recurse=True):
    """Module.to(). torch's own swaps a parameter's contents, which a fake tensor does not allow."""
    for part in module.modules():
        for name, param in list(part.named_parameters(recurse=False)):
            setattr(part, name, torch.nn.Parameter(convert(param.detach()), param.requires_grad))
        for name, buffer in list(part.named_buffers(recurse=False)):
            setattr(part, name, convert(buffer))
    return module


def _cuda(gpu, free_bytes):
    generator = torch.Generator()
    return {
        "_lazy_init": lambda: None,
        "set_device": lambda _: None,
        "current_device": lambda: 0,
        "device_count": lambda: 1,
        "current_stream": lambda *_: None,
        "synchronize": lambda *_: gpu.wait(),
        "Event": Event,
        "default_generators": (generator,),
        "get_rng_state": lambda *_: generator.get_state(),
        "set_rng_state": lambda state, *_: generator.set_state(state),
        "is_bf16_supported": lambda *_, **__: True,
        "get_device_capability": lambda *_: (H100.major, H100.minor),
        "get_device_properties": lambda *_: H100,
        "memory_allocated": lambda *_: gpu.live_bytes,
        "memory_reserved": lambda *_: gpu.live_bytes,
        "max_memory_allocated": lambda *_: gpu.peak_bytes,
        "max_memory_reserved": lambda *_: gpu.peak_bytes,
        "reset_peak_memory_stats": lambda *_: setattr(gpu, "peak_bytes", gpu.live_bytes),
        "mem_get_info": lambda *_: (free_bytes - gpu.live_bytes, MEMORY_BYTES),
    }


@contextmanager
def fake_gpu(rank=0, world_size=1, free_bytes=MEMORY_BYTES - OUTSIDE_BYTES):
    """Yields the counter. A value that is read from the device is 1.0, or 0 if it is an integer."""
    gpu, start = Gpu(), dist.init_process_group

    def read_all(tensor):
        gpu.wait()
        return torch.full(tensor.shape, 1.0 if tensor.is_floating_point() else 0).tolist()

    def gather_objects(every, own, group=None):
        gpu.wait()
        every[:] = [own] * len(every)

    def start_nccl(backend, **options):
        assert backend == "nccl"
        start("fake", store=dist.HashStore(), rank=options["rank"], world_size=options["world_size"])

    patches = [
        *((torch.cuda, name, value) for name, value in _cuda(gpu, free_bytes).items()),
        (torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        (torch.nn.functional, "scaled_dot_product_attention", attention),
        (torch.Tensor, "pin_memory", lambda tensor: gpu.pin(tensor)),
        (torch.nn.Module, "_apply", _move),
        (FakeTensor, "tolist", read_all),
        (torch, "compile", partial(torch.compile, backend=_backend)),
        # transformers takes a fake tensor for a sign of tracing, and would then skip its reads from the device.
        (masking_utils, "is_tracing", lambda *_: False),
        (masking_utils, "find_packed_sequence_indices", lambda _: gpu.wait()),
        (dist, "init_process_group", start_nccl),
        (dist, "all_gather_object", gather_objects),
        (dist, "get_backend", lambda *_: "nccl"),
        (dist, "get_backend_config", lambda *_: "cuda:nccl"),
        (fusion, "find_spec", lambda _: True),  # Triton.
        (groups, "world_timeout", lambda _: timedelta(minutes=1)),
    ]
    with ExitStack() as stack:
        for patched in patches:
            stack.enter_context(patch.object(*patched))
        stack.enter_context(patch.dict(os.environ))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        torch._C._set_only_lift_cpu_tensors(True)  # So that torch.tensor(..., device=) shows as a copy.
        _current.append(gpu)
        stack.callback(_current.pop)
        start_world("cuda", 0, rank=rank, world_size=world_size)
        stack.callback(dist.destroy_process_group)
        with gpu:
            yield gpu
