from functools import cache
from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.commands.options import (
    HARDWARE_HELP,
    Families,
    Json,
    Limit,
    Links,
    NetworkGbps,
    NodeSize,
    PlanModel,
    Trust,
    register,
)
from trainer.errors import InputError
from trainer.plan import MAX_WORLD_SIZE, load_plan
from trainer.units import parse_bytes, parse_seconds


def _pause_s(text: str, option: str) -> float:
    return 0.0 if text.strip() in ("0", "0s") else parse_seconds(text, option) or 0.0


def goodput(
    gpus: Annotated[int | None, Option(help=f"The job's, at most {MAX_WORLD_SIZE:,}. Default: the plan's.")] = None,
    tp: Annotated[int | None, Option(help="GPUs in a tensor-parallel group. Default: the plan's widest.")] = None,
    replica_gpus: Annotated[int | None, Option(help="GPUs in a data-parallel replica. Default: --tp.")] = None,
    replica_batch: Annotated[
        int | None, Option(min=1, max=2**28, help="A replica's sequences in a step. It then sheds only whole ones.")
    ] = None,
    failed_fraction: Annotated[float | None, Option(help="The share of the GPUs that is out, such as 0.001.")] = None,
    failure_rate: Annotated[float | None, Option(help="Failures for each GPU and day. Default: Llama 3's.")] = None,
    mtbf: Annotated[str | None, Option(help="The whole job's mean time between failures, such as 3h.")] = None,
    trace: Annotated[Path | None, Option(help="A JSON list of nodes' faults to replay.")] = None,
    trace_nodes: Annotated[int | None, Option(help="The nodes that the trace watched, healthy ones too.")] = None,
    repair: Annotated[str | None, Option(help="Default: 3 to 5 days for 78% of failures, else 3h.")] = None,
    straggler_fraction: Annotated[float, Option(help="The share of the GPUs that is slow.")] = 0.0,
    straggler_slowdown: Annotated[float, Option(help="How many times as long those take.")] = 1.5,
    spares: Annotated[
        int | None, Option(min=0, max=MAX_WORLD_SIZE, help="GPUs. Default: none, but a restart's best.")
    ] = None,
    pack: Annotated[bool, Option(help="Move damaged groups into as few replicas as possible.")] = True,
    power_boost: Annotated[float, Option(help="The most extra power, for ntp-power. It is only modelled.")] = 0.3,
    regroup: Annotated[str, Option(help="The pause to go on without a checkpoint.")] = "30s",
    restart: Annotated[str, Option(help="The pause to go on from a checkpoint.")] = "10m",
    checkpoint_stall: Annotated[str, Option(help="The pause to save.")] = "10s",
    checkpoint_interval: Annotated[str | None, Option(help="Default: each policy's best.")] = None,
    rollback_share: Annotated[
        float | None,
        Option(help="Of failures, those that take every copy of some state. Default: 0.1, or 1 with ZeRO."),
    ] = None,
    plan: Annotated[Path | None, Option(help="A plan, whose reduced degrees the cost model then times.")] = None,
    hardware: Annotated[str | None, Option(metavar="NAME_OR_PROFILE", help=f"With --plan: {HARDWARE_HELP}")] = None,
    model: PlanModel = None,
    memory_limit: Limit = None,
    node_size: NodeSize = None,
    network: NetworkGbps = None,
    links: Links = None,
    days: Annotated[float | None, Option(help="To count GPU-hours over. Default: 30, or the trace's.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Decides the failures.")] = 0,
    as_json: Json = False,
    out: Annotated[Path | None, Option(help="An HTML file for the table and the plots.")] = None,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Simulate a long run under failures, and predict each policy's goodput."""
    from autotune.commands.goodput import command
    from autotune.cost.failures import WHOLE_JOB
    from autotune.goodput.simulate import SimulatedJob

    about, step_s, survives, speed = "", 0.0, None, lambda lost: 1 - lost / (tp or 1)
    if plan:
        if not hardware:
            raise InputError(f"--plan needs --hardware: {HARDWARE_HELP}")
        loaded = load_plan(plan).completed(world_size=gpus)
        from autotune.cost.hardware import HardwareOptions, PlannedCluster
        from autotune.goodput.reduced import replica_of

        register(families)
        cluster = PlannedCluster(HardwareOptions(hardware, node_size, network, links))
        replica = replica_of(loaded, cluster, model, parse_bytes(memory_limit, "--memory-limit"), trust_remote_code)
        if (tp or replica.tp, replica_gpus or replica.gpus) != (replica.tp, replica.gpus):
            raise InputError(
                f"{plan} has tp {replica.tp} and replicas of {replica.gpus} GPUs. Leave out those options."
            )
        gpus, tp = loaded.world_size, replica.tp
        replica_gpus, replica_batch = replica.gpus, replica_batch or replica.batch
        about, node_size = f", under {plan} on {hardware}", cluster.node_size
        step_s, survives, speed = replica.step_s, replica.survives, cache(replica.speed)
    elif hardware or model or memory_limit or network or links:
        raise InputError("--hardware, --model, --memory-limit, --network and --links go with --plan. Give a plan.")
    if gpus is None or tp is None:
        raise InputError("Give --gpus and --tp, or a --plan.")
    replica_gpus = tp if replica_gpus is None else replica_gpus
    if rollback_share is None:
        rollback_share = WHOLE_JOB if (gpus > replica_gpus if survives is None else survives) else 1
    job = SimulatedJob(
        *(gpus, tp, replica_gpus, speed, replica_batch, pack, spares, power_boost, straggler_slowdown, step_s),
        regroup_s=_pause_s(regroup, "--regroup"),
        restart_s=_pause_s(restart, "--restart"),
        stall_s=_pause_s(checkpoint_stall, "--checkpoint-stall"),
        interval_s=parse_seconds(checkpoint_interval, "--checkpoint-interval"),
        rollback_share=rollback_share,
    )
    failures = command.FailureModel(
        *(failed_fraction, failure_rate, parse_seconds(mtbf, "--mtbf"), trace, trace_nodes),
        *(8 if node_size is None else node_size, parse_seconds(repair, "--repair"), straggler_fraction, seed),
    )
    command.goodput(job, failures, days, as_json, out, about)
