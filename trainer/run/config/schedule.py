"""The learning rate of each step."""

import math
from dataclasses import dataclass
from typing import Literal

ScheduleName = Literal["constant", "linear", "cosine", "wsd"]


@dataclass(frozen=True)
class RateSchedule:
    """The rate rises until the step `warmup`, holds until `start`, falls until `end`, and then stays at `least`."""

    name: ScheduleName
    peak: float
    least: float
    warmup: int
    start: int
    end: int

    def at(self, step: int) -> float:
        """Steps count from 1. As in transformers, a straight decay reaches `least` one step after its end."""
        if step <= self.warmup:
            return self.peak * step / self.warmup
        if self.name == "constant" or step <= self.start:
            return self.peak
        done = min((step - self.start - (self.name != "cosine")) / max(self.end - self.start, 1), 1)
        left = (1 + math.cos(math.pi * done)) / 2 if self.name == "cosine" else 1 - done
        return self.least + (self.peak - self.least) * left

    @property
    def words(self) -> str:
        parts = [f"warms up until step {self.warmup:,}"] * bool(self.warmup)
        if self.name == "constant":
            return f"It {' and then '.join([*parts, 'stays constant'])}."
        parts += [f"holds until step {self.start:,}"] * (self.start > self.warmup)
        how = "along a cosine" if self.name == "cosine" else "linearly"
        return f"It {', then '.join([*parts, f'falls {how} to {self.least:g} by step {self.end:,}'])}."
