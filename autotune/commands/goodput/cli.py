from dataclasses import replace
from pathlib import Path

from autotune.commands.options import HARDWARE, HARDWARE_HELP, JSON, PLAN, TRUST, Interconnect, register
from autotune.goodput.options import FailureModel, SimulatedJob
from trainer.errors import InputError
from trainer.plan import load_plan
from trainer.run.config.declare import declare, options_of
from trainer.run.config.settings import Settings


def goodput(
    job: SimulatedJob = options_of(SimulatedJob),
    failures: FailureModel = options_of(FailureModel),
    days: float | None = declare(None, "Days to count GPU-hours over.", "30, or the trace's", low=0.001, high=36_500),
    out: Path | None = declare(None, "An HTML file for the plots."),
    plan: Path | None = PLAN,
    hardware: str | None = HARDWARE,
    interconnect: Interconnect = options_of(Interconnect),
    settings: Settings = options_of(Settings, "model", "memory_limit_bytes", "seed", "families"),
    json: bool = JSON,
    trust_remote_code: bool = TRUST,
) -> None:
    """Simulate each recovery policy's goodput under failures. Give --gpus and --tp, or --plan and --hardware."""
    from autotune.commands.goodput import command

    job = replace(job, node_size=interconnect.node_size or job.node_size)
    if plan:
        if not hardware:
            raise InputError(f"--plan needs --hardware: {HARDWARE_HELP}")
        loaded = load_plan(plan).completed(world_size=job.gpus or None)
        from autotune.goodput.reduced import under_plan

        register(settings.families)
        cluster = interconnect.cluster_of(hardware)
        job = under_plan(job, loaded, cluster, settings.model, settings.memory_limit_bytes, trust_remote_code)
        job = replace(job, about=f", under {plan} on {hardware}", node_size=cluster.node_size)
    elif hardware or settings.model or settings.memory_limit_bytes or interconnect.network or interconnect.links:
        raise InputError("--hardware, --model, --memory-limit, --network and --links go with --plan. Give a plan.")
    command.goodput(job.completed(), failures, settings.seed, days, json, out)
