from pathlib import Path

from autotune.commands.options import FOLDER, STORAGE
from trainer.run.config.declare import declare


def report(
    folder: Path = FOLDER,
    out: Path | None = declare(None, "The page to write.", "DIR/report.html"),
    storage: str | None = STORAGE,
) -> None:
    """Write a self-contained page about a search or a run."""
    from autotune.report.write import report

    print(f"Wrote {report(folder, out, storage)}")
