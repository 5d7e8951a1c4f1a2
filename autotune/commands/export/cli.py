from pathlib import Path
from typing import Literal

from autotune.commands.early import require_named
from autotune.commands.options import PLAN, STORAGE, TRUST, register
from trainer.errors import InputError
from trainer.plan import load_plan
from trainer.run.config.declare import declare, options_of
from trainer.run.config.settings import Settings


def export(
    to: Literal["megatron", "nemo", "torchtitan", "hf", "adapter"] = declare(
        None, "hf and adapter take --checkpoint, the others --plan."
    ),
    plan: Path | None = PLAN,
    checkpoint: Path | None = declare(None, "A checkpoint, or a run's folder for its newest."),
    dtype: Literal["float32", "bfloat16", "float16"] | None = declare(None, "The weights' type.", "float32"),
    out: Path | None = declare(None, "A new folder for a model, or the plan's file.", "standard output, for a plan"),
    settings: Settings = options_of(Settings, "model", "families"),
    storage: str | None = STORAGE,
    trust_remote_code: bool = TRUST,
) -> None:
    """Write a checkpoint as a model or an adapter, or the best plan that another trainer can express."""
    if to in ("hf", "adapter"):
        if plan or not (checkpoint and out):
            raise InputError(f"--to {to} takes --checkpoint and --out, and no --plan.")
        if not checkpoint.is_dir():
            raise InputError(f"{checkpoint}: No such folder. Give a checkpoint, or a run's folder.")
        from autotune.export.checkpoint import export_checkpoint

        register(settings.families)
        export_checkpoint(checkpoint, settings.model, dtype or "float32", out, trust_remote_code, to == "adapter")
        return
    if checkpoint or dtype or not plan:
        raise InputError(f"--to {to} takes --plan. --checkpoint and --dtype go with --to hf.")
    loaded = load_plan(plan)
    require_named(vars(settings))
    from autotune.commands.export.command import export

    register(settings.families)
    export(loaded, to, settings.model, out, storage, trust_remote_code)
