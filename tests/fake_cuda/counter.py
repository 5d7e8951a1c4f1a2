"""Sees every operation. Those of the host run for real, and those of the GPU run on fake tensors and are counted."""

import sys
import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

MATMULS = {"mm", "addmm", "addmm_", "bmm", "_grouped_mm"}
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
ALIASES = {"detach", "_unsafe_view", "lift_fresh", "set_"}
READS = {"_local_scalar_dense", "equal", "is_nonzero"}


class DeviceMismatch(AssertionError):
    pass


def is_compute(name):
    """Whether an operation is bound by arithmetic. All others are element-wise, and bound by memory."""
    return name in MATMULS or "attention" in name or "_attn" in name


def tensors(*trees):
    """torch's tree_leaves() would take a tenth of the time."""
    found = []
    for tree in trees:
        if isinstance(tree, Tensor):
            found.append(tree)
        elif isinstance(tree, list | tuple | dict):
            found += tensors(*(tree.values() if isinstance(tree, dict) else tree))
    return found


def size_bytes(*trees):
    """An expanded tensor is read once."""
    return sum(min(t.numel() * t.element_size(), t.untyped_storage().nbytes()) for t in tensors(trees))


def caller():
    """The innermost line that is not torch's or this package's."""
    frame = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        if path.endswith("autograd/graph.py") and (node := torch._C._current_autograd_node()):
            return node.name()
        if "/torch/" not in path and "/fake_cuda/" not in path and not path.startswith("<"):
            return f"{path.rpartition('/')[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return "torch"


class Gpu(TorchDispatchMode):
    """What one rank's GPU has been asked to do since reset()."""

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._storages, self._sizes = {}, {}
        self._pinned = weakref.WeakSet()
        self._counting = True
        self.live_bytes = 0
        self.reset()

    @classmethod
    def ignore_compile_internals(cls):
        return True  # Or torch.compile would do nothing under this mode.

    def reset(self):
        self.waits = Counter()  # The times that the host waits for the device, by line.
        self.elementwise_bytes = Counter()  # Read and written, by line.
        self.collective_bytes = Counter()  # By operation and dtype.
        self.kernels = Counter()  # By operation.
        self.flops = 0  # Of matmuls.
        self.peak_bytes = self.live_bytes

    def wait(self):
        self.waits[caller()] += 1

    def pin(self, tensor):
        self._pinned.add((pinned := tensor.clone()).untyped_storage())
        return pinned

    @contextmanager
    def uncounted(self):
        self._counting = False
        try:
            yield
        finally:
            self._counting = True

    def hold(self, *trees):
        """Counts these tensors' memory for as long as it lives."""
        for storage in (tensor.untyped_storage() for tensor in tensors(trees) if tensor.is_cuda):
            if (key := id(storage)) not in self._storages:
                self._storages[key], self._sizes[key] = weakref.ref(storage, lambda _, key=key: self._forget(key)), 0
            self.live_bytes += storage.nbytes() - self._sizes[key]
            self._sizes[key] = storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _forget(self, key):
        del self._storages[key]
        self.live_bytes -= self._sizes.pop(key)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.namespace == "prim":
            return func(*args, **kwargs)
        inputs = tensors(args, kwargs)
        on_gpu = [tensor for tensor in inputs if tensor.is_cuda]
        target = torch.device(kwargs["device"]).type if kwargs.get("device") else None
        if func.namespace == "c10d":
            return self._collective(func, name, inputs, args, kwargs)
        if not on_gpu and target != "cuda":
            return func(*args, **kwargs)
        if name in READS:
            self.wait()
            return 1.0 if inputs[0].is_floating_point() and name == "_local_scalar_dense" else 0
        if name == "_to_copy" and target == "cpu":
            self.wait()
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        if name == "copy_" and not args[0].is_cuda:
            self.wait()
            return args[0]
        if name in ("_to_copy", "copy_") and (source := args[name == "copy_"]).device.type == "cpu":
            if not ((kwargs.get("non_blocking") or args[2:] == (True,)) and source.untyped_storage() in self._pinned):
                self.wait()
        elif on_gpu and any(not tensor.is_cuda and tensor.ndim for tensor in inputs):
            raise DeviceMismatch(f"{name} has tensors of the GPU and of the host, at {caller()}")
        result = self._run(func, name, args, kwargs)
        if self._counting:
            self.hold(result)
            if not (func.is_view or name in ALLOCATIONS or name in ALIASES):
                self._count(name, args, kwargs, result)
        return result

    def _run(self, func, name, args, kwargs):
        with self._fake:
            if name in ("mm", "addmm") and isinstance(args[-1], torch.dtype):  # Not every torch can fake these.
                *_, left, right, dtype = args
                assert left.dtype == right.dtype and left.shape[1] == right.shape[0]
                result = kwargs.get("out", left.new_empty(len(left), right.shape[1], dtype=dtype))
                assert (result.shape, result.dtype) == ((len(left), right.shape[1]), dtype)
                return result
            if name == "copy_" and not args[1].is_cuda:
                return args[0]
            if name == "_to_copy" and not args[0].is_cuda:  # Or the fake would know the values of a small tensor.
                return torch.empty(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype), device="cuda:0")
            return func(*args, **kwargs)

    def _collective(self, func, name, inputs, args, kwargs):
        if not all(isinstance(tensor, FakeTensor) and tensor.is_cuda for tensor in inputs) and name != "barrier":
            raise DeviceMismatch(f"NCCL's {name} has a tensor of the host, at {caller()}")
        assert all(tensor.is_contiguous() for tensor in inputs), f"NCCL's {name} has a strided tensor, at {caller()}"
        assert len({tensor.dtype for tensor in inputs}) <= 1, f"NCCL's {name} has mixed dtypes, at {caller()}"
        if name == "barrier":
            self.wait()
        elif inputs:
            self.collective_bytes[name.strip("_"), inputs[0].dtype] += max(map(size_bytes, inputs))
        return func(*args, **kwargs)

    def _count(self, name, args, kwargs, result):
        self.kernels[name] += 1
        if name in MATMULS:
            left, right = tensors(args)[-2:] if name != "_grouped_mm" else args[:2]
            self.flops += 2 * left.numel() * right.shape[-1]
        if not is_compute(name):
            self.elementwise_bytes[caller()] += _moved_bytes(name, args, kwargs, result)


def _moved_bytes(name, args, kwargs, result):
    if name.startswith("_fused_adam"):  # It reads four tensors and writes three, and the gradients if it scales them.
        return (7 + (kwargs.get("grad_scale") is not None)) * size_bytes(args[0])
    if name in ("_foreach_copy_", "copy_", "_foreach_zero_"):
        return size_bytes(args)
    if name.startswith("_foreach"):
        return size_bytes(args) + size_bytes(args[0])
    if name in ("index_select", "gather", "index", "embedding"):
        return 2 * size_bytes(result)
    if name in ("index_add_", "scatter_add_"):
        return 3 * size_bytes(tensors(args)[-1])
    if name in ("zero_", "fill_") or name.startswith("new_") or name.endswith("_like"):
        return size_bytes(result)
    return size_bytes(args, result)
