from typing import Annotated

from typer import Option

from autotune.commands.options import Families, PlanFile, PlanModel, Seed, Trust, register
from trainer.plan import load_plan
from trainer.workers.launched import launched


def verify(
    plan: PlanFile,
    model: PlanModel = None,
    memory_limit: Annotated[
        str | None, Option(help="For each rank. Past it, fewer layers are checked at once.")
    ] = None,
    seed: Seed = 0,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Compare the loss, every gradient and the update under a plan with one process's."""
    with launched() as cluster:
        loaded = load_plan(plan)
        from autotune.commands.verify.command import verify

        register(families)
        verify(
            loaded, model, memory_limit=memory_limit, seed=seed, trust_remote_code=trust_remote_code, _cluster=cluster
        )
