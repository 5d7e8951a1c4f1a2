"""Checks a plan against one process, and reports the errors."""

import os
from collections.abc import Sequence

from autotune.job import inspect_hardware, scratch_log
from autotune.report.display import Display
from profiles.devices import usable_memory_bytes
from trainer.layout.resolving import resolve
from trainer.limits import MemoryLimits, parse_limits
from trainer.plan import Plan, load_plan
from trainer.run.config.prepare import model_for
from trainer.verify.cases import plan_cases
from trainer.verify.check import check
from trainer.workers.cluster import Cluster
from trainer.workers.devices import local_world
from trainer.workers.shared import require_shared
from trainer.workers.supervisor import Supervisor


def verify(
    plan: Plan | str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    *,
    memory_limit: str | int | Sequence[str | int] | None = None,
    seed: int = 0,
    trust_remote_code: bool = False,
    quiet: bool = False,
    _cluster: Cluster | None = None,  # The command line gives this under torchrun or srun.
) -> float:
    """Does what `autotune verify` does. Returns the largest relative error, or raises RunError with what differs."""
    plan = plan if isinstance(plan, Plan) else load_plan(plan)
    asked = parse_limits(memory_limit, "--memory-limit")
    limit_bytes = asked and MemoryLimits.of(asked, [plan.world_size]).least
    display = Display(quiet)
    _, device_type = local_world(plan.world_size, _cluster, f"{plan.origin}: world_size")
    with Supervisor(_cluster) as supervisor:
        source = model_for(plan, None if model is None else os.fspath(model), trust_remote_code)
        require_shared(supervisor, source.paths, None)
        supervisor.preload = [source.module, check.__module__]
        usable = usable_memory_bytes(inspect_hardware(supervisor, plan.world_size, device_type))
        cases = plan_cases(plan, resolve(plan, source.shape), min(limit_bytes or usable, usable), usable)
        with scratch_log("The check could not run") as log, display.bar("Verifying") as advance:
            result = check(supervisor, source, cases, device_type, seed, log, advance)

    def mark(*found: float) -> str:
        return "  WRONG" if max(found) > result.tolerance else ""

    errors, steps = result.errors, 3 if source.shape.table.found and source.shape.packs else 2
    display.report(source.shape.tier_words)
    width = max(map(len, errors.gradients))
    display.report(f"{'Relative error of':<{width}}  gradient   update")
    for name, gradient in errors.gradients.items():
        update = errors.updates[name]
        display.report(f"{name:<{width}}  {gradient:8.1e} {update:8.1e}{mark(gradient, update)}")
    for name, error in errors.totals.items():
        display.report(f"{name:<{width}}  {error:8.1e}{mark(error)}")
    result.require_passed()
    display.report(
        f"\nThe plan trains the same model as one process: the largest error is {result.largest_error:.1e}, and the "
        f"tolerance {result.tolerance:.1e}.\n"
        f"Checked on {result.scope}, for {steps} steps of 2 micro-batches, in fp32 with dropout off."
    )
    return result.largest_error
