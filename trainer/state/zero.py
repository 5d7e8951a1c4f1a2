"""ZeRO: the replicas of a shard split its optimizer state among them (stage 1), and its weights too (stage 3).

Each such shard has a *master*: the fp32 spans that this rank owns, which is what the optimizer sees. The shard is
gathered from the masters while the block before it runs: for its first use after an update at stage 1, and for each use
at stage 3. Its gradient lives only until the block's backward ends, and is then scattered into the masters'.

In bf16 a matrix outside ZeRO has a master too, of its whole shard. The shard is a copy that each step makes once.
A frozen matrix under LoRA has no fp32 form: its master is its shard, or under ZeRO its spans in bf16.

An offloaded master is in host memory with its gradient, and is uploaded before each gather. Each micro-batch's
gradient is scattered, added on the device to the sum so far, and downloaded, so the host waits for none of it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from trainer.comm.groups import Pending, ProcessGroups
from trainer.layout.order import zero_buckets
from trainer.layout.ranges import local_offset, owned_spans
from trainer.layout.shape import Block
from trainer.layout.shards import Layout
from trainer.private.pytorch import add_each, copy_each, zero_each
from trainer.state.gradients import sum_of_squares
from trainer.state.host import CopyStreams, host_zeros
from trainer.state.packing import Packing


def set_resident(tensor: Tensor, resident: bool) -> None:
    """Frees or restores a tensor's memory in place, so that what autograd has saved of it follows. Values are lost."""
    size = tensor.nbytes if resident else 0
    if (storage := tensor.untyped_storage()).nbytes() != size:
        storage.resize_(size)
        if tensor.is_cpu:
            tensor.detach()  # A resize is no operation, so this is what shows it to the CPU's memory meter.


@dataclass
class _ZeroBucket:
    holders: tuple[int, ...]
    counts: list[int]
    names: list[str]
    every: Packing  # This places all holders' spans in the shards,
    own: Packing  # this places the rank's own in the masters,
    own_in_shards: Packing  # and this places them in the shards.
    on_host: bool
    # Memory is freed in place, so these stay good.
    own_views: list[Tensor]  # They view the masters for a gather, and their gradients for a scatter.
    every_views: list[Tensor] = field(default_factory=list)  # They view the shards, from their first gather on.
    squares: Tensor | float | None = None  # On the host: those of the own gradient, once this step has sent it there.


