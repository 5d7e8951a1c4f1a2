"""The check of a given plan against one process, before the first step."""

from autotune.report.display import Display
from trainer.run.prepare import TrainingJob
from trainer.workers.supervisor import Supervisor


def check_plan(supervisor: Supervisor, job: TrainingJob, ranks: int, device_type: str, display: Display) -> None:
    source = job.source
    if not job.plan.verified and (source.trusted or not source.shape.built_in) and not source.shape.table.found:
        display.warn("This model has a table or code of its own. Check the plan with `autotune verify` first.")
