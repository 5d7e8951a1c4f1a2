"""The useful share of a long run, as predicted from the measured costs of a save and of a failure.

Failures come at random, at a steady rate. The interval and the expected time are Daly's (2006), after Young.
"""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING

from trainer.plan import Outlook

if TYPE_CHECKING:  # It imports torch, which the simulation does without.
    from trainer.run.controller.recovery_trial import RecoveryCosts

WHOLE_JOB = 0.1  # Assumed: the share of failures that take every replica, as a host's does.


def best_interval_s(stall_s: float, mtbf_s: float) -> float:
    if stall_s >= 2 * mtbf_s:
        return mtbf_s
    ratio = stall_s / (2 * mtbf_s)
    return math.sqrt(2 * stall_s * mtbf_s) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - stall_s


def useful_share(interval_s: float, stall_s: float, restart_s: float, mtbf_s: float) -> float:
    """Returns the share of time that makes progress, if each failure sends the run back to its last checkpoint."""
    period = (interval_s + stall_s) / mtbf_s
    return interval_s / mtbf_s * math.exp(-restart_s / mtbf_s - period) / -math.expm1(-period)


def outlook(
    trial: int, survives: bool, step_time_s: float, tokens: float, costs: "RecoveryCosts", mtbf_s: float
) -> Outlook:
    stall_s = costs.checkpoint_stall_s
    write_s = costs.checkpoint_write_s
    back_s = mtbf_s / (WHOLE_JOB if survives else 1)
    interval_s = max(best_interval_s(stall_s, back_s), write_s, step_time_s)
    # A checkpoint counts only once it is written, so each return to one loses that time too.
    share = useful_share(interval_s, stall_s, costs.recovery_s + write_s, back_s)
    if survives:
        share /= 1 + (1 - WHOLE_JOB) * (costs.recovery_s + step_time_s / 2) / mtbf_s
    return Outlook(
        trial=trial,
        survives=survives,
        step_time_s=step_time_s,
        checkpoint_interval_s=interval_s,
        expected_tokens_per_s=share * tokens / step_time_s,
        **asdict(costs),
    )