class Zero:
    def __init__(self, shards: dict[str, nn.Parameter], layout: Layout, comm: ProcessGroups) -> None:
        self._shards, self._layout, self._comm = shards, layout, comm
        self.device = next(iter(shards.values())).device
        self.owned = {name: layout.owners(name)[comm.rank] for name in shards}
        self._held = {name: layout.held(name, comm.rank) for name in shards}
        self.masters = dict(shards)  # An fp32 shard that is not under ZeRO is its own master.
        self._copied: list[str] = []
        self.grads: dict[str, Tensor] = {}  # These belong to the masters under ZeRO.
        self._names: dict[str, list[str]] = {}
        self.streams = CopyStreams(self.device)
        self.uploaded: dict[str, Tensor] = {}  # Each offloaded master has its values here, in the shard's type.
        self._at_stage_1 = {name for name in shards if layout.zero_of(name) == 1}
        for name, (block, param) in layout.params.items():
            sizes = layout.shape.element_bytes(param, shards[name].element_size())
            dtype = shards[name].dtype if sizes.master == sizes.weight else torch.float32
            if layout.zero_of(name):
                self._names.setdefault(block.name, []).append(name)
            if layout.on_host(name):
                self._offload(name, param.shape_of(*self.owned[name]), dtype, param.trainable)
            elif layout.zero_of(name):
                values = torch.empty(param.shape_of(*self.owned[name]), dtype=dtype, device=self.device)
                self.masters[name] = nn.Parameter(values, param.trainable)
                if param.trainable:
                    self.masters[name].grad = self.grads[name] = torch.zeros_like(values)
            elif dtype != shards[name].dtype:
                self.masters[name] = nn.Parameter(torch.empty_like(shards[name], dtype=dtype), param.trainable)
                self._copied.append(name)
        blocks = [block for block in layout.shape.blocks if block.name in self._names]
        self._zero_stage = {block.name: layout.options_of(block.name).zero_stage for block in blocks}
        self.in_use = bool(blocks)
        self._gathers = {block.name: self._exchanges(block, trained_only=False) for block in blocks}
        self._scatters = {block.name: self._exchanges(block, trained_only=True) for block in blocks}
        self._in_flight: list[tuple[_ZeroBucket, list[Pending]]] = []  # Each has the terms of its sum.
        self._downloads: list[Callable[[], object]] = []
        self._uncast: set[str] = set()  # These offloaded masters are ahead of their `uploaded` values.
        self._arriving: list[tuple[_ZeroBucket, Pending]] = []  # The weights of the next use.
        self._stale: set[str] = set()  # Below stage 3, these blocks' shards are behind their masters.
        self._lendable: set[str] = set()
        self._lent: set[str] = set()  # These masters at stage 1 have given up their memory.

    def _offload(self, name: str, size: tuple[int, ...], dtype: torch.dtype, trainable: bool) -> None:
        """Only what crosses the link is pinned."""
        pinned, narrow = self.device.type == "cuda", self._shards[name].dtype
        self.uploaded[name] = values = host_zeros(size, narrow, pinned)
        self.masters[name] = nn.Parameter(values if dtype == narrow else host_zeros(size, dtype, False), trainable)
        if trainable:
            self.masters[name].grad = self.grads[name] = host_zeros(size, dtype, pinned)

    def _exchanges(self, block: Block, trained_only: bool) -> list[_ZeroBucket]:
        exchanges = []
        for bucket in zero_buckets(self._layout, block, trained_only):
            if self._comm.rank in (holders := bucket.holders):
                params = {name: self._layout.params[name][1] for name, _ in bucket.pieces}
                dealt = partial(owned_spans, holders=holders, shares=self._layout.state_shares)
                shares = [[(name, share) for share in dealt(span)] for name, span in bucket.pieces]
                parts = list(map(list, zip(*shares, strict=True)))
                counts = [sum(params[name].elements(share) for name, share in part) for part in parts]
                own = [parts[holders.index(self._comm.rank)]]
                kinds = (parts, self._held), (own, self.owned), (own, self._held)
                every, mine, in_shards = (Packing(spans, params, stored) for spans, stored in kinds)
                on_host = next(iter(params)) in self.uploaded
                tensors = self.grads if trained_only else self.uploaded if on_host else self.masters
                views = mine.views(tensors.__getitem__)
                exchanges.append(_ZeroBucket(holders, counts, list(params), every, mine, in_shards, on_host, views))
        return exchanges

    def adopt_gradients(self) -> None:
        """Gives the masters outside ZeRO their shards' gradients, once those have been placed."""
        for name in self._copied:
            self.masters[name].grad = self._shards[name].grad

    @torch.no_grad()
    def refresh_copies(self) -> None:
        names = [name for name in self._copied if self._shards[name].numel()]
        copy_each([self._shards[name] for name in names], [self.masters[name] for name in names])

    def drain(self) -> None:
        while self._arriving:  # An error ended their pass.
            self._arriving.pop()[1]()
        self._land()
        self._await_downloads()  # The next micro-batch uploads these sums again.

    @torch.no_grad()
    def gather(self, block: str) -> None:
        """Below stage 3 it does nothing if an evaluation has gathered the block since the last update."""
        for name in self._uncast.intersection(self._names[block]):
            self._uncast.remove(name)
            self.uploaded[name].copy_(self.masters[name])
        for exchange in self._gathers[block] if self._zero_stage[block] == 3 or block in self._stale else ():
            self._arriving.append((exchange, self._start_gather(exchange)))

    def _start_gather(self, exchange: _ZeroBucket) -> Pending:
        dtype, holders, counts = self._shards[exchange.names[0]].dtype, exchange.holders, exchange.counts
        if not exchange.on_host:
            return self._comm.start_gather(
                exchange.own.pack(exchange.own_views, dtype, self.device), holders, counts, True
            )
        if not holders[1:]:
            return self._upload(exchange, dtype)
        own, joined = self._comm.gather_buffers(counts, holders, dtype, self.device)

        def upload_and_gather() -> Pending:
            """Launched from the copies' stream, the collective waits for the upload, and compute does not."""
            copy_each(exchange.own.parts(own), exchange.own_views, True)
            return self._comm.start_gather(own, holders, counts, True, joined)

        uploading = self.streams.upload(upload_and_gather)
        return lambda: uploading()()

    def _upload(self, exchange: _ZeroBucket, dtype: torch.dtype) -> Pending:
        flat = torch.empty(exchange.own.elements, dtype=dtype, device=self.device)
        uploading = self.streams.upload(partial(copy_each, exchange.own.parts(flat), exchange.own_views, True))
        return lambda: (uploading(), flat)[1]

    def fetch(self, block: str) -> None:
        for name in self._names[block]:
            set_resident(self._shards[name], True)
        self._unpack_arrivals()
        self._stale.discard(block)
        for name in self._lendable.intersection(self._names[block]):
            self._lendable.remove(name)
            self._lent.add(name)
            set_resident(self.masters[name], False)

    def _unpack_arrivals(self) -> None:
        while self._arriving:
            exchange, finish = self._arriving.pop(0)
            exchange.every_views = exchange.every_views or exchange.every.views(self._shards.__getitem__)
            copy_each(exchange.every_views, exchange.every.parts(arrived := finish()))
            if arrived.dtype == torch.float32 and exchange.names[0] in self._at_stage_1:
                # Such masters are refilled from their shards, where an aborted gather would leave garbage.
                copy_each(exchange.own_in_shards.views(self._shards.__getitem__), exchange.own_views)

    def free(self, block: str) -> None:
        for name in self._names[block]:
            set_resident(self._shards[name], False)

    def publish(self) -> None:
        """Notes that the masters have changed."""
        self._stale = {block for block, zero_stage in self._zero_stage.items() if zero_stage < 3}
        self._uncast = {name for name, values in self.uploaded.items() if values.dtype != self.masters[name].dtype}

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """At stage 1 a master only repeats a part of an fp32 shard, so it has no memory from gather to scatter."""
        self.refresh_copies()
        for name in self._at_stage_1:
            if self._shards[name].dtype == torch.float32:
                self._lendable.add(name)
            set_resident(self.grads[name], False)
        zero_each([grad for name, grad in self._device_grads().items() if name not in self._at_stage_1])
        for exchange in self._host_scatters():
            exchange.squares = None
        try:
            yield
        except BaseException:  # Leave a state that can be saved, or stepped again.
            self.streams.join()
            self._in_flight.clear()
            self._downloads.clear()
            self._lendable.clear()
            self.publish()
            for name in self.grads:
                self._shards[name].grad = None
                self._refill(name)
            raise

    def _device_grads(self) -> dict[str, Tensor]:
        return {name: grad for name, grad in self.grads.items() if name not in self.uploaded}

    def _host_scatters(self) -> list[_ZeroBucket]:
        return [exchange for own in self._scatters.values() for exchange in own if exchange.on_host]

    def _refill(self, name: str) -> None:
        if name in self._at_stage_1:
            set_resident(self.grads[name], True)
            self.grads[name].zero_()
        if name in self._lent:
            self._lent.remove(name)
            set_resident(self.masters[name], True)
            dim = self._layout.params[name][1].dim
            for span in self.owned[name]:
                master = self.masters[name].data.narrow(dim, local_offset(self.owned[name], span), len(span))
                master.copy_(self._shards[name].data.narrow(dim, local_offset(self._held[name], span), len(span)))

    def scatter(self, block: str) -> None:
        """Starts the scatter of a block's gradients. It runs beside the backward of the next block."""
        self._land()
        trained = [name for name in self._names[block] if name in self.grads]
        flats = [self._flat_gradient(exchange) for exchange in self._scatters[block]]
        for name in trained:
            self._shards[name].grad = None
        for exchange in self._scatters[block]:
            self._in_flight.append((exchange, self._start_scatter(exchange, flats.pop(0))))
        for name in trained:
            self._refill(name)

    def _start_scatter(self, exchange: _ZeroBucket, flat: Tensor) -> list[Pending]:
        if exchange.holders[1:]:
            terms = [self._comm.scatter_gradients(flat, exchange.holders, exchange.counts)]
        else:
            terms = [lambda: flat]
        if exchange.squares is not None:
            terms.append(self._upload(exchange, flat.dtype))
        return terms

    def _flat_gradient(self, exchange: _ZeroBucket) -> Tensor:
        def gradient(name: str) -> Tensor:
            shard = self._shards[name]  # It has none if its group had no tokens.
            return torch.zeros_like(shard, dtype=torch.float32) if shard.grad is None else shard.grad

        name, *others = exchange.names
        alone = not others and exchange.every.elements == self._shards[name].numel()
        if alone and self._layout.params[name][1].dim == 0 and len(self._held[name]) == 1:
            return gradient(name).view(-1)  # The vocabulary's gradient is too large to copy.
        return exchange.every.pack(exchange.every.views(gradient), torch.float32, self.device)

    def _await_downloads(self) -> None:
        while self._downloads:
            self._downloads.pop()()

    def _land(self) -> None:
        self._await_downloads()
        while self._in_flight:
            exchange, terms = self._in_flight.pop(0)
            total = terms.pop(0)()
            while terms:
                total.add_(terms.pop()())
            if exchange.on_host:
                exchange.squares = sum_of_squares([total])
                copies = partial(copy_each, exchange.own_views, exchange.own.parts(total), True)
                self._downloads.append(self.streams.download(copies))
            else:
                add_each(exchange.own_views, exchange.own.parts(total))

    def finish(self) -> Tensor | float:
        """Waits for the scatters, and returns this rank's share of the squared gradient norm."""
        self._land()
        self._await_downloads()
        on_host = (exchange.squares for exchange in self._host_scatters() if exchange.squares is not None)
        return sum(on_host, sum_of_squares(list(self._device_grads().values())))
