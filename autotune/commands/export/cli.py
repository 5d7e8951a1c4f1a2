from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.commands.options import MODEL_HELP, Families, Storage, Trust, register
from trainer.errors import InputError
from trainer.plan import load_plan


class TargetName(StrEnum):
    megatron = "megatron"
    nemo = "nemo"
    torchtitan = "torchtitan"
    hf = "hf"


class WeightType(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def export(
    to: Annotated[TargetName, Option(help="Another trainer for --plan, or 'hf' for --checkpoint.")],
    plan: Annotated[Path | None, Option(help="The plan file.")] = None,
    checkpoint: Annotated[Path | None, Option(help="A checkpoint, or a run's folder for its newest.")] = None,
    model: Annotated[str | None, Option(help=f"{MODEL_HELP} Default: the plan's, or the checkpoint's.")] = None,
    dtype: Annotated[WeightType | None, Option(help="Of a checkpoint's weights. Default: float32.")] = None,
    out: Annotated[
        Path | None, Option(help="The folder for a model. For a plan, the file. Default: standard output.")
    ] = None,
    storage: Storage = None,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Write a checkpoint as a transformers model, or the best plan that another trainer can express."""
    if to == TargetName.hf:
        if plan or not (checkpoint and out):
            raise InputError("--to hf takes --checkpoint and --out, and no --plan.")
        from autotune.export.checkpoint import export_checkpoint

        register(families)
        export_checkpoint(checkpoint, model, (dtype or WeightType.float32).value, out, trust_remote_code)
        return
    if checkpoint or dtype or not plan:
        raise InputError(f"--to {to.value} takes --plan. --checkpoint and --dtype go with --to hf.")
    loaded = load_plan(plan)
    from autotune.commands.export.command import export

    register(families)
    export(loaded, to.value, model, out, storage, trust_remote_code)
