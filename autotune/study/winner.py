"""Whether a plan is still the one that its search measured. One that was edited by hand keeps that one's figures."""

from collections.abc import Sequence
from typing import Any

from autotune.strategy import BlockStrategy, Strategy
from autotune.study.record import TrialRecord
from profiles.format import Profile
from trainer.plan import Plan
from trainer.step_size import StepSize


def stored_size(job: dict[str, Any]) -> StepSize:
    return StepSize(job["global_batch"], job["seq_len"], job.get("batch_tokens"))


def winning_trial(
    plan: Plan, job: dict[str, Any], trials: Sequence[TrialRecord], profile: Profile | None
) -> TrialRecord | None:
    """Returns the trial that the plan names, if the plan is still that trial's. `job` is the study's."""
    numbers, passed_over = range(len(trials)), plan.goodput and plan.goodput.passed_over
    if not plan.measured or plan.measured.trial not in numbers or (passed_over and passed_over.trial not in numbers):
        return None
    trial = trials[plan.measured.trial or 0]
    tried, blocks = trial.strategy, {}
    # A stage that is smaller, or that spans hosts, may take smaller groups than its trial names.
    uneven = len({len(s.ranks) for s in plan.stages or ()}) > 1 or (plan.stages and profile and profile.hardware.hosts)
    for name, entry in plan.blocks.items():
        degree, options = entry.degree or max(map(len, entry.listed_groups or [[0]])), plan.options_of(entry)
        if uneven and (named := tried.blocks.get(name)) and named.tp > degree:
            degree, options = named.tp, options._replace(split=named.options.split) if degree == 1 else options
        blocks[name] = BlockStrategy(degree, options)
    step = plan.step_options
    if step.compile is None:  # A plan for GPUs that leaves it open may be from before they compiled by default.
        step = step._replace(compile=tried.step.compile and job.get("precision") == "bf16")
    firsts = [stage.ranks[0] for stage in plan.stages or ()]
    owners = tuple(map(sorted(set(firsts)).index, firsts)) if len(set(firsts)) < len(firsts) else ()
    same = (
        Strategy(blocks, step, tuple(stage.layers for stage in plan.stages or ()), owners) == tried
        and (plan.world_size, plan.size) == (job["nproc"], stored_size(job))
        and (not profile or bool(plan.shares) == bool(profile.speeds))
    )
    return trial if same else None
