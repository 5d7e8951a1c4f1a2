"""Finds the cost model's exact optimum with no pipeline, by an integer program over how many blocks take each choice.

The program's size does not depend on the number of layers. The number of micro-batches and the division of the tokens
change every block's cost, so each pair of them is a program of its own.
"""

import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import starmap, takewhile

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from autotune.cost.blocks import GRADIENT, Part, Passes, Priced
from autotune.cost.model import CostModel
from autotune.planner.space import Offer, Space
from autotune.strategy import BlockStrategy, Strategy
from profiles.degrees import degree_groups

Factors = Mapping[Part, float]  # They multiply the parts of the predicted time. One that is absent is 1.
Edges = frozenset[int]  # These are the ranks at which an attention group ends.
MARGIN = 1e-6  # HiGHS meets the memory limit only to this share of it.
LAYER_KINDS = "attn", "mlp"


def weighted_s(parts_s: Mapping[Part, float], factors: Factors) -> float:
    return sum(factors.get(part, 1) * seconds for part, seconds in parts_s.items())


class Solver:
    def __init__(self, space: Space, model: CostModel) -> None:
        self._space, self._model = space, model
        self._any = tuple(cls.shardings for cls in space.classes)
        self._with_count = cache(self._make_programs)

    def _make_programs(self, micro_batches: int) -> list["_Program"]:
        divisions = takewhile(lambda _: self._left_s > 0, _token_divisions(self._space, self._model, micro_batches))
        return [_Program(self._space, self._model, micro_batches, *each) for each in divisions]

    @cached_property
    def _programs(self) -> list["_Program"]:
        return [program for count in self._space.micro_batch_options for program in self._with_count(count)]

    @property
    def _left_s(self) -> float:
        return self._space.asked.deadline - time.monotonic()

    def at_least_s(self, factors: Factors, offer: Offer) -> float:
        return min((program.at_least_s(factors, offer) for program in self._programs), default=math.inf)

    def fastest(
        self, limit_bytes: float, factors: Factors, offer: Offer | None = None, to_beat_s: float = math.inf
    ) -> Strategy | None:
        """Returns None if no plan of the offer fits and beats `to_beat_s`."""
        best_s, best, offer = to_beat_s, None, offer or self._any
        bounded = [(program.at_least_s(factors, offer), index, program) for index, program in enumerate(self._programs)]
        for bound_s, _, program in sorted(bounded):
            if bound_s >= best_s or (left_s := self._left_s) <= 0:
                break
            found = program.solve(limit_bytes, factors, offer, best_s, left_s)
            if found and found[0] < best_s:
                best_s, best = found
        return best and self._space.chunked(self._model, best)

    def fits(self, limit_bytes: float) -> bool:
        """Tries the fewest and the most micro-batches. The first keeps no gradients, and the second few activations."""
        counts = self._space.micro_batch_options
        ends = (program for count in dict.fromkeys([counts[-1], counts[0]]) for program in self._with_count(count))
        return any(p.at_least_s({}, self._any) < math.inf and p.solve(limit_bytes, None, self._any) for p in ends)

    def smallest(self, offer: Offer) -> Strategy:
        able = (program for program in self._programs if program.at_least_s({}, offer) < math.inf)
        solved = filter(None, (program.solve(math.inf, None, offer) for program in able))
        return self._space.chunked(self._model, min(solved, key=lambda found: found[0])[1])


@contextmanager
def _muted() -> Iterator[None]:
    """The HiGHS in scipy 1.17 prints a line of debugging when it repairs a solution, whatever its options."""
    with open(os.devnull, "w") as nowhere, open(os.dup(1), "w") as kept:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 1)


def _undominated(costs: np.ndarray) -> list[int]:
    """Returns the rows that no other is as low as in every column. Of equal rows it keeps the first."""
    kept: list[int] = []
    for row in np.lexsort(costs.T).tolist():
        if not (costs[kept] <= costs[row]).all(1).any():
            kept.append(row)
    return sorted(kept)


def _edges(space: Space, degree: int) -> Edges:
    return frozenset(group.stop for group in degree_groups(space.hosts, degree))


def _token_divisions(space: Space, model: CostModel, micro_batches: int) -> Iterator[tuple[Passes, Edges | None]]:
    """Yields each division of the tokens, with the edges that the attention groups must then have, if any."""
    mixes: dict[Edges, set[int]] = {}
    for degree in {sharding.tp for cls in space.classes if cls.kind == "attn" for sharding in cls.shardings}:
        for edges, degrees in [(Edges(), set[int]()), *mixes.items()]:
            mixes.setdefault(edges | _edges(space, degree), degrees | {degree})
    divisions = {
        edges: model.blocks.passes([degree_groups(space.hosts, degree) for degree in degrees], micro_batches)
        for edges, degrees in mixes.items()
    }
    if len(distinct := set(divisions.values())) == 1:
        yield distinct.pop(), None
    else:
        yield from ((passes, edges) for edges, passes in divisions.items())


