"""The commands that predict, and run nothing."""

from functools import cache
from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.options import Families, Model, PlanFile, PlanModel, Trust, register
from trainer.errors import InputError
from trainer.files import parse_record
from trainer.plan import MAX_WORLD_SIZE, Plan, load_plan
from trainer.units import parse_bytes, parse_count, parse_seconds

HARDWARE_HELP = "a100-sxm, h100-sxm, h200-sxm, b200, l40s, or a file from `autotune profile`."
HardwareName = Annotated[str, Option(metavar="NAME_OR_PROFILE", help=HARDWARE_HELP)]
NodeSize = Annotated[int | None, Option(help="GPUs in a host. Default: 8, or the profile's.")]
Network = Annotated[float | None, Option(help="Gbit/s for each GPU, between hosts. Default: the hardware's.")]
Links = Annotated[Path | None, Option(help="Collectives, from `autotune profile --from-nccl-tests`.")]
Limit = Annotated[str | None, Option(help="For each rank, such as 70GiB. Default: most of its memory.")]
Tokens = Annotated[str | None, Option(help="A token budget, such as 15T or 2e12, to give the days for.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _bytes(limit: str | None) -> int | None:
    return None if limit is None else parse_bytes(limit, "--memory-limit")


def _tokens(tokens: str | None) -> int | None:
    return None if tokens is None else parse_count(tokens, "--tokens")


def _seconds(text: str | None, option: str) -> float | None:
    return None if text is None else parse_seconds(text, option)


def _pause_s(text: str, option: str) -> float:
    return 0.0 if text.strip() in ("0", "0s") else parse_seconds(text, option)


def plan(
    model: Model,
    hardware: HardwareName,
    world_size: Annotated[int, Option(help=f"Ranks, at most {MAX_WORLD_SIZE:,}.")],
    out: Annotated[Path, Option(help="The plan file to write.")],
    seq_len: Annotated[int | None, Option(help="Tokens in a sequence. Default: 4096, or the profile's.")] = None,
    global_batch: Annotated[
        int | None, Option(help="Sequences in a step. Default: 4 a rank, and at most 16M tokens.")
    ] = None,
    memory_limit: Limit = None,
    tokens: Tokens = None,
    node_size: NodeSize = None,
    network: Network = None,
    links: Links = None,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Predict the best plan for a cluster that is not at hand, from the model's config alone."""
    if not 1 <= world_size <= MAX_WORLD_SIZE:
        raise InputError(f"--world-size is {world_size:,}. Use 1 to {MAX_WORLD_SIZE:,}.")
    parse_record(Plan, {"world_size": world_size, "seq_len": seq_len, "global_batch": global_batch}, "The job")
    limit_bytes, budget = _bytes(memory_limit), _tokens(tokens)
    from autotune.scale import commands
    from autotune.scale.cluster import Cluster, Hardware

    register(families)
    request = commands.Request(model, world_size, seq_len, global_batch, limit_bytes, budget, trust_remote_code)
    commands.plan(request, Cluster(Hardware(hardware, node_size, network, links)), out)


def predict(
    plan: PlanFile,
    hardware: HardwareName,
    model: PlanModel = None,
    seq_len: Annotated[int | None, Option(help="For a plan that leaves it out.")] = None,
    global_batch: Annotated[int | None, Option(help="For a plan that leaves it out.")] = None,
    memory_limit: Limit = None,
    tokens: Tokens = None,
    node_size: NodeSize = None,
    network: Network = None,
    links: Links = None,
    as_json: Json = False,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Predict any plan's step time and memory."""
    loaded = load_plan(plan)._completed(seq_len=seq_len, global_batch=global_batch)
    limit_bytes, budget = _bytes(memory_limit), _tokens(tokens)
    from autotune.scale import commands
    from autotune.scale.cluster import Cluster, Hardware

    register(families)
    cluster = Cluster(Hardware(hardware, node_size, network, links))
    commands.predict(loaded, cluster, model, limit_bytes, budget, as_json, trust_remote_code)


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
    network: Network = None,
    links: Links = None,
    days: Annotated[float | None, Option(help="To count GPU-hours over. Default: 30, or the trace's.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Decides the failures.")] = 0,
    as_json: Json = False,
    out: Annotated[Path | None, Option(help="An HTML file for the table and the plots.")] = None,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Simulate a long run under failures, and predict each policy's goodput."""
    from autotune.goodput import WHOLE_JOB
    from autotune.outages import command
    from autotune.outages.simulate import Job

    about, step_s, survives, speed = "", 0.0, True, lambda lost: 1 - lost / (tp or 1)
    if plan:
        if not hardware:
            raise InputError(f"--plan needs --hardware: {HARDWARE_HELP}")
        loaded = load_plan(plan)._completed(world_size=gpus)
        from autotune.outages.reduced import replica_of
        from autotune.scale.cluster import Cluster, Hardware

        register(families)
        cluster = Cluster(Hardware(hardware, node_size, network, links))
        replica = replica_of(loaded, cluster, model, _bytes(memory_limit), trust_remote_code)
        if (tp or replica.tp, replica_gpus or replica.gpus) != (replica.tp, replica.gpus):
            raise InputError(
                f"{plan} has tp {replica.tp} and replicas of {replica.gpus} GPUs. Leave out those options."
            )
        gpus, tp, replica_gpus, replica_batch = (
            loaded.world_size,
            replica.tp,
            replica.gpus,
            replica_batch or replica.batch,
        )
        about, node_size = f", under {plan} on {hardware}", cluster.node_size
        step_s, survives, speed = replica.step_s, replica.survives, cache(replica.speed)
    elif hardware or model or memory_limit or network or links:
        raise InputError("--hardware, --model, --memory-limit, --network and --links go with --plan. Give a plan.")
    if gpus is None or tp is None:
        raise InputError("Give --gpus and --tp, or a --plan.")
    replica_gpus = tp if replica_gpus is None else replica_gpus
    job = Job(
        *(gpus, tp, replica_gpus, speed, replica_batch, pack, spares, power_boost, straggler_slowdown, step_s),
        regroup_s=_pause_s(regroup, "--regroup"),
        restart_s=_pause_s(restart, "--restart"),
        stall_s=_pause_s(checkpoint_stall, "--checkpoint-stall"),
        interval_s=_seconds(checkpoint_interval, "--checkpoint-interval"),
        rollback_share=(WHOLE_JOB if survives and gpus > replica_gpus else 1)
        if rollback_share is None
        else rollback_share,
    )
    weather = command.Weather(
        *(failed_fraction, failure_rate, _seconds(mtbf, "--mtbf"), trace, trace_nodes),
        *(8 if node_size is None else node_size, _seconds(repair, "--repair"), straggler_fraction, seed),
    )
    command.goodput(job, weather, days, as_json, out, about)
