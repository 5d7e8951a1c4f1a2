"""Tells the supervisor of a worker's error, and of what kind of fault it is."""

from trainer.data.checked import DataChanged
from trainer.errors import InputError, NotFinite, RunError
from trainer.workers.messages import Failed, FaultKind
from trainer.workers.process import is_out_of_memory, log_error
from trainer.workers.worker import Worker

FAULTS: dict[type, FaultKind] = {NotFinite: "diverged", DataChanged: "stop", InputError: "fatal", RunError: "fatal"}


def report_fault(worker: Worker, error: Exception) -> None:
    if worker.fenced:  # From then on, errors are only the broken collectives'.
        return
    kind: FaultKind = next((kind for known, kind in FAULTS.items() if isinstance(error, known)), "crash")
    worker.send(Failed("oom" if is_out_of_memory(error) else kind, log_error(f"worker {worker.number}", error)))
