"""Whether a plan is still the one that its search measured. One that was edited by hand keeps that one's figures."""

from collections.abc import Sequence
from typing import Any

from autotune.strategy import BlockStrategy, Strategy
from autotune.study.record import TrialRecord
from profiles.format import Profile
from trainer.plan import Plan


def winning_trial(
    plan: Plan, job: dict[str, Any], trials: Sequence[TrialRecord], profile: Profile | None
) -> TrialRecord | None:
    """`job` is the study's."""
    passed_over = plan.goodput and plan.goodput.passed_over
    if not plan.measured or plan.measured.trial not in range(len(trials)):
        return None
    if passed_over and passed_over.trial not in range(len(trials)):
        return None
    trial = trials[plan.measured.trial or 0]
    tried, degrees = trial.strategy, {n: b._degree or max(map(len, b._groups or [[0]])) for n, b in plan.blocks.items()}
    # A stage that is smaller, or that spans hosts, may take smaller groups than its trial names.
    if len({len(s.ranks) for s in plan.stages or ()}) > 1 or (plan.stages and profile and profile.hardware.hosts):
        degrees = {name: max(tp, tried.blocks[name].tp) if name in tried.blocks else tp for name, tp in degrees.items()}
    blocks = {name: BlockStrategy(tp, plan._options_of(plan.blocks[name])) for name, tp in degrees.items()}
    step = plan._step_options
    if step.compile is None:  # A plan for GPUs that leaves it open may be from before they compiled by default.
        step = step._replace(compile=tried.step.compile and job.get("precision") == "bf16")
    same = (
        Strategy(blocks, step, tuple(stage.layers for stage in plan.stages or ())) == tried
        and (plan.world_size, plan.seq_len, plan.global_batch) == (job["nproc"], job["seq_len"], job["global_batch"])
        and (not profile or bool(plan.shares) == bool(profile.speeds))
    )
    return trial if same else None
