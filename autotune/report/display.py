"""What a search shows in the terminal. Progress goes to standard error, and the result to standard output."""

import os
import re
import shlex
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from autotune.report.confirmation import Confirmation
from autotune.strategy import Strategy, option_words
from autotune.study.record import TrialRecord
from trainer.plan import Goodput, Outlook, Plan
from trainer.units import format_bytes, format_seconds, format_span

COLOURS = ("bright_black", "cyan", "green", "yellow", "magenta", "red")
LETTERS = {
    "ep": ("e", "expert parallel (ep), by gather and scatter"),
    "ep_all_to_all": ("a", "expert parallel (ep), by all-to-all"),
    "cp": ("c", "context parallel (cp)"),
}
MARKS = {False: "", True: "*", "light": "~"}  # They mark how a block is recomputed.
YOUR_DATA = "YOUR_DATA"


class _Console(Console):
    """Output that cannot be written, because its reader has gone or its disk is full, must not end a run."""

    def on_broken_pipe(self) -> None:
        self.quiet = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        with suppress(OSError):
            super().print(*args, **kwargs)


class Display:
    def __init__(self, quiet: bool = False) -> None:
        # Markup is off, so that a model's name or an error is shown as it is.
        self._out, self._err = (
            _Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
            for stderr in (False, True)
        )

    def say(self, message: str) -> None:
        self._err.print(message)

    def report(self, message: str) -> None:
        self._out.print(message)

    def warn(self, message: str) -> None:
        _Console(stderr=True, soft_wrap=True).print(Text(f"warning: {message}", "yellow"))

    @contextmanager
    def progress(self, title: str, done: float = 0) -> Iterator[Callable[[float, str], None]]:
        """Yields a function that takes the fraction done and words to show. A log file gets the title alone."""
        if hidden := not self._err.is_terminal:
            self.say(f"{title}...")
        columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        # Drawing takes processor time from the ranks that are being timed, so it is rare.
        with Progress(TextColumn(title), *columns, console=self._err, disable=hidden, refresh_per_second=1) as progress:
            progress.update(task := progress.add_task("", total=1), completed=done)
            yield lambda fraction, words: progress.update(task, completed=fraction, description=words)

    @contextmanager
    def bar(self, title: str) -> Iterator[Callable[[float], None]]:
        """This is for work that is all done when it returns."""
        with self.progress(title) as show:
            yield lambda fraction: show(fraction, "")
            show(1, "")

    def busy(self, title: str) -> Progress:
        """Shows on a terminal how long some work has taken, whose end is not known."""
        columns = SpinnerColumn(), TextColumn(title), TimeElapsedColumn()
        progress = Progress(*columns, console=self._err, disable=not self._err.is_terminal, transient=True)
        progress.add_task(title)
        return progress

    def trial(self, trial: TrialRecord) -> None:
        outcome = format_seconds(trial.step_time_s) if trial.step_time_s else trial.state
        reason = f"\n      {trial.reason}" if trial.reason else ""
        self.say(f"  trial {trial.number:<3} {outcome:>9}  {trial.strategy.words}{reason}")

    def picture(self, strategy: Strategy) -> None:
        self._out.print("Ranks that share each block:\n")
        for line in plan_picture(strategy, self._out.width):
            self._out.print(line)
        if strategy.stages:
            self._out.print(f"  in pipeline {strategy.stage_words}")
        if others := strategy.other_words:
            self._out.print(f"  with {' and '.join(others)}")
        if strategy.step.compile:
            self._out.print("  with torch.compile")

    def result(
        self, plan: Plan, trials: Sequence[TrialRecord], folder: Path, flags: Sequence[str], data: str | None
    ) -> None:
        assert plan.measured and plan.measured.trial is not None
        winner, confirmation = trials[plan.measured.trial], Confirmation(trials, plan)
        self._out.print()
        self.picture(winner.strategy)
        self._out.print()
        for sentence, weight in result_words(plan, trials, confirmation):
            self._out.print(sentence, style={"verdict": "bold", "warning": "yellow"}.get(weight))
        if data:
            self._out.print(f"Every plan was timed on the same batches of {data}.")
        for trial in (winner, None if confirmation.baseline_won else confirmation.rival):
            if trial and trial.breakdown_s:
                title = "its trial" if trial is winner else f"the best {confirmation.baseline}'s trial, {trial.number}"
                self._out.print(f"\nWhere a step's time went in {title}, in ms (traffic counts while a rank waits):\n")
                self._out.print(textwrap.indent(breakdown_table(trial.breakdown_s), "  "))
        needed, optional = f"{YOUR_DATA} is a file of text or token ids", "add --data FILE.txt for your own text"
        hint = needed if _pretrained(plan) else optional
        self._out.print(f"\nTrain with it{'' if data else f' ({hint})'}:\n  {train_command(plan, folder, flags)}")
        self._out.print(f"See the trials:\n  {shlex.join(['autotune', 'dashboard', str(folder)])}")


