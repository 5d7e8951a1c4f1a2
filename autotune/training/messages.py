"""Tells the user how a run starts, how it goes and how it has ended."""

import math
import shlex
import time
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from autotune.report.display import Display
from autotune.report.run_story import CAUSE_MEANINGS
from trainer.models.balancing import balancing_words
from trainer.models.kernels import slow_kernel_words
from trainer.run.config.identity import MEASURED_SINCE, measures_of
from trainer.run.config.prepare import TrainingJob
from trainer.run.config.settings import DPO_BETA
from trainer.run.records.journal import Listener
from trainer.run.records.ledger import Account
from trainer.run.records.metrics import read_lines
from trainer.run.worker.evaluation import stored_best
from trainer.units import counted, format_span

WARNINGS = ("lost", "hang", "error", "slow_rank", "slow_link", "save_failed", "trial_failed", "corruption", "unchecked")
RECENT_STEPS = 100  # The time left goes by so many, with their saves and evaluations.


def announce(job: TrainingJob, display: Display, ranks: int, spares: int, device_type: str, rate_words: str) -> None:
    source, settings = job.source, job.settings
    start = job.resumed or ("its pretrained weights" if source.folder else "random weights")
    start = f"{start} and {settings.adapter}" if source.adapter and not job.resumed else start
    data = " and ".join(settings.data) or "random tokens (no --data)"
    display.say(
        f"{'Resuming' if job.resumed else 'Training'} {source.name} from {start}, on "
        f"{data}, {job.plan.size and job.plan.size.words}."
    )
    standing_by = f" and {counted(spares, 'spare')}" if settings.spares else ""
    display.say(f"It has {counted(ranks, 'rank')}{standing_by}. {rate_words} {settings.rates.words}")
    balancing = balancing_words(source.config, source.shape, settings.router_bias_rate)
    for words in filter(None, [_recipe_words(job), source.shape.tier_words, balancing, job.data_words]):
        display.say(words)
    if slow := slow_kernel_words(source.model_class, device_type):
        display.warn(slow)


def _recipe_words(job: TrainingJob) -> str:
    settings, shape, left = job.settings, job.source.shape, job.settings.steps - job.first_step
    optimizer = "Muon and AdamW" if settings.optimizer == "muon" else "AdamW"
    objective = f", by DPO with a beta of {settings.dpo_beta or DPO_BETA:g}" * job.data.pairs
    words = (
        f"It trains {shape.trained_elements:,} of {shape.elements:,} parameters with {optimizer}{objective}, for "
        f"{counted(left, 'step')}{f', to step {settings.steps:,}' * bool(job.first_step)}."
    )
    if shape.quantized:
        words += f" The frozen matrices are in {shape.quantized_as}."
    if ungrown := job.source.ungrown:
        words += f" The vocabulary grows from {ungrown.shape.vocabulary:,} to {shape.vocabulary:,} tokens."
    return words


def complete_words(job: TrainingJob) -> str:
    return f"The run in {job.out} is complete at step {job.first_step}, so no step was made."


def ending_words(job: TrainingJob, last: int, stopped: bool) -> str:
    if stopped and not last:
        return "Stopped with no step saved. The same command starts again."
    if stopped:
        stale = f"\n{job.result} is from an earlier step. `autotune export --to hf` writes this one."
        saved = f"Stopped after step {last}, which is saved in {job.checkpoints}. The same command resumes."
        return saved + stale * job.result.exists()
    if job.first_step == job.settings.steps:
        return f"{complete_words(job)} Its {job.result.name} is now written to {job.result}."
    saved = f"Saved the {job.result.name} to {job.result}, and each step's figures to {job.out / 'metrics.jsonl'}."
    return "\n".join([*_held_out_words(job), saved])


