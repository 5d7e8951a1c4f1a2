"""`Trainer`: the one step function behind training, trials and tests."""

import gc
import math
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainer.batch import Batch, read_batch
from trainer.checkpoint.checkpoints import Checkpoints
from trainer.checkpoint.state import TrainingState
from trainer.checkpoint.values import decode
from trainer.checks.arguments import agreed_dtype, check_arguments, check_world, require_proved
from trainer.checks.isolation import rebind_patches
from trainer.checks.optimizer_twins import OptimizerFactory, same_settings, with_hooks
from trainer.checks.optimizers import (
    check_optimizer,
    hook_ids,
    make_optimizer,
    named,
    plain_rates,
    require_no_drift,
)
from trainer.checks.own_code import require_right_cuts
from trainer.comm.groups import ProcessGroups, Transport
from trainer.comm.route import connect_all_to_all
from trainer.comm.world import Precision, gathered, join_world
from trainer.engine.agreement import Agreement, alike
from trainer.engine.local_rows import LocalRows
from trainer.engine.model import ShardedModel
from trainer.engine.own_loss import LossFunction, OwnLoss, log_probs
from trainer.engine.pipeline import Pipeline, connect_edges
from trainer.errors import InputError, NotFinite, RunError
from trainer.layout.order import communicators, gradient_buckets
from trainer.layout.shards import resolve
from trainer.models.balancing import unbalanced_refusal
from trainer.models.describe import describe, require_stock_ends
from trainer.models.identity import config_values
from trainer.models.kernels import slow_kernel_words
from trainer.models.lora.from_peft import from_peft, peft_key
from trainer.models.parts import stored_tensors
from trainer.models.source import ModelSource, find_model
from trainer.models.weights import Weights, derive_seed, fork_rng, weightless_copy
from trainer.plan import Plan
from trainer.state.gradients import Gradients
from trainer.state.replicas import SecondCopy
from trainer.state.update import update
from trainer.tables import Family


@dataclass(frozen=True)
class StepResult:
    loss: float  # The mean over the batch's labels, or the value of the caller's own loss.
    grad_norm: float  # Before clipping.


@dataclass(frozen=True)
class Commit:
    """The sums over all ranks that end a step's backward. With them, a rank can finish the step alone."""

    result: StepResult
    votes: list[bool]  # Whether any rank cast each of the two.


def fused_adamw(params: list[nn.Parameter], lr: float = 1e-4) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr=lr, weight_decay=0.0, fused=True)


def _entries(shown: Any, trained: Any, held: Collection[str]) -> dict[str, str | Tensor]:
    """The keys of `shown`'s state_dict, each with its name in `trained` if that is `held`, or else with its tensor."""
    names = {tensor: name for name, tensor in stored_tensors(trained).items() if name in held}
    return {key: names.get(value) or value.detach() for key, value in shown.state_dict(keep_vars=True).items()}