class _Program:
    """It has a column for each choice of each class.

    Its variables are each column's count, whether that is used, the passing bytes, the peak and the gradients' backlog.
    """

    def __init__(self, space: Space, model: CostModel, micro_batches: int, passes: Passes, edges: Edges | None) -> None:
        self._space, self.micro_batches, self._edges = space, micro_batches, edges
        self._tightness, self._bytes_of = model.topology.tightness, model.blocks.bytes_of
        self._columns = [
            (cls, choice)
            for cls in space.classes
            for choice in space.choices(cls)
            if cls.kind != "attn" or edges is None or _edges(space, choice.tp) <= edges
        ]

        def priced(name: str, choice: BlockStrategy) -> Priced:
            groups, options = degree_groups(space.hosts, choice.tp), choice.options
            if not space.asked.degrees_only:
                options = model.blocks.with_fastest_chunks(name, groups, options, passes)
            return name, groups, options, passes

        self._blocks = [[priced(name, choice) for name in cls.members[0]] for cls, choice in self._columns]
        by_column = [list(starmap(model.blocks.of, own)) for own in self._blocks]
        self._sizes = np.array([len(cls.members) for cls, _ in self._columns])
        self._kinds = np.array([cls.kind for cls, _ in self._columns])
        self._backlog_s = np.transpose([sum(cost.backlog_s for cost in costs) for costs in by_column])
        self._parts = list({part for costs in by_column for cost in costs for part in cost.parts_s})
        self._parts_s = np.array(
            [[sum(cost.parts_s.get(part, 0) for cost in costs) for part in self._parts] for costs in by_column]
        )
        self._allowed = cache(self._columns_of)

    def _columns_of(self, index: int, shardings: tuple[BlockStrategy, ...]) -> np.ndarray:
        cls = self._space.classes[index]
        return np.flatnonzero([other is cls and choice.sharding in shardings for other, choice in self._columns])

    def _by_class(self, offer: Offer) -> list[np.ndarray]:
        return [self._allowed(*each) for each in enumerate(offer)]

    def _times_s(self, factors: Factors) -> tuple[np.ndarray, np.ndarray]:
        """Returns each column's own time, and its terms of the backlog. The step takes the larger sum of those."""
        own_s = self._parts_s @ np.array([factors.get(part, 1) for part in self._parts])
        return own_s, factors.get(GRADIENT, 1) * self._backlog_s

    def _relaxed(self, factors: Factors, offer: Offer) -> tuple[float, np.ndarray]:
        """Returns a bound on the time, with no memory limit, and the counts that give it."""
        (own_s, backlog_s), by_class = self._times_s(factors), self._by_class(offer)
        found = []
        for times_s in own_s + backlog_s:
            chosen, counts = [own[times_s[own].argmin()] for own in by_class], np.zeros(len(own_s))
            counts[chosen] = self._sizes[chosen]
            found.append((float(times_s @ counts), counts))
        return max(found, key=lambda entry: entry[0])

    def at_least_s(self, factors: Factors, offer: Offer) -> float:
        """The bound is infinite if the offer's attention groups cannot divide the tokens as this program does."""
        if not all(map(len, self._by_class(offer))):
            return math.inf
        if self._edges:
            mixers = (own for cls, own in zip(self._space.classes, offer, strict=True) if cls.kind == "attn")
            made = (_edges(self._space, degree) for degree in {sharding.tp for own in mixers for sharding in own})
            if Edges().union(*(edges for edges in made if edges <= self._edges)) != self._edges:
                return math.inf
        return self._relaxed(factors, offer)[0]

    @cached_property
    def _memory(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Has the held and the passing bytes by moment and column, and their unit. Ranks that are alike count once."""
        by_column = [list(starmap(self._bytes_of, own)) for own in self._blocks]
        held = np.transpose([(self._tightness * sum(each.held for each in own)).ravel() for own in by_column])
        passing = np.transpose([(self._tightness * own[0].passing).ravel() for own in by_column])
        unit = float((held * self._sizes).max())
        held, passing = np.hsplit(np.unique(np.hstack([held, passing]), axis=0) / unit, 2)
        return held, passing, unit

    def solve(
        self,
        limit_bytes: float,
        factors: Factors | None,
        offer: Offer,
        to_beat_s: float = math.inf,
        within_s: float = math.inf,
    ) -> tuple[float, Strategy] | None:
        """Returns the least time and its plan. With no `factors` it is the least memory, or any within a limit."""
        (held, passing, unit), by_class = self._memory, self._by_class(offer)
        limit = limit_bytes / unit * (1 - MARGIN)
        if np.max(sum((held * self._sizes)[:, own].min(1) for own in by_class)) > limit:
            return None
        if factors is not None and not self._edges:  # With memory to spare, the bound is often the optimum.
            (bound_s, counts), (own_s, backlog_s) = self._relaxed(factors, offer), self._times_s(factors)
            largest = sum((passing * (counts > 0) * (self._kinds == kind)).max(1) for kind in LAYER_KINDS)
            if (held @ counts + largest).max() <= limit and ((own_s + backlog_s) @ counts).max() <= bound_s * (
                1 + 1e-9
            ):
                return bound_s, self._strategy(counts)
        return self._by_milp(
            limit, factors, [self._worth_offering(own, factors) for own in by_class], to_beat_s, within_s
        )

    def _worth_offering(self, own: np.ndarray, factors: Factors | None) -> np.ndarray:
        """Drops each of a class's columns that another is at least as good as in every way."""
        costs = np.vstack([*self._memory[:2], *(() if factors is None else self._times_s(factors))])[:, own]
        if self._edges and self._kinds[own[0]] == "attn":  # The degree divides the tokens, so none stands for another.
            costs = np.vstack([costs, np.outer([1, -1], [self._columns[column][1].tp for column in own])])
        return np.asarray(own[_undominated(costs.T)])

    def _by_milp(
        self, limit: float, factors: Factors | None, by_class: list[np.ndarray], to_beat_s: float, within_s: float
    ) -> tuple[float, Strategy] | None:
        (held, passing, unit), offered = self._memory, np.concatenate(by_class)
        size, both = len(offered), np.hstack([held[:, offered], passing[:, offered]])
        held, passing = np.hsplit(both[_undominated(-both)], 2)  # A moment and rank that another exceeds cannot bind.
        counts, used, peak, backlog = np.arange(size), size + np.arange(size), -2, -1
        width = 2 * size + 2 * len(held) + 2
        rows: list[np.ndarray] = []
        limits: list[tuple[float, float]] = []

        def require(low: float, high: float, *terms: tuple[object, object]) -> None:
            rows.append(np.zeros(width))
            limits.append((low, high))
            for variables, coefficients in terms:
                rows[-1][variables] = coefficients  # type: ignore[call-overload]

        for own in by_class:
            require(self._sizes[own[0]], self._sizes[own[0]], (counts[np.isin(offered, own)], 1))
        for edge in self._edges or ():
            columns = (self._columns[column] for column in offered)
            require(
                1, math.inf, (counts[[c.kind == "attn" and edge in _edges(self._space, o.tp) for c, o in columns]], 1)
            )
        for column, members in enumerate(self._sizes[offered]):
            require(0, math.inf, (used[column], members), (column, -1))
        for moment in range(len(held)):
            largest = 2 * size + 2 * moment + np.arange(2)
            require(0, math.inf, (peak, 1), (counts, -held[moment]), (largest, -1))
            for variable, kind in zip(largest, LAYER_KINDS, strict=True):
                least = min(passing[moment, own := np.flatnonzero(self._kinds[offered] == kind)], default=0)
                for each in own:
                    require(least, math.inf, (variable, 1), (used[each], least - passing[moment, each]))

        objective = np.zeros(width)
        if factors is None:
            objective[peak], scale = limit == math.inf, unit
        else:
            own_s, backlog_s = (times_s[..., offered] for times_s in self._times_s(factors))
            scale = own_s.max() / 100  # HiGHS stops within an absolute gap of 1e-6.
            objective[counts], objective[backlog] = own_s / scale, 1
            for terms_s in backlog_s:
                require(0, math.inf, (backlog, 1), (counts, -terms_s / scale))
            if to_beat_s < math.inf:  # That there is no such plan is far quicker to prove than which one is best.
                require(-math.inf, to_beat_s / scale, (slice(None), objective))
        lower, upper = np.full(width, -math.inf), np.full(width, math.inf)
        lower[: 2 * size], upper[used], upper[peak] = 0, 1, limit
        with _muted():
            result = milp(
                objective,
                constraints=LinearConstraint(np.array(rows), *zip(*limits, strict=True)),
                integrality=np.arange(width) < 2 * size,
                bounds=Bounds(lower, upper),
                options={"mip_rel_gap": 1e-6, "time_limit": within_s},
            )
        if result.x is None:
            return None
        solution = np.zeros(len(self._columns))
        solution[offered] = result.x[:size]
        return result.fun * scale, self._strategy(solution)

    def _strategy(self, counts: np.ndarray) -> Strategy:
        taken = [column for column, count in zip(self._columns, counts, strict=True) for _ in range(round(count))]
        choices = ([choice for other, choice in taken if other is cls] for cls in self._space.classes)
        return self._space.strategy(choices, self.micro_batches)
