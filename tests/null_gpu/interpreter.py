"""Gives the null GPU values, slowly: Triton's interpreter runs inductor's kernels, and the CPU runs torch's own.

It needs a process that was started with SETTINGS.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton.language as tl
from torch import Tensor
from torch._inductor.runtime import triton_helpers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.null_gpu.traffic import launches_kernel
from trainer.blocks.attention import tiles

SETTINGS = {"NULL_GPU_VALUES": "1", "TRITON_INTERPRET": "1"}
# The interpreter has no libdevice.
LIBDEVICE = SimpleNamespace(
    exp=lambda x: tl.exp(x),
    exp2=lambda x: tl.exp2(x),
    log=lambda x: tl.log(x),
    log2=lambda x: tl.log2(x),
    erf=lambda x: tl.erf(x),
    rsqrt=lambda x: tl.rsqrt(x),
    isinf=lambda x: tl.abs(x) == float("inf"),
    tanh=lambda x: 2 * tl.sigmoid(2 * x) - 1,
)


def on_host(tensor):
    """The same memory, as the CPU's."""
    storage, cpu = tensor.untyped_storage(), torch.device("cpu")
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())


class OnHost(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True  # Or torch.compile would do nothing under this mode.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, originals = kwargs or {}, {}
        given = any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in tree_leaves((args, kwargs)))
        wanted = torch.device(kwargs["device"]).type == "cuda" if kwargs.get("device") else given
        if not (launches_kernel(func) and (given or wanted)):
            return func(*args, **kwargs)

        def lowered(tensor):
            originals[own := on_host(tensor) if tensor.is_cuda else tensor] = tensor
            return own

        def raised(tensor):
            if tensor in originals or not wanted:
                return originals.get(tensor, tensor)
            on_host(own := torch.empty_like(tensor, device="cuda")).copy_(tensor)
            return own

        args, kwargs = tree_map_only(
            Tensor, lowered, (args, kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        )
        return tree_map_only(Tensor, raised, func(*args, **kwargs))


@contextmanager
def interpreting():
    """The CPU has none of CUDA's attention kernels, so SDPA is spelled out."""
    tiles.ANY_SHAPE[:] = [SDPBackend.MATH]
    with patch.object(triton_helpers, "libdevice", LIBDEVICE), sdpa_kernel(SDPBackend.MATH), OnHost():
        yield
