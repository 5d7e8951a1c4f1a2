"""The command line. Each command imports its work when it runs, so that --help is quick and needs no torch."""

import io
import os
import signal
import sys
import time
import warnings
from dataclasses import fields
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from autotune.options import (
    MODEL_HELP,
    Families,
    Folder,
    GlobalBatch,
    Model,
    Nproc,
    PlanFile,
    PlanModel,
    Seed,
    SeqLen,
    Storage,
    Trust,
    refuse_repeats,
    register,
)
from autotune.scale import cli as scale
from trainer.errors import InputError, RunError
from trainer.plan import load_plan
from trainer.run.settings import Settings
from trainer.units import parse_bytes, parse_seconds
from trainer.workers.cluster import launched

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

EXIT_S = 2.0
DATA_HELP = "Text (.txt, .jsonl, .csv, .tsv, .parquet) or token ids (.npy, .bin)."


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


class Target(StrEnum):
    megatron = "megatron"
    nemo = "nemo"
    torchtitan = "torchtitan"


class TokenType(StrEnum):
    uint16 = "uint16"
    uint32 = "uint32"
    int64 = "int64"


def _show_version(asked: bool) -> None:
    if asked:
        print(version("tp-autotune"))
        raise typer.Exit


@app.callback()
def about(_: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False) -> None:
    """Finds the fastest tensor-parallel degree for each block of an LLM by real trials, and trains with it."""


