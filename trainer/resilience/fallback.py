"""Chooses the plan that a run goes on with when ranks are missing or links are slow."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from itertools import groupby

from trainer.layout.ranges import Groups, partition
from trainer.layout.resolving import as_plan, resolve
from trainer.layout.shape import ModelShape
from trainer.layout.shards import Layout
from trainer.layout.traffic import Link, link_elements
from trainer.plan import Plan, split_key

Adviser = Callable[[tuple[int, ...]], Iterable[Plan]]  # It predicts the best plans for so many ranks on each host.
MOST_WATCHED = 512  # In a larger world, timing the links one at a time would take too long.
WORTH_A_SWITCH = 0.8  # Another plan must put less than this share of the planned traffic on the slow links.


def _without_the_lost(layout: Layout, workers: Sequence[int]) -> dict[str, Groups]:
    """Returns each block's groups. A group keeps its own survivors, and so stays on its host."""

    def survivors(group: range) -> range:
        return range(bisect_left(workers, group.start), bisect_left(workers, group.stop))

    if all(map(survivors, layout.stages)):
        left = cache(lambda groups: tuple(filter(None, map(survivors, groups))))
        return {name: left(groups) for name, groups in layout.groups.items()}
    # A whole stage is gone, so the ranks are shared out again: among the same stages, if there are enough.
    parts = partition(range(len(workers)), len(layout.stages)) if len(workers) >= len(layout.stages) else None
    found = {}
    for block in layout.shape.blocks:
        ranks = parts[layout.stages.index(layout.ranks(block))] if parts else range(len(workers))
        found[block.name] = partition(ranks, -(-len(ranks) // max(map(len, layout.groups[block.name]))))
    return found


def shrunk(layout: Layout, workers: Sequence[int], rows: int) -> Iterator[Layout]:
    """Yields layouts for the surviving `workers`: first 2 + 2 becomes 2 + 1, and later ones need less memory."""
    groups = _without_the_lost(layout, workers)
    if layout.shape.tied and groups["head"][0].start == 0:
        groups["head"] = groups["embed"]
        for option in ("zero", "offload"):
            layout = layout.with_option(option, {"head": getattr(layout.options_of("embed"), option)})
    # Unequal widths are for unequal devices, and those keep their shares too.
    shares, widths = (
        own and layout.widths and tuple(own[w] for w in workers) for own in (layout.shares, layout.widths)
    )
    state_shares = layout.state_shares and tuple(layout.state_shares[w] for w in workers)
    plain = replace(layout, groups=groups, shares=shares, widths=widths, hosts=None, state_shares=state_shares)
    halved = {name: partition(own[0], 2) if len(own) == 1 and own[0][1:] else own for name, own in groups.items()}
    if halved != groups and layout.step.copies == 1 and layout.survives:  # Its state stays replicated if it fits.
        yield replace(plain, groups=halved).with_option("zero", dict.fromkeys(groups, 0))
    frugal = plain.recomputing(True).with_micro_batches(-(-rows // max(map(len, groups.values()))))
    frugal = replace(frugal, step=frugal.step._replace(schedule=None))  # Zero-bubble keeps what recomputing frees.
    replicated = {block.name for block in layout.shape.blocks if groups[block.name][1:] or plain.split(block).local}
    for base, least in ((plain, 0), (plain, 1), (frugal, 0), (frugal, 1), (frugal, 3)):
        zero = {name: max(least, layout.options_of(name).zero) if name in replicated else 0 for name in groups}
        yield base.with_option("zero", zero)


class Fallbacks:
    def __init__(
        self,
        plan: Plan,
        shape: ModelShape,
        size: tuple[int, int],
        limit_bytes: int,
        advise: Adviser,
        weight_bytes: int = 4,
    ) -> None:
        self._weight_bytes, self._layout = weight_bytes, resolve(plan, shape)
        self._plan, self._shape, self._size, self.limit_bytes = plan, shape, size, limit_bytes
        self._advise = lru_cache(16)(lambda hosts: list(advise(hosts)))
        self._last = plan, self._layout
        self._too_large: list[Plan] = []

    def _stored(self, world_size: int) -> list[Plan]:
        return [plan for plan in self._plan.fallbacks or () if plan.world_size == world_size]

    def candidates(self, workers: Sequence[int], hosts: Sequence[int]) -> Iterator[Plan]:
        """Yields the plans for fewer workers, best first. The state replica is the last thing to be given up."""
        for copies in range(self._plan.copies, 0, -1):
            yield from (plan.placed(hosts, copies=copies) for plan in self._plans_for(workers, hosts))

    def _plans_for(self, workers: Sequence[int], hosts: Sequence[int]) -> Iterator[Plan]:
        # A search measures its fallback with the last rank lost. With another, its groups might straddle hosts.
        placed = min(hosts) == max(hosts) or workers[-1] < len(workers)
        yield from (plan for plan in self._stored(len(workers)) if placed or not plan.measured)
        yield from self._advise(tuple(len(list(own)) for _, own in groupby(hosts)))
        yield from map(as_plan, shrunk(self._layout, workers, self._size[0]))

    def fits(self, plan: Plan) -> bool:
        """Says whether a plan's state fits. Its activations are tried, and rule_out() is told if they do not."""
        return plan not in self._too_large and self.state_bytes(plan) <= self.limit_bytes

    def state_bytes(self, plan: Plan) -> int:
        return max(self.layout_of(plan).state_bytes(self._weight_bytes))

    def layout_of(self, plan: Plan) -> Layout:
        """Resolves a plan. The last layout is kept, since working out its tables is slow in a large world."""
        if (plan, plan.hosts) != (self._last[0], self._last[1].hosts):
            self._last = plan, resolve(plan, self._shape)
        return self._last[1]

    def rule_out(self, plan: Plan) -> None:
        self._too_large.append(plan)

    def choose(self, workers: Sequence[int], slow: Collection[Link], hosts: Sequence[int] = ()) -> Plan | None:
        """Returns the best plan that fits. `workers` are the full plan's ranks that are left, each on its host."""
        hosts = hosts or [0] * len(workers)
        if len(workers) < self._plan.world_size:
            return next(filter(self.fits, self.candidates(workers, hosts)), None) if workers else None
        if not slow:
            return self._plan.placed(hosts)
        needs = [
            (sum(carried[link] for link in slow), plan.placed(hosts, copies=self._plan.copies))
            for plan, carried in self._traffic
        ]
        better = [(need, plan) for need, plan in needs if need < WORTH_A_SWITCH * needs[0][0] and self.fits(plan)]
        return min(better, key=lambda entry: entry[0], default=needs[0])[1]

    @cached_property
    def _traffic(self) -> list[tuple[Plan, Counter[Link]]]:
        plans = [self._plan, *self._stored(self._plan.world_size)]
        return [(plan, link_elements(resolve(plan, self._shape), *self._size)) for plan in plans]

    @property
    def links(self) -> list[Link]:
        watched = self._traffic if self._plan.world_size <= MOST_WATCHED else ()
        return sorted({link for _, carried in watched for link in carried})


def degrees_in_words(layout: Layout) -> str:
    """Describes a layout's degrees in a few words, such as "attn 2+1, mlp 1"."""
    by_kind: dict[str, dict[str, None]] = {}

    @cache
    def sizes_in_words(groups: Groups) -> str:
        counts = Counter(sizes := list(map(len, groups)))
        if len(counts) > 1 and len(sizes) > 8:
            return " + ".join(f"{count}×{size}" for size, count in counts.most_common())
        return "+".join(map(str, sizes if len(counts) > 1 else sizes[:1]))

    for block in layout.shape.blocks:
        key, degrees = split_key(layout.options_of(block.name).split), sizes_in_words(layout.groups[block.name])
        by_kind.setdefault(block.kind, {})[degrees if key == "tp" else f"{key} {degrees}"] = None
    words = {kind: " or ".join(degrees) for kind, degrees in by_kind.items()}
    shown = [f"degree {words['embed']}"] if len(set(words.values())) == 1 else [" ".join(w) for w in words.items()]
    if len(layout.stages) > 1:
        shown += filter(None, (f"{len(layout.stages)} stages", layout.step.schedule))
    if zero := layout.having("zero"):
        shown.append(f"ZeRO-{max(zero.values())}")
    shown += ["offloading"] * bool(layout.having("offload"))
    shown += ["recomputation"] * bool(layout.having("recompute"))
    return ", ".join(shown + ["2 copies"] * (min(layout.step.copies, layout.world_size) > 1))
