"""Whether a plan is still the one that its search measured. One that was edited by hand keeps that one's figures."""

from collections.abc import Sequence
from typing import Any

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
    trial, blocks = trials[plan.measured.trial or 0], plan.blocks
    degrees = {name: block.tp or max(map(len, block.groups or [[0]])) for name, block in blocks.items()}
    # A stage that is smaller, or that spans hosts, may take smaller groups than its trial names.
    uneven = len({len(s.ranks) for s in plan.stages or ()}) > 1 or (plan.stages and profile and profile.hardware.hosts)
    # A plan for GPUs that leaves it open may be from before they compiled by default.
    compiles = [trial.compile] if trial.compile and job.get("precision") != "bf16" else [trial.compile, None]
    same = (
        degrees.keys() == trial.tp.keys()
        and all(degree <= trial.tp[name] if uneven else degree == trial.tp[name] for name, degree in degrees.items())
        and [stage.layers for stage in plan.stages or ()] == trial.stages
        and {name: block.recompute for name, block in blocks.items() if block.recompute}
        == dict.fromkeys(trial.recompute, True) | dict.fromkeys(trial.light, "light")
        and {name: zero for name, b in blocks.items() if (zero := plan.zero if b.zero is None else b.zero)}
        == trial.zero
        and plan.micro_batches == trial.micro_batches
        and plan.compile in compiles
        and (plan.world_size, plan.seq_len, plan.global_batch) == (job["nproc"], job["seq_len"], job["global_batch"])
        and (not profile or bool(plan.shares) == bool(profile.speeds))
    )
    return trial if same else None
