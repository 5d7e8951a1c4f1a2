"""Reads the weights of a mix from the names of its sources."""

import math
import os
import re
from collections.abc import Sequence

from trainer.errors import InputError

MOST_SOURCES = 1024
WEIGHTED = re.compile(r"(.+):\s*(-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(%?)", re.DOTALL)


def split_weight(name: str) -> tuple[str, float | None]:
    """Returns the name before a last `:NUMBER`, and that number. A file may have such an ending as its own."""
    if not (found := WEIGHTED.fullmatch(name)) or os.path.exists(os.path.expanduser(name)):
        return name, None
    return found[1], float(found[2]) / (100 if found[3] else 1)


def weighted_names(names: Sequence[str]) -> dict[str, float] | None:
    """Returns each source's share of the tokens, or None if the names have no weights."""
    pairs = list(map(split_weight, names))
    weights = {name: weight for name, weight in pairs if weight is not None}
    if not weights or (not names[1:] and re.search(r":(?!1$)\d+$", names[0])):  # That is a split, such as 2024.
        return None
    if bare := [name for name, weight in pairs if weight is None]:
        raise InputError(f"--data {bare[0]} has no weight, and other sources have. Give each one, as in {bare[0]}:0.3.")
    if len(weights) < len(pairs):
        raise InputError("--data names a source twice. Give it once, with the sum of its weights.")
    if len(weights) > MOST_SOURCES:
        raise InputError(
            f"The mix has {len(weights):,} sources, and the limit is {MOST_SOURCES:,}. Join some in globs."
        )
    if min(weights.values()) < 0 or not 0 < (total := sum(weights.values())) < math.inf:
        raise InputError("The weights of --data must be 0 or more, and not all 0.")
    return {name: weight / total for name, weight in weights.items() if weight}
