"""A back end for torch.compile that generates no code. The tracing, and the choice of what to save, are torch's own.

It takes a graph's element-wise operations to be fused: they read each of their inputs once, write only what a
matmul, an attention or the caller needs, and keep no other memory.
"""

import operator

from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from tests.fake_cuda.counter import ALIASES, is_compute, size_bytes, tensors


def _name(node):
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def _source(node):
    """The node whose memory this one's result is a view of."""
    while node.target is operator.getitem or getattr(node.target, "is_view", False) or _name(node) in ALIASES:
        node = node.args[0]
    return node


def _fused(node):
    return node.op == "call_function" and _source(node) is node and not is_compute(_name(node))


class _Region(fx.Interpreter):
    def __init__(self, graph, gpu):
        super().__init__(graph)
        self._gpu, self._read, self._written = gpu, set(), set()
        for node in graph.graph.nodes:
            for argument in node.all_input_nodes if _source(node) is node else ():
                if _fused(node) and not _fused(_source(argument)):
                    self._read.add(argument)
                elif not _fused(node) and _fused(_source(argument)):
                    self._written.add(_source(argument))

    def run(self, *args):
        self._gpu.kernels["fused region"] += 1
        self._read_bytes = {}
        result = super().run(*args)
        self._gpu.elementwise_bytes["fused"] += sum(self._read_bytes.values())
        return result

    def run_node(self, node):
        if is_compute(_name(node)):
            result = super().run_node(node)
        else:
            with self._gpu.uncounted():
                result = super().run_node(node)
        if node in self._written:
            self._gpu.hold(result)
            self._gpu.elementwise_bytes["fused"] += size_bytes(result)
        for tensor in tensors(result) if node in self._read else ():  # Views of one tensor are read once between them.
            storage = tensor.untyped_storage()
            key = _source(node), storage.nbytes()
            self._read_bytes[key] = min(self._read_bytes.get(key, 0) + size_bytes(tensor), storage.nbytes())
        return result


def backend(current_gpu):
    def build(graph, _):
        return make_boxed_func(lambda *args: _Region(graph, current_gpu()).run(*args))

    return aot_autograd(fw_compiler=build, partition_fn=min_cut_rematerialization_partition)
