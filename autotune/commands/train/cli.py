import os
import time
from pathlib import Path

import typer

from autotune.commands.early import require_named
from autotune.commands.options import FOLDER, TRUST, Given, register, source
from trainer.errors import InputError
from trainer.plan import load_plan
from trainer.run.config.declare import declare, options_of
from trainer.run.config.settings import Settings, default_folder
from trainer.run.config.stored_settings import unset_names
from trainer.step_size import StepSize
from trainer.workers.launched import launched


def _read_config(context: typer.Context, path: Path | None) -> None:
    if path:
        from autotune.commands.train.config import read_config  # --help has no need of yaml.

        read_config(context, path)


def train(
    context: typer.Context,
    config: Path | None = declare(None, "A YAML file of these options. Flags win.", eager=_read_config, once=True),
    out: Path | None = declare(None, "The run's folder.", "runs/train-MODEL"),
    given: Given = options_of(Settings),
    unset: tuple[str, ...] = declare((), "A stored setting to reset on resuming, or 'all'.", "none", metavar="NAME"),
    new_mix: bool = declare(False, "Let a resumed run move to other --data, and keep its optimizer.", on_only=True),
    dry_run: bool = declare(
        False, "Check and print what the run would do. Only the token cache is written.", on_only=True
    ),
    trust_remote_code: bool = TRUST,
) -> None:
    """Train, and save the model. The same command again resumes, under any plan, and keeps settings that it omits."""
    for pair in (
        ("steps", "epochs"),
        ("eval_data", "eval_fraction"),
        ("global_batch", "batch_tokens"),
        ("warmup_steps", "warmup_ratio"),
    ):
        # A flag also beats its alternative in a file.
        in_file = [name for name in pair if source(context, name) == "DEFAULT_MAP"]
        if given.keys() >= set(pair) and len(in_file) == 1:
            del given[in_file[0]]
    if len(given.keys() & {"steps", "epochs"}) != 1:
        raise InputError("Say where the run ends, with one of --steps and --epochs.")
    if "plan" in given and given.get("tune"):
        raise InputError("--plan means that plan and no other, so it cannot go with --tune. Leave out one of the two.")
    with launched(out or Path("runs")) as cluster:
        started, nproc, plan = time.monotonic(), given.get("nproc"), None
        if "plan" in given:
            size = {name: given.get(name) for name in StepSize._fields}
            plan = load_plan(given["plan"]).completed(world_size=nproc, **size)
        unset_names(unset, given)
        model = given.get("model") or (plan and plan.model)
        folder = out or (default_folder(model) if model else Path("runs"))
        # With only an adapter to name the model, any run there may be this one.
        begun = any(map(os.path.lexists, (folder / "checkpoints", *folder.glob("train-*/checkpoints"))))
        require_named(given, begun)
        if not begun:
            Settings(**given)
        from autotune.training import start

        register(given.get("families"))
        request = start.TrainRequest(
            plan, given, unset, out, trust_remote_code, started, cluster, nproc, new_mix, dry_run
        )
        if stopped_by := start.train(request):
            raise typer.Exit(128 + stopped_by)


def rejoin(
    folder: Path = FOLDER, worker: tuple[int, ...] = declare((), "A lost worker, by its first rank.", "all")
) -> None:
    """Restart the lost workers of a running `train`. They join at a step's end."""
    from trainer.run.controller.repairs import ask_to_rejoin

    asked = ask_to_rejoin(folder, list(worker) or None)
    print(f"Asked the run to start the workers {asked} again." if asked else "Every worker is running or starting.")
