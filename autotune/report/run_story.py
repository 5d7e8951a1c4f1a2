"""How a training run ended, what befell it, and what that cost, in words."""

from collections import Counter
from collections.abc import Iterator

from autotune.report.run_log import RunLog
from trainer.run.ledger import Cause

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
MOST_DECISIONS = 6


def run_story(log: RunLog) -> Iterator[tuple[str, str]]:
    """Each sentence with its weight: "verdict", "strong", "warning" or "fact"."""
    ending, step = log.account and log.account.ending, int(log.metrics["step"].iloc[-1]) if len(log.metrics) else 0
    if log.running:
        yield f"The run is at step {step:,}{f' of {ending.steps:,}' if ending else ''}, and still running.", "verdict"
    elif ending:
        yield ENDINGS[ending.how].format(step=f"{step:,}", steps=f"{ending.steps:,}"), "verdict"
        if ending.message:
            yield ending.message, "fact" if ending.how == "stopped" else "warning"
    else:
        yield f"The run got to step {step:,}. Its files do not say how it ended.", "verdict"

    counts, seconds = Counter(event["event"] for event in log.events), log.account.seconds if log.account else {}
    befell = [f"{words} {_times(counts[kind])}" for kind, words in TROUBLES.items() if counts[kind]]
    causes: list[Cause] = [*COSTS, "straggler_waits"] if counts["slow_rank"] or counts["slow_link"] else [*COSTS]
    costs = {cause.replace("_", " "): seconds[cause] for cause in causes if seconds.get(cause, 0) >= 0.005}
    words = [f"It {_listed(befell)}."] if befell else []
    if costs:
        parts = [f"{_seconds(cost_s)} of {cause}" for cause, cost_s in costs.items()]
        total = f"{_seconds(sum(costs.values()))}: " if len(parts) > 1 else ""
        words.append(f"{'That' if befell else 'Being cut short'} cost {total}{_listed(parts)}.")
    if words or not (ending and ending.how != "finished" and not log.running):
        yield " ".join(words) or "No fault befell it.", "strong"
    decisions = [event for event in log.events if event["event"] in ("tuning", "tuned")]
    for event in decisions[-MOST_DECISIONS:]:
        yield f"After step {event.get('step')}: {event['message']}", "fact"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def _seconds(seconds: float) -> str:
    return f"{seconds:,.{2 if seconds < 10 else 0}f} s"


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
