"""Tells the user how a run starts, how it goes and how it has ended."""

import math
from collections.abc import Callable
from typing import Any

from autotune.report.display import Display
from autotune.report.run_story import CAUSE_MEANINGS
from trainer.models.balancing import balancing_words
from trainer.models.kernels import slow_kernel_words
from trainer.run.config.prepare import TrainingJob
from trainer.run.records.journal import Listener
from trainer.run.records.ledger import Account
from trainer.units import counted, format_span

WARNINGS = ("lost", "hang", "error", "slow_rank", "slow_link", "save_failed", "trial_failed", "corruption", "unchecked")


def announce(job: TrainingJob, display: Display, ranks: int, spares: int, device_type: str, rate_words: str) -> None:
    source, settings = job.source, job.settings
    start = job.resumed or ("its pretrained weights" if source.folder else "random weights")
    data = " and ".join(settings.data) or "random tokens (no --data)"
    display.say(
        f"{'Resuming' if job.resumed else 'Training'} {source.name} from {start}, on "
        f"{data}, {job.plan.size and job.plan.size.words}."
    )
    standing_by = f" and {counted(spares, 'spare')}" if settings.spares else ""
    display.say(f"It has {counted(ranks, 'rank')}{standing_by}. {rate_words}")
    for words in filter(None, [source.shape.tier_words, balancing_words(source.config, source.shape), job.data_words]):
        display.say(words)
    if slow := slow_kernel_words(source.model_class, device_type):
        display.warn(slow)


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
    return f"Saved the {job.result.name} to {job.result}, and each step's figures to {job.out / 'metrics.jsonl'}."


def listener(job: TrainingJob, display: Display, advance: Callable[[float], None]) -> Listener:
    steps = job.settings.steps

    def listen(kind: str, value: Any) -> None:
        if kind == "warning":
            display.warn(value)
        elif kind == "event" and value["event"] != "checkpoint":
            (display.warn if value["event"] in WARNINGS else display.say)(value["message"])
        elif kind == "stopping":
            display.say("Saving a checkpoint, then stopping. Ctrl-C now stops at once, and saves nothing.")
        elif kind == "account":
            display.say(_account_words(value))
        elif kind == "step":
            advance((step := value["step"]) / steps)
            held_out = f"  held-out loss {value['eval_loss']:.4f}" if "eval_loss" in value else ""
            if held_out or step in (job.first_step + 1, steps) or step % min(math.ceil(steps / 20), 100) == 0:
                display.say(
                    f"  step {step:<6} loss {value['loss']:.4f}  {value['tokens_per_s']:,.0f} tokens/s{held_out}"
                )

    return listen


def _account_words(account: Account) -> str:
    lines = [f"Goodput {account.goodput:.1%} of {format_span(account.wall_s)}, over all starts of this run:"]
    for cause, seconds in account.seconds.items():
        if seconds >= 0.05 or cause == "productive":
            lines.append(f"  {cause.replace('_', ' '):<18} {format_span(seconds):>11} {seconds / account.wall_s:6.1%}")
            lines[-1] += f"  ({CAUSE_MEANINGS[cause]})" if cause == "lost_capacity" else ""
    return "\n".join([*lines, f"Exposed communication is {account.exposed_communication:.1%} of a step."])
