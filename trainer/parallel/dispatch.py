"""Expert parallelism's all-to-all. N counts own tokens, K a token's experts, and G the members of the group."""

import torch
from torch import Tensor

from trainer.layout.splits.experts import own_pairs_first
from trainer.parallel.grouped import GroupedExperts, Selection
from trainer.parallel.route import Route


class Dispatch:
    """Where the tokens of one call go. Each goes once to every member that holds any of its experts.

    Making it is the block's one wait for the device. A recomputation uses it again.
    """

    def __init__(self, route: Route, holder_E: Tensor, chosen_NK: Tensor) -> None:
        size, member = len(route.group), route.comm.rank - route.group.start
        holders_NK = holder_E[chosen_NK]
        repeated_NK = (holders_NK[:, :, None] == holders_NK[:, None]).tril(-1).any(2)
        targets_NK = holders_NK.masked_fill(repeated_NK, size)
        both = torch.stack([targets_NK, holders_NK]).flatten(1)
        counts_2G = both.new_zeros(2, size + 1).scatter_add_(1, both, torch.ones_like(both))[:, :size]
        counts = route.comm.all_gather(counts_2G[None], route.group, [1] * size).tolist()
        self._sends, self._receives = counts[member][0], [rows[member] for rows, _ in counts]
        pairs = [each[member] for _, each in counts]
        self._own_pairs: int | None = None  # If its own tokens stay, and are multiplied while the others travel.
        if route.comm.overlaps and own_pairs_first(route.counts):
            self._sends[member] = self._receives[member] = 0
            self._own_pairs = pairs.pop(member)
            targets_NK = targets_NK.masked_fill(targets_NK == member, size)
        self._route, self._chosen_NK, self._pairs = route, chosen_NK, sum(pairs)
        self._sent = Selection(targets_NK, size, sum(self._sends))

    def run(self, experts: GroupedExperts, own_NH: Tensor, weights_NK: Tensor, light: bool) -> Tensor:
        route, sent, own = self._route, self._sent, None
        # The experts are numbered from 1 on the way, so that the spare row of zeros has none.
        routing = torch.cat([weights_NK.float(), self._chosen_NK + 1], 1)
        own_NH = own_NH.to(route.dtype)
        arrive = route.start_all_to_all(self._sends, self._receives, sent.spread(own_NH), sent.spread(routing), spare=1)
        if self._own_pairs is not None:
            own = experts.start(own_NH, self._chosen_NK, weights_NK, light, self._own_pairs)
        tokens, routing = arrive()
        weights, chosen = routing.chunk(2, 1)
        sums = experts.start(tokens, chosen.long() - 1, weights, light, self._pairs)()
        arrive = route.start_all_to_all(self._receives, self._sends, sums, spare=1)
        return own() + sent.collect(*arrive()) if own else sent.collect(*arrive())
