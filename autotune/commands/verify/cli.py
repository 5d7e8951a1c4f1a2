from pathlib import Path

from autotune.commands.early import require_named
from autotune.commands.options import PLAN, TRUST, register
from trainer.plan import load_plan
from trainer.run.config.declare import options_of
from trainer.run.config.settings import Settings
from trainer.workers.launched import launched


def verify(
    plan: Path = PLAN,
    settings: Settings = options_of(Settings, "model", "memory_limit_bytes", "seed", "families"),
    trust_remote_code: bool = TRUST,
) -> None:
    """Compare a plan's loss, gradients and update with one process's, on as many layers as fit in memory."""
    with launched() as cluster:
        loaded = load_plan(plan)
        require_named(vars(settings))
        from autotune.commands.verify.command import verify

        register(settings.families)
        model, limit, seed = settings.model, settings.memory_limit_bytes, settings.seed
        verify(loaded, model, memory_limit=limit, seed=seed, trust_remote_code=trust_remote_code, _cluster=cluster)
