"""Writes the dashboard's notes on a study and its trials, in Markdown."""

import re

from autotune.report.findings import Findings
from autotune.report.plan_map import layer_runs
from autotune.study.record import TrialRecord
from trainer.units import format_bytes, format_seconds


def _verbatim(text: str) -> str:
    """Puts text in a fence that is longer than any inside it. Markdown would fetch the images that a text names."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 3)
    return f"{fence}\n{text}\n{fence}"


def study_note(found: Findings) -> str:
    sentences = [text for text, _ in sorted(found.sentences, key=lambda entry: entry[1] != "verdict")]
    parts = [_verbatim("\n".join([found.job["model"], found.setting, "", *sentences]))]
    return "\n\n".join([*parts, "Train with it:", _verbatim(found.command)] if found.command else parts)


def trial_note(found: Findings, trial: TrialRecord) -> str:
    figures = [trial.state + (", and the winner" if trial is found.winner else ""), *found.time_words(trial)]
    if trial.predicted_step_time_s:
        figures.append(f"predicted {format_seconds(trial.predicted_step_time_s)}")
    if trial.peak_memory_bytes:
        figures.append(f"{format_bytes(trial.peak_memory_bytes)} a rank")
    parts = [
        f"**{trial.words}**: {', '.join(figures)}.",
        "\n".join(f"- {run.name}: {run.words}" for run in layer_runs(trial.strategy)),
    ]
    if trial.reason:
        parts.append(_verbatim(trial.reason))
    if log := found.log_end(trial):
        parts += ["The end of its log:", _verbatim(log)]
    if trial.breakdown_s:
        causes = list(next(iter(trial.breakdown_s.values())))
        rows = [["ms of a step", *(cause.replace("_", " ") for cause in causes)], ["---", *["--:"] * len(causes)]]
        rows += [[kind, *(f"{1000 * laps_s[c]:.1f}" for c in causes)] for kind, laps_s in trial.breakdown_s.items()]
        parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(parts)
