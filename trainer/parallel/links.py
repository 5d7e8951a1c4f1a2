"""A rank's process groups, and the collectives that a step is made of."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.parallel.world import world_timeout

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

Ranks = tuple[int, ...]


class Links:
    """Tokens and gradients get separate communicators, so that a block never queues behind a gradient bucket."""

    def __init__(self, device: torch.device, tokens: Iterable[Ranks], gradients: Iterable[Ranks]) -> None:
        self.rank = dist.get_rank()
        # NCCL's own collectives are its fastest. gloo's reduce-scatter moves twice the bytes that it needs to.
        self.native = device.type == "cuda"
        self.token_groups = self._create(tokens, device)
        self._gradients = self._create(gradients, device)

    def _create(self, rank_sets: Iterable[Ranks], device: torch.device) -> dict[Ranks, Any]:
        timeout = world_timeout(device)
        # Outsiders make the call too, and get no communicator. With use_local_synchronization they need not, but
        # torch then names a group after how many the caller has, which hangs when its members have unequal numbers.
        groups = {ranks: dist.new_group(list(ranks), timeout) for ranks in rank_sets}
        return {ranks: group for ranks, group in groups.items() if self.rank in ranks}

    def close(self) -> None:
        for groups in (self.token_groups, self._gradients):
            while groups:
                group = groups.popitem()[1]
                if dist.is_initialized():
                    dist.destroy_process_group(group)

    def all_gather(self, mine: Tensor, ranks: Sequence[int], counts: list[int]) -> Tensor:
        """Joins the members' rows, of which they have `counts`."""
        group, mine = self.token_groups[tuple(ranks)], mine.contiguous()
        if self.native:
            width = max(counts)
            padded = mine.new_empty(width * len(ranks), *mine.shape[1:])
            _all_gather(padded, _pad(mine, width), group=group)
            if min(counts) == width:
                return padded
            return torch.cat([part[:count] for part, count in zip(padded.split(width), counts, strict=True)])
        joined = mine.new_empty(sum(counts), *mine.shape[1:])
        parts = dict(zip(ranks, joined.split(counts), strict=True))
        parts.pop(self.rank).copy_(mine)
        exchange([(peer, mine) for peer in parts], parts.items(), group)
        return joined

    def reduce_scatter(self, partial: Tensor, ranks: Sequence[int], counts: list[int]) -> Tensor:
        """Sums the members' tensors, and leaves each member its own rows of the sum."""
        group, partial = self.token_groups[tuple(ranks)], partial.contiguous()
        parts = dict(zip(ranks, partial.split(counts), strict=True))
        if self.native:
            mine = partial.new_empty(max(counts), *partial.shape[1:])
            _reduce_scatter(mine, _pad_parts(partial, counts), group=group)
            return mine[: len(parts[self.rank])]
        own = parts.pop(self.rank)
        received = {peer: torch.empty_like(own) for peer in parts}
        exchange(parts.items(), received.items(), group)
        for part in received.values():
            own = part.add_(own)
        return own

    def all_reduce(self, flat: Tensor, ranks: Ranks) -> Any:
        """Starts a sum in place, and returns what to wait for. gloo corrupts a tensor that is not contiguous."""
        return dist.all_reduce(flat.view(-1), group=self._gradients[ranks], async_op=True)

    def start_scatter(self, flat: Tensor, ranks: Ranks, counts: list[int]) -> Callable[[], Tensor]:
        """Starts a reduce-scatter of gradients. Calling the result waits, and gives this rank's part of the sum."""
        group, own = self._gradients[ranks], counts[ranks.index(self.rank)]
        if self.native:
            received = flat.new_empty(1, max(counts))
            work: Any = _reduce_scatter(received[0], _pad_parts(flat, counts), group=group, async_op=True)
        else:
            received = flat.new_empty(len(ranks), own)
            work = dist.all_to_all_single(received.view(-1), flat, [own] * len(ranks), counts, group, async_op=True)

        def finish() -> Tensor:
            work.wait()
            for part in received[1:]:
                received[0].add_(part)
            return received[0, :own]

        return finish


def _pad(rows: Tensor, count: int) -> Tensor:
    return rows if len(rows) == count else torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])


def _pad_parts(rows: Tensor, counts: list[int]) -> Tensor:
    """NCCL's reduce-scatter takes parts of one size."""
    width = max(counts)
    return rows if min(counts) == width else torch.cat([_pad(part, width) for part in rows.split(counts)])


def exchange(sends: Iterable[tuple[int, Tensor]], receives: Iterable[tuple[int, Tensor]], group: Any = None) -> None:
    """Sends and receives contiguous tensors, all at once. Peers are global ranks."""
    ops = [dist.P2POp(dist.irecv, tensor, peer, group) for peer, tensor in receives if tensor.numel()]
    ops += [dist.P2POp(dist.isend, tensor, peer, group) for peer, tensor in sends if tensor.numel()]
    for work in dist.batch_isend_irecv(ops) if ops else ():
        work.wait()
