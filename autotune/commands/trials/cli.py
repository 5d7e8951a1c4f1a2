from pathlib import Path
from typing import Literal

from autotune.commands.options import FOLDER, STORAGE
from trainer.run.config.declare import declare


def trials(
    folder: Path = FOLDER,
    format: Literal["table", "csv", "json"] = declare("table", "Only the table lists running trials."),
    storage: str | None = STORAGE,
) -> None:
    """Print the trial history."""
    from autotune.commands.trials.command import render_trials

    print(render_trials(folder, format, storage))
