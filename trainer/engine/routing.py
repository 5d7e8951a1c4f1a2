"""A step's load on the experts, and the update of the routing bias that evens it out."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trainer.layout.ranges import local_offset
from trainer.layout.shards import Layout


class ExpertLoad:
    """Counts the tokens that choose each expert (E) of each block (B). The counts travel with the step's closing sum.

    After a step, an expert's bias goes up by `rate` if its load was below its block's mean, and down if it was above.
    That is the rule of DeepSeek-V3 and of Megatron.
    """

    def __init__(self, layout: Layout, rank: int, device: torch.device, rate: float) -> None:
        self._blocks = [block for block in layout.shape.blocks if block.experts]
        self._layout, self._rank, self._rate = layout, rank, rate
        self._sizes = [block.experts for block in self._blocks]
        self.counts = torch.zeros(sum(self._sizes), dtype=torch.float64, device=device)
        self.by_block = dict(zip((block.name for block in self._blocks), self.counts.split(self._sizes), strict=True))
        self._signs = torch.zeros_like(self.counts, dtype=torch.float32)

    def settle(self, counts: Tensor) -> Tensor:
        """Takes all ranks' sums. Returns the busiest expert's load over the mean, and the share of idle ones."""
        alike = len(set(self._sizes)) == 1
        groups = [counts.view(len(self._sizes), -1)] if alike else [each[None] for each in counts.split(self._sizes)]
        means = [each_BE.mean(1, keepdim=True) for each_BE in groups]
        self._signs = torch.cat([(mean - each).sign().flatten() for mean, each in zip(means, groups, strict=True)])
        peaks = torch.cat([each.amax(1) / mean[:, 0].clamp(min=1e-9) for mean, each in zip(means, groups, strict=True)])
        return torch.stack([peaks.mean(), (counts == 0).double().mean()])

    @torch.no_grad()
    def update_biases(self, masters: Mapping[str, Tensor], replicas: Mapping[str, Tensor]) -> None:
        steps = (self._signs.float() * self._rate).split(self._sizes) if self._rate else ()
        for block, step_E in zip(self._blocks, steps, strict=False):
            if not (bias := block.routing_bias):
                continue
            placement = self._layout.placement(bias.name)
            for tensors, held in ((masters, placement.owners), (replicas, placement.replicas)):
                for span in (spans := held[self._rank]):
                    own = tensors[bias.name].narrow(0, local_offset(spans, span), len(span))
                    own += step_E.view(bias.shape)[span.start : span.stop]
