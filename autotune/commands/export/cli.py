from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.commands.options import Families, PlanFile, PlanModel, Storage, Trust, register
from trainer.plan import load_plan


class TargetName(StrEnum):
    megatron = "megatron"
    nemo = "nemo"
    torchtitan = "torchtitan"


def export(
    plan: PlanFile,
    to: Annotated[TargetName, Option(help="The other trainer.")],
    model: PlanModel = None,
    out: Annotated[Path | None, Option(help="The file to write. Default: standard output.")] = None,
    storage: Storage = None,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Write the best plan that another trainer can express, and say what that gives up."""
    loaded = load_plan(plan)
    from autotune.commands.export.command import export

    register(families)
    export(loaded, to.value, model, out, storage, trust_remote_code)
