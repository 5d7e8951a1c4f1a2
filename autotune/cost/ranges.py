"""How far measurements have been from predictions. These ranges go with each figure, and change none."""

from collections.abc import Callable
from typing import NamedTuple

Range = tuple[float, float]  # These are the least and the most of a measurement over its prediction.


class Ranges(NamedTuple):
    time: Range
    memory: Range
    words: str  # It says where they come from.


_PUBLISHED = (
    "The range of time holds 9 in 10 of {} that other trainers measured on {}, with no offloading. That of memory is "
    "from dense models on B200s and on the null GPU. No other card was checked, and this trainer has never been timed "
    "on a GPU."
)
# `benchmarks.cost.steps` checks these two.
DENSE = Ranges((0.99, 1.24), (0.9, 1.05), _PUBLISHED.format("23 steps of dense models", "H100s and B200s"))
ROUTED = Ranges((0.68, 1.32), DENSE.memory, _PUBLISHED.format("21 steps of MoE models", "H100s and H800s"))
# This holds the trials of `benchmarks.pipelines errors`, and those of three searches on a busy machine.
ON_CPUS = Ranges((0.93, 1.42), (0.97, 1.04), "The ranges are from trials on a few CPU ranks, each with its profile.")


def ranges_of(on_cpus: bool, routed: bool) -> Ranges:
    return ON_CPUS if on_cpus else ROUTED if routed else DENSE


def range_words(value: float, within: Range, words: Callable[[float], str]) -> str:
    return f"{words(value * within[0])} to {words(value * within[1])}"
