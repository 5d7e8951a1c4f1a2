"""Which plan a run goes on with: when ranks are missing, and when links are slow."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

from trainer.layout.ranges import Groups, partition
from trainer.layout.shape import ModelShape
from trainer.layout.shards import Layout, as_plan, resolve
from trainer.layout.traffic import Link, link_elements
from trainer.plan import Plan, split_key

Adviser = Callable[[int], Iterable[Plan]]  # The best plans for so many ranks, by a profile.
WORTH_A_SWITCH = 0.8  # Of the planned traffic on the slow links.


def _without_the_lost(layout: Layout, workers: Sequence[int]) -> dict[str, Groups]:
    """Each group keeps its own survivors, and so stays on its host."""

    def survivors(group: range) -> range:
        return range(bisect_left(workers, group.start), bisect_left(workers, group.stop))

    if all(map(survivors, layout.stages)):
        return {name: tuple(filter(None, map(survivors, groups))) for name, groups in layout.groups.items()}
    # A whole stage is gone, so the ranks are shared out again: among the same stages, if there are enough.
    parts = partition(range(len(workers)), len(layout.stages)) if len(workers) >= len(layout.stages) else None
    found = {}
    for block in layout.shape.blocks:
        ranks = parts[layout.stages.index(layout.ranks(block))] if parts else range(len(workers))
        found[block.name] = partition(ranks, -(-len(ranks) // max(map(len, layout.groups[block.name]))))
    return found


def shrunk(layout: Layout, workers: Sequence[int], rows: int) -> Iterator[Layout]:
    """For the surviving `workers`, 2 + 2 becomes 2 + 1. Then come ways that need less memory."""
    groups = _without_the_lost(layout, workers)
    if layout.shape.tied and groups["head"][0].start == 0:
        groups["head"] = groups["embed"]
        layout = layout.with_option("zero", {"head": layout.options_of("embed").zero})
    plain = replace(layout, groups=groups, shares=None)
    halved = {name: partition(own[0], 2) if len(own) == 1 and own[0][1:] else own for name, own in groups.items()}
    if layout.survives and halved != groups:  # It keeps its second copy while that fits.
        yield replace(plain, groups=halved).with_option("zero", dict.fromkeys(groups, 0))
    frugal = plain.recomputing(True).with_micro_batches(-(-rows // max(map(len, groups.values()))))
    copied = {block.name for block in layout.shape.blocks if groups[block.name][1:] or plain.split(block).local}
    for base, least in ((plain, 0), (plain, 1), (frugal, 0), (frugal, 1), (frugal, 3)):
        zero = {name: max(least, layout.options_of(name).zero) if name in copied else 0 for name in groups}
        yield base.with_option("zero", zero)


class Fallbacks:
    def __init__(
        self,
        plan: Plan,
        shape: ModelShape,
        size: tuple[int, int],
        limit_bytes: int,
        advise: Adviser,
        hosts: int = 1,
        weight_bytes: int = 4,
    ) -> None:
        self._hosts, self._weight_bytes = hosts, weight_bytes
        self._plan, self._shape, self._size, self.limit_bytes = plan, shape, size, limit_bytes
        self._advise = cache(lambda world_size: list(advise(world_size)))
        self._too_large: list[Plan] = []

    def _stored(self, world_size: int) -> list[Plan]:
        return [plan for plan in self._plan.fallbacks or () if plan.world_size == world_size]

    def candidates(self, workers: Sequence[int]) -> Iterator[Plan]:
        """For fewer workers than the plan's, best first."""
        # A search measures its fallback with the last rank lost. With another, its groups might straddle hosts.
        placed = self._hosts == 1 or workers[-1] < len(workers)
        yield from (plan for plan in self._stored(len(workers)) if placed or not plan.measured)
        yield from self._advise(len(workers))
        yield from map(as_plan, shrunk(resolve(self._plan, self._shape), workers, self._size[0]))

    def fits(self, plan: Plan) -> bool:
        """By its state alone. Its activations are tried, and rule_out() is told if they do not fit."""
        return plan not in self._too_large and self.state_bytes(plan) <= self.limit_bytes

    def state_bytes(self, plan: Plan) -> int:
        return max(resolve(plan, self._shape).state_bytes(self._weight_bytes))

    def rule_out(self, plan: Plan) -> None:
        self._too_large.append(plan)

    def choose(self, workers: Sequence[int], slow: Collection[Link]) -> Plan | None:
        if len(workers) < self._plan.world_size:
            return next(filter(self.fits, self.candidates(workers)), None) if workers else None
        needs = [(sum(carried[link] for link in slow), plan) for plan, carried in self._traffic]
        better = [(need, plan) for need, plan in needs if need < WORTH_A_SWITCH * needs[0][0] and self.fits(plan)]
        return min(better, key=lambda entry: entry[0], default=needs[0])[1]

    @cached_property
    def _traffic(self) -> list[tuple[Plan, Counter[Link]]]:
        plans = [self._plan, *self._stored(self._plan.world_size)]
        return [(plan, link_elements(resolve(plan, self._shape), *self._size)) for plan in plans]

    @property
    def links(self) -> list[Link]:
        return sorted({link for _, carried in self._traffic for link in carried})


def degrees_in_words(layout: Layout) -> str:
    """As in: attn 2+1, mlp 1."""
    by_kind: dict[str, dict[str, None]] = {}
    for block in layout.shape.blocks:
        sizes = [len(group) for group in layout.groups[block.name]]
        key = split_key(layout.options_of(block.name).split)
        degrees = "+".join(map(str, sizes if len(set(sizes)) > 1 else sizes[:1]))
        by_kind.setdefault(block.kind, {})[degrees if key == "tp" else f"{key} {degrees}"] = None
    words = {kind: " or ".join(degrees) for kind, degrees in by_kind.items()}
    shown = [f"degree {words['embed']}"] if len(set(words.values())) == 1 else [" ".join(w) for w in words.items()]
    if len(layout.stages) > 1:
        shown.append(f"{len(layout.stages)} stages")
    if zero := layout.having("zero"):
        shown.append(f"ZeRO-{max(zero.values())}")
    return ", ".join([*shown, "recomputation"] if layout.having("recompute") else shown)
