"""What still fits before the deadline of --budget, by how long the trials so far have taken."""

import time
from collections.abc import Sequence
from statistics import median

from autotune.job import Job
from autotune.study.record import TrialRecord
from autotune.tuner.confirm import FEWEST_ROUNDS, finalists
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

    def allows_rounds(self, trials: Sequence[TrialRecord], rounds: int) -> bool:
        return (
            time.monotonic() + SLACK * (rounds * sum(map(self._wall_s, trials)) + self._check_s(trials))
            <= self._deadline
        )

    def trial_deadline(self, history: Sequence[TrialRecord], step_time_s: float, compiled: bool) -> float | None:
        """When a new trial must have ended, to leave time to confirm and check. None if it would not have.

        `compiled` is for a trial that compiles where the usual ones do not.
        """
        if not (chosen := finalists(history)):
            return float("inf")  # A search must give a plan.
        usual = (trial for trial in history if trial.strategy.step.compile == self._job.fused)
        extras_s = [self._wall_s(trial) - self._steps_s(trial.step_time_s) for trial in usual if trial.step_time_s]
        trial_s = max(median(extras_s or [0]), 0) + self._steps_s(step_time_s)
        compiled_s = 0.0  # The confirmation and the check pay it again.
        if compiled:
            trial_s += max((self._wall_s(t) for t in history if t.strategy.step.compile), default=FIRST_COMPILE_S)
            compiled_s = trial_s
        longest_s = max(map(self._wall_s, chosen))
        confirm_s = FEWEST_ROUNDS * (longest_s + max(longest_s, compiled_s))
        end = self._deadline - SLACK * (confirm_s + self._check_s(chosen) + compiled_s)
        return end if time.monotonic() + SLACK * trial_s <= end else None

    def _check_s(self, trials: Sequence[TrialRecord]) -> float:
        job = self._job
        token_s = max(trial.step_time_s or 0 for trial in trials) * job.world_size / (job.global_batch * job.row_length)
        return (
            CHECK_STARTS * max(trial.start_s or 0 for trial in trials)
            + CHECK_UPDATES * self._element_s * job.source.shape.elements
            + CHECK_PASSES * token_s * (2 * job.world_size + 1) * min(job.seq_len, LONGEST)
            + max((self._wall_s(trial) for trial in trials if trial.strategy.step.compile), default=0)
        )

    def _steps_s(self, step_time_s: float) -> float:
        return trial_steps(self._job, step_time_s) * step_time_s

    def _wall_s(self, trial: TrialRecord) -> float:
        return trial.wall_s or (trial.start_s or 0) + self._steps_s(trial.step_time_s or 0)
