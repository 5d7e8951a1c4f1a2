"""The README's figures: python -m benchmarks.headline [CASE...]. It needs root.

Two tuned plans race the best other trainer on the capped link, and ranks that keep replicas of the state are killed.
"""

import random
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import speed
from benchmarks.faults.chaos import SECONDED
from benchmarks.faults.copies import SIZE, kill_costs_s
from benchmarks.faults.goodput import events
from benchmarks.peers.settings import installed_words
from benchmarks.report import Figures, report

MODELS = "small-llama", "large-vocabulary"
KILLED_PLANS = "ZeRO-3", "tp 4"


def against_peers(model: str, _: Path) -> Figures:
    print(installed_words(), flush=True)
    times_s = (result := speed.measure(speed.Case(model, False, "1gbit")))["times_s"]
    gain, low, high = speed.gain(times_s, peer := speed.best_peer(result))
    yield "the tuned plan's step, s", median(times_s["tuned"]), "", True
    yield f"the best peer's step ({peer}), s", median(times_s[peer]), "", True
    yield f"gain over the best peer ({low:.2f} to {high:.2f})", gain, "an interval above 1", low > 1


def lost_rank(out: Path) -> Figures:
    """Each run of 4 ranks has `"copies": 2` and no checkpoint, and loses two ranks, one after the other."""
    costs_s, returns = [], 0
    for plan in KILLED_PLANS:
        costs_s += kill_costs_s(out / plan, {**SIZE, **SECONDED[plan](4)}, random.Random(plan))
        returns += len(events(out / plan, "went_back"))
    yield f"median cost of {len(costs_s)} kills, s", median(costs_s), "", True
    yield "largest cost, s", max(costs_s), "under 2", max(costs_s) < 2
    yield "returns to a checkpoint or to the start", returns, "0", not returns


if __name__ == "__main__":
    report({model: partial(against_peers, model) for model in MODELS} | {"lost-rank": lost_rank})
