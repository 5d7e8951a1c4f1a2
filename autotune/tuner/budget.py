"""What still fits before the deadline of --budget, by how long the trials so far have taken."""

import math
import time
from statistics import median

from autotune.job import Job
from autotune.strategy import Strategy
from autotune.tuner.evidence import Evidence
from autotune.tuner.trial import trial_steps
from trainer.verify.cases import LONGEST

SLACK = 1.15
# The check against one process makes this many starts, updates of the whole model, and passes over its own batch.
CHECK_STARTS, CHECK_UPDATES, CHECK_PASSES = 4, 60, 4
FIRST_COMPILE_S = 120


class Budget:
    def __init__(self, deadline: float, job: Job, element_s: float) -> None:
        """`deadline` is on time.monotonic()'s clock, and `element_s` is the optimizer's time for one element."""
        self._deadline, self._job, self._element_s = deadline, job, element_s

    def turn_deadline(self, known: Evidence, plan: Strategy) -> float | None:
        """Returns when the plan's turn must have ended to leave time for the rest, or None if it would not have."""
        if self._deadline == math.inf or not (leader := known.leader()):
            return math.inf  # A search must give a plan.
        job, new = self._job, plan not in known.trials
        turn_s = self._turn_s(known, plan, known.expected_s(plan), new)
        leader_s = known.posterior.time_s(leader)
        # A new plan is tried only if there is time after it to confirm the winner.
        rest_s = new * max(self._turn_s(known, leader, leader_s, False), turn_s * self._compiles(plan))
        token_s = leader_s * job.world_size / (job.rows * job.row_length)
        rest_s += (
            CHECK_STARTS * (known.trials[leader].start_s or 0)
            + CHECK_UPDATES * self._element_s * job.source.shape.elements
            + CHECK_PASSES * token_s * (2 * job.world_size + 1) * min(job.seq_len, LONGEST)
            + (turn_s if plan.step.compile else 0)  # The check compiles again.
        )
        end = self._deadline - SLACK * rest_s
        return end if time.monotonic() + SLACK * turn_s <= end else None

    def _compiles(self, plan: Strategy) -> bool:
        """Says whether it compiles where the usual plans do not."""
        return bool(plan.step.compile) and not self._job.fused

    def _turn_s(self, known: Evidence, plan: Strategy, step_time_s: float, first: bool) -> float:
        """A turn takes its steps, and what the trials that compiled alike took beside theirs."""
        alike = (known.trials[each] for each in known.able if self._compiles(each) == self._compiles(plan))
        extras_s = [(t.wall_s or 0) - trial_steps(self._job, t.timed_s or 1, True) * (t.timed_s or 0) for t in alike]
        extra_s = max(median(extras_s), 0) if extras_s else FIRST_COMPILE_S * self._compiles(plan)
        return extra_s + trial_steps(self._job, step_time_s, first) * step_time_s
