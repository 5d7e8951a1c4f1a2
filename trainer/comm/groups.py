"""A rank's process groups, and the collectives that a step is made of."""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.comm.clock import Stopwatch
from trainer.comm.pickles import dump_object, load_object
from trainer.comm.world import synchronize, world_timeout
from trainer.layout.ranges import disjoint_families
from trainer.private.pytorch import ALL_GATHER, REDUCE_SCATTER

Ranks = tuple[int, ...]
Messages = Iterable[tuple[int, Tensor]]  # Contiguous tensors, each with the global rank of its peer.
Pending = Callable[[], Tensor]  # A collective that has started. Calling it waits, and gives the result.


class Transport:
    """How a rank launches collectives and waits for them. A worker that outlives its worlds brings its own."""

    def __init__(self) -> None:
        self.launching = threading.Lock()  # Held while a collective is launched, and by whoever aborts NCCL.

    def launch(self, collective: Callable[..., Any], *args: Any, group: Any) -> list[Any]:
        with self.launching:
            return [collective(*args, group=group, async_op=True)]

    def call(self, method: Callable[..., Any], group: Any, result: Tensor, given: Tensor) -> list[Any]:
        """Launches by a method of the group, whose default is to be asynchronous, and to sum."""
        with self.launching:
            return [method(group, result, given)]

    def wait(self, works: list[Any]) -> None:
        while works:
            works.pop().wait()


