"""The check that every host of a cluster sees the files that its ranks need."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from trainer.errors import InputError
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker


def require_shared(supervisor: Supervisor, read: Iterable[Path | None], written: Path | None) -> None:
    """Requires what is `read` at the same path on each host, and `written` to be one folder that they share."""
    if not supervisor.cluster or len(supervisor.cluster.hosts) == 1:
        return
    placements, paths = supervisor.cluster.placements, {path: path for path in read if path}
    with ExitStack() as stack:
        if written:
            proof = stack.enter_context(tempfile.NamedTemporaryFile(dir=written, prefix="."))
            paths[written] = written / Path(proof.name).name
        log = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "ranks.log"
        found = supervisor.call(_unseen, paths, world_size=len(placements), device_type="cpu", log=log, silence_s=600)
    for rank, unseen in enumerate(found):
        if unseen:
            raise InputError(
                f"{unseen[0].absolute()} must be on storage that all hosts share, but rank {rank} on "
                f"{placements[rank].hostname} does not see {'the same folder' if unseen[0] == written else 'it'} there."
            )


def _unseen(worker: Worker, paths: dict[Path, Path]) -> list[Path]:
    return [path for path, proof in paths.items() if not os.access(proof, os.R_OK)]
