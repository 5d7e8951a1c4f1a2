"""The options of a training run."""

import math
from dataclasses import dataclass
from pathlib import Path

from trainer.errors import InputError

EVAL_EVERY = 100


@dataclass(frozen=True)
class Settings:
    steps: int
    lr: float = 1e-4
    warmup_steps: int = 0
    decay_steps: int | None = None
    min_lr: float | None = None
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    seed: int = 0
    data: Path | None = None
    text_column: str = "text"
    tokenizer: str | None = None
    token_dtype: str | None = None
    eval_data: Path | None = None
    eval_every: int | None = None
    eval_batches: int = 20
    checkpoint_every: int | None = None
    keep_checkpoints: int = 3
    tensorboard: bool = False
    hang_timeout_s: float | None = None
    rejoin_after_s: float | None = None
    rebalance: bool = True
    memory_limit_bytes: int | None = None
    profile: Path | None = None
    # Where the plan's are left out, or are not the ones to use.
    model: str | None = None
    seq_len: int | None = None
    global_batch: int | None = None

    def __post_init__(self) -> None:
        for name in ("lr", "min_lr", "weight_decay", "max_grad_norm"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise InputError(f"--{name.replace('_', '-')} is {getattr(self, name)}. Use a number from 0 up.")
        if self.decay_steps is not None and self.decay_steps <= self.warmup_steps:
            raise InputError(
                f"--decay-steps is {self.decay_steps}. It is the step at which the decay ends, so it must be after the "
                f"warm-up's {self.warmup_steps}."
            )
        if self.min_lr is not None and (self.decay_steps is None or self.min_lr > self.lr):
            raise InputError("--min-lr is where the decay ends. It needs --decay-steps, and must not be above --lr.")
        if self.eval_every and not self.eval_data:
            raise InputError("--eval-every needs --eval-data.")

    def evaluates_at(self, step: int) -> bool:
        return bool(self.eval_data) and (step % (self.eval_every or EVAL_EVERY) == 0 or step == self.steps)

    def saves_at(self, step: int) -> bool:
        return self.checkpoint_every is not None and step % self.checkpoint_every == 0

    def lr_at(self, step: int) -> float:
        """Steps count from 1. It does not depend on `steps`, so a finished run can be extended."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.decay_steps is None:
            return self.lr
        floor = self.lr / 10 if self.min_lr is None else self.min_lr
        done = min((step - self.warmup_steps) / (self.decay_steps - self.warmup_steps), 1)
        return floor + (self.lr - floor) * (1 + math.cos(math.pi * done)) / 2