class ProcessGroups:
    """Tokens get communicators of their own, so that a block never queues behind weights or a gradient bucket."""

    watch: Stopwatch | None = None  # While it is set, it gets a lap for each wait.
    overlaps = True  # Whether an all-to-all takes time that is worth hiding.
    on_tokens: Callable[[], None] | None = None  # While it is set, it is called after each launch inside a group.

    def __init__(
        self,
        device: torch.device,
        tokens: Iterable[Ranks],
        gradients: Iterable[Ranks],
        transport: Transport | None = None,
    ) -> None:
        self.rank, self.transport = dist.get_rank(), transport or Transport()
        # NCCL's own collectives are its fastest. gloo's reduce-scatter moves twice the bytes that it needs to.
        self.native = device.type == "cuda"
        self.token_groups = self._create(tokens, device)
        self._gradients = self._create(gradients, device)
        if self.native:
            self._connect(device)

    def _create(self, rank_sets: Iterable[Ranks], device: torch.device) -> dict[Ranks, Any]:
        timeout, rank_sets = world_timeout(device), list(rank_sets)
        groups: dict[Ranks, Any] = {}
        if _splits_in_families():
            for family in disjoint_families(rank_sets):
                groups |= dict.fromkeys(family, dist.split_group(None, list(map(list, family)), timeout))
        else:
            # Outsiders make the call too, and get no communicator. With use_local_synchronization they need not, but
            # torch then names a group after how many the caller has, which hangs when its members have unequal numbers.
            groups = {ranks: dist.new_group(list(ranks), timeout) for ranks in rank_sets}
        return {ranks: groups[ranks] for ranks in rank_sets if self.rank in ranks}

    def _connect(self, device: torch.device) -> None:
        """In a step, a peer that is still compiling could keep a first collective waiting past NCCL's limit.

        A group of two stages needs this too: its first operation must have every member, and a swap may leave some out.
        """
        for group in (*self.token_groups.values(), *self._gradients.values()):
            self.transport.wait(self.transport.launch(dist.all_reduce, torch.zeros(1, device=device), group=group))
        synchronize(device)

    def close(self) -> None:
        for groups in (self.token_groups, self._gradients):
            while groups:
                group = groups.popitem()[1]
                if dist.is_initialized():
                    dist.destroy_process_group(group)

    def mark(self, *label: str) -> None:
        if self.watch:
            self.watch.mark(*label)

    def _launched_tokens(self) -> None:
        if self.on_tokens:
            self.on_tokens()

    def _wait(self, works: list[Any], cause: str) -> None:
        self.mark("work")
        self.transport.wait(works)
        self.mark(cause)

    def _pending(self, works: list[Any], cause: str, result: Pending) -> Pending:
        def finish() -> Tensor:
            self._wait(works, cause)
            return result()

        return finish

    def all_gather(self, mine: Tensor, ranks: Sequence[int], counts: list[int]) -> Tensor:
        return self.start_gather(mine, ranks, counts)()

    def gather_buffers(self, counts: list[int], ranks: Ranks, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        """Returns flat tensors for `mine` and `joined`, with which start_gather() allocates nothing."""
        sizes = [max(counts)] * len(counts) if self.native else counts
        return [torch.empty(size, dtype=dtype, device=device) for size in (sizes[ranks.index(self.rank)], sum(sizes))]

    def start_gather(
        self, mine: Tensor, ranks: Sequence[int], counts: list[int], weights: bool = False, joined: Tensor | None = None
    ) -> Pending:
        """Joins the members' rows, of which they have `counts`."""
        group, mine = (self._gradients if weights else self.token_groups)[tuple(ranks)], mine.contiguous()
        width = max(counts)
        if joined is None:
            joined = mine.new_empty(width * len(ranks) if self.native else sum(counts), *mine.shape[1:])
        if self.native:
            works = self.transport.call(ALL_GATHER, group, joined, _pad(mine, width))
        else:
            parts = dict(zip(ranks, joined.split(counts), strict=True))
            own = parts.pop(self.rank)
            works = start_exchange(self.transport, [(peer, mine) for peer in parts], parts.items(), group)
            own.copy_(mine)
        if not weights:
            self._launched_tokens()
        return self._pending(works, "gradient" if weights else "tp", lambda: _unpad_parts(joined, counts))

    def start_scatter(self, partial: Tensor, ranks: Sequence[int], counts: list[int], own: bool = True) -> Pending:
        """Sums the members' tensors, and leaves each member its own rows of the sum.

        Unless `own`, this rank's own rows of `partial` are unset, and its result sums the other members' alone.
        """
        group, partial = self.token_groups[tuple(ranks)], partial.contiguous()
        if self.native:
            member = ranks.index(self.rank)
            if not own:
                partial.narrow(0, sum(counts[:member]), counts[member]).zero_()
            total = partial.new_empty(max(counts), *partial.shape[1:])
            works = self.transport.call(REDUCE_SCATTER, group, total, _pad_parts(partial, counts))
            terms = [total if counts[member] == max(counts) else total[: counts[member]]]
        else:
            parts = dict(zip(ranks, partial.split(counts), strict=True))
            mine = parts.pop(self.rank)
            terms = [torch.empty_like(mine) for _ in parts]
            works = start_exchange(self.transport, parts.items(), zip(parts, terms, strict=True), group)
            terms += [mine] if own else []
        self._launched_tokens()
        return self._pending(works, "tp", lambda: _summed(terms))

    def start_all_to_all(
        self, rows: Tensor, ranks: Sequence[int], sends: list[int], receives: list[int], spare: int = 0
    ) -> Pending:
        """Deals out the first rows to the members in order, and joins theirs. `spare` rows of zeros follow those."""
        sent, arrived = rows[: sum(sends)].contiguous(), rows.new_empty(sum(receives) + spare, *rows.shape[1:])
        filled, rest = arrived.split([sum(receives), spare])
        rest.zero_()
        group = self.token_groups[tuple(ranks)]
        works = self.transport.launch(dist.all_to_all_single, filled, sent, receives, sends, group=group)
        self._launched_tokens()
        return self._pending(works, "tp", lambda: arrived)

    def start_among(
        self, rows: Tensor, ranks: Sequence[int], sends: dict[int, int], receives: dict[int, int]
    ) -> Pending:
        """Does what an all-to-all does, but only with the peers that are named. No other member makes the call."""
        arrived = rows.new_empty(sum(receives.values()), *rows.shape[1:])
        pairs = (sends, rows.contiguous()), (receives, arrived)
        sent, filled = (zip(own, each.split(list(own.values())) if own else (), strict=True) for own, each in pairs)
        works = start_exchange(self.transport, sent, filled, self.token_groups.get(tuple(ranks)))
        return self._pending(works, "tp", lambda: arrived)

    def start_swap(self, ranks: Ranks, sends: Messages, receives: Messages) -> Callable[[], None]:
        """Starts an exchange of tokens between two stages. Calling the result waits for it, if that is not yet done."""
        works = start_exchange(self.transport, sends, receives, self.token_groups[ranks])
        return functools.partial(self._wait, works, "pipeline")

    def send_state(self, sends: Messages, receives: Messages) -> None:
        """Exchanges tensors between any ranks, for their replicas of the state."""
        everyone = self._gradients[tuple(range(dist.get_world_size()))]
        self._wait(start_exchange(self.transport, sends, receives, everyone), "gradient")

    def all_reduce(self, flat: Tensor, ranks: Ranks) -> Pending:
        """Starts a sum in place. gloo corrupts a tensor that is not contiguous."""
        works = self.transport.launch(dist.all_reduce, flat.view(-1), group=self._gradients[ranks])
        return self._pending(works, "gradient", lambda: flat)

    def total(self, values: Tensor) -> Tensor:
        """Sums over the whole world, in place."""
        ranks = tuple(range(dist.get_world_size()))
        return self.all_reduce(values, ranks)() if ranks[1:] else values

    def scatter_gradients(self, flat: Tensor, ranks: Ranks, counts: list[int]) -> Pending:
        """Starts a reduce-scatter, whose result is this rank's part of the sum."""
        group, own = self._gradients[ranks], counts[ranks.index(self.rank)]
        if self.native:
            total = flat.new_empty(max(counts))
            works = self.transport.call(REDUCE_SCATTER, group, total, _pad_parts(flat, counts))
            return self._pending(works, "gradient", lambda: total if total.shape[0] == own else total[:own])
        terms, sizes = flat.new_empty(len(ranks), own), [own] * len(ranks)
        works = self.transport.launch(dist.all_to_all_single, terms.view(-1), flat, sizes, counts, group=group)
        return self._pending(works, "gradient", lambda: _summed(list(terms)))


def _splits_in_families() -> bool:
    """In a world that is bound to its GPUs, each new group is a split of all ranks, and one split can make many.

    Before torch 2.14, split_group crashes in any world but a process's first, and may give two groups one name.
    """
    world: Any = dist.group.WORLD
    return bool(world.bound_device_id) and dist.get_backend() == "nccl" and torch.__version__ >= "2.14"


def _summed(terms: list[Tensor]) -> Tensor:
    for term in terms[1:]:
        terms[0].add_(term)
    return terms[0]


def _pad(rows: Tensor, count: int) -> Tensor:
    return rows if rows.shape[0] == count else torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])


