"""Builds the command line, and turns a command's end into an exit status. Each command is in commands/."""

import gc
import io
import os
import signal
import sys
import warnings
from importlib.metadata import version
from typing import Annotated

import typer
from typer import Option

from autotune.commands.dashboard.cli import dashboard
from autotune.commands.export.cli import export
from autotune.commands.goodput.cli import goodput
from autotune.commands.options import for_typer, options_in, refuse_repeats
from autotune.commands.plan.cli import plan
from autotune.commands.predict.cli import predict
from autotune.commands.profile.cli import profile
from autotune.commands.report.cli import report
from autotune.commands.run.cli import run
from autotune.commands.train.cli import rejoin, train
from autotune.commands.trials.cli import trials
from autotune.commands.verify.cli import verify
from trainer.errors import InputError, RunError

COMMANDS = run, train, rejoin, verify, profile, trials, dashboard, report, export, plan, predict, goodput
app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(version("tp-autotune"))
        raise typer.Exit


@app.callback()
def about(_: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False) -> None:
    """Finds the fastest tensor-parallel degree for each block of an LLM by real trials, and trains with it."""


for command in COMMANDS:
    app.command()(for_typer(command))


class Terminated(KeyboardInterrupt):
    """SIGTERM stops a command as Ctrl-C does."""

    exit_code = 128 + signal.SIGTERM


def tune_collector() -> None:
    """At its default the collector takes a fifth of the imports' and the planner's time, and finds little."""
    gc.set_threshold(50_000)


def main() -> None:
    tune_collector()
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
        refuse_repeats(sys.argv[1:], (each for command in COMMANDS for each in options_in(command)))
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
