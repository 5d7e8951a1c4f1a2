from pathlib import Path

from autotune.commands.early import require_hardware, require_named
from autotune.commands.options import HARDWARE, JSON, PLAN, TOKENS, TRUST, Interconnect, register
from trainer.plan import load_plan
from trainer.run.config.declare import options_of
from trainer.run.config.settings import STEP, Settings
from trainer.step_size import StepSize


def predict(
    plan: Path = PLAN,
    hardware: str = HARDWARE,
    settings: Settings = options_of(Settings, "model", STEP, "memory_limit_bytes", "host_memory_bytes", "families"),
    interconnect: Interconnect = options_of(Interconnect),
    tokens: int | None = TOKENS,
    json: bool = JSON,
    trust_remote_code: bool = TRUST,
) -> None:
    """Predict a plan's step time and memory."""
    loaded = load_plan(plan).completed(**{name: getattr(settings, name) for name in StepSize._fields})
    require_hardware(hardware)
    require_named(vars(settings))
    from autotune.commands.predict import command

    register(settings.families)
    cluster = interconnect.cluster_of(hardware)
    command.predict(loaded, cluster, settings, tokens, json, trust_remote_code)
