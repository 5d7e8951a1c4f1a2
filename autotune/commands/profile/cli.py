from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.commands.options import (
    MODEL_HELP,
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
    Nproc,
    RowFormat,
    SeparateDocuments,
    SeqLen,
    TextColumn,
    TokenDtype,
    Tokenizer,
    Trust,
    register,
)
from trainer.errors import InputError
from trainer.plan import lora_of
from trainer.run.config.settings import Settings, data_settings
from trainer.workers.launched import launched


def profile(
    out: Annotated[Path, Option(help="The file to write.")],
    logs: Annotated[list[Path] | None, Argument(metavar="[LOG]...", help="For --from-nccl-tests.")] = None,
    model: Annotated[str | None, Option(help=MODEL_HELP)] = None,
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
    from_nccl_tests: Annotated[bool, Option("--from-nccl-tests", help="Read the logs, and measure nothing.")] = False,
    op: Annotated[
        list[str] | None, Option(help="The collective of logs that name none: once, or once for each.")
    ] = None,
    skip_failed: Annotated[
        bool, Option("--skip-failed", help="Keep the whole tests of logs that have others.")
    ] = False,
    lora_rank: LoraRank = None,
    lora_alpha: LoraAlpha = None,
    lora_targets: LoraTargets = None,
    families: Families = None,
    trust_remote_code: Trust = False,
) -> None:
    """Measure the blocks, the collectives and the devices. Or read collectives from the logs of nccl-tests."""
    settings = data_settings(locals())
    lora = lora_of(lora_rank, lora_alpha, lora_targets)
    reading = from_nccl_tests or logs or op or skip_failed
    if reading and from_nccl_tests and logs and not (model or nproc or seq_len or global_batch or lora or data):
        from autotune.commands.profile.logs import import_logs

        return import_logs(logs, op or (), skip_failed, out)
    if reading or model is None:
        raise InputError("Give --model and its options, or --from-nccl-tests with at least one log, and not both.")
    with launched(out.parent) as cluster:
        from autotune.commands.profile import command

        register(families)
        command.profile(cluster, model, nproc, seq_len, global_batch, out, trust_remote_code, lora, settings)
