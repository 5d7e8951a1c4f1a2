"""Faults that a run's workers bring on themselves, at chosen points. The tests use it too."""

import json
import os
import random
import signal
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainer.checkpoint import save
from trainer.engine.engine import Engine
from trainer.engine.pipeline import Pipeline
from trainer.run.config.prepare import TrainingJob
from trainer.run.worker import elastic, loop, saving
from trainer.state.gradients import Gradients
from trainer.state.replicas import StateReplica
from trainer.workers.worker import Worker

IN_A_STEP = ("forward", "backward", "gradient sync", "commit", "optimizer", "save", "evaluation")
IN_A_RECOVERY = ("connecting", "transfer")
FOUR = {"world_size": 4, "copies": 2}
SECONDED: dict[str, Callable[[int], dict[str, Any]]] = {  # Plans that need their second copy, for so many layers.
    "ZeRO-3": lambda layers: FOUR | {"zero": 3},
    "tp 4": lambda layers: FOUR | {"default": {"tp": 4}},
    "ep": lambda layers: FOUR | {"default": {"ep": 4}, "zero": 1},
    "2 stages": lambda layers: (
        FOUR
        | {
            "default": {"tp": 2},
            "micro_batches": 2,
            "stages": [{"ranks": [r, r + 1], "layers": layers // 2} for r in (0, 2)],
        }
    ),
}


@dataclass(frozen=True)
class Fault:
    step: int  # It strikes at the first chance from this step on, once the one before it has.
    point: str
    rank: int  # Modulo the world's size.
    how: str = "kill"  # Or "stop", "hang", "raise", "await spare", the seconds of a delay, or as in "flip exp_avg 31".


def random_faults(seed: int, count: int, first_step: int, gap: int, replicated: bool = False) -> list[Fault]:
    """Each point comes in turn. Some faults have a second on their heels, in the same step or in the recovery."""
    rng, faults, points = random.Random(seed), [], []
    step = first_step
    while len(faults) < count:
        points = points or rng.sample([*IN_A_STEP, *["second copy"] * replicated], len(IN_A_STEP) + replicated)
        how = rng.choices(["kill", "stop", "hang", "raise"], [11, 5, 1, 3])[0]
        point = points.pop()  # A save that hangs gets half an hour.
        faults.append(Fault(step, point, rng.randrange(12), "kill" if (point, how) == ("save", "hang") else how))
        if rng.random() < 0.45:
            point = rng.choice([*IN_A_RECOVERY, *IN_A_RECOVERY, "forward", "backward", *["copying"] * replicated])
            faults.append(Fault(step, point, rng.randrange(12), rng.choice(["kill", "kill", "stop"])))
        step += gap
    return faults


@dataclass
class Saboteur:
    """Stands in for the workers' function. `folder` gets a file for each fault that has struck."""

    faults: list[Fault]
    folder: Path

    @property
    def struck(self) -> int:
        return len(list(self.folder.glob("fault-*")))

    def _at(self, point: str) -> None:
        if (index := self.struck) == len(self.faults) or not dist.is_initialized():
            return
        fault = self.faults[index]
        due = point in (*IN_A_RECOVERY, "copying") or self._step >= fault.step
        if not (due and fault.point == point and fault.rank % dist.get_world_size() == dist.get_rank()):
            return
        (self.folder / f"fault-{index}").write_text(str(time.monotonic()))
        if fault.how.startswith("flip"):
            return self._flip(*fault.how.split()[1:])
        if fault.how == "await spare":
            return self._await_spare()
        if fault.how == "raise":
            raise RuntimeError("planted")
        if fault.how in ("kill", "stop"):
            os.kill(os.getpid(), signal.SIGKILL if fault.how == "kill" else signal.SIGSTOP)
        time.sleep(3600 if fault.how.isalpha() else float(fault.how))

    def _await_spare(self) -> None:
        while all(worker["rank"] is not None for worker in json.loads((self._out / "workers.json").read_text())):
            time.sleep(0.01)

    def _flip(self, slot: str, bit: str) -> None:
        """Flips a bit of a random element, in the last MLP matrix that this rank owns some of."""
        state = [
            kept for kept in self._trainer().state.kept() if ".mlp." in kept.param.name and kept.slots[slot].numel()
        ]
        bits = state[-1].slots[slot].view(-1).view(torch.int32)
        bits[random.Random(self._step).randrange(len(bits))] ^= torch.tensor(1 << int(bit)).int()

    def _before(self, owner: Any, name: str, point: str | Callable[..., str]) -> None:
        original = getattr(owner, name)

        def patched(*args: Any, **kwargs: Any) -> Any:
            self._at(point if isinstance(point, str) else point(*args))
            return original(*args, **kwargs)

        setattr(owner, name, patched)

    def __call__(self, worker: Worker, job: TrainingJob) -> None:
        self._step, self._out = 0, job.out

        def begin(trainer: Engine, *_: Any) -> str:
            self._step, self._trainer = trainer.steps + 1, weakref.ref(trainer)
            return ""

        def in_last_mixer(pipeline: Pipeline, phase: str, block: str) -> str:
            return phase if block == [b.name for b in pipeline._model._blocks if b.mixes_sequence][-1] else ""

        self._before(Engine, "forward_backward", begin)
        self._before(Pipeline, "_mark", in_last_mixer)
        self._before(Gradients, "finish", "gradient sync")
        self._before(StateReplica, "take_gradients", "second copy")
        self._before(StateReplica, "fill", "copying")
        self._before(loop, "_by_cause", "commit")  # Past the commit point, and before the report of it.
        self._before(torch.optim.AdamW, "step", "optimizer")
        self._before(save, "save_file", "save")
        self._before(save, "_snapshot", "snapshot")
        self._before(Engine, "evaluate", "evaluation")
        self._before(loop, "as_batch", "data")
        self._before(saving, "save_model", "export")
        self._before(dist, "new_group", "connecting")
        self._before(dist, "split_group", "connecting")
        self._before(elastic, "move", lambda _, source, *__: "transfer" if source.ndim > 1 else "")
        loop.work(worker, job)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A line that is still being written is left out."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