def as_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, but not after an apostrophe.

    Where its separator is the semicolon or the tab, each of those starts a cell too, as does a line break.
    """
    return re.sub(r"(^|[;\t\r\n])(?=[ \"]*[=+\-@])", r"\1'", value) if isinstance(value, str) else value


def _pretrained(plan: Plan) -> bool:
    model = plan.model or "demo"
    return model != "demo" and not (model.endswith(".json") or os.path.isfile(model))


def train_command(plan: Plan, folder: Path, flags: Sequence[str]) -> str:
    """Random tokens would ruin pretrained weights, so for those it does not run until the data is filled in."""
    data = ["--data", YOUR_DATA] if _pretrained(plan) and "--data" not in flags else []
    return shlex.join(["autotune", "train", "--plan", str(folder / "plan.json"), *data, "--steps", "100", *flags])


def result_words(plan: Plan, trials: Sequence[TrialRecord], confirmation: Confirmation) -> Iterator[tuple[str, str]]:
    """Yields what a search found, each sentence with its weight: "verdict", "warning" or "fact"."""
    measured = plan.measured
    assert measured is not None
    passes = f", in {plan.micro_batches} micro-batches" if plan.micro_batches > 1 else ""
    speed = f"{format_seconds(measured.step_time_s)} a step{passes}, {measured.tokens_per_s or 0:,.0f} tokens/s"
    yield f"{speed}, {format_bytes(measured.peak_memory_bytes or 0)} a rank at the peak.", "fact"
    if plan.shares:
        yield f"The ranks' shares of the tokens are {' : '.join(f'{s:g}' for s in plan.shares)}.", "fact"
    if plan.widths:
        yield "Inside a group, their heads, channels and experts go by the same shares.", "fact"
    if not plan.goodput or not (plan.goodput.passed_over and plan.goodput.chosen.survives):
        yield verdict_words(plan, trials[measured.trial or 0], confirmation), "verdict"
    if plan.goodput:
        yield goodput_words(plan, plan.goodput, trials, confirmation), "verdict"
    for trial in (trial for trial in trials if trial.unconfirmed):
        yield f"Trial {trial.number} ({trial.strategy.words}) {trial.reason}", "warning"
    ran = {trial.strategy for trial in trials if trial.timed_s}
    for trial in (t for t in trials if t.standard and t.state == "failed" and t.strategy not in ran and not t.uniform):
        recipe = trial.strategy.recipe_words
        yield f"The standard recipe of trial {trial.number} ({recipe}) was not timed, and may be faster.", "warning"
    if measured.energy_per_token_j:
        yield f"The GPUs used {measured.energy_per_token_j * 1000:.3g} mJ a token.", "fact"
    if measured.throttled:
        yield f"Their clocks were held down by: {', '.join(measured.throttled)}.", "warning"
    if degrees := measured.unmeasured_uniform_tp:
        remedy = "Run again to retry what failed, or with more --trials or --budget."
        yield f"Uniform tp {' and '.join(map(str, degrees))} was not measured, and may be faster. {remedy}", "warning"
    if plan.verified:
        yield f"Its gradients and updates match one process's to {plan.verified.largest_error:.1e}.", "fact"


def _named(trial: TrialRecord, confirmation: Confirmation) -> str:
    return f"trial {trial.number} at {format_seconds(confirmation.times_s[trial.number])} ({trial.strategy.words})"


def verdict_words(plan: Plan, winner: TrialRecord, confirmation: Confirmation) -> str:
    """Names the best standard recipe, and the gain over it."""
    base, other, rival = confirmation.baseline, confirmation.other, confirmation.rival
    if plan.world_size == 1:
        return "One rank has no degrees to choose, so the search chose recomputation, accumulation and compilation."
    if not confirmation.baseline_s:
        return f"No {base} was timed, so there is none to compare with."
    won, wins = confirmation.baseline_won, f"The best {base} wins: {winner.strategy.recipe_words}."
    if not ((speedup := confirmation.speedup) and (interval := confirmation.interval) and rival):
        alone = f"{wins} No {other} completed a trial, so there is none to compare with."
        return alone if won else f"It was not compared with a {base}."
    low, high = interval
    found = comparison_words(low, speedup, high)
    narrower = "" if low > 1 or high < 1 or winner.timed_steps else " A larger --budget buys a narrower one."
    if won:
        return f"{wins}\nAgainst it, the best {other}, {_named(rival, confirmation)}, is {found}.{narrower}"
    likelier = "\nIt is taken as the likelier to be faster." if low <= 1 else ""
    recipe = f"The best {base} has {rival.strategy.recipe_words}."
    return f"{recipe}\nAgainst that, {_named(rival, confirmation)}, the winner is {found}.{narrower}{likelier}"


def comparison_words(low: float, speedup: float, high: float) -> str:
    meaning = "a proven gain" if low > 1 else "a proven loss" if high < 1 else "no difference found"
    return f"{speedup:.2f}× as fast: {meaning}, with a 95% interval of {low:.2f} to {high:.2f}"


def goodput_words(plan: Plan, goodput: Goodput, trials: Sequence[TrialRecord], confirmation: Confirmation) -> str:
    def recovers(outlook: Outlook) -> str:
        how = "from its state replica" if outlook.survives else "from a checkpoint"
        return f"recovers {how} in {format_seconds(outlook.recovery_s)}"

    chosen, other = goodput.chosen, goodput.passed_over
    lines = [
        f"With a failure every {format_span(goodput.mtbf_s)}, {chosen.expected_tokens_per_s:,.0f} useful tokens/s are "
        f"predicted.\nIt {recovers(chosen)}, and saves every {format_span(chosen.checkpoint_interval_s)}, with a "
        f"stall of {format_seconds(chosen.checkpoint_stall_s)}."
    ]
    if other:
        beaten = _named(trials[other.trial], confirmation)
        lines.append(f"That beats {other.expected_tokens_per_s:,.0f} for {beaten}, which {recovers(other)}.")
    elif not chosen.survives and plan.world_size > 1:
        lines.append("No plan ran that has a replica of its state and fits on one rank fewer.")
    for fallback in plan.fallbacks or ():
        if fallback.world_size < plan.world_size and fallback.measured:
            step = format_seconds(fallback.measured.step_time_s)
            lines.append(f"With one rank lost, its fallback takes {step} a step.")
    return "\n".join(lines)


def breakdown_table(breakdown_s: Mapping[str, Mapping[str, float]]) -> str:
    table = 1000 * pd.DataFrame(breakdown_s).T.rename(columns=lambda cause: cause.replace("_", " "))
    table["all"] = table.sum(axis="columns")
    table.loc["all"] = table.sum()
    return table.to_string(float_format="{:.1f}".format, col_space=9)


def plan_picture(strategy: Strategy, width: int) -> list[Text]:
    layers, kinds, used = strategy.layers, strategy.by_kind(), set(strategy.having("recompute").values())
    letters = {split: letter for split, (letter, _) in LETTERS.items() if split in strategy.having("split").values()}
    cell = max(len(str(layers - 1)), len(str(max(strategy.tp.values()))) + bool(used) + bool(letters)) + 1
    per_line = max((width - 8) // cell, 1)

    def row(kind: str, shown: range = range(1)) -> Text:
        line = Text(f"  {kind:<6}")
        for block in map(kinds[kind].get, shown):
            label = f"{MARKS[block.options.recompute]}{letters.get(block.options.split, '')}{block.tp}" if block else ""
            line.append(label.rjust(cell), block and COLOURS[min((block.tp - 1).bit_length(), len(COLOURS) - 1)])
        return line

    lines = [row("embed")]
    for start in range(0, layers, per_line):
        shown = range(start, min(start + per_line, layers))
        lines.append(Text("  layer " + "".join(str(index).rjust(cell) for index in shown), "dim"))
        lines += [row(kind, shown) for kind in kinds if kind not in ("embed", "head")]
    legend = [" ".join(LETTERS[split]) for split in letters]
    legend += [f"{MARKS[how]} {option_words('recompute', how)}" for how in (True, "light") if how in used]
    return [*lines, row("head"), *(Text(f"  {words}") for words in legend)]
