"""One rule syncs all gradients: an element's gradient is the sum over the ranks that hold it."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from trainer.comm.groups import Pending, ProcessGroups
from trainer.layout.order import Bucket
from trainer.layout.ranges import local_offset, partition
from trainer.layout.shards import Layout
from trainer.private.pytorch import copy_each, norm_each, zero_each


class WeightGradients:
    """Tracks the gradients that matmuls write outside autograd. A step's first overwrites, so none needs clearing."""

    def __init__(self, deferring: bool = False) -> None:
        """If it is `deferring`, a backward leaves the layers' matmuls to catch_up(), and they keep their operands."""
        self._deferring, self._unfiled = deferring, list[Callable[[], None]]()
        self._deferred: dict[str, deque[list[Callable[[], None]]]] = {}  # By block, and then by micro-batch.
        self.weights: set[Tensor] = set()  # Their gradients get a product before anything else.
        self.unwritten: set[Tensor] = set()

    def target(self, weight: Tensor) -> tuple[Tensor, bool]:
        """Returns the weight's gradient, and whether the caller must overwrite it."""
        if (grad := weight.grad) is None:  # Under ZeRO it exists only until it is scattered.
            weight.grad = grad = torch.empty_like(weight, dtype=torch.float32)
            return grad, True
        first = weight in self.unwritten
        self.unwritten.discard(weight)
        return grad, first

    def submit(self, matmul: Callable[[], None]) -> None:
        if self._deferring:
            self._unfiled.append(matmul)
        else:
            matmul()

    def end_backward(self, block: str) -> None:
        if self._deferring:
            self._deferred.setdefault(block, deque()).append(self._unfiled)
            self._unfiled = []

    @torch.no_grad()
    def catch_up(self, blocks: Iterable[str], ended: Callable[[str], None]) -> None:
        """Runs the matmuls that the earliest backward has left, for each of these blocks in turn."""
        for block in blocks:
            matmuls = self._deferred[block].popleft()
            while matmuls:
                matmuls.pop(0)()
            ended(block)

    def drop_deferred(self) -> None:
        self._unfiled, self._deferred = [], {}


@dataclass
class _LocalBucket:
    bucket: Bucket
    share: slice  # This rank counts this part in the gradient's norm, so that each element counts once.
    flat: Tensor | None = None
    staged: list[Tensor] = field(default_factory=list)  # These parts are copied to `flat` and back each step.
    pending: Pending | None = None


class Gradients:
    """Owns the shards' gradients. Where a bucket holds whole shards, they are views of it, and nothing is copied."""

    def __init__(
        self,
        params: dict[str, nn.Parameter],
        layout: Layout,
        buckets: list[Bucket],
        comm: ProcessGroups,
        weight_grads: WeightGradients,
    ) -> None:
        self._comm, self._params, self._weight_grads = comm, params, weight_grads
        self._due: dict[str, list[_LocalBucket]] = {}
        self._launched: list[_LocalBucket] = []
        self._held: list[_LocalBucket] = []  # These wait for `_before` more of the tokens' collectives.
        self._before = 0
        self.buffers: list[Tensor] = []
        for bucket in buckets:
            if comm.rank in bucket.holders:
                self._due.setdefault(bucket.after, []).append(self._place(bucket, layout))
        for name, shard in params.items():  # So that every rank's optimizer has the same kinds of state.
            if shard.requires_grad and not shard.numel() and not layout.zero_of(name):
                shard.grad = torch.zeros_like(shard, dtype=torch.float32)
        self._grads: dict[Tensor, Tensor] = {shard: shard.grad for shard in params.values() if shard.grad is not None}

    def _place(self, bucket: Bucket, layout: Layout) -> _LocalBucket:
        params, held = self._params, {name: layout.held(name, self._comm.rank) for name, _ in bucket.pieces}
        own = partition(range(bucket.elements), len(bucket.holders))[bucket.holders.index(self._comm.rank)]
        share = slice(own.start, own.stop)
        if bucket.in_place:
            shards = [params[name] for name in held]
            flat = shards[0].new_zeros(bucket.elements, dtype=torch.float32)
            for shard, view in zip(shards, flat.split([shard.numel() for shard in shards]), strict=True):
                shard.grad = view.view_as(shard)
            self.buffers.append(flat)
            return _LocalBucket(bucket, share, flat)
        staged = []
        for name, span in bucket.pieces:
            if (grad := params[name].grad) is None:
                params[name].grad = grad = torch.zeros_like(params[name], dtype=torch.float32)
                self.buffers.append(grad)
            staged.append(grad.narrow(layout.params[name][1].dim, local_offset(held[name], span), len(span)))
        return _LocalBucket(bucket, share, staged=staged)

    def zero(self) -> None:
        for local in self._launched:
            if local.pending:  # An error ended its step, and it would write into this one's gradients.
                local.pending()
        self._launched, self._held = [], []
        self._weight_grads.unwritten = self._weight_grads.weights & self._grads.keys()
        zero_each([grad for shard, grad in self._grads.items() if shard not in self._weight_grads.weights])

    def launch(self, block: str, ahead: int = 0) -> None:
        """Starts the sums that this block's backward has completed. They run beside the rest of the backward.

        They wait for `ahead` of the tokens' collectives, but no longer than for the next call.
        """
        self._release()
        for local in self._due.get(block, ()):
            shards = (self._params[name] for name, _ in local.bucket.pieces)
            for shard in self._weight_grads.unwritten.intersection(shards):
                self._grads[shard].zero_()  # Its group had no tokens.
            if len(local.bucket.holders) > 1:
                if local.staged:
                    local.flat = torch.cat([part.reshape(-1) for part in local.staged])
                self._held.append(local)
            self._launched.append(local)
        if self._held and ahead:
            self._before, self._comm.on_tokens = ahead, self._count_down
        else:
            self._release()

    def _count_down(self) -> None:
        self._before -= 1
        if not self._before:
            self._release()

    def _release(self) -> None:
        held, self._held, self._comm.on_tokens = self._held, [], None
        for local in held:
            assert local.flat is not None
            local.pending = self._comm.all_reduce(local.flat, local.bucket.holders)

    def finish(self, loss: Tensor) -> Tensor:
        """Waits for the sums, and returns this rank's share of the squared gradient norm, and of the loss."""
        assert not self._held, "A stage's first block holds no bucket back."
        counted, squares = [], torch.zeros_like(loss)
        for local in self._launched:
            if local.pending:
                local.pending()
            flat, local.pending = local.flat, None
            if flat is None:  # No other rank holds these parts.
                counted += local.staged
                continue
            if local.staged:
                squares += sum_of_squares([flat[local.share]])
                sums = flat.split([part.numel() for part in local.staged])
                copy_each(local.staged, list(map(Tensor.view_as, sums, local.staged)))
                local.flat = None
            else:
                counted.append(flat[local.share])
        return torch.stack([squares + sum_of_squares(counted), loss])


def sum_of_squares(tensors: list[Tensor]) -> Tensor | float:
    if not (tensors := [tensor for tensor in tensors if tensor.numel()]):
        return 0.0
    if tensors[0].is_cuda:  # A few launches take them all, and sum in a tree.
        return torch.stack(norm_each(tensors)).double().square().sum()
    norms = []
    for flat in map(torch.flatten, tensors):  # In rows: one fp32 norm over millions of elements loses three digits.
        body = len(flat) // 4096 * 4096
        norms += [vector_norm(flat[:body].view(-1, 4096), dim=1), vector_norm(flat[body:])[None]]
    return torch.cat(norms).double().square().sum()