def _pad_parts(rows: Tensor, counts: list[int]) -> Tensor:
    """NCCL's reduce-scatter takes parts of one size."""
    width = max(counts)
    return rows if min(counts) == width else torch.cat([_pad(part, width) for part in rows.split(counts)])


def _unpad_parts(rows: Tensor, counts: list[int]) -> Tensor:
    if rows.shape[0] == sum(counts):
        return rows
    return torch.cat([part[:count] for part, count in zip(rows.split(max(counts)), counts, strict=True)])


def start_exchange(transport: Transport, sends: Messages, receives: Messages, group: Any = None) -> list[Any]:
    ops = [dist.P2POp(dist.irecv, tensor, peer, group) for peer, tensor in receives if tensor.numel()]
    ops += [dist.P2POp(dist.isend, tensor, peer, group) for peer, tensor in sends if tensor.numel()]
    with transport.launching:
        works = dist.batch_isend_irecv(ops) if ops else []
    if not ops or ops[0].tensor.is_cuda:  # On NCCL, a wait with a timeout would block the host.
        return works
    # By itself, gloo gives sends and receives the timeout that the group was made with, even if that has been raised.
    timeout = world_timeout(ops[0].tensor.device)
    return [SimpleNamespace(wait=functools.partial(work.wait, timeout)) for work in works]


def exchange(transport: Transport, sends: Messages, receives: Messages, group: Any = None) -> None:
    transport.wait(start_exchange(transport, sends, receives, group))


def first_sends(pairs: Iterable[tuple[int, int]], device: torch.device) -> tuple[Messages, Messages]:
    """Returns this rank's sends and receives of one number for each pair of a source and a target.

    NCCL connects two ranks at their first send, and in a training run it waits for that only for a limited time. So
    exchange these while the ranks are in step, before any work that may keep one of them for long.
    """
    rank, ordered = dist.get_rank(), sorted({(source, target) for source, target in pairs if source != target})
    sends = [(target, torch.zeros(1, device=device)) for source, target in ordered if source == rank]
    return sends, [(source, torch.zeros(1, device=device)) for source, target in ordered if target == rank]


def relay(transport: Transport, value: Any, device: torch.device) -> Any:
    """Returns rank 0's value on every rank. Unlike torch's broadcast of objects, it ends when the world is halted."""
    pickled = torch.frombuffer(bytearray(dump_object(value)), dtype=torch.uint8).to(device)
    size = torch.tensor([len(pickled)], device=device)
    transport.wait(transport.launch(dist.broadcast, size, 0, group=None))
    arrived = pickled.new_empty(int(size)) if dist.get_rank() else pickled
    transport.wait(transport.launch(dist.broadcast, arrived, 0, group=None))
    return load_object(arrived.cpu().numpy().tobytes())
