"""Expert parallelism's all-to-all. N counts own tokens, K a token's experts, G the group's members, and C chunks."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from trainer.blocks.grouped import GroupedExperts, Selection
from trainer.comm.chunks import concatenated, parts_of
from trainer.comm.route import Route
from trainer.layout.chunks import chunk_counts, chunk_sizes
from trainer.layout.splits.experts import own_pairs_first


class Dispatch:
    """Where the tokens of one call go. Each goes once to every member that holds any of its experts.

    Making it is the block's one wait for the device, however many chunks it has. A recomputation uses it again.
    """

    def __init__(self, route: Route, holder_E: Tensor, chosen_NK: Tensor) -> None:
        size, member = len(route.group), route.comm.rank - route.group.start
        chunks = len(chunk_counts(route.counts, route.chunks))
        holders_NK, nowhere = holder_E[chosen_NK], chunks * size
        repeated_NK = (holders_NK[:, :, None] == holders_NK[:, None]).tril(-1).any(2)
        by_chunk = parts_of(holders_NK, chunk_sizes(len(holders_NK), chunks))
        places_NK = concatenated([part + number * size for number, part in enumerate(by_chunk)])
        targets_NK = places_NK.masked_fill(repeated_NK, nowhere)
        both = torch.stack([targets_NK, places_NK]).flatten(1)
        counts = both.new_zeros(2, nowhere + 1).scatter_add_(1, both, torch.ones_like(both))[:, :nowhere]
        gathered_G2CG = route.comm.all_gather(counts[None], route.group, [1] * size).view(size, 2, chunks, size)
        rows_GCG, pairs_GCG = np.array(gathered_G2CG.tolist()).swapaxes(0, 1)
        self._own_pairs: int | None = None  # It is set if own tokens stay, and are multiplied while others travel.
        if route.comm.overlaps and own_pairs_first(route.counts):
            self._own_pairs = int(pairs_GCG[member, :, member].sum())
            rows_GCG[member, :, member] = pairs_GCG[member, :, member] = 0
            targets_NK = targets_NK.masked_fill(holders_NK == member, nowhere)
        self._sends, self._receives = rows_GCG[member].tolist(), rows_GCG[:, :, member].T.tolist()
        self._route, self._chosen_NK, self._pairs = route, chosen_NK, pairs_GCG[:, :, member].sum(0).tolist()
        self._sent = Selection(targets_NK, nowhere, int(rows_GCG[member].sum()))
        self._spares = [*[0] * (chunks - 1), 1]  # The selection's spare row goes with the last chunk.

    def run(self, experts: GroupedExperts, own_NH: Tensor, weights_NK: Tensor, light: bool) -> Tensor:
        own_NH, own, returning = own_NH.to(self._route.dtype), None, []
        # The experts are numbered from 1 on the way, so that the spare row of zeros has none.
        arriving = self._send(own_NH, torch.cat([weights_NK.float(), self._chosen_NK + 1], 1))
        if self._own_pairs is not None:
            own = experts.start(own_NH, self._chosen_NK, weights_NK, light, self._own_pairs)
        for number, arrive in enumerate(arriving):
            tokens, routing = arrive()
            weights, chosen = routing.chunk(2, 1)
            sums = experts.start(tokens, chosen.long() - 1, weights, light, self._pairs[number])()
            sizes, spares = (self._receives[number], self._sends[number]), (1, self._spares[number])
            returning.append(self._route.launch_all_to_all(*sizes, sums, spares=spares))
        kept_NH = own() if own else None
        others_NH = self._sent.collect(concatenated([arrive()[0] for arrive in returning]))
        return others_NH if kept_NH is None else kept_NH + others_NH

    def _send(self, *tensors: Tensor) -> list[Callable[[], tuple[Tensor, ...]]]:
        sizes = [sum(sends) + spare for sends, spare in zip(self._sends, self._spares, strict=True)]
        parts = (parts_of(self._sent.spread(tensor), sizes) for tensor in tensors)
        return [
            self._route.launch_all_to_all(sends, receives, *own, spares=(spare, 1))
            for sends, receives, spare, *own in zip(self._sends, self._receives, self._spares, *parts, strict=True)
        ]
