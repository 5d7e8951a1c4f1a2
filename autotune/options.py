"""The options that several commands share."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trainer.errors import InputError

MODEL_HELP = "A Hub id, a model folder, a config file (random weights) or 'demo'."
Model = Annotated[str, Option(help=MODEL_HELP)]
Nproc = Annotated[int | None, Option(help="Ranks. Default: the visible GPUs, else 2 on the CPU.")]
SeqLen = Annotated[int | None, Option(help="Tokens in a sequence. Default: 1024 on GPUs, 128 on the CPU.")]
GlobalBatch = Annotated[int | None, Option(help="Sequences in an optimizer step. Default: 4 a GPU, or 1 a CPU rank.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Decides random weights, data order and the sampler.")]
Families = Annotated[Path | None, Option(help="A Python file that calls trainer.register_family.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the code that comes with the model.")]
PlanFile = Annotated[Path, Option(help="The plan file.")]
PlanModel = Annotated[str | None, Option(help=f"{MODEL_HELP} Default: the plan's.")]
Folder = Annotated[Path, Argument(metavar="DIR", help="The --out folder of a search.")]
Storage = Annotated[
    str | None, Option(help="An Optuna database URL for the study. Default: the one that the folder has.")
]
# A second value overrides most options, as wrapper scripts expect. For these, it may be meant as an addition.
SINGLE = ("--data", "--eval-data", "--text-column", "--families", "--start-from", "--links", "--trace")


def refuse_repeats(arguments: Sequence[str]) -> None:
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for option in SINGLE:
        values = list(dict.fromkeys(value for word, value in pairwise(words) if word == option))
        if len(values) > 1:
            raise InputError(f"{option} is given more than once, as {' and '.join(values)}. It takes one value.")


def register(families: Path | None) -> None:
    if families is not None:
        from trainer.models.source import import_families

        import_families(families)
