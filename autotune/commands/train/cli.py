import time
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from autotune.commands.options import (
    ChatTemplate,
    Data,
    DataCache,
    EvalFraction,
    Families,
    IfOverlong,
    IfUnusable,
    LoraAlpha,
    LoraRank,
    LoraTargets,
    PlanModel,
    RowFormat,
    Seed,
    SeparateDocuments,
    TextColumn,
    TokenDtype,
    Tokenizer,
    Trust,
    register,
)
from autotune.commands.train.config import read_config
from trainer.errors import InputError
from trainer.plan import load_plan
from trainer.run.config.settings import DEFAULT_RATES, Settings
from trainer.units import parse_bytes, parse_seconds
from trainer.workers.launched import launched

RATES_HELP = ", ".join(f"{rate:g} for {kind}" for kind, rate in DEFAULT_RATES.items())


def train(
    context: typer.Context,
    plan: Annotated[Path | None, Option(help="The plan file. Default: tune on the run's own steps.")] = None,
    tune: Annotated[bool, Option(help="With no --plan. --no-tune keeps the whole model on each rank.")] = True,
    steps: Annotated[int | None, Option(min=1, help="The step to end at.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="The epoch to end with, in place of --steps.")] = None,
    config: Annotated[
        Path | None, Option(callback=read_config, is_eager=True, help="A YAML file of these options. Flags win.")
    ] = None,
    model: PlanModel = None,
    data: Data = None,
    data_format: RowFormat = None,
    data_cache: DataCache = None,
    separate_documents: SeparateDocuments = False,
    text_column: TextColumn = Settings.text_column,
    tokenizer: Tokenizer = None,
    chat_template: ChatTemplate = None,
    token_dtype: TokenDtype = None,
    overlong: IfOverlong = None,
    unusable: IfUnusable = None,
    lr: Annotated[float | None, Option(help=f"AdamW's learning rate. Default: {RATES_HELP}.")] = None,
    warmup_steps: Annotated[int, Option(min=0, help="Steps over which the rate rises from 0.")] = 0,
    decay_steps: Annotated[int | None, Option(min=1, help="The step at which a cosine decay ends.")] = None,
    min_lr: Annotated[float | None, Option(help="The rate after the decay. Default: a tenth of --lr.")] = None,
    weight_decay: Annotated[float, Option(help="Of the matrices, and not of norms and biases.")] = 0.0,
    max_grad_norm: Annotated[float, Option(help="Clip the gradient to this norm. 0 turns that off.")] = 1.0,
    eval_data: Annotated[list[str] | None, Option(help="Held-out data, in any format of --data.")] = None,
    eval_fraction: EvalFraction = None,
    eval_every: Annotated[int | None, Option(min=1, help="Steps between evaluations. Default: 100.")] = None,
    eval_batches: Annotated[int, Option(min=1, help="The most batches in an evaluation.")] = 20,
    checkpoint_every: Annotated[int | None, Option(min=1, help="In steps. Default: every 10 minutes.")] = None,
    keep_checkpoints: Annotated[int, Option(min=1, help="How many of the newest to keep.")] = 3,
    tensorboard: Annotated[bool, Option(help="Write the metrics for TensorBoard too.")] = False,
    wandb: Annotated[bool, Option(help="Send the metrics to Weights & Biases too.")] = False,
    hang_timeout: Annotated[
        str | None,
        Option(help="The run has hung when no step ends for this long. Default: 10 steps, and at least 60s."),
    ] = None,
    rejoin_after: Annotated[
        str | None, Option(help="Start a lost worker again after this long, such as 5m. Default: on `autotune rejoin`.")
    ] = None,
    rebalance: Annotated[bool, Option(help="Move work off a slow rank, and change the plan for a slow link.")] = True,
    spares: Annotated[int, Option(min=0, help="Workers that stand by, besides the ranks, to replace lost ones.")] = 0,
    compare_every: Annotated[
        int, Option(min=0, help="Steps between comparisons of the state's copies, for flipped bits. 0 turns them off.")
    ] = 50,
    audit_every: Annotated[
        int | None, Option(min=1, help="Make every so many steps twice, on other ranks, and compare. Default: none.")
    ] = None,
    memory_limit: Annotated[
        str | None,
        Option(help="For each rank, in trials and after a loss. Default: the plan's, or most of it."),
    ] = None,
    profile: Annotated[
        Path | None, Option(help="To tune by, or to replan after a loss. Default: the profile.json beside the plan.")
    ] = None,
    seq_len: Annotated[int | None, Option(help="Default: the plan's, or as for `run`.")] = None,
    global_batch: Annotated[int | None, Option(help="Default: the plan's, or as for `run`.")] = None,
    nproc: Annotated[
        int | None, Option(help="Ranks. A plan must be for this many. Default: the plan's, or as for `run`.")
    ] = None,
    seed: Seed = 0,
    random_tokens: Annotated[
        bool, Option("--random-tokens", help="Train pretrained weights with no --data, for timing. It ruins them.")
    ] = False,
    out: Annotated[Path | None, Option(help="The run's folder. Default: runs/train-MODEL.")] = None,
    unset: Annotated[
        list[str] | None, Option(metavar="NAME", help="An option not to take over from the checkpoint, or 'all'.")
    ] = None,
    lora_rank: LoraRank = None,
    lora_alpha: LoraAlpha = None,
    lora_targets: LoraTargets = None,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Train, under a plan or tuning as it goes, and save the model. The same command again resumes, under any plan.

    A run that resumes keeps each of its settings that the command does not give.
    """
    options = dict(locals()) | {"data": tuple(data or ()), "eval_data": tuple(eval_data or ())}
    options["hang_timeout_s"] = parse_seconds(hang_timeout, "--hang-timeout")
    options["rejoin_after_s"] = parse_seconds(rejoin_after, "--rejoin-after")
    options["memory_limit_bytes"] = parse_bytes(memory_limit, "--memory-limit")
    given = {
        field.name: options[field.name]
        for field in fields(Settings)
        if (source := context.get_parameter_source(field.name.removesuffix("_s").removesuffix("_bytes")))
        and source.name != "DEFAULT"
    }
    _keep_one_of_each_pair(context, given)
    if plan and given.get("tune"):
        raise InputError("--plan means that plan and no other, so it cannot go with --tune. Leave out one of the two.")
    with launched(out or Path("runs")) as cluster:
        started = time.monotonic()
        loaded = None
        if plan:
            loaded = load_plan(plan).completed(world_size=nproc, seq_len=seq_len, global_batch=global_batch)
        from autotune.commands.train import command
        from autotune.commands.train.request import TrainRequest

        register(families)
        request = TrainRequest(loaded, given, unset or [], out, trust_remote_code, started, cluster, nproc)
        if stopped_by := command.train(request):
            raise typer.Exit(128 + stopped_by)


def _keep_one_of_each_pair(context: typer.Context, given: dict[str, Any]) -> None:
    """A flag also wins over its alternative in the file of options."""
    for pair in (("steps", "epochs"), ("eval_data", "eval_fraction")):
        in_file = [name for name in pair if getattr(context.get_parameter_source(name), "name", "") == "DEFAULT_MAP"]
        if given.keys() >= set(pair) and len(in_file) == 1:
            del given[in_file[0]]
    if len(given.keys() & {"steps", "epochs"}) != 1:
        raise InputError("Say where the run ends, with one of --steps and --epochs.")


def rejoin(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out folder of a running `autotune train`.")],
    worker: Annotated[list[int] | None, Option(help="A lost worker, by its first rank. Default: all.")] = None,
) -> None:
    """Start a run's lost workers again, once their devices are repaired. They join at a step's end."""
    from trainer.run.controller.repairs import ask_to_rejoin

    asked = ask_to_rejoin(folder, worker)
    print(f"Asked the run to start the workers {asked} again." if asked else "Every worker is running or starting.")
