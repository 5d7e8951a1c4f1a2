"""`Trainer`: the one step function behind training, trials and tests."""

import gc
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.errors import InputError, RunError
from trainer.layout.order import Phase, communicators, gradient_buckets
from trainer.layout.shards import Layout, resolve
from trainer.layout.tokens import micro_batch_rows
from trainer.layout.transfers import on_rank_zero
from trainer.models.describe import describe, require_stock_ends
from trainer.models.source import ModelSource, find_model
from trainer.models.weights import Weights, derive_seed, fork_rng, seed_device, weightless_copy
from trainer.parallel.batch import Batch, read_batch
from trainer.parallel.gradients import Gradients
from trainer.parallel.links import Links
from trainer.parallel.model import ShardedModel, unwatched
from trainer.parallel.move import move, take
from trainer.parallel.vocabulary import IGNORED
from trainer.parallel.world import DTYPES, Precision, default_precision, join_world
from trainer.plan import Plan

# Their update of an element depends on the rest of its tensor, which a shard lacks.
NOT_ELEMENTWISE = ("muon", "adafactor", "lbfgs", "shampoo", "soap", "lamb", "lars", "novograd", "galore")

OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


@dataclass(frozen=True)
class StepResult:
    loss: float  # The mean over the batch's labels.
    grad_norm: float  # Before clipping.


def fused_adamw(params: list[nn.Parameter], lr: float = 1e-4) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr=lr, weight_decay=0.0, fused=True)


