from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.commands.options import Storage


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out folder of a search or of a training run.")],
    out: Annotated[Path | None, Option(help="The file to write. Default: report.html in DIR.")] = None,
    storage: Storage = None,
) -> None:
    """Write a page of what a search or a training run found. It is one file, and needs no network."""
    from autotune.report.write import report

    print(f"Wrote {report(folder, out, storage)}")
