from pathlib import Path

from autotune.commands.early import require_hardware, require_named
from autotune.commands.options import HARDWARE, MODEL, TOKENS, TRUST, Interconnect, register
from trainer.errors import InputError
from trainer.files import parse_record
from trainer.plan import MAX_WORLD_SIZE, Plan
from trainer.run.config.declare import declare, options_of
from trainer.run.config.settings import DATA, LORA, STEP, Settings, data_settings


def plan(
    model: str = MODEL,
    hardware: str = HARDWARE,
    world_size: int | None = declare(
        None, f"Ranks, at most {MAX_WORLD_SIZE:,}.", "the cards that --hardware counts", low=1, high=MAX_WORLD_SIZE
    ),
    out: Path = declare(None, "The plan file to write."),
    settings: Settings = options_of(Settings, STEP, DATA, LORA, "memory_limit_bytes", "host_memory_bytes", "families"),
    interconnect: Interconnect = options_of(Interconnect),
    tokens: int | None = TOKENS,
    trust_remote_code: bool = TRUST,
) -> None:
    """Predict the best plan for a cluster that is not at hand."""
    data, lora, seq_len, rows = data_settings(vars(settings)), settings.lora(), settings.seq_len, settings.global_batch
    parse_record(
        Plan,
        {
            "world_size": world_size or 1,
            "seq_len": seq_len,
            "global_batch": rows,
            "batch_tokens": settings.batch_tokens,
        },
        "The job",
    )
    require_hardware(hardware)
    require_named(vars(settings) | {"model": model})
    from autotune.commands.plan import command

    register(settings.families)
    cluster = interconnect.cluster_of(hardware)
    if not (world_size := world_size or len(cluster.cards)):
        raise InputError("Give --world-size, or count the cards in --hardware, as in 4xrtx4090.")
    command.plan(command.PlanRequest(model, world_size, tokens, trust_remote_code, lora, data, settings), cluster, out)
