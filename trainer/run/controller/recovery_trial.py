"""A drill: a real run that saves once and then loses its last rank, to measure what each costs."""

import json
import os
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.errors import RunError
from trainer.models.source import ModelSource
from trainer.plan import Plan
from trainer.run.config.prepare import prepare
from trainer.run.config.settings import Settings
from trainer.run.controller.recovery import Resources, train_elastically
from trainer.workers.supervisor import Supervisor


@dataclass(frozen=True)
class RecoveryCosts:
    checkpoint_stall_s: float
    checkpoint_write_s: float
    recovery_s: float  # From the kill until the training goes on. Steps to repeat are not counted.


class _SavingOnce(Settings):
    def saves_at(self, step: int) -> bool:
        return step == 2


class _Measured(RunError):
    pass


def recovery_trial(
    supervisor: Supervisor, plan: Plan, source: ModelSource, resources: Resources, folder: Path, data: Settings | None
) -> RecoveryCosts:
    """Runs the drill, with its checkpoint in `folder`. With no fallback for the loss, the rank is started again.

    It trains on the data that `data` names, or else on random tokens.
    """
    falls_back = any(fallback.world_size == plan.world_size - 1 for fallback in plan.fallbacks or ())
    reading: dict[str, Any] = data.of_data | {"seed": data.seed} if data else {}
    settings = _SavingOnce(steps=2**62, rejoin_after_s=None if falls_back else 0.0, rebalance=False, **reading)
    found: dict[str, Any] = {}
    steps_at: list[float] = []

    def listen(kind: str, value: Any) -> None:
        event = value["event"] if kind == "event" else None
        if event == "save_failed":
            raise RunError(value["problem"])
        if event == "checkpoint" and not found:
            found.update(value, killed_at=time.monotonic())
            os.kill(json.loads((job.out / "workers.json").read_text())[-1]["pid"], signal.SIGKILL)
        elif event == "regrouped" and found:
            found["regrouped"] = True
            steps_at.clear()
        elif kind == "step" and "regrouped" in found:
            steps_at.append(time.monotonic())
            if len(steps_at) == 2:
                raise _Measured

    supervisor.preload = [source.module, "trainer.run.controller.recovery_trial"]
    with tempfile.TemporaryDirectory(prefix=".drill-", dir=folder) as scratch, suppress(_Measured):
        with prepare(plan, source, settings, Path(scratch), len(resources.hosts) > 1) as job:
            train_elastically(job, supervisor, resources, listen, time.monotonic(), folder / "logs" / "drill.log")
        raise KeyboardInterrupt  # Only a signal ends that many steps.
    until_step_s, step_s = steps_at[0] - found["killed_at"], steps_at[1] - steps_at[0]
    return RecoveryCosts(found["stall_s"], found["write_s"], max(until_step_s - step_s, 0))
