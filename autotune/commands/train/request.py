"""What one `autotune train` command asks for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.plan import Plan
from trainer.workers.cluster import Cluster


@dataclass(frozen=True)
class TrainRequest:
    plan: Plan | None
    given: dict[str, Any]  # The fields of Settings that the command gives.
    unset: list[str]
    out: Path | None
    trusted: bool
    started: float  # On time.monotonic()'s clock.
    cluster: Cluster | None = None
    nproc: int | None = None
