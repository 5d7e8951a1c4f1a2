from enum import StrEnum
from typing import Annotated

from typer import Option

from autotune.commands.options import Folder, Storage


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


def trials(
    folder: Folder,
    form: Annotated[Format, Option("--format", help="CSV and JSON list only finished trials.")] = Format.table,
    storage: Storage = None,
) -> None:
    """Print the trial history."""
    from autotune.commands.trials.command import render_trials

    print(render_trials(folder, form, storage))
