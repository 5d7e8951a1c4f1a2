from typing import Annotated

from typer import Option

from autotune.commands.options import (
    Families,
    HardwareName,
    Json,
    Limit,
    Links,
    NetworkGbps,
    NodeSize,
    PlanFile,
    PlanModel,
    Tokens,
    Trust,
    register,
)
from trainer.plan import load_plan
from trainer.units import parse_bytes, parse_count


def predict(
    plan: PlanFile,
    hardware: HardwareName,
    model: PlanModel = None,
    seq_len: Annotated[int | None, Option(help="For a plan that leaves it out.")] = None,
    global_batch: Annotated[int | None, Option(help="For a plan that leaves it out.")] = None,
    memory_limit: Limit = None,
    tokens: Tokens = None,
    node_size: NodeSize = None,
    network: NetworkGbps = None,
    links: Links = None,
    as_json: Json = False,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Predict any plan's step time and memory."""
    loaded = load_plan(plan).completed(seq_len=seq_len, global_batch=global_batch)
    limit_bytes, budget = parse_bytes(memory_limit, "--memory-limit"), parse_count(tokens, "--tokens")
    from autotune.commands.predict import command
    from autotune.cost.hardware import HardwareOptions, PlannedCluster

    register(families)
    cluster = PlannedCluster(HardwareOptions(hardware, node_size, network, links))
    command.predict(loaded, cluster, model, limit_bytes, budget, as_json, trust_remote_code)
