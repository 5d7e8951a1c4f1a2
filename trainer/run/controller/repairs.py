"""How `autotune rejoin` asks a running job to start its lost workers again: by a file for each in its folder."""

from pathlib import Path

from trainer.errors import InputError
from trainer.files import is_claimed
from trainer.run.records.ledger import FILE, load_account


def rejoin_request(folder: Path, worker: int) -> Path:
    return folder / f".rejoin-{worker}"


def ask_to_rejoin(folder: Path, workers: list[int] | None) -> list[int]:
    """Asks the run in `folder` to start these missing workers again, or all of them. Returns those."""
    if not (is_claimed(folder) and (folder / FILE).exists()):
        raise InputError(f"No training is running in {folder}. To resume a run, give its `autotune train` again.")
    missing = load_account(folder).missing_workers
    if unknown := sorted(set(workers or ()) - set(missing)):
        raise InputError(f"Worker {unknown[0]} is not missing. The missing workers are {missing or 'none'}.")
    for worker in workers or missing:
        rejoin_request(folder, worker).touch()
    return workers or missing
