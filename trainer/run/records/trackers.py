"""Copies each step's metrics to TensorBoard and to Weights & Biases. Their failures never end a run."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from trainer.errors import one_line
from trainer.files import write_text
from trainer.run.config.prepare import TrainingJob


class TensorBoard:
    def __init__(self, job: TrainingJob, step: int) -> None:
        self._folder = job.out / "tensorboard"
        self._open(step)

    def _open(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(self._folder, purge_step=step + 1)

    def add(self, line: dict[str, Any]) -> None:
        for name in line.keys() - {"step"}:
            self._writer.add_scalar(name, line[name], line["step"])

    def go_back(self, step: int) -> None:
        self.close()
        self._open(step)

    def close(self) -> None:
        self._writer.close()


class Wandb:
    """Every start of a run adds to one run there. The client's own variables name the project, and hold the key."""

    def __init__(self, job: TrainingJob, _: int) -> None:
        import wandb

        if not (stored := job.out / "wandb-id").exists():
            write_text(stored, secrets.token_hex(8))
        config = job.identity["settings"] | {"model": job.source.name, "world_size": job.plan.world_size}
        settings = wandb.Settings(console="off")
        self._run = wandb.init(dir=job.out, id=stored.read_text(), resume="allow", config=config, settings=settings)
        self._run.define_metric("*", step_metric="step")  # Its own step cannot go back to a checkpoint's.

    def add(self, line: dict[str, Any]) -> None:
        self._run.log(line)

    def go_back(self, step: int) -> None:
        """Repeated steps are logged again."""

    def close(self) -> None:
        self._run.finish()


class Trackers:
    def __init__(self, job: TrainingJob, step: int, warn: Callable[[str], None]) -> None:
        self._warn, self._working = warn, dict[str, TensorBoard | Wandb]()
        kinds = ("TensorBoard", TensorBoard, job.settings.tensorboard), ("Weights & Biases", Wandb, job.settings.wandb)
        for name, kind, wanted in kinds:
            if wanted:
                with self._dropping(name):
                    self._working[name] = kind(job, step)

    @contextmanager
    def _dropping(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each client has errors of its own.
            self._working.pop(name, None)
            cause = getattr(error, "strerror", None) or one_line(error).rstrip(".")
            self._warn(f"{name} gets no more metrics: {cause}. The training goes on.")

    def call(self, method: Literal["add", "go_back"], argument: Any) -> None:
        """Calls that method of each tracker that still works."""
        for name, tracker in list(self._working.items()):
            with self._dropping(name):
                getattr(tracker, method)(argument)

    def close(self) -> None:
        for tracker in self._working.values():
            with suppress(Exception):
                tracker.close()