@app.command()
@launched()
def run(
    model: Model,
    nproc: Nproc = None,
    seq_len: SeqLen = None,
    global_batch: GlobalBatch = None,
    trials: Annotated[int, Option(help="The most plans to try, counting those of earlier runs in --out.")] = 12,
    budget: Annotated[str | None, Option(help="Time within which to be done, such as 10m.")] = None,
    memory_limit: Annotated[
        str | None, Option(help="For each rank, such as 20GiB. Default: most of its memory.")
    ] = None,
    profile: Annotated[Path | None, Option(help="A profile to reuse.")] = None,
    seed: Seed = 0,
    out: Annotated[Path | None, Option(help="The search's folder. Default: runs/tune-MODEL.")] = None,
    trial_timeout: Annotated[str | None, Option(help="A trial has hung when no step ends for this long.")] = None,
    compile: Annotated[bool | None, Option(help="Try the best plans with torch.compile too. Default: on GPUs.")] = None,
    mtbf: Annotated[
        str | None, Option(help="The job's mean time between failures, such as 6h. Plans are then ranked by goodput.")
    ] = None,
    storage: Storage = None,
    start_from: Annotated[Path | None, Option(help="A plan to try first, with the runners-up that it lists.")] = None,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Profile, search and confirm, and write the best-measured plan. The same command again resumes."""
    started = time.monotonic()
    from autotune.tuner import tune

    # The imports have taken some of it, and the exit will.
    left_s = None if budget is None else parse_seconds(budget, "--budget") - (time.monotonic() - started) - EXIT_S
    tune(
        model,
        nproc=nproc,
        seq_len=seq_len,
        global_batch=global_batch,
        trials=trials,
        budget=None if left_s is None else max(left_s, 0.001),
        memory_limit=memory_limit,
        profile=profile,
        seed=seed,
        out=out,
        trial_timeout=trial_timeout,
        families=families,
        trust_remote_code=trust_remote_code,
        compile=compile,
        mtbf=mtbf,
        storage=storage,
        start_from=start_from,
    )


@app.command()
@launched()
def train(
    context: typer.Context,
    plan: PlanFile,
    steps: Annotated[int, Option(min=1, help="The step to end at.")],
    model: PlanModel = None,
    data: Annotated[Path | None, Option(help=f"{DATA_HELP} Default: random tokens.")] = None,
    text_column: Annotated[str, Option(help="The column that holds the documents.")] = "text",
    tokenizer: Annotated[str | None, Option(help="A Hub id or a folder. Default: the model's.")] = None,
    token_dtype: Annotated[TokenType | None, Option(help="The type of the ids in a .bin file.")] = None,
    lr: Annotated[float, Option(help="AdamW's learning rate.")] = 1e-4,
    warmup_steps: Annotated[int, Option(min=0, help="Steps over which the rate rises from 0.")] = 0,
    decay_steps: Annotated[int | None, Option(min=1, help="The step at which a cosine decay ends.")] = None,
    min_lr: Annotated[float | None, Option(help="The rate after the decay. Default: a tenth of --lr.")] = None,
    weight_decay: Annotated[float, Option(help="Of the matrices, and not of norms and biases.")] = 0.0,
    max_grad_norm: Annotated[float, Option(help="Clip the gradient to this norm. 0 turns that off.")] = 1.0,
    eval_data: Annotated[Path | None, Option(help="Held-out data, in any format of --data.")] = None,
    eval_every: Annotated[int | None, Option(min=1, help="Steps between evaluations. Default: 100.")] = None,
    eval_batches: Annotated[int, Option(min=1, help="The most batches in an evaluation.")] = 20,
    checkpoint_every: Annotated[int | None, Option(min=1, help="In steps. Default: every 10 minutes.")] = None,
    keep_checkpoints: Annotated[int, Option(min=1, help="How many of the newest to keep.")] = 3,
    tensorboard: Annotated[bool, Option(help="Write the metrics for TensorBoard too.")] = False,
    hang_timeout: Annotated[
        str | None,
        Option(help="The run has hung when no step ends for this long. Default: 10 steps, and at least 60s."),
    ] = None,
    rejoin_after: Annotated[
        str | None, Option(help="Start a lost worker again after this long, such as 5m. Default: on `autotune rejoin`.")
    ] = None,
    rebalance: Annotated[bool, Option(help="Move tokens off a slow rank, and change the plan for a slow link.")] = True,
    memory_limit: Annotated[
        str | None, Option(help="For each rank, when ranks are lost. Default: the plan's, or most of its memory.")
    ] = None,
    profile: Annotated[
        Path | None, Option(help="To choose a plan when ranks are lost. Default: the profile.json beside the plan.")
    ] = None,
    seq_len: Annotated[int | None, Option(help="For a plan that leaves it out.")] = None,
    global_batch: Annotated[int | None, Option(help="For a plan that leaves it out.")] = None,
    nproc: Annotated[int | None, Option(help="Refuse a plan that is not for this many ranks.")] = None,
    seed: Seed = 0,
    out: Annotated[Path | None, Option(help="The run's folder. Default: runs/train-MODEL.")] = None,
    unset: Annotated[
        list[str] | None, Option(metavar="NAME", help="An option not to take over from the checkpoint, or 'all'.")
    ] = None,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Train under a plan, and save the model. The same command again resumes, under any plan.

    A run that resumes keeps each of its settings that the command does not give.
    """
    options, started = locals(), time.monotonic()
    options["hang_timeout_s"] = None if hang_timeout is None else parse_seconds(hang_timeout, "--hang-timeout")
    options["rejoin_after_s"] = None if rejoin_after is None else parse_seconds(rejoin_after, "--rejoin-after")
    options["memory_limit_bytes"] = None if memory_limit is None else parse_bytes(memory_limit, "--memory-limit")
    given = {
        field.name: options[field.name]
        for field in fields(Settings)
        if (source := context.get_parameter_source(field.name.removesuffix("_s").removesuffix("_bytes")))
        and source.name != "DEFAULT"
    }
    loaded = load_plan(plan)._completed(world_size=nproc, seq_len=seq_len, global_batch=global_batch)
    from autotune import training

    register(families)
    request = training.Run(loaded, given, unset or [], out, trust_remote_code, started)
    if stopped_by := training.train(request):
        raise typer.Exit(128 + stopped_by)


@app.command()
def rejoin(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out folder of a running `autotune train`.")],
    worker: Annotated[list[int] | None, Option(help="A lost worker, by its first rank. Default: all.")] = None,
) -> None:
    """Start a run's lost workers again, once their devices are repaired. They join at a step's end."""
    from trainer.run.roster import ask_to_rejoin

    asked = ask_to_rejoin(folder, worker)
    print(f"Asked the run to start the workers {asked} again." if asked else "Every worker is running or starting.")


@app.command()
@launched()
def verify(
    plan: PlanFile,
    model: PlanModel = None,
    memory_limit: Annotated[
        str | None, Option(help="For each rank. Past it, fewer layers are checked at once.")
    ] = None,
    seed: Seed = 0,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Compare the loss, every gradient and the update under a plan with one process's."""
    loaded = load_plan(plan)
    from autotune import verification

    register(families)
    verification.verify(loaded, model, memory_limit=memory_limit, seed=seed, trust_remote_code=trust_remote_code)


@app.command()
def profile(
    out: Annotated[Path, Option(help="The file to write.")],
    logs: Annotated[list[Path] | None, Argument(metavar="[LOG]...", help="For --from-nccl-tests.")] = None,
    model: Annotated[str | None, Option(help=MODEL_HELP)] = None,
    nproc: Nproc = None,
    seq_len: SeqLen = None,
    global_batch: GlobalBatch = None,
    from_nccl_tests: Annotated[bool, Option("--from-nccl-tests", help="Read the logs, and measure nothing.")] = False,
    op: Annotated[
        list[str] | None, Option(help="The collective of logs that name none: once, or once for each.")
    ] = None,
    skip_failed: Annotated[
        bool, Option("--skip-failed", help="Keep the whole tests of logs that have others.")
    ] = False,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Measure the blocks, the collectives and the devices. Or read collectives from the logs of nccl-tests."""
    reading = from_nccl_tests or logs or op or skip_failed
    if reading and from_nccl_tests and logs and not (model or nproc or seq_len or global_batch):
        from autotune.scale.logs import import_logs

        return import_logs(logs, op or (), skip_failed, out)
    if reading or model is None:
        raise InputError("Give --model and its options, or --from-nccl-tests with at least one log, and not both.")
    with launched():
        from autotune import profiling

        register(families)
        profiling.profile(model, nproc, seq_len, global_batch, out, trust_remote_code)


@app.command()
def trials(folder: Folder, form: Annotated[Format, Option("--format")] = Format.table, storage: Storage = None) -> None:
    """Print the trial history."""
    from autotune.history import render_trials

    print(render_trials(folder, form, storage))


@app.command()
def dashboard(
    folder: Folder,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    host: Annotated[str, Option(help="The address to listen on. The dashboard has no password.")] = "127.0.0.1",
    storage: Storage = None,
) -> None:
    """Show the trial history in a browser, live."""
    from autotune.dashboard import open_dashboard

    with open_dashboard(folder, port, storage, host) as server:
        print(
            f"The dashboard is at {server.url} (Ctrl-C ends it).",
            flush=True,
        )
        server.serve_forever()


@app.command()
def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out folder of a search or of a training run.")],
    out: Annotated[Path | None, Option(help="The file to write. Default: report.html in DIR.")] = None,
    storage: Storage = None,
) -> None:
    """Write a page of what a search or a training run found. It is one file, and needs no network."""
    from autotune.report.write import report

    print(f"Wrote {report(folder, out, storage)}")


@app.command()
def export(
    plan: PlanFile,
    to: Annotated[Target, Option(help="The other trainer.")],
    model: PlanModel = None,
    out: Annotated[Path | None, Option(help="The file to write. Default: standard output.")] = None,
    storage: Storage = None,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Write the best plan that another trainer can express, and say what that gives up."""
    loaded = load_plan(plan)
    from autotune.export.command import export

    register(families)
    export(loaded, to.value, model, out, storage, trust_remote_code)


for command in (scale.plan, scale.predict, scale.goodput):
    app.command()(command)


class Terminated(KeyboardInterrupt):
    """SIGTERM stops a command as Ctrl-C does."""

    exit_code = 128 + signal.SIGTERM


def main() -> None:
    # What transformers has to say about a model that we refuse is already in our one message.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # An ASCII terminal has no ×, and a file's name need not be Unicode.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    terminated = Terminated()

    def terminate(*_: object) -> None:
        raise terminated

    signal.signal(signal.SIGTERM, terminate)
    try:
        refuse_repeats(sys.argv[1:])
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            app(prog_name="autotune")
    except (SystemExit, Terminated):  # typer exits with 130 for any KeyboardInterrupt.
        if terminated.__traceback__:
            sys.exit(terminated.exit_code)
        raise
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
