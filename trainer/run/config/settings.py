"""The options of a training run."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, get_args

from trainer.errors import InputError

EVAL_EVERY = 100
FROM_RANDOM, FULL, LORA = "training from random weights", "a full fine-tune", "LoRA"
DEFAULT_RATES = {FROM_RANDOM: 3e-4, FULL: 1e-5, LORA: 1e-4}  # By the kind of job.
# These decide what a step's rows are. `run`, `profile` and `plan` take them too, to time or price the same rows.
DATA_SETTINGS = (
    "data",
    "data_format",
    "data_cache",
    "separate_documents",
    "text_column",
    "tokenizer",
    "chat_template",
    "token_dtype",
    "overlong",
    "unusable",
    "eval_fraction",
)


class DataFormat(StrEnum):
    text = "text"
    chat = "chat"


class TokenType(StrEnum):
    uint16 = "uint16"
    uint32 = "uint32"
    int64 = "int64"


Overlong = Literal["cut", "drop", "split"]
Unusable = Literal["drop", "keep"]


def option(name: str) -> str:
    return "--" + name.removesuffix("_s").removesuffix("_bytes").replace("_", "-")


@dataclass(frozen=True)
class Settings:
    steps: int = 0  # With `epochs`, it is set once the data has been read.
    epochs: int | None = None
    lr: float | None = None  # The default is set once the kind of job is known.
    warmup_steps: int = 0
    decay_steps: int | None = None
    min_lr: float | None = None
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    seed: int = 0
    random_tokens: bool = False
    data: tuple[str, ...] = ()
    data_format: str | None = None
    data_cache: Path | None = None
    separate_documents: bool = False
    text_column: str = "text"
    tokenizer: str | None = None
    chat_template: Path | None = None
    token_dtype: str | None = None
    overlong: str | None = None
    unusable: str | None = None
    eval_data: tuple[str, ...] = ()
    eval_fraction: float | None = None
    eval_every: int | None = None
    eval_batches: int = 20
    checkpoint_every: int | None = None
    keep_checkpoints: int = 3
    tensorboard: bool = False
    wandb: bool = False
    hang_timeout_s: float | None = None
    rejoin_after_s: float | None = None
    rebalance: bool = True
    spares: int = 0
    compare_every: int = 50  # 0: never.
    audit_every: int | None = None
    tune: bool = True  # If no plan is given.
    plan: Path | None = None
    nproc: int | None = None
    families: Path | None = None  # A checkpoint records it, but only a command can have it run.
    memory_limit_bytes: int | None = None
    profile: Path | None = None
    # Where the plan's are left out, or are not the ones to use.
    model: str | None = None
    seq_len: int | None = None
    global_batch: int | None = None
    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_targets: str | None = None

    def __post_init__(self) -> None:
        for name in ("lr", "min_lr", "weight_decay", "max_grad_norm"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise InputError(f"--{name.replace('_', '-')} is {getattr(self, name)}. Use a number from 0 up.")
        if self.decay_steps is not None and self.decay_steps <= self.warmup_steps:
            raise InputError(
                f"--decay-steps is {self.decay_steps}. It is the step at which the decay ends, so it must be after the "
                f"warm-up's {self.warmup_steps}."
            )
        if self.min_lr is not None and self.decay_steps is None:
            raise InputError("--min-lr is where the decay ends, so it needs --decay-steps.")
        if self.min_lr is not None and self.lr is not None and self.min_lr > self.lr:
            raise InputError(f"--min-lr is where the decay ends, so it must not be above --lr, which is {self.lr:g}.")
        if self.random_tokens and self.data:
            raise InputError("--random-tokens takes the place of --data. Leave out one of the two.")
        if self.eval_every and not self.evaluates:
            raise InputError("--eval-every needs --eval-data or --eval-fraction.")
        if self.eval_fraction is not None and not 0 < self.eval_fraction < 1:
            raise InputError(f"--eval-fraction is {self.eval_fraction}. Use a number between 0 and 1, such as 0.05.")
        if self.eval_fraction and self.eval_data:
            raise InputError("--eval-fraction and --eval-data both give the held-out data. Leave out one of the two.")
        for name in ("epochs", "eval_fraction"):
            if getattr(self, name) and not self.data:
                raise InputError(f"--{name.replace('_', '-')} needs --data.")

    @property
    def of_data(self) -> dict[str, Any]:
        """These are its DATA_SETTINGS that are not at their defaults."""
        return {name: value for name in DATA_SETTINGS if (value := getattr(self, name)) != getattr(Settings, name)}

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_data or self.eval_fraction)

    def evaluates_at(self, step: int) -> bool:
        return self.evaluates and (step % (self.eval_every or EVAL_EVERY) == 0 or step == self.steps)

    def saves_at(self, step: int) -> bool:
        return self.checkpoint_every is not None and step % self.checkpoint_every == 0

    def compares_at(self, step: int) -> bool:
        return bool(self.compare_every) and step % self.compare_every == 0

    def audits_at(self, step: int) -> bool:
        return self.audit_every is not None and step % self.audit_every == 0

    def lr_at(self, step: int) -> float:
        """Steps count from 1. It does not depend on `steps`, so a finished run can be extended."""
        peak = DEFAULT_RATES[FROM_RANDOM] if self.lr is None else self.lr
        if step <= self.warmup_steps:
            return peak * step / self.warmup_steps
        if self.decay_steps is None:
            return peak
        floor = peak / 10 if self.min_lr is None else self.min_lr
        done = min((step - self.warmup_steps) / (self.decay_steps - self.warmup_steps), 1)
        return floor + (peak - floor) * (1 + math.cos(math.pi * done)) / 2


def data_settings(options: Mapping[str, Any], seed: int = 0) -> Settings:
    """Picks the DATA_SETTINGS from the options of a command that reads data, but does not train on it."""
    values, data = {name: options[name] for name in DATA_SETTINGS}, options["data"]
    names = [] if data is None else data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise InputError(f"data is {data!r:.60}. Give the name of a file, a folder or a dataset, or a list of those.")
    values["data"] = tuple(map(os.fspath, names))
    values |= {name: Path(values[name]) for name in ("data_cache", "chat_template") if values[name]}
    values["tokenizer"] = values["tokenizer"] and os.fspath(values["tokenizer"])
    for name, kind in {
        "data_format": DataFormat,
        "token_dtype": TokenType,
        "overlong": get_args(Overlong),
        "unusable": get_args(Unusable),
    }.items():
        if values[name] not in (None, *kind):
            raise InputError(f"{option(name)} is {values[name]!r}. Use one of {', '.join(kind)}.")
    settings = Settings(seed=seed, **values)
    if settings.of_data and not settings.data:
        raise InputError(f"{option(next(iter(settings.of_data)))} needs --data.")
    return settings
