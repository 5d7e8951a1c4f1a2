"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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


def register(families: Path | None) -> None:
    if families is not None:
        from trainer.models.source import import_families

        import_families(families)
