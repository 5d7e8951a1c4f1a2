import time
from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.commands.options import (
    ChatTemplate,
    Data,
    DataCache,
    EvalFraction,
    Families,
    GlobalBatch,
    IfOverlong,
    IfUnusable,
    LoraAlpha,
    LoraRank,
    LoraTargets,
    Model,
    Nproc,
    RowFormat,
    Seed,
    SeparateDocuments,
    SeqLen,
    Storage,
    TextColumn,
    TokenDtype,
    Tokenizer,
    Trust,
)
from trainer.run.config.settings import Settings
from trainer.units import parse_seconds
from trainer.workers.launched import launched

EXIT_S = 2.0


def run(
    model: Model,
    nproc: Nproc = None,
    seq_len: SeqLen = None,
    global_batch: GlobalBatch = None,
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
    trials: Annotated[int, Option(help="The most plans to try, counting those of earlier runs in --out.")] = 12,
    budget: Annotated[str | None, Option(help="Time within which to be done, such as 10m.")] = None,
    memory_limit: Annotated[
        str | None, Option(help="For each rank, such as 20GiB. Default: most of its memory.")
    ] = None,
    profile: Annotated[Path | None, Option(help="A profile to reuse.")] = None,
    seed: Seed = 0,
    out: Annotated[Path | None, Option(help="The search's folder. Default: runs/tune-MODEL.")] = None,
    trial_timeout: Annotated[str | None, Option(help="A trial has hung when no step ends for this long.")] = None,
    compile: Annotated[bool | None, Option(help="Try the best plans with torch.compile too. Default: on GPUs.")] = None,
    mtbf: Annotated[
        str | None, Option(help="The job's mean time between failures, such as 6h. Plans are then ranked by goodput.")
    ] = None,
    storage: Storage = None,
    start_from: Annotated[Path | None, Option(help="A plan to try first, with the runners-up that it lists.")] = None,
    lora_rank: LoraRank = None,
    lora_alpha: LoraAlpha = None,
    lora_targets: LoraTargets = None,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Profile, search and confirm, and write the best-measured plan. The same command again resumes."""
    options = dict(locals())  # They are tune()'s.
    with launched(out or Path("runs")) as cluster:
        started = time.monotonic()
        from autotune.commands.run.command import tune

        if budget_s := parse_seconds(budget, "--budget"):  # The imports have taken some of it, and the exit will.
            options["budget"] = max(budget_s - (time.monotonic() - started) - EXIT_S, 0.001)
        tune(**options, _cluster=cluster)
