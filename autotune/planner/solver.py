"""The cost model's exact optimum under a memory limit: an integer program over how many blocks take each choice.

Its size does not depend on the number of layers. The number of micro-batches and the cut of the tokens change every
block's cost, so each pair of them is a program of its own.
"""

import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import takewhile

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from autotune.cost.blocks import GRADIENT, BlockCost, Part, Passes
from autotune.cost.model import CostModel
from autotune.planner.chunks import chunked, chunked_options
from autotune.planner.space import Space
from autotune.strategy import BlockStrategy, Strategy
from profiles.degrees import degree_groups

Factors = Mapping[Part, float]  # On the parts of the predicted time. One that is absent is 1.
Edges = frozenset[int]  # The ranks at which an attention group ends.
MARGIN = 1e-6  # Of the limit. HiGHS meets a constraint only to a tolerance.


class Solver:
    def __init__(self, space: Space, model: CostModel, deadline: float = math.inf) -> None:
        """At the `deadline`, by time.monotonic(), it settles for the best that it has found."""
        self._chunked, self._deadline = partial(chunked, space, model), deadline
        cuts = ((count, *cut) for count in space.micro_batch_options for cut in _cuts(space, model, count))
        self._programs = [_Program(space, model, *cut) for cut in takewhile(lambda _: self._left_s > 0, cuts)]

    @property
    def _left_s(self) -> float:
        return self._deadline - time.monotonic()

    def fastest(
        self, limit_bytes: float, factors: Factors, degrees: Strategy | None = None, to_beat_s: float = math.inf
    ) -> Strategy | None:
        """None if none fits and beats `to_beat_s`. With `degrees`, it keeps that strategy's splits and degrees."""
        best_s, best = to_beat_s, None
        bounded = [(p.at_least_s(factors, degrees), index, p) for index, p in enumerate(self._programs)]
        for bound_s, _, program in sorted(bounded):
            if bound_s >= best_s or (left_s := self._left_s) <= 0:
                break
            found = program.solve(limit_bytes, factors, degrees, to_beat_s, left_s)
            if found and found[0] < best_s:
                best_s, best = found
        return best and self._chunked(best)

    def smallest(self, degrees: Strategy) -> Strategy:
        solved = (program.solve(math.inf, None, degrees) for program in self._programs)
        return self._chunked(min(filter(None, solved), key=lambda found: found[0])[1])


@contextmanager
def _muted() -> Iterator[None]:
    """The HiGHS in scipy 1.17 prints a line of debugging when it repairs a solution, whatever its options."""
    with open(os.devnull, "w") as nowhere, open(os.dup(1), "w") as kept:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 1)


def _edges(space: Space, degree: int) -> Edges:
    return frozenset(group.stop for group in degree_groups(space.hosts, degree))


def _cuts(space: Space, model: CostModel, micro_batches: int) -> Iterator[tuple[Passes, Edges | None]]:
    """Each cut, with the edges that the attention groups must have between them. None if any will do."""
    mixes: dict[Edges, set[int]] = {}
    for degree in {way.tp for cls in space.classes if cls.kind == "attn" for way in cls.ways}:
        for edges, degrees in [(Edges(), set[int]()), *mixes.items()]:
            mixes.setdefault(edges | _edges(space, degree), degrees | {degree})
    cuts = {
        edges: model.blocks.passes([degree_groups(space.hosts, degree) for degree in degrees], micro_batches)
        for edges, degrees in mixes.items()
    }
    if len(distinct := set(cuts.values())) == 1:
        yield distinct.pop(), None
    else:
        yield from ((passes, edges) for edges, passes in cuts.items())


