"""Which plan a run goes on with: when ranks are missing, and when links are slow."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property

from trainer.layout.shape import ModelShape
from trainer.layout.shards import Layout, as_plan, resolve, split, split_by
from trainer.layout.traffic import Link, link_elements
from trainer.plan import Plan

Adviser = Callable[[int], Iterable[Plan]]  # The best plans for so many ranks, by a profile.
WORTH_A_SWITCH = 0.8  # Of the planned traffic on the slow links.


def shrunk(layout: Layout, world_size: int, rows: int) -> Iterator[Layout]:
    """Each block keeps its number of groups, so 2 + 2 becomes 2 + 1. Then come ways that need less memory."""
    # Each stage keeps a rank, and its share of the rest. Too few ranks for that make one stage.
    stages = dict.fromkeys(layout.stages, range(world_size))
    if 1 < len(stages) <= world_size:
        rest = split_by(range(world_size - len(stages)), [len(ranks) - 1 for ranks in stages])
        stages = {
            old: range(part.start + i, part.stop + i + 1)
            for i, (old, part) in enumerate(zip(stages, rest, strict=True))
        }
    groups = {}
    for block in layout.shape.blocks:
        ranks = stages[layout.ranks(block)]
        groups[block.name] = split(
            ranks, max(min(len(layout.groups[block.name]), len(ranks)), -(-len(ranks) // block.units))
        )
    if layout.shape.tied and len(set(stages.values())) == 1:
        groups["head"] = groups["embed"]
        layout = replace(layout, zero=layout.zero | {"head": layout.zero.get("embed", 0)})
    plain = replace(layout, groups=groups, shares=None)
    layers = frozenset(block.name for block in layout.shape.blocks[1:-1])
    frugal = replace(plain, recomputed=layers, micro_batches=-(-rows // max(map(len, groups.values()))))
    for base, stage in ((plain, 0), (plain, 1), (frugal, 0), (frugal, 1), (frugal, 3)):
        zero = {name: max(stage, layout.zero.get(name, 0)) for name in groups if len(groups[name]) > 1}
        yield replace(base, zero={name: asked for name, asked in zero.items() if asked})


class Fallbacks:
    def __init__(self, plan: Plan, shape: ModelShape, size: tuple[int, int], limit_bytes: int, advise: Adviser) -> None:
        self._plan, self._shape, self._size, self.limit_bytes = plan, shape, size, limit_bytes
        self._advise = cache(lambda world_size: list(advise(world_size)))
        self._too_large: list[Plan] = []

    def _stored(self, world_size: int) -> list[Plan]:
        return [plan for plan in self._plan.fallbacks or () if plan.world_size == world_size]

    def candidates(self, world_size: int) -> Iterator[Plan]:
        """For fewer ranks than the plan's, best first."""
        yield from self._stored(world_size)
        yield from self._advise(world_size)
        yield from map(as_plan, shrunk(resolve(self._plan, self._shape), world_size, self._size[0]))

    def fits(self, plan: Plan) -> bool:
        """By its state alone. Its activations are tried, and rule_out() is told if they do not fit."""
        return plan not in self._too_large and self.state_bytes(plan) <= self.limit_bytes

    def state_bytes(self, plan: Plan) -> int:
        return max(map(resolve(plan, self._shape).state_bytes, range(plan.world_size)))

    def rule_out(self, plan: Plan) -> None:
        self._too_large.append(plan)

    def choose(self, world_size: int, slow: Collection[Link]) -> Plan | None:
        if world_size < self._plan.world_size:
            return next(filter(self.fits, self.candidates(world_size)), None) if world_size else None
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
        by_kind.setdefault(block.kind, {})["+".join(map(str, sizes if len(set(sizes)) > 1 else sizes[:1]))] = None
    words = {kind: " or ".join(degrees) for kind, degrees in by_kind.items()}
    shown = [f"degree {words['embed']}"] if len(set(words.values())) == 1 else [" ".join(w) for w in words.items()]
    shown += [f"{len(layout.stages)} stages"] * (len(layout.stages) > 1)
    shown += [f"ZeRO-{max(layout.zero.values())}"] if layout.zero else []
    return ", ".join(shown + ["recomputation"] * bool(layout.recomputed))
