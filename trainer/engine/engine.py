"""`Engine`: the one implementation of a step, behind `Trainer`, training runs, trials and verification."""

import gc
import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from torch.optim import Optimizer

from trainer.batch import Batch, read_batch
from trainer.blocks.figures import PLAIN, ScoreForm
from trainer.checkpoint.checkpoints import Checkpoints
from trainer.checkpoint.state import TrainingState
from trainer.comm.groups import ProcessGroups, Transport
from trainer.comm.route import connect_all_to_all
from trainer.comm.world import Precision, join_world
from trainer.engine.agreement import agreed_dtype, alike, check_world
from trainer.engine.edges import connect_edges
from trainer.engine.local_rows import LocalRows
from trainer.engine.micro_batches import Divider, Spread
from trainer.engine.model import ShardedModel
from trainer.engine.own_loss import Weigher
from trainer.engine.pipeline import Pipeline
from trainer.engine.preferences import PairLoss, margins
from trainer.engine.routing import ExpertLoad
from trainer.engine.start import ModelObject, start_of
from trainer.errors import InputError, NotFinite
from trainer.layout.order import communicators, gradient_buckets
from trainer.layout.resolving import resolve
from trainer.layout.shards import Layout
from trainer.models.identity import config_values
from trainer.models.kernels import slow_kernel_words
from trainer.models.lora.peft_form import as_in_peft
from trainer.models.source import ModelSource
from trainer.models.weights import fork_rng
from trainer.plan import Plan
from trainer.state.gradients import Gradients
from trainer.state.muon import MuonAdamW, Orthogonalizer
from trainer.state.replicas import StateReplica
from trainer.state.update import update

OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer]
PAIR_FIGURES, LOAD_FIGURES = ("margin", "accuracy"), ("expert_load", "idle_experts")
FIGURES = *PAIR_FIGURES, *LOAD_FIGURES


@dataclass(frozen=True)
class StepResult:
    loss: float  # The mean over the batch's labels, or the value of the caller's own loss.
    grad_norm: float  # The norm before clipping.


@dataclass(frozen=True)
class Commit:
    """The sums over all ranks that end a step's backward. With them, a rank can finish the step alone."""

    result: StepResult
    votes: list[bool]  # For each vote, this says whether any rank cast it.
    spread: Spread
    figures: dict[str, float]  # It has those of FIGURES that the step has.


def fused_adamw(params: list[nn.Parameter], lr: float = 1e-4) -> Optimizer:
    return torch.optim.AdamW(params, lr=lr, weight_decay=0.0, fused=True)


def named(tensor: nn.Parameter, name: str) -> nn.Parameter:
    vars(tensor)["param_name"] = name
    return tensor