class Trainer:
    """Trains `model` under `plan`, to the same result as one process. Every rank makes every call.

    `model` is anything that `--model` takes, or a transformers causal LM, which may have peft's LoRA. An object is left
    unchanged, and its weights on rank 0 are the start. `optimizer` gets this rank's shards. `seed` decides dropout, and
    random start weights.
    """

    _checks_batches = True
    _keeps_copies = False  # Only `autotune train` can recover from a second copy, and its trials time that.
    _transport: Transport | None = None
    _table: Family | None = None  # For a model object whose table is still to be proved.

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str] | ModelSource,
        plan: Plan,
        optimizer: OptimizerFactory = fused_adamw,
        max_grad_norm: float | None = 1.0,
        *,
        precision: Precision | None = None,
        seed: int = 0,
    ) -> None:
        check_arguments(plan, max_grad_norm, precision)
        self._unbalanced: str | None = None  # It refuses the first step, and so lets a checkpoint's run go on.
        checked = isinstance(model, ModelSource) or self._table  # A command checks its own plans.
        if isinstance(model, str | os.PathLike):
            model = find_model(model, lora=plan.lora)
            self._unbalanced = None if model.folder else unbalanced_refusal(model.config, model.shape)
        given, model = model, from_peft(model)
        self._layout = layout = resolve(
            plan, model.shape if isinstance(model, ModelSource) else describe(model, self._table)
        )
        if isinstance(model, nn.Module):
            require_stock_ends(model)
            if plan.lora and not layout.shape.adapters:
                raise InputError(f"{plan._origin}: is for LoRA, but the model has no adapter. Pass a peft model.")
        if not any(param.trainable for _, param in layout.params.values()):
            raise InputError("Every parameter of the model is frozen, so there is nothing to train.")
        if plan.copies > 1 and not self._keeps_copies:
            warnings.warn('"copies" is for `autotune train`. Trainer keeps no second copy.', stacklevel=2)
        self._device = device = self._find_device()
        config, dtype = config_values(model.config, layout.shape), agreed_dtype(precision, device)
        limit = max_grad_norm and float(max_grad_norm)
        check_world(plan, layout, device, configs=config, seeds=seed, precisions=dtype, clipping_norms=limit)
        self._agreement = Agreement(device) if self._checks_batches and layout.world_size > 1 else None
        self._max_grad_norm, self._seed, self._steps = max_grad_norm, seed, 0

        # While the ranks are in step. NCCL may wait only so long, and a rank's weights may take minutes.
        buckets = gradient_buckets(layout)
        self._comm = ProcessGroups(device, *communicators(layout, buckets), self._transport)
        connect_edges(layout, self._comm, device, plan.global_batch or plan.world_size, plan.seq_len or 2)
        connect_all_to_all(layout, self._comm, device)
        self._closed = False
        try:
            skeleton, weights = self._start(given, model, seed)
            if not checked:
                require_right_cuts(skeleton, layout, self._comm.rank, device, dtype)
                require_proved(skeleton, layout)
            self._model = ShardedModel(skeleton, layout, self._comm, device, dtype)
            zero = self._model.zero
            self._state = TrainingState(layout, zero, self._comm.transport)
            self._load(weights, from_rank_zero=isinstance(model, nn.Module))
            self._gradients = Gradients(self._model.params, layout, buckets, self._comm, self._model.weight_grads)
            zero.adopt_gradients()
            self._trained = {name: named(shard, name) for name, shard in zero.masters.items() if shard.requires_grad}
            self._adopt(*make_optimizer(optimizer, self._trained, layout))
        except InputError:  # Every rank raises it, so they all get here.
            self._comm.close()
            raise
        keeps = self._keeps_copies and min(plan.copies, plan.world_size) > 1
        self._second = SecondCopy(layout, zero.masters, self.optimizer, self._comm) if keeps else None
        self._grads = [(master, master.grad) for master in zero.masters.values()]
        self._pipeline = Pipeline(self._model, self._gradients)
        self._local_rows = LocalRows(layout.shape, device)
        self._checkpoints = Checkpoints(self._state, config, device)

    def _start(self, given: Any, model: Any, seed: int) -> tuple[Any, Weights]:
        """Returns a skeleton to cut, and the start weights. `model` is what was `given`, less peft's wrappers."""
        self._source = model if isinstance(model, ModelSource) else None
        if isinstance(model, ModelSource):
            skeleton, weights = model.start(seed, self._device)
            self._entries = _entries(
                skeleton, skeleton, {*self._layout.params, *(each.name for each in self._layout.shape.towers)}
            )
        else:
            skeleton, tensors = weightless_copy(model), stored_tensors(model)
            rebind_patches(skeleton, given)
            weights = ((name, tensor) for name, tensor in tensors.items() if name in self._layout.params)
            self._entries = _entries(given, model, self._layout.params)
        if words := slow_kernel_words(type(skeleton), self._device.type):
            warnings.warn(words, stacklevel=2)
        if isinstance(model, ModelSource) and model.lora:
            self._entries = {peft_key(key, self._layout.shape): entry for key, entry in self._entries.items()}
        return skeleton, weights

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._state.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        factory = same_settings(optimizer)
        tried = check_optimizer(optimizer, with_hooks(factory, optimizer), self._trained, self._layout)
        self._adopt(optimizer, factory, tried)

    def _adopt(self, optimizer: torch.optim.Optimizer, factory: OptimizerFactory, tried: bool) -> None:
        self._state.adopt(optimizer)
        self._factory, self._hooks = factory, hook_ids(optimizer)
        self._watched = None if tried else 0  # The updates since it became possible that the ranks' copies drift.
        (self._rates_alike,) = alike([plain_rates(optimizer)], self._device)  # Ranks may have different groups.

    def _find_device(self) -> torch.device:
        return join_world()

    def _load(self, weights: Weights, from_rank_zero: bool) -> None:
        self._state.load_weights(weights, from_rank_zero)

    def step(
        self, batch: Mapping[str, Any] | Batch, *, local: bool = False, loss: LossFunction | None = None
    ) -> StepResult:
        """One optimizer step on the global batch, which must be the same on every rank.

        With `local`, each rank passes its own rows instead. `loss` takes what log_probs() gives for the global batch,
        and returns the scalar to minimise in place of the mean cross-entropy.
        """
        if not (loss is None or callable(loss)):
            raise InputError(f"loss is a {type(loss).__name__}. Pass a function of the log-probabilities.")
        if self._unbalanced and not self._steps:
            raise InputError(self._unbalanced)
        whole, differs = self._read(batch, local)
        own = None if loss is None else OwnLoss(loss, whole, self._comm, derive_seed(self._seed, self._steps))
        hooked = self._layout.world_size > 1 and hook_ids(self.optimizer) != self._hooks
        commit = self._commit(whole, lambda: [differs, hooked or bool(own and own.differs)], own)
        if self._agreement:
            self._agreement.settle(commit.votes[0])
        if commit.votes[1]:
            self._settle(bool(own and own.differs))
        if not whole.labels:  # Weight decay and momentum would move the weights.
            self._steps += 1
            warnings.warn(f"Step {self._steps} has no labels, so it made no update.", stacklevel=2)
            return StepResult(0.0, 0.0)
        self._apply(commit.result)
        if self._watched is not None:
            self._watched += 1
            require_no_drift(self.optimizer, self._trained, self._layout, self._watched)
        return commit.result

    def _settle(self, loss_differs: bool) -> None:
        """Follows a step's second vote: some rank's loss differs, or its optimizer has other hooks than before."""
        if any(gathered(loss_differs)):
            raise InputError(
                "The ranks' loss functions have different gradients. Each gets the global batch's log-probabilities, "
                "so all else that it uses must be of the global batch too, and the same on every rank."
            )
        check_optimizer(self.optimizer, with_hooks(self._factory, self.optimizer), self._trained, self._layout)
        self._hooks, self._watched = hook_ids(self.optimizer), 0  # Only some ranks may have the hook.

    def _read(self, batch: Mapping[str, Any] | Batch, local: bool = False) -> tuple[Batch, bool]:
        """With whether this rank differs from the others."""
        self._require_open()
        if local:
            batch = self._local_rows.join(batch)
        if not self._agreement:
            return read_batch(batch, self._layout.shape), False
        return self._agreement.read(batch, self._layout.shape, plain_rates(self.optimizer) if self._rates_alike else [])

    def _commit(self, whole: Batch, votes: Callable[[], list[bool]], own: OwnLoss | None = None) -> Commit:
        """The step up to its update. It changes no state."""
        zero = self._model.zero
        for master, grad in self._grads:
            master.grad = grad  # In case the caller's optimizer.zero_grad() has dropped it.
        self._gradients.zero()
        if self._second:
            self._second.drop_gradients()
        with zero.stepping(), fork_rng(self._device), torch.enable_grad():
            loss = self._pipeline.accumulate(whole, self._seed, self._steps, own)
        totals = torch.cat([self._gradients.finish(loss), *(loss.new_full((1,), vote) for vote in votes())])
        if zero.in_use:
            totals[0] += zero.finish()
        if self._second:
            self._second.take_gradients()
        # The commit point, and the one wait for the device.
        squared_norm, mean_loss, *counted = self._comm.total(totals).tolist()
        return Commit(StepResult(mean_loss, math.sqrt(squared_norm)), [count > 0 for count in counted])

    def _require_finite(self, result: StepResult) -> None:
        if not math.isfinite(result.loss + result.grad_norm):
            raise NotFinite(
                f"Step {self._steps + 1} has the loss {result.loss:.4g} and the gradient norm {result.grad_norm:.4g}, "
                "so it was not applied. Try a lower learning rate."
            )

    def _apply(self, result: StepResult) -> None:
        self._require_finite(result)
        factor = 1.0 if self._max_grad_norm is None else self._max_grad_norm / (result.grad_norm + 1e-6)
        update(self.optimizer, min(factor, 1.0), self._gradients, self._model.zero)
        self._steps += 1

    def log_probs(self, batch: Mapping[str, Any], *, local: bool = False) -> Tensor:
        """Each label's log-probability in the global batch, and 0 where it is ignored.

        It is (rows, seq_len - 1), and the same on every rank. Dropout is off, and it has no gradient.
        """
        whole, differs = self._read(batch, local)
        found = log_probs(self._comm, self._pipeline.evaluate(whole))
        if self._agreement:
            self._agreement.settle(bool(self._comm.total(found.new_full((1,), differs))))
        return found

    def evaluate(self, batch: Mapping[str, Any] | Batch, *, local: bool = False) -> float:
        """The mean cross-entropy over the batch's labels, with dropout off, or NaN if it has none."""
        whole, differs = self._read(batch, local)
        loss = self._pipeline.evaluate(whole).sum(dtype=torch.float64)
        total, differing = self._comm.total(torch.stack([loss, loss.new_full((), differs)])).tolist()
        if self._agreement:
            self._agreement.settle(differing > 0)
        if not whole.labels:
            warnings.warn("The batch has no labels, so it has no loss.", stacklevel=2)
        return total / whole.labels if whole.labels else math.nan

    @property
    def steps(self) -> int:
        """The steps that have been applied, those of a loaded checkpoint included."""
        return self._steps

    def save_checkpoint(
        self, folder: str | os.PathLike[str], *, keep: int = 3, metadata: Mapping[str, Any] | None = None
    ) -> Future[Path]:
        """Copies the state, and writes it to a new checkpoint in `folder` while training goes on.

        The future gives the checkpoint's path once it is whole, or raises RunError. Then all but the newest `keep` are
        removed. `metadata` is your own, such as a scheduler's state_dict, and load_checkpoint returns it as it was.
        """
        self._require_open()
        return self._checkpoints.save(Path(folder), self._steps, self._seed, keep, metadata)

    def load_checkpoint(self, folder: str | os.PathLike[str]) -> dict[str, Any] | None:
        """Goes on from the newest good checkpoint in `folder`, and returns its metadata, or None if there is none.

        `folder` may also be one checkpoint. The plan and the number of ranks may differ from those that saved it.
        """
        self._require_open()
        if (index := self._checkpoints.load(Path(folder))) is None:
            return None
        self._steps, self._seed = index.step, index.seed
        metadata: dict[str, Any] = decode(index.metadata)
        return metadata

    def full_state_dict(self) -> dict[str, Tensor]:
        """On rank 0, a copy of the unsharded model's `state_dict()`, in fp32 on the CPU. Empty on other ranks."""
        self._require_open()
        torch.cuda.empty_cache()  # NCCL connects these peers now, and cannot use what torch has cached.
        whole = self._state.collect(self._state.masters)
        if self._comm.rank:
            return {}
        whole |= self._source.tower_weights(self._seed) if self._source else {}
        return {key: whole[entry] if isinstance(entry, str) else entry.cpu() for key, entry in self._entries.items()}

    def close(self) -> None:
        """Waits for a save, and frees this trainer's process groups and memory. The default process group stays.

        It raises the error of the last save, if that failed and no rank has asked its future.
        """
        if failure := self._close():
            raise failure

    def _close(self) -> BaseException | None:
        failure = None
        if not self._closed:
            failure = self._checkpoints.unseen_failure()
            self._checkpoints.close()
            self._local_rows.close()
            self._comm.close()
            self._release()
        return failure

    def _release(self) -> None:
        if not self._closed:
            self._closed = True
            del self._model, self._gradients, self._grads, self._state, self._checkpoints, self._trained, self._pipeline
            del self._factory
            self._second = None
            gc.collect()  # The wrapped modules refer back to the model.

    def _require_open(self) -> None:
        if self._closed:
            raise RunError("This trainer is closed.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Destroying a group is collective. After an error on this rank alone it would hang on NCCL, and on gloo it
        # would make the peers fail first, and take the blame.
        if kind is None:
            self.close()
        elif kind is NotFinite:
            self._close()
        else:
            self._release()
