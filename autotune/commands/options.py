"""The options that several commands share."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trainer.errors import InputError
from trainer.run.config.settings import DataFormat, Overlong, TokenType, Unusable

MODEL_HELP = "A Hub id, a model folder, a config file (random weights) or 'demo'."
Model = Annotated[str, Option(help=MODEL_HELP)]
Nproc = Annotated[int | None, Option(help="Ranks. Default: those launched, or the visible GPUs, or 2 on the CPU.")]
SeqLen = Annotated[
    int | None, Option(help="Tokens in a sequence. Default: 1024 on GPUs, 128 on the CPU, or the longest chat's.")
]
GlobalBatch = Annotated[
    int | None,
    Option(help="Sequences in an optimizer step. Default: 4 a GPU, or 1 a CPU rank, and fewer if they are longer."),
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Decides random weights, data order and the sampler.")]
Families = Annotated[Path | None, Option(help="A Python file that calls trainer.register_family.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the code that comes with the model.")]
PlanFile = Annotated[Path, Option(help="The plan file.")]
PlanModel = Annotated[str | None, Option(help=f"{MODEL_HELP} Default: the plan's.")]
Folder = Annotated[Path, Argument(metavar="DIR", help="The --out folder of a search, or of a run that tunes.")]
Storage = Annotated[
    str | None, Option(help="An Optuna database URL for the study. Default: the one that the folder has.")
]
LoraRank = Annotated[int | None, Option(help="Freeze the model, and train LoRA adapters of this rank.")]
LoraAlpha = Annotated[float | None, Option(help="The adapters' scale is this over the rank. Default: twice the rank.")]
LoraTargets = Annotated[
    str | None, Option(help="The projections that get adapters, such as q_proj,v_proj. Default: all, but not experts.")
]
# These are the DATA_SETTINGS of trainer/run/config/settings.py.
DATA_HELP = "Text, chats or token ids: a file, a glob, a folder or a dataset of the Hub. It may be repeated."
Data = Annotated[list[str] | None, Option(help=f"{DATA_HELP} Default: random tokens.")]
RowFormat = Annotated[DataFormat | None, Option(help="For rows that have both. Default: by the columns.")]
DataCache = Annotated[Path | None, Option(help="For tokenized data. Default: in Hugging Face's cache.")]
SeparateDocuments = Annotated[bool, Option(help="Keep attention within each document of plain text.")]
TextColumn = Annotated[str, Option(help="The column that holds the documents.")]
Tokenizer = Annotated[str | None, Option(help="A Hub id or a folder. Default: the model's.")]
ChatTemplate = Annotated[Path | None, Option(help="A Jinja file. Default: the tokenizer's template.")]
TokenDtype = Annotated[TokenType | None, Option(help="The type of the ids in a .bin file.")]
IfOverlong = Annotated[
    Overlong | None, Option(help="For a chat that is longer than a row or the model. Default: refuse. Text is split.")
]
IfUnusable = Annotated[
    Unusable | None, Option(help="For rows and files that cannot be trained as they are. Default: refuse.")
]
EvalFraction = Annotated[float | None, Option(help="Hold out this part of --data, such as 0.05.")]
HARDWARE_HELP = "a100-sxm, h100-sxm, h200-sxm, b200, l40s, or a file from `autotune profile`."
HardwareName = Annotated[str, Option(metavar="NAME_OR_PROFILE", help=HARDWARE_HELP)]
NodeSize = Annotated[int | None, Option(help="GPUs in a host. Default: the profile's or the logs', or else 8.")]
NetworkGbps = Annotated[float | None, Option(help="Gbit/s for each GPU, between hosts. Default: the hardware's.")]
Links = Annotated[Path | None, Option(help="Collectives, from `autotune profile --from-nccl-tests`.")]
Limit = Annotated[str | None, Option(help="For each rank, such as 70GiB. Default: most of its memory.")]
Tokens = Annotated[str | None, Option(help="A token budget, such as 15T or 2e12, to give the days for.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
# A second value overrides most options, as wrapper scripts expect. For these, it may be meant as an addition.
SINGLE = (
    "--lora-targets",
    "--config",
    "--text-column",
    "--families",
    "--start-from",
    "--links",
    "--trace",
)


def refuse_repeats(arguments: Sequence[str]) -> None:
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for option in SINGLE:
        values = list(dict.fromkeys(value for word, value in pairwise(words) if word == option))
        if len(values) > 1:
            raise InputError(f"{option} is given more than once, as {' and '.join(values)}. It takes one value.")


def register(families: Path | None) -> None:
    if families is not None:
        from trainer.models.source import import_families

        import_families(families)
