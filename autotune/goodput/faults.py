"""Which GPUs are out, and when: drawn at a steady rate, or replayed from a trace."""

import math
import unicodedata
import warnings
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainer.errors import InputError
from trainer.files import read_any_json
from trainer.units import SECONDS

DAY_S = SECONDS["d"]
MOST_FAULTS = 500_000
# The repairs of arXiv 2504.06095: a hardware failure takes 3 to 5 days, and any other 3 hours.
HARDWARE_SHARE, HARDWARE_S, OTHER_S = 0.78, (3 * DAY_S, 5 * DAY_S), 3 * 3600
USUAL_REPAIR_S = HARDWARE_SHARE * sum(HARDWARE_S) / 2 + (1 - HARDWARE_SHARE) * OTHER_S


@dataclass(frozen=True)
class Faults:
    """Each takes `sizes` GPUs, from its first. One that starts before 0 is there when the run begins."""

    starts_s: np.ndarray
    ends_s: np.ndarray
    firsts: np.ndarray
    sizes: np.ndarray
    span_s: float

    @property
    def count(self) -> int:
        return int((self.starts_s >= 0).sum())


def require_few(count: float, what: str, remedy: str) -> None:
    if count > MOST_FAULTS:
        raise InputError(f"That makes {count:,.0f} {what} to simulate, and the limit is {MOST_FAULTS:,}. {remedy}")


def rate_for(fraction: float, gpus: int, repair_s: float) -> float:
    """The faults a second that keep this share of the GPUs out. One may strike a GPU that is out already."""
    return -math.log1p(-fraction) * gpus / repair_s


def drawn(rng: np.random.Generator, gpus: int, per_s: float, repair_s: float | None, span_s: float) -> Faults:
    """Their number is the expected one, which makes the means steadier than a Poisson count would."""
    lead_s = repair_s or HARDWARE_S[1]
    require_few(per_s * (span_s + lead_s), "faults", "Check the rate and --repair.")
    starts_s = rng.uniform(-lead_s, span_s, count := round(per_s * (span_s + lead_s)))
    usual_s = np.where(rng.random(count) < HARDWARE_SHARE, rng.uniform(*HARDWARE_S, count), OTHER_S)
    return Faults(
        starts_s, starts_s + (repair_s or usual_s), rng.integers(gpus, size=count), np.ones(count, int), span_s
    )


def _plain(label: object) -> str:
    return unicodedata.normalize("NFKC", str(label)).strip(" .\t").casefold()


def read_trace(path: Path) -> list[tuple[str, float, float, bool]]:
    """Each fault's node, start and end in seconds, and whether it is one GPU's. One with no end lasts for ever."""
    events, timed = read_any_json(path), []
    if not isinstance(events, list) or not events:
        raise InputError(f"{path}: must hold a JSON list of events, each with node_id, event_time and event_type.")
    for number, event in enumerate(events, 1):
        fields = event if isinstance(event, dict) else {}
        node, days, kind = (fields.get(key) for key in ("node_id", "event_time", "event_type"))
        if not isinstance(node, str | int) or kind not in ("fault_start", "fault_end"):
            raise InputError(f"{path}: event {number} needs a node_id, and an event_type of fault_start or fault_end.")
        if type(days) not in (int, float) or not 0 <= days <= 36_500:  # type: ignore[operator]
            raise InputError(
                f"{path}: event {number} has the event_time {days!r:.40}. Give days since the start, as a number."
            )
        one_gpu = isinstance(about := fields.get("fault_type"), dict) and _plain(about.get("Class")) == "gpu"
        timed.append((days * DAY_S, kind == "fault_end", str(node), one_gpu, number))  # type: ignore[operator]
    faults, unended = [], defaultdict(list)
    for at_s, ending, node, one_gpu, number in sorted(timed):
        if not ending:
            unended[node].append((at_s, one_gpu))
        elif not unended[node]:
            raise InputError(f"{path}: event {number} ends a fault of the node {node!r:.60}, which has none then.")
        else:  # Of overlapping faults, the oldest of its class.
            unended[node].remove(begun := min(unended[node], key=lambda fault: fault[1] != one_gpu))
            faults.append((node, begun[0], at_s, begun[1]))
    return faults + [(node, at_s, math.inf, one) for node, left in unended.items() for at_s, one in left]


def replayed(rng: np.random.Generator, path: Path, gpus: int, node_size: int, traced_nodes: int | None) -> Faults:
    """A larger cluster takes several copies of the trace, each turned round in time. A smaller one takes some nodes."""
    names, starts_s, ends_s, one_gpu = map(np.array, zip(*read_trace(path), strict=True))
    named, nodes = np.unique(names, return_inverse=True)
    ours, span_s = -(-gpus // node_size), float(max(starts_s.max(), ends_s[np.isfinite(ends_s)].max(initial=0)))
    if not span_s:
        raise InputError(f"{path}: has every event at time 0, so it spans no time.")
    if traced_nodes is None:
        traced_nodes = max(ours, len(named))
        if ours != len(named):
            warnings.warn(
                f"{path} names {len(named)} nodes, and cannot say how many never failed. It is taken to be of "
                f"{traced_nodes:,} nodes. If it is not, give --trace-nodes.",
                stacklevel=2,
            )
    elif not len(named) <= traced_nodes <= 10**6:
        raise InputError(f"--trace-nodes is {traced_nodes}. {path} names {len(named)} nodes, so use that to 1000000.")
    copies = -(-ours // traced_nodes)
    require_few(copies * len(nodes), "faults", "Check --trace-nodes.")
    places = rng.permutation(copies * traced_nodes)[np.add.outer(np.arange(copies) * traced_nodes, nodes)]
    shifts_s = np.append(0, rng.uniform(0, span_s, copies - 1))[:, None]
    firsts = places * node_size + one_gpu * rng.integers(node_size, size=places.shape)
    sizes = np.minimum(np.where(one_gpu, 1, node_size), gpus - firsts)
    starts_s, ends_s = starts_s + shifts_s, np.minimum(ends_s, span_s) + shifts_s
    turned = (sizes > 0) & (ends_s > span_s)  # What passes the end comes round at the start.
    kept = (sizes > 0) & (starts_s <= span_s)
    both = ((starts_s, span_s), (ends_s, span_s), (firsts, 0), (sizes, 0))
    starts_s, ends_s, firsts, sizes = (np.append(values[kept], values[turned] - back) for values, back in both)
    return Faults(starts_s, ends_s, firsts, sizes, span_s)