class _Program:
    """The variables: each choice's count; whether it is used; the passing bytes; the peak; the gradients' backlog."""

    def __init__(self, space: Space, model: CostModel, micro_batches: int, passes: Passes, edges: Edges | None) -> None:
        self._space, self._micro_batches, self._edges = space, micro_batches, edges
        self._columns = [
            (cls, choice)
            for cls in space.classes
            for choice in space.choices(cls)
            if cls.kind != "attn" or edges is None or _edges(space, choice.tp) <= edges
        ]
        self._ways = [choice.way for _, choice in self._columns]

        def cost(name: str, choice: BlockStrategy) -> BlockCost:
            groups = degree_groups(space.hosts, choice.tp)
            options = chunked_options(space, model.blocks, name, groups, choice.options, passes)
            return model.blocks.of(name, groups, options, passes)

        self._costs = [[cost(name, choice) for name in cls.members[0]] for cls, choice in self._columns]
        self._sizes = np.array([len(cls.members) for cls, _ in self._columns])
        self._backlog_s = np.transpose([sum(cost.backlog_s for cost in costs) for costs in self._costs])

    def _times_s(self, factors: Factors) -> np.ndarray:
        parts = ([entry for cost in costs for entry in cost.parts_s.items()] for costs in self._costs)
        return np.array([sum(factors.get(part, 1) * seconds for part, seconds in entries) for entries in parts])

    def _counts(self, degrees: Strategy | None) -> Iterator[tuple[np.ndarray, int]]:
        """Sets of choices, each with the number of blocks that take one of them."""
        wanted = self._space.ways(degrees) if degrees else []
        for index, cls in enumerate(self._space.classes):
            ours = np.array([other is cls for other, _ in self._columns])
            if degrees is None:
                yield ours, len(cls.members)
                continue
            for way in cls.ways:
                yield ours & [own == way for own in self._ways], wanted[index].count(way)

    def at_least_s(self, factors: Factors, degrees: Strategy | None) -> float:
        """With no memory limit, and gradient sums that keep up."""
        times_s = self._times_s(factors) + factors.get(GRADIENT, 1) * self._backlog_s[0]
        return sum(count * times_s[chosen].min(initial=math.inf) for chosen, count in self._counts(degrees) if count)

    @cached_property
    def _memory(self) -> tuple[np.ndarray, np.ndarray, float]:
        """Held and passing bytes by moment and choice, in units of the third value. Alike ranks count once."""
        held = np.transpose([np.sum([cost.held_bytes for cost in costs], 0).ravel() for costs in self._costs])
        passing = np.transpose([costs[0].passing_bytes.ravel() for costs in self._costs])
        unit = float((held * self._sizes).max())
        held, passing = np.hsplit(np.unique(np.hstack([held, passing]), axis=0) / unit, 2)
        return held, passing, unit

    def solve(
        self,
        limit_bytes: float,
        factors: Factors | None,
        degrees: Strategy | None,
        to_beat_s: float = math.inf,
        within_s: float = math.inf,
    ) -> tuple[float, Strategy] | None:
        """The least time and its plan, or with no `factors` the least memory."""
        if self.at_least_s({}, degrees) == math.inf:  # These degrees cannot make this cut.
            return None
        (held, passing, unit), size = self._memory, len(self._columns)
        counts, used, peak, backlog = np.arange(size), size + np.arange(size), -2, -1
        width = 2 * size + 2 * len(held) + 2
        rows: list[np.ndarray] = []
        limits: list[tuple[float, float]] = []

        def require(low: float, high: float, *terms: tuple[object, object]) -> None:
            rows.append(np.zeros(width))
            limits.append((low, high))
            for variables, coefficients in terms:
                rows[-1][variables] = coefficients  # type: ignore[call-overload]

        for chosen, count in self._counts(degrees):
            require(count, count, (counts[chosen], 1))
        for edge in self._edges or ():
            having = [cls.kind == "attn" and edge in _edges(self._space, c.tp) for cls, c in self._columns]
            require(1, math.inf, (counts[having], 1))
        for column in range(size):
            require(0, math.inf, (used[column], self._sizes[column]), (column, -1))
        for moment in range(len(held)):
            largest = 2 * size + 2 * moment + np.arange(2)
            require(0, math.inf, (peak, 1), (counts, -held[moment]), (largest, -1))
            for variable, kind in zip(largest, ("attn", "mlp"), strict=True):
                columns = [column for column, (cls, _) in enumerate(self._columns) if cls.kind == kind]
                least = min(passing[moment, columns], default=0)
                for column in columns:
                    require(least, math.inf, (variable, 1), (used[column], least - passing[moment, column]))

        objective = np.zeros(width)
        if factors is None:
            objective[peak], scale = 1, unit
        else:
            times_s = self._times_s(factors)
            scale = times_s.max() / 100  # HiGHS stops within an absolute gap of 1e-6.
            objective[counts], objective[backlog] = times_s / scale, factors.get(GRADIENT, 1)
            for terms_s in self._backlog_s:
                require(0, math.inf, (backlog, 1), (counts, -terms_s / scale))
            if to_beat_s < math.inf:  # That there is no such plan is far quicker to prove than which one is best.
                require(-math.inf, to_beat_s / scale, (slice(None), objective))
        lower, upper = np.full(width, -math.inf), np.full(width, math.inf)
        lower[: 2 * size], upper[used], upper[peak] = 0, 1, limit_bytes / unit * (1 - MARGIN)
        with _muted():
            result = milp(
                objective,
                constraints=LinearConstraint(np.array(rows), *zip(*limits, strict=True)),
                integrality=np.arange(width) < 2 * size,
                bounds=Bounds(lower, upper),
                options={"mip_rel_gap": 1e-6, "time_limit": within_s},
            )
        return (result.fun * scale, self._strategy(result.x)) if result.x is not None else None

    def _strategy(self, solution: np.ndarray) -> Strategy:
        taken = [column for column, count in zip(self._columns, solution, strict=False) for _ in range(round(count))]
        choices = ([choice for other, choice in taken if other is cls] for cls in self._space.classes)
        return self._space.strategy(choices, self._micro_batches)
