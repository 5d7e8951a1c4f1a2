from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.commands.options import (
    ChatTemplate,
    Data,
    DataCache,
    EvalFraction,
    Families,
    HardwareName,
    IfOverlong,
    IfUnusable,
    Limit,
    Links,
    LoraAlpha,
    LoraRank,
    LoraTargets,
    Model,
    NetworkGbps,
    NodeSize,
    RowFormat,
    SeparateDocuments,
    TextColumn,
    TokenDtype,
    Tokenizer,
    Tokens,
    Trust,
    register,
)
from trainer.errors import InputError
from trainer.files import parse_record
from trainer.plan import MAX_WORLD_SIZE, Plan, lora_of
from trainer.run.config.settings import Settings, data_settings
from trainer.units import parse_bytes, parse_count


def plan(
    model: Model,
    hardware: HardwareName,
    world_size: Annotated[int, Option(help=f"Ranks, at most {MAX_WORLD_SIZE:,}.")],
    out: Annotated[Path, Option(help="The plan file to write.")],
    seq_len: Annotated[int | None, Option(help="Tokens in a sequence. Default: 4096, or the profile's.")] = None,
    global_batch: Annotated[
        int | None, Option(help="Sequences in a step. Default: 4 a rank, and at most 16M tokens.")
    ] = None,
    data: Data = None,
    data_format: RowFormat = None,
    data_cache: DataCache = None,
    separate_documents: SeparateDocuments = False,
    text_column: TextColumn = Settings.text_column,
    tokenizer: Tokenizer = None,
    chat_template: ChatTemplate = None,
    token_dtype: TokenDtype = None,
    overlong: IfOverlong = None,
    unusable: IfUnusable = None,
    eval_fraction: EvalFraction = None,
    memory_limit: Limit = None,
    tokens: Tokens = None,
    node_size: NodeSize = None,
    network: NetworkGbps = None,
    links: Links = None,
    lora_rank: LoraRank = None,
    lora_alpha: LoraAlpha = None,
    lora_targets: LoraTargets = None,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Predict the best plan for a cluster that is not at hand, from the model's config. It measures nothing."""
    settings = data_settings(locals())
    if not 1 <= world_size <= MAX_WORLD_SIZE:
        raise InputError(f"--world-size is {world_size:,}. Use 1 to {MAX_WORLD_SIZE:,}.")
    parse_record(Plan, {"world_size": world_size, "seq_len": seq_len, "global_batch": global_batch}, "The job")
    lora = lora_of(lora_rank, lora_alpha, lora_targets)
    limit_bytes, budget = parse_bytes(memory_limit, "--memory-limit"), parse_count(tokens, "--tokens")
    from autotune.commands.plan import command
    from autotune.cost.hardware import HardwareOptions, PlannedCluster

    register(families)
    request = command.PlanRequest(
        model, world_size, seq_len, global_batch, limit_bytes, budget, trust_remote_code, lora, settings
    )
    command.plan(request, PlannedCluster(HardwareOptions(hardware, node_size, network, links)), out)