def _held_out_words(job: TrainingJob) -> list[str]:
    """Compares the last held-out losses with those before step 1, or with the earliest of the same sets."""
    lines = [line for line in read_lines(job.out / "metrics.jsonl", []) if any("eval_loss" in key for key in line)]
    found = [
        (line["step"] - bool(prefix), line.get(f"{prefix}eval_loss"), line[f"{prefix}eval_loss_by_set"])
        for line in lines
        for prefix in ("start_", "")
        if line.get(f"{prefix}eval_loss_by_set")
    ]
    if not (found and job.settings.evaluates):
        return []
    (last_step, last, last_by_set), words = found[-1], []
    measures = measures_of(job.data, job.settings)
    since = {name: job.identity[MEASURED_SINCE][measure] for name, measure in measures.items()}

    def earliest(names: Collection[str]) -> list[tuple[int, Any, dict[str, Any]]]:
        start = max(since.get(name, last_step) for name in names)
        return [each for each in found[:-1] if (each[0] > start or not start) and each[2].keys() >= set(names)]

    for step, first, _ in [each for each in earliest(last_by_set) if each[2].keys() == last_by_set.keys()][:1]:
        words.append(f"The held-out loss {_change(first, last, step)}.")
    for name, loss in last_by_set.items() if len(last_by_set) > 1 else ():
        subject = f"  On {name} it" if words[:1] and words[0].startswith("The") else f"On {name} the held-out loss"
        words += [f"{subject} {_change(by_set[name], loss, step)}." for step, _, by_set in earliest([name])[:1]]
    loss, best = stored_best(job)
    if 0 < best < last_step:
        to = "adapter" if job.source.lora else "hf"
        export = shlex.join(["autotune", "export", "--checkpoint", str(job.best), "--to", to, "--out"])
        words.append(f"It was lowest at step {best:,}, with {loss:.4f}. For those weights:\n  {export} FOLDER")
    return words


def _change(first: float | str | None, last: float | str | None, step: int) -> str:
    if not (isinstance(first, float) and isinstance(last, float)):
        return "is not a finite number"
    since = f", since step {step:,}" * bool(step)
    return f"{'fell' if last < first else 'did not fall: it went'} from {first:.4f} to {last:.4f}{since}"


def listener(job: TrainingJob, display: Display, show: Callable[[float, str], None]) -> Listener:
    steps, ended_at = job.settings.steps, deque[float](maxlen=RECENT_STEPS)
    referenced = 0.0

    def on_step(line: dict[str, Any]) -> None:
        step, left = line["step"], ""
        ended_at.append(time.monotonic())
        if step < steps:
            step_s = (ended_at[-1] - ended_at[0]) / (len(ended_at) - 1) if len(ended_at) > 1 else line["step_time_s"]
            left = f"  {format_span(step_s * (steps - step))} left"
        show(step / steps, f"step {step:,}/{steps:,}{left}")
        evaluated = "eval_loss" in line
        if evaluated or step in (job.first_step + 1, steps) or step % min(math.ceil(steps / 20), 100) == 0:
            pairs = f"  margin {line['margin']:.3f}  accuracy {line['accuracy']:.0%}" if "margin" in line else ""
            held_out = f"  {_losses_words(line['eval_loss'], line['eval_loss_by_set'])}" if evaluated else ""
            place, speed = f"{step}/{steps}".ljust(2 * len(str(steps)) + 2), f"{line['tokens_per_s']:,.0f} tokens/s"
            display.say(f"  step {place} loss {line['loss']:.4f}{pairs}  {speed}{held_out}{left}")

    def listen(kind: str, value: Any) -> None:
        nonlocal referenced
        if kind == "warning":
            display.warn(value)
        elif kind == "event" and value["event"] != "checkpoint":
            (display.warn if value["event"] in WARNINGS else display.say)(value["message"])
        elif kind == "stopping":
            display.say("Saving a checkpoint, then stopping. Ctrl-C now stops at once, and saves nothing.")
        elif kind == "account":
            display.say(_account_words(value))
        elif kind == "start_loss":
            display.say(f"  before step 1: {_losses_words(*value)}")
        elif kind == "reference":
            words = f"DPO's reference log-probabilities: {value:.0%}"
            show(job.first_step / steps, words)
            if not referenced or int(4 * value) > int(4 * referenced):
                display.say(f"  {words}")
            referenced = value
        elif kind == "step":
            on_step(value)

    return listen


def _losses_words(loss: float, by_set: dict[str, float]) -> str:
    apart = f" ({', '.join(f'{name} {own:.4f}' for name, own in by_set.items())})" if len(by_set) > 1 else ""
    return f"held-out loss {loss:.4f}{apart}"


def _account_words(account: Account) -> str:
    lines = [f"Goodput {account.goodput:.1%} of {format_span(account.wall_s)}, over all starts of this run:"]
    for cause, seconds in account.seconds.items():
        if seconds >= 0.05 or cause == "productive":
            lines.append(f"  {cause.replace('_', ' '):<18} {format_span(seconds):>11} {seconds / account.wall_s:6.1%}")
            lines[-1] += f"  ({CAUSE_MEANINGS[cause]})" if cause == "lost_capacity" else ""
    return "\n".join([*lines, f"Exposed communication is {account.exposed_communication:.1%} of a step."])
