"""How a training run ended, what befell it, and what that cost, in words."""

from collections import Counter
from collections.abc import Container, Iterator

import pandas as pd

from autotune.report.palette import BLUE, BROWN, GREEN, GREY, INK, ORANGE, PURPLE, RED, SKY, TEAL, YELLOW
from autotune.report.run_log import RunLog
from trainer.run.records.ledger import Cause
from trainer.units import counted

ENDINGS = {
    "finished": "The run finished, at step {step}.",
    "stopped": "The run was stopped after step {step} of {steps}.",
    "diverged": "The run diverged after step {step} of {steps}.",
    "failed": "The run failed after step {step} of {steps}.",
    "running": "The run was killed after step {step} of {steps}. It resumes from its last checkpoint.",
}
TROUBLES = {
    "lost": "lost a rank",
    "hang": "hung",
    "error": "had an error in a rank",
    "corruption": "found silent corruption",
    "went_back": "went back to a checkpoint",
    "waiting": "waited for a repair",
    "save_failed": "failed to save",
    "slow_rank": "found a slow rank",
    "slow_link": "found a slow link",
}
COSTS: tuple[Cause, ...] = ("recovery", "repeated_work", "lost_capacity")
CAUSES: dict[Cause, tuple[str, str]] = {  # Each has its colour in the figures, and its meaning.
    "productive": (GREEN, "the time of the steps that were kept"),
    "start_up": (GREY, "the time from each start to its first step"),
    "tuning": (BROWN, "the time spent on profiling, on checking and switching plans, and on steps under slower plans"),
    "data_waits": (INK, "the time spent waiting for batches"),
    "checkpoint_stalls": (BLUE, "the time for which saving held up the steps"),
    "evaluation": (SKY, "the time spent on the held-out loss"),
    "checks": (TEAL, "the time spent looking for silent corruption"),
    "straggler_waits": (YELLOW, "the time spent waiting for a slow rank or link"),
    "lost_capacity": (ORANGE, "the missing ranks' share of the time that the run went on without them"),
    "recovery": (RED, "the time spent noticing a fault, regrouping the ranks and waiting for a repair"),
    "repeated_work": (PURPLE, "the time of steps that were cut short, or were undone by going back to a checkpoint"),
}
CAUSE_MEANINGS = {cause: meaning for cause, (_, meaning) in CAUSES.items()}
MOST_DECISIONS, MOST_FAULTS = 6, 4


def run_story(log: RunLog) -> Iterator[tuple[str, str]]:
    """Yields each sentence with its weight: "verdict", "strong", "warning", "fact" or "quiet"."""
    ending, step = log.account and log.account.ending, int(log.metrics["step"].iloc[-1]) if len(log.metrics) else 0
    if log.running:
        yield f"The run is at step {step:,}{f' of {ending.steps:,}' if ending else ''}, and still running.", "verdict"
    elif ending:
        yield ENDINGS[ending.how].format(step=f"{step:,}", steps=f"{ending.steps:,}"), "verdict"
        if ending.message:
            yield ending.message, "fact" if ending.how == "stopped" else "warning"
    else:
        yield f"The run got to step {step:,}. Its files do not say how it ended.", "verdict"
    if len(log.metrics):
        yield _losses(log), "strong"
    if len(placed := log.metrics.dropna(subset=["documents", "longest_document", "imbalance"])):
        yield _documents(placed), "fact"
    yield from _faults(log)
    yield from ((words, "fact") for words in _latest(log, ("tuning", "tuned"), MOST_DECISIONS))


def _losses(log: RunLog) -> str:
    first, last, held_out = log.metrics.iloc[0], log.metrics.iloc[-1], log.metrics.dropna(subset="eval_loss")
    words = f"Step {last['step']:,.0f}, loss {_loss(last['loss'])}"
    if len(log.metrics) > 1:
        words += f", from {_loss(first['loss'])} at step {first['step']:,.0f}"
    if held_out.empty:
        return f"{words}. No held-out loss {'is' if log.running else 'was'} measured{' yet' if log.running else ''}."
    newest, lowest = held_out.iloc[-1], held_out.iloc[held_out["eval_loss"].argmin()]
    words += f". Held-out loss {_loss(newest['eval_loss'])} at step {newest['step']:,.0f}"
    if lowest["eval_loss"] < newest["eval_loss"]:
        words += f", and {_loss(lowest['eval_loss'])} at its lowest, at step {lowest['step']:,.0f}"
    return f"{words}."


def _documents(placed: pd.DataFrame) -> str:
    usual, most = placed.median(), placed.max()
    return (
        f"The median step has {counted(round(usual['documents']), 'document')}, and its longest has "
        f"{usual['longest_document']:,.0f} tokens. The longest of all had {most['longest_document']:,.0f}. Once they "
        f"are placed, the busiest rank has {max(usual['imbalance'] - 1, 0):.1%} more arithmetic than the mean in the "
        f"median step, and {max(most['imbalance'] - 1, 0):.1%} in the worst."
    )


def _faults(log: RunLog) -> Iterator[tuple[str, str]]:
    ending = log.account and log.account.ending
    counts, seconds = Counter(event["event"] for event in log.events), log.account.seconds if log.account else {}
    befell = [f"{words} {_times(counts[kind])}" for kind, words in TROUBLES.items() if counts[kind]]
    causes: list[Cause] = [*COSTS, "straggler_waits"] if counts["slow_rank"] or counts["slow_link"] else [*COSTS]
    costs = {cause: seconds[cause] for cause in causes if seconds.get(cause, 0) >= 0.005}
    words = [f"It {_listed(befell)}."] if befell else []
    if costs:
        parts = [f"{_seconds(cost_s)} of {cause.replace('_', ' ')}" for cause, cost_s in costs.items()]
        total = f"{_seconds(sum(costs.values()))}: " if len(parts) > 1 else ""
        words.append(f"{'That' if befell else 'Being cut short'} cost {total}{_listed(parts)}.")
    if words or not (ending and ending.how != "finished" and not log.running):
        yield " ".join(words) or ("No fault has befallen it." if log.running else "No fault befell it."), "strong"
    yield from ((words, "warning") for words in _latest(log, TROUBLES, MOST_FAULTS))
    if costs:
        yield " ".join(f"“{c.replace('_', ' ').capitalize()}” is {CAUSE_MEANINGS[c]}." for c in costs), "quiet"


def _latest(log: RunLog, kinds: Container[str], most: int) -> list[str]:
    return [f"After step {e.get('step')}: {e['message']}" for e in log.events if e["event"] in kinds][-most:]


def _loss(loss: float) -> str:
    return f"{loss:.4f}" if abs(loss) < 1e4 else f"{loss:.3g}"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def _seconds(seconds: float) -> str:
    return f"{seconds:,.{2 if seconds < 10 else 0}f} s"


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