class Engine:
    """One rank's shards, gradients and optimizer under a plan. Every rank makes every call, with input that is valid.

    If `optimizer` is None, call use_optimizer() next. Unless `load`, the shards are left unfilled: call
    load_start_weights() or fill `state` in another way. Where the plan has `copies`, call fill_replica() after that.
    `check` may refuse the model's skeleton before it is sharded, by raising InputError on every rank.
    """

    def __init__(
        self,
        source: ModelSource | ModelObject,
        plan: Plan,
        optimizer: OptimizerFactory | None = fused_adamw,
        max_grad_norm: float | None = 1.0,
        *,
        precision: Precision | None = None,
        seed: int = 0,
        device: torch.device | None = None,
        transport: Transport | None = None,
        load: bool = True,
        check: Callable[[Any, Layout, torch.device, torch.dtype], None] | None = None,
        scoring: ScoreForm = PLAIN,
    ) -> None:
        self.layout = layout = resolve(plan, source.shape)
        self.device = device = device or join_world()
        config, dtype = config_values(source.config, layout.shape), agreed_dtype(precision, device)
        limit = max_grad_norm and float(max_grad_norm)
        check_world(
            plan,
            layout,
            device,
            batch_tokens=plan.batch_tokens,
            configs=config,
            seeds=seed,
            precisions=dtype,
            clipping_norms=limit,
        )
        self.seed, self.steps, self.closed = seed, 0, False
        self._source, self._max_grad_norm = source if isinstance(source, ModelSource) else None, max_grad_norm

        # Connect while the ranks are in step. NCCL may wait only so long, and a rank's weights may take minutes.
        buckets = gradient_buckets(layout)
        self.comm = comm = ProcessGroups(device, *communicators(layout, buckets), transport)
        connect_edges(layout, comm, device, plan.global_batch or plan.world_size, plan.seq_len or 2)
        connect_all_to_all(layout, comm, device)
        try:
            skeleton, self._start_weights, self._entries = start_of(source, seed, device)
            if words := slow_kernel_words(type(skeleton), device.type):
                warnings.warn(words, stacklevel=2)
            if check:
                check(skeleton, layout, device, dtype)
            self.model = model = ShardedModel(skeleton, layout, comm, device, dtype, scoring)
            model.places = alike([model.places], device)[0] and model.places  # Only some ranks' mixers may be patched.
            self.state = TrainingState(layout, model.zero, comm.transport)
            if load:
                self.load_start_weights()
        except InputError:  # Every rank raises it, so they all get here.
            comm.close()
            raise
        self._gradients = Gradients(model.params, layout, buckets, comm, model.weight_grads)
        model.zero.adopt_gradients()
        masters = self.state.masters
        self.trained = {name: named(master, name) for name, master in masters.items() if master.requires_grad}
        self.grads = {master: master.grad for master in masters.values()}
        self.pipeline, self.local_rows = Pipeline(model, self._gradients), LocalRows(layout.shape, device)
        self.divide = Divider(model, plan)
        self.checkpoints = Checkpoints(self.state, config, device, self._source)
        self.replica: StateReplica | None = None
        self._muon: Orthogonalizer | None = None
        self._load: ExpertLoad | None = None
        if optimizer:
            self.use_optimizer(optimizer(list(self.trained.values())))

    @property
    def optimizer(self) -> Optimizer:
        return self.state.optimizer

    def use_optimizer(self, optimizer: Optimizer) -> None:
        self.state.adopt(optimizer)
        if min(self.layout.step.copies, self.layout.world_size) > 1:
            self.replica = StateReplica(self.layout, self.state.masters, optimizer, self.comm)
        self._muon = None
        if isinstance(optimizer, MuonAdamW):
            self._muon = Orthogonalizer(optimizer, self.layout, self.state.masters, self._replicas, self.comm)

    @property
    def _replicas(self) -> Mapping[str, Tensor]:
        return self.replica.tensors if self.replica else {}

    def watch_experts(self, bias_rate: float) -> None:
        """From now on, each step counts the experts' loads, and its update moves their routing bias by so much."""
        if any(block.experts for block in self.layout.shape.blocks):
            self._load = ExpertLoad(self.layout, self.comm.rank, self.device, bias_rate)
            self.model.loads = self._load.by_block

    def load_start_weights(self) -> None:
        """Each rank reads its own shards of a stored model. Those of a model object come from rank 0."""
        weights, self._start_weights = self._start_weights, iter(())
        self.state.load_weights(weights, from_rank_zero=not self._source)

    def fill_replica(self) -> None:
        """Copies the state to the ranks that keep its replica, if there is one. Call it once the state is filled."""
        self._start_weights = iter(())  # If they were not needed, they may still hold memory.
        if self.replica:
            self.replica.fill()

    def reshare(self, shares: tuple[float, ...] | None) -> None:
        """Gives the ranks new shares of the tokens. No state moves."""
        self.layout = self.model.layout = replace(self.layout, shares=shares)

    def forward_backward(
        self,
        batch: Batch,
        votes: Callable[[], list[bool]] = lambda: [False, False],
        own: Weigher | Tensor | None = None,
        scores: Tensor | None = None,
    ) -> Commit:
        """Runs a step up to its update, and changes no state. This rank's `votes` travel with the closing sum.

        See Pipeline.accumulate() for `own` and `scores`.
        """
        zero = self.model.zero
        for master, grad in self.grads.items():
            master.grad = grad  # The caller's optimizer.zero_grad() may have dropped it.
        self._gradients.zero()
        if self.replica:
            self.replica.drop_gradients()
        if self._load:
            self._load.counts.zero_()
        pairs = PairLoss(batch, self.comm) if batch.pairs else None
        quiet = self.pipeline.without_dropout() if pairs else nullcontext()  # The reference had none.
        with zero.stepping(), fork_rng(self.device), torch.enable_grad(), quiet:
            loss = self.pipeline.accumulate(parts := self.divide(batch), self.seed, self.steps, pairs or own, scores)
        sums = [self._gradients.finish(loss), *(loss.new_full((1,), vote) for vote in votes())]
        voted, names = len(sums) - 1, [*(PAIR_FIGURES if pairs else ()), *(LOAD_FIGURES if self._load else ())]
        totals = torch.cat([*sums, *([pairs.figures] if pairs else []), *([self._load.counts] if self._load else [])])
        if zero.in_use:
            totals[0] += zero.finish()
        if self.replica:
            self.replica.take_gradients()
        totals = self.comm.total(totals)
        if self._load:
            first, counts = totals.tensor_split([-len(self._load.counts)])
            totals = torch.cat([first, self._load.settle(counts)])
        # This is the commit point, and the one wait for the device. Muon has a second of each.
        squared_norm, mean_loss, *rest = totals.tolist()
        result = StepResult(mean_loss, math.sqrt(squared_norm))
        if self._muon and math.isfinite(result.loss + result.grad_norm):
            self._muon.prepare(self._clipping(result))
            self.comm.total(loss.new_zeros(1)).tolist()
        figures = dict(zip(names, rest[voted:], strict=True))
        return Commit(result, [count > 0 for count in rest[:voted]], parts.spread, figures)

    def _clipping(self, result: StepResult) -> float:
        return 1.0 if self._max_grad_norm is None else min(self._max_grad_norm / (result.grad_norm + 1e-6), 1.0)

    def require_finite(self, result: StepResult) -> None:
        if not math.isfinite(result.loss + result.grad_norm):
            raise NotFinite(
                f"Step {self.steps + 1} has the loss {result.loss:.4g} and the gradient norm {result.grad_norm:.4g}, "
                "so it was not applied. Try a lower learning rate."
            )

    def apply(self, result: StepResult) -> None:
        """Clips the gradients of the last forward_backward() and updates the weights. It needs no other rank."""
        self.require_finite(result)
        if self.model.zero.uploaded:  # A save reads offloaded state in place.
            self.checkpoints.wait()
        if self._load:
            self._load.update_biases(self.state.masters, self._replicas)
        update(self.optimizer, self._clipping(result), self._gradients, self.model.zero)
        self.steps += 1

    def step(self, batch: Mapping[str, Any] | Batch) -> StepResult:
        self.apply(result := self.forward_backward(read_batch(batch, self.layout.shape)).result)
        return result

    def token_losses(self, batch: Batch) -> Tensor:
        """Returns this rank's share of each token's score, with dropout off."""
        with torch.inference_mode(False):  # What a pass caches must serve a later step too.
            return self.pipeline.evaluate(self.divide(batch))

    def evaluate(self, batch: Batch, vote: bool = False) -> tuple[float, bool]:
        """Returns the sum of the loss's terms with dropout off, and whether any rank cast its vote."""
        losses = self.token_losses(batch)
        if batch.pairs:
            losses = -logsigmoid(margins(batch, self.comm.total(losses))) / self.layout.world_size
        loss = losses.sum(dtype=torch.float64)
        total, votes = self.comm.total(torch.stack([loss, loss.new_full((), vote)])).tolist()
        return total, votes > 0

    def full_state_dict(self) -> dict[str, Tensor]:
        whole = self.state.collect(self.state.masters)
        if self.comm.rank:
            return {}
        whole |= self._source.encoder_weights(self.seed) if self._source else {}
        return {
            key: as_in_peft(own, whole[own]) if isinstance(own, str) else own.cpu()
            for key, own in self._entries.items()
        }

    def close(self) -> BaseException | None:
        """Waits for a save, and frees the process groups and the memory. Returns the save's error, if none saw it."""
        if self.closed:
            return None
        failure = self.checkpoints.unseen_failure()
        self.checkpoints.close()
        self.local_rows.close()
        self.comm.close()
        self.release()
        return failure

    def release(self) -> None:
        """Frees the memory alone, which needs no other rank."""
        if not self.closed:
            self.closed, self.replica, self._muon, self._load = True, None, None, None
            del self.model, self.state, self.trained, self.grads, self.pipeline, self.checkpoints, self._gradients
            del self.divide
            gc.collect()  # The wrapped modules refer back to the model.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Destroying a group is collective. After an error on this rank alone it would hang on NCCL, and on gloo it
        # would make the peers fail first, and take the blame.
        if kind not in (None, NotFinite):
            self.release()
        elif (failure := self.close()) and kind is None:
            raise failure