class Trainer:
    """Trains `model` under `plan`, to the same result as one process. Every rank makes every call.

    `model` is a transformers causal LM, which is left unchanged and whose weights on rank 0 are the start, or anything
    that `--model` takes. `optimizer` gets this rank's shards. `seed` decides dropout, and random start weights.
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
    ) -> None:
        if not isinstance(plan, Plan):
            raise InputError(f"plan is a {type(plan).__name__}. Pass what load_plan(path) returns.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise InputError(f"max_grad_norm is {max_grad_norm}. Use a positive number, or None for no clipping.")
        if precision is not None and precision not in DTYPES:
            raise InputError(f"precision is {precision!r}. Use 'fp32' or 'bf16'.")
        if isinstance(model, str | os.PathLike):
            model = find_model(model)
        self._layout = layout = resolve(plan, model.shape if isinstance(model, ModelSource) else describe(model))
        if isinstance(model, nn.Module):
            require_stock_ends(model)
        if not any(param.trainable for _, param in layout.params.values()):
            raise InputError("Every parameter of the model is frozen, so there is nothing to train.")
        self._device = device = join_world()
        _check_world(plan, layout, seed, device)
        self._max_grad_norm, self._seed, self._steps = max_grad_norm, seed, 0

        if isinstance(model, ModelSource):
            skeleton, weights = model.start(seed, device)
        else:
            skeleton, weights = weightless_copy(model), model.named_parameters()
        # The keys of the unsharded state_dict, each with its parameter's first name, or with its buffer.
        names = {tensor: name for name, tensor in skeleton.named_parameters()}
        self._entries = {key: names.get(value, value) for key, value in skeleton.state_dict(keep_vars=True).items()}
        buckets = gradient_buckets(layout)
        self._links = Links(device, *communicators(layout, buckets))
        self._closed = False
        try:
            dtype = DTYPES[precision or default_precision(device.type)]
            self._model = ShardedModel(skeleton, layout, self._links, device, dtype)
            self._load(weights, from_rank_zero=isinstance(model, nn.Module))
            self._gradients = Gradients(self._model.params, layout, buckets, self._links)
            self.optimizer = optimizer([shard for shard in self._model.params.values() if shard.requires_grad])
            _check_optimizer(self.optimizer)
        except InputError:  # Every rank raises it, so they all get here.
            self._links.close()
            raise
        self._grads = [(shard, shard.grad) for shard in self._model.params.values()]

    def _load(self, weights: Weights, from_rank_zero: bool) -> None:
        layout = self._layout
        for name, whole in weights:
            param, shard = layout.params[name][1], self._model.params[name]
            if from_rank_zero and isinstance(whole, Tensor):
                move(whole, on_rank_zero(param.whole, layout.world_size), shard, layout.holdings(name), param.dim)
            else:
                take(whole, shard, layout.held(name, self._links.rank), param.dim)

    def step(self, batch: Mapping[str, Any]) -> StepResult:
        """One optimizer step on the global batch, which must be the same on every rank."""
        self._require_open()
        whole = read_batch(batch, self._layout.shape)
        loss_scale = 1 / max(int((whole.targets != IGNORED).sum()), 1)
        for shard, grad in self._grads:
            shard.grad = grad  # In case the caller's optimizer.zero_grad() has dropped it.
        self._gradients.zero()
        with fork_rng(self._device), torch.enable_grad():
            totals = self._gradients.finish(self._accumulate(whole, loss_scale))
        if self._layout.world_size > 1:
            self._links.all_reduce(totals, tuple(range(self._layout.world_size))).wait()
        squared_norm, mean_loss = totals.tolist()  # The commit point, and the step's one wait for the device.
        result = StepResult(mean_loss, math.sqrt(squared_norm))
        if not math.isfinite(result.loss + result.grad_norm):
            raise RunError(
                f"Step {self._steps + 1} has the loss {result.loss} and the gradient norm {result.grad_norm}, "
                "so it was not applied. Try a lower learning rate."
            )
        if self._max_grad_norm is not None and (factor := self._max_grad_norm / (result.grad_norm + 1e-6)) < 1:
            self._gradients.scale(factor)
        self.optimizer.step()
        self._steps += 1
        return result

    def _accumulate(self, whole: Batch, loss_scale: float) -> Tensor:
        def start(rows: range) -> Batch:
            # Ranks hold different heads or tokens, so they must not draw the same dropout masks.
            seed_device(self._device, derive_seed(self._seed, self._steps, self._links.rank, rows.start))
            return whole.rows(rows)

        passes = micro_batch_rows(len(whole.ids), self._layout.micro_batches)
        if balance := self._model.new_balance():
            for rows in passes[1:]:
                self._model.count_choices(start(rows), balance)
        loss = torch.zeros((), dtype=torch.float64, device=self._device)
        for rows in passes:
            watch = self._launch_buckets if rows is passes[-1] else unwatched
            loss += self._model.forward_backward(start(rows), loss_scale, watch, balance)
        return loss

    def _launch_buckets(self, phase: Phase, block: str) -> None:
        if phase == "backward":
            self._gradients.launch(block)

    def full_state_dict(self) -> dict[str, Tensor]:
        """On rank 0, a copy of the unsharded model's `state_dict()`, in fp32 on the CPU. Empty on other ranks."""
        self._require_open()
        torch.cuda.empty_cache()  # NCCL connects these peers now, and cannot use what torch has cached.
        whole = self._collect(self._model.params)
        if self._links.rank:
            return {}
        return {key: whole[entry] if isinstance(entry, str) else entry.cpu() for key, entry in self._entries.items()}

    def _collect(self, shards: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Joins tensors that are cut as the parameters are, on rank 0."""
        joined = {}
        for name, shard in shards.items():
            param = self._layout.params[name][1]
            after = on_rank_zero(param.whole, self._layout.world_size)
            target = shard.new_empty(param.shape_of(*after[self._links.rank]))
            move(shard, self._layout.holdings(name), target, after, param.dim)
            joined[name] = target.cpu()
        return joined

    def close(self) -> None:
        """Frees the process groups and the memory of this trainer. The default process group stays."""
        if not self._closed:
            self._links.close()
            self._release()

    def _release(self) -> None:
        if not self._closed:
            self._closed = True
            del self._model, self._gradients, self._grads, self.optimizer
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
        else:
            self._release()


def _check_world(plan: Plan, layout: Layout, seed: int, device: torch.device) -> None:
    if plan.world_size != dist.get_world_size():
        raise InputError(
            f"{plan._origin}: is for {plan.world_size} ranks, but this world has {dist.get_world_size()}. "
            f"Launch {plan.world_size}, or tune a plan for {dist.get_world_size()}."
        )
    mine = derive_seed(layout.shape, layout.groups, sorted(layout.recomputed), layout.micro_batches, seed)
    extremes = torch.tensor([mine, -mine], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if extremes.sum().item():
        raise InputError("The ranks were given different plans, models or seeds. Give every rank the same.")


def _check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer(params) returned a {type(optimizer).__name__}, not a torch optimizer.")
    if any(word in kind.__name__.lower() for kind in type(optimizer).__mro__ for word in NOT_ELEMENTWISE):
        raise InputError(
            f"{type(optimizer).__name__} does not update each element on its own, so its result would depend on the "
            "plan. Use an element-wise optimizer such as AdamW or SGD."
        )
