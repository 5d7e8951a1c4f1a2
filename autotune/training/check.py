"""Checks a given plan against one process, before the first step."""

from autotune.report.display import Display
from trainer.checkpoint.format import read_index
from trainer.checks.arguments import MEND_TABLE, is_unproved
from trainer.errors import InputError, RunError
from trainer.plan import Plan
from trainer.run.config.prepare import TrainingJob
from trainer.run.controller.turns import TABLE_CHECKED
from trainer.verify.shards import check_within
from trainer.workers.supervisor import Supervisor


def check_plan(
    supervisor: Supervisor,
    job: TrainingJob,
    ranks: int,
    device_type: str,
    limit_bytes: int,
    usable_bytes: int,
    display: Display,
) -> None:
    """Checks a registered table or a model's own code, and notes in the job's identity that the run is a checked one.

    A plan's `verified` key does not count, since the table, the code or the plan may have been edited since.
    """
    source = job.source
    if is_unproved(source.model_class, source.shape) and job.first_step < job.settings.steps:
        # With ranks missing, the run takes another plan, which is checked as that of any recovery is.
        plan = job.plan if ranks == job.plan.world_size else Plan(world_size=ranks)
        memory = min(limit_bytes, usable_bytes), usable_bytes
        log = job.out / "logs" / "verify.log"
        try:
            with display.bar("Verifying") as advance:
                result = check_within(supervisor, source, plan, memory, device_type, job.settings.seed, log, advance)
            result.require_passed()
        except RunError as error:
            problem = f"The model has a table or code of its own, and the plan did not pass its check. {error}"
            if not job.resumed or read_index(job.resumed).metadata.get(TABLE_CHECKED):
                raise InputError(f"{problem} {MEND_TABLE}") from error
            return display.warn(f"{problem} The run was begun without that check, so it goes on as it was.")
        display.say(f"The plan matches one process to {result.largest_error:.1e}, on {result.scope}.")
    job.identity[TABLE_CHECKED] = True
