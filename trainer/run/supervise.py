"""The supervisor of a training run: starts the ranks, passes on what they report, and asks them to stop."""

import json
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from trainer.errors import RunError
from trainer.files import write_text
from trainer.run.loop import train_rank
from trainer.run.prepare import TrainingJob
from trainer.workers.launcher import Launcher

Listener = Callable[[str, Any], None]  # Told of each "step" with its metrics, each "warning", and of "stopping".


def supervise(job: TrainingJob, launcher: Launcher, device_type: str, listen: Listener) -> tuple[int, int]:
    """Returns the last step, and the signal that ended the run early, or 0."""
    pids: list[int] = []
    asked: list[int] = []
    board: list[Any] = []  # TensorBoard's writer, while it works.

    def list_workers(started: list[int]) -> None:
        pids[:] = started
        workers = [{"rank": rank, "pid": pid, "host": socket.gethostname()} for rank, pid in enumerate(pids)]
        with suppress(OSError):  # A full disk must not hide the message about it.
            write_text(job.out / "workers.json", json.dumps(workers) + "\n")

    def close_board() -> None:
        with suppress(OSError):
            for writer in board:
                writer.close()

    def ask_to_stop(number: int, frame: object) -> None:
        if asked and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.append(number)
        with suppress(ProcessLookupError):
            os.kill(pids[0], signal.SIGTERM)  # Its vote reaches the others with the step's loss.

    def on_report(report: tuple[str, Any]) -> None:
        kind, value = report
        if kind == "ready":  # Until now there was nothing to save, and a signal ended the run at once.
            hang_up = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # Unless under nohup.
            for number in (signal.SIGINT, signal.SIGTERM, *hang_up):
                stack.callback(signal.signal, number, signal.signal(number, ask_to_stop))
            return
        if kind == "step" and board:
            try:
                for name in value.keys() - {"step"}:
                    board[0].add_scalar(name, value[name], value["step"])
            except OSError as error:
                board.clear()
                listen("warning", f"TensorBoard gets no more metrics: {error.strerror}. The training goes on.")
        listen(kind, value)
        if asked:
            listen("stopping", None)

    with ExitStack() as stack:
        if job.settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            board.append(SummaryWriter(job.out / "tensorboard", purge_step=job.first_step + 1))
            stack.callback(close_board)
        stack.callback(list_workers, [])
        last, problem = launcher.run(
            train_rank,
            job,
            world_size=job.plan.world_size,
            device_type=device_type,
            log=job.out / "logs" / "train.log",
            on_start=list_workers,
            on_report=on_report,
        )[0]
    if problem:
        raise RunError(problem)
    return last, 0 if last == job.settings.steps else next(iter(asked), signal.SIGTERM)
