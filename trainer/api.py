"""`Trainer`: checks a user's model, optimizer and batches, and trains them with an `Engine`."""

import math
import os
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainer.batch import Batch, read_batch
from trainer.checkpoint.values import decode
from trainer.checks.arguments import check_arguments, check_trainable
from trainer.checks.optimizers import CheckedOptimizer
from trainer.checks.own_code import check_own_code
from trainer.comm.world import Precision, gathered
from trainer.engine.agreement import Agreement
from trainer.engine.engine import Engine, OptimizerFactory, StepResult, fused_adamw
from trainer.engine.own_loss import LossFunction, OwnLoss, log_probs
from trainer.engine.start import ModelObject
from trainer.errors import InputError, RunError
from trainer.models.balancing import require_movable_bias, unbalanced_refusal
from trainer.models.finding import find_model
from trainer.models.source import ModelSource
from trainer.models.weights import derive_seed
from trainer.plan import Plan


class Trainer:
    """Trains `model` under `plan`, to the same result as one process. Every rank makes every call.

    `model` is anything that `--model` takes, or a transformers causal LM, which may have peft's LoRA. An object is left
    unchanged, and its weights on rank 0 are the start. `optimizer` gets this rank's shards. `seed` decides dropout, and
    random start weights. With a `router_bias_rate`, each step moves the experts' routing bias by so much.
    """

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str] | ModelSource,
        plan: Plan,
        optimizer: OptimizerFactory = fused_adamw,
        max_grad_norm: float | None = 1.0,
        *,
        precision: Precision | None = None,
        seed: int = 0,
        router_bias_rate: float = 0.0,
    ) -> None:
        check_arguments(plan, max_grad_norm, precision)
        self._unbalanced: str | None = None  # It refuses the first step, and so lets a checkpoint's run go on.
        check = None if isinstance(model, ModelSource) else check_own_code  # A command checks its own plans.
        if isinstance(model, str | os.PathLike):
            model = find_model(model, lora=plan.lora, quantize=plan.quantize)
            self._unbalanced = None if model.folder else unbalanced_refusal(model.config, model.shape)
        source = model if isinstance(model, ModelSource) else ModelObject(model, quantize=plan.quantize)
        check_trainable(source, plan)
        if not 0 <= router_bias_rate < math.inf:
            raise InputError(f"router_bias_rate is {router_bias_rate}. Use a number from 0 up, such as 0.001.")
        if router_bias_rate:
            require_movable_bias(source.shape, "router_bias_rate")
        if plan.copies > 1:  # Only `autotune train` can recover from a replica of the state.
            warnings.warn('"copies" is for `autotune train`. Trainer keeps no replica of the state.', stacklevel=2)
            plan = plan.model_copy(update={"copies": 1})
        self._engine = engine = Engine(source, plan, None, max_grad_norm, precision=precision, seed=seed, check=check)
        if router_bias_rate:
            engine.watch_experts(router_bias_rate)
        try:
            self._checked = CheckedOptimizer.made_by(optimizer, engine)
        except InputError:  # Every rank raises it, so they all get here.
            engine.comm.close()
            raise
        self._agreement = Agreement(engine.device) if plan.world_size > 1 else None

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._engine.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._checked = CheckedOptimizer(optimizer, self._engine)

    def step(
        self, batch: Mapping[str, Any] | Batch, *, local: bool = False, loss: LossFunction | None = None
    ) -> StepResult:
        """Makes one optimizer step on the global batch, which must be the same on every rank.

        With `local`, each rank passes its own rows instead. `loss` takes what log_probs() gives for the global batch,
        and returns the scalar to minimise in place of the mean cross-entropy.
        """
        if not (loss is None or callable(loss)):
            raise InputError(f"loss is a {type(loss).__name__}. Pass a function of the log-probabilities.")
        engine = self._open_engine()
        if self._unbalanced and not engine.steps:
            raise InputError(self._unbalanced)
        whole, differs = self._read(batch, local)
        own = None if loss is None else OwnLoss(loss, whole, engine.comm, derive_seed(engine.seed, engine.steps))
        hooked = engine.layout.world_size > 1 and self._checked.has_new_hooks()
        commit = engine.forward_backward(whole, lambda: [differs, hooked or bool(own and own.differs)], own)
        if self._agreement:
            self._agreement.settle(commit.votes[0])
        if commit.votes[1]:  # Some rank's loss differs, or its optimizer has other hooks than before.
            if any(gathered(bool(own and own.differs))):
                raise InputError(
                    "The ranks' loss functions have different gradients. Each gets the global batch's "
                    "log-probabilities, so all else that it uses must be of the global batch too, and the same on "
                    "every rank."
                )
            self._checked.check_hooks()
        if not whole.labels:  # Weight decay and momentum would move the weights.
            engine.steps += 1
            warnings.warn(f"Step {engine.steps} has no labels, so it made no update.", stacklevel=2)
            return StepResult(0.0, 0.0)
        engine.apply(commit.result)
        self._checked.require_no_drift()
        return commit.result

    def _read(self, batch: Mapping[str, Any] | Batch, local: bool = False) -> tuple[Batch, bool]:
        """Returns the global batch, and whether this rank's batch or learning rates differ from the others'."""
        engine = self._open_engine()
        if local:
            batch = engine.local_rows.join(batch)
        if not self._agreement:
            return read_batch(batch, engine.layout.shape), False
        return self._agreement.read(batch, engine.layout.shape, self._checked.shared_rates())

    def log_probs(self, batch: Mapping[str, Any], *, local: bool = False) -> Tensor:
        """Returns each label's log-probability in the global batch, and 0 where it is ignored.

        It is (rows, seq_len - 1), and the same on every rank. Dropout is off, and it has no gradient.
        """
        whole, differs = self._read(batch, local)
        found = log_probs(self._engine.comm, self._engine.token_losses(whole))
        if self._agreement:
            self._agreement.settle(bool(self._engine.comm.total(found.new_full((1,), differs))))
        return found

    def evaluate(self, batch: Mapping[str, Any] | Batch, *, local: bool = False) -> float:
        """Returns the mean cross-entropy over the batch's labels, with dropout off, or NaN if it has none."""
        whole, differs = self._read(batch, local)
        total, any_differs = self._engine.evaluate(whole, differs)
        if self._agreement:
            self._agreement.settle(any_differs)
        if not whole.labels:
            warnings.warn("The batch has no labels, so it has no loss.", stacklevel=2)
        return total / whole.labels if whole.labels else math.nan

    @property
    def steps(self) -> int:
        """Counts the steps that have been applied, those of a loaded checkpoint included."""
        return self._engine.steps

    def save_checkpoint(
        self, folder: str | os.PathLike[str], *, keep: int = 3, metadata: Mapping[str, Any] | None = None
    ) -> Future[Path]:
        """Copies the state, and writes it to a new checkpoint in `folder` while training goes on.

        The future gives the checkpoint's path once it is whole, or raises RunError. Then all but the newest `keep` are
        removed. `metadata` is your own, such as a scheduler's state_dict, and load_checkpoint returns it as it was.
        """
        engine = self._open_engine()
        return engine.checkpoints.save(Path(folder), engine.steps, engine.seed, keep, metadata)

    def load_checkpoint(self, folder: str | os.PathLike[str]) -> dict[str, Any] | None:
        """Goes on from the newest good checkpoint in `folder`, and returns its metadata, or None if there is none.

        `folder` may also be one checkpoint. The plan and the number of ranks may differ from those that saved it.
        """
        engine = self._open_engine()
        if (index := engine.checkpoints.load(Path(folder))) is None:
            return None
        engine.steps, engine.seed = index.step, index.seed
        metadata: dict[str, Any] = decode(index.metadata)
        return metadata

    def full_state_dict(self) -> dict[str, Tensor]:
        """Returns a copy of the whole `state_dict()` on rank 0, in fp32 on the CPU. It is empty on other ranks."""
        return self._open_engine().full_state_dict()

    def close(self) -> None:
        """Waits for a save, and frees this trainer's process groups and memory. The default process group stays.

        It raises the error of the last save, if that failed and no rank has asked its future.
        """
        self.__exit__(None)

    def _open_engine(self) -> Engine:
        if self._engine.closed:
            raise RunError("This trainer is closed.")
        return self._engine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        vars(self).pop("_checked", None)  # It holds the optimizer's memory.
        self._engine.__exit__(kind)
