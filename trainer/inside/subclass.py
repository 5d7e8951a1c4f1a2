"""`with_plan`, and the methods that it overrides. The stock loop, loaders, losses and callbacks stay as they are."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from transformers.trainer import SCHEDULER_NAME

from trainer.checks.arguments import check_trainable
from trainer.comm.world import join_world
from trainer.environment import NCCL
from trainer.errors import InputError, NotFinite
from trainer.inside import settings
from trainer.inside.callbacks import events_with_weights
from trainer.inside.forward import StandIn
from trainer.inside.optimizer import ShardedOptimizer
from trainer.inside.sharded import ShardedObject, as_source
from trainer.inside.steps import PLAIN, AccumulatedStep, known_loss, score_ahead
from trainer.inside.tuning import tuned_plan
from trainer.plan import Plan, load_plan
from trainer.private.trl import add_metric, set_gatherer

Stock = TypeVar("Stock", bound=type)
TUNING = "trials", "budget", "memory_limit", "host_memory"
if not dist.is_initialized():  # A script's TrainingArguments make the process group, which may be before with_plan().
    os.environ.update(NCCL | dict(os.environ))


def with_plan(stock: Stock, plan: Plan | str | os.PathLike[str] | None = None, **tuning: Any) -> Stock:
    """Returns a subclass of transformers' Trainer, or of one of TRL's, that trains under `plan`.

    With no plan it tunes one first, and `tuning` may have the trials, budget, memory_limit and host_memory for that.
    """
    if not (isinstance(stock, type) and issubclass(stock, transformers.Trainer)):
        raise InputError(f"with_plan takes a class such as SFTTrainer, and not {stock!r:.60}.")
    if odd := [name for name in tuning if plan is not None or name not in TUNING]:
        raise InputError(f"with_plan does not take {odd[0]}. With no plan, it takes {', '.join(TUNING)}.")
    if not isinstance(plan, Plan | str | os.PathLike | None):
        raise InputError(f"plan is a {type(plan).__name__}. Pass a Plan or its path.")
    settings.check_class(stock)
    plan = plan if isinstance(plan, Plan | None) else load_plan(plan)
    bases = (stock,) if issubclass(stock, UnderPlan) else (UnderPlan, stock)
    made: Any = type(stock.__name__, bases, {"plan": plan, "_tuning": tuning, "__module__": __name__})
    return made


class UnderPlan:
    """The model is sharded for as long as a call trains or evaluates. Before and after, it is whole on the host."""

    accelerator: Any  # These four are the stock trainer's.
    args: Any
    callback_handler: Any
    model: Any
    plan: Plan | None
    _tuning: Mapping[str, Any]
    _policy: StandIn | None = None
    _reference: StandIn | None = None

    def create_accelerator_and_postprocess(self: Any) -> None:
        def prepare_model(model: Any, *args: Any, **kwargs: Any) -> Any:
            is_ours = model is self.model or model is getattr(self, "ref_model", None)
            return model if is_ours else stock(model, *args, **kwargs)

        settings.check_training_arguments(self.args)
        _stock(self).create_accelerator_and_postprocess()
        settings.check_launch(self.accelerator, self.args)
        stock, self.accelerator.prepare_model = self.accelerator.prepare_model, prepare_model

    def _validate_args(self: Any) -> None:
        _stock(self)._validate_args()
        settings.check_functions(self)

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """It stays on the host."""

    def _shard(self: Any) -> None:
        if (device := join_world(self.args.device.type)).type != self.args.device.type:
            raise InputError(f"The job is on {self.args.device.type}, but its process group is for {device.type}.")
        self.plan = self.plan or tuned_plan(self, self._tuning, device)
        plan, balance = self.plan.model_copy(update={"copies": 1}), getattr(self, "router_aux_loss_coef", None)
        check_trainable(as_source(self.model), plan)
        common = plan, settings.precision_of(self), self.args.seed
        clipping = max(self.args.max_grad_norm, 0) or None
        self._policy = StandIn(ShardedObject(self.model, *common, clipping, balance))
        if (reference := getattr(self, "ref_model", None)) is not None:
            self._reference = StandIn(ShardedObject(reference.requires_grad_(False), *common, None, 0.0))
        if balance:
            self.aux_loss_enabled = False  # The engine adds that loss.
        if getattr(self, "use_vllm", False):
            set_gatherer(self.vllm_generation, self._policy.sharded.gathered_params)

    def _unshard(self: Any) -> None:
        if isinstance(self.optimizer, ShardedOptimizer):
            self.optimizer = self.callback_handler.optimizer = self.optimizer.release()
        for each in filter(None, (self._policy, self._reference)):
            each.remove()
            each.sharded.close()
        self._policy = self._reference = None
        vars(self.callback_handler).pop("call_event", None)

    @contextmanager
    def _unsharding(self) -> Iterator[None]:
        """After an error that only some ranks may have, the shards stay, and save_model() still has their weights."""
        try:
            yield
        except (InputError, NotFinite):
            self._unshard()
            raise
        self._unshard()

    @contextmanager
    def _sharded(self) -> Iterator[None]:
        with nullcontext() if self._policy else self._unsharding():
            if not self._policy:
                self._shard()
            yield

    def gather_weights(self) -> None:
        """Gives the model object its weights of now, until the next step. Every rank calls it."""
        if self._policy:
            self._policy.sharded.gather()

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._unshard()
        with self._unsharding():
            return _stock(self).train(*args, **kwargs)

    def _wrap_model(self: Any, model: Any, training: bool = True, dataloader: Any = None) -> Any:
        """For training, the stock code calls this once it has loaded the weights and made the optimizer."""

        def call_event(event: str, *args: Any, **kwargs: Any) -> Any:
            if event in events:
                policy.sharded.gather()
            with policy.passing_on(event in events), policy.sharded.unreadable():
                return stock(event, *args, **kwargs)

        if training:
            self._shard()
            assert self._policy
            policy, events = self._policy, events_with_weights(self.callback_handler.callbacks)
            self.optimizer = ShardedOptimizer(self.optimizer, policy.sharded)
            stock, self.callback_handler.call_event = self.callback_handler.call_event, call_event
        return model

    def get_batch_samples(self: Any, *args: Any, **kwargs: Any) -> Any:
        found = _stock(self).get_batch_samples(*args, **kwargs)
        self._batches, self._served, self._known_loss = found[0], 0, known_loss(self)
        return found

    def training_step(self: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        stock = partial(_stock(self).training_step, model, num_items_in_batch=num_items_in_batch)
        index, last, kind = self._served, len(self._batches) - 1, self._known_loss
        self._served += 1
        if index == 0:
            self._policy.sharded.engine.steps = self.state.global_step
            self._accumulated = AccumulatedStep(self._policy, stock)
            if not hasattr(self, "generation_config"):  # A generator needs the first step's weights as they are.
                self._policy.sharded.hollow()
            if kind:
                self._foresee(kind, num_items_in_batch)
        step = self._accumulated
        loss: Tensor = step.losses[index] if kind else stock(inputs)
        if index < last:
            return loss
        if not kind:
            step.from_calls()
        self.optimizer.result = step.commit.result
        del self._accumulated
        if (weight := getattr(self, "router_aux_loss_coef", None)) and step.auxiliary:
            add_metric(self, "aux_loss", step.auxiliary / weight)
        return loss + step.auxiliary

    def _foresee(self: Any, kind: str, labels: Tensor | None) -> None:
        batches, args = self._batches, self.args
        if kind not in PLAIN:
            score_ahead(batches, self._policy, self._reference, self.precompute_ref_logps)
        elif "labels" not in batches[0]:
            raise InputError("The batch has no labels. Use a data_collator that makes them.")
        is_mean = kind in PLAIN and getattr(args, "loss_type", "nll") == "nll" and args.average_tokens_across_devices
        is_mean = is_mean and self.loss_is_scaled_for_ga is not False
        self._accumulated.foreseen(batches, int(labels) if is_mean and labels is not None else None)

    def _clip_grad_norm(self: Any, model: Any) -> Any:
        return self.optimizer.result.grad_norm  # The update clips.

    def _get_grad_norm(self: Any, model: Any, grad_norm: Any = None) -> Any:
        return self.optimizer.result.grad_norm

    def _finalize_training(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._unshard()
        return _stock(self)._finalize_training(*args, **kwargs)

    def evaluation_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._sharded(), self._policy.passing_on(False):
            return _stock(self).evaluation_loop(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise settings.refusal("predict()", settings.LOGITS)

    def _precompute_ref_logps(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._sharded():
            return _stock(self)._precompute_ref_logps(*args, **kwargs)

    def _generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        """vLLM fetches the weights one at a time. transformers' generation needs them all on the device."""
        sharded = self._policy.sharded
        if not self.use_vllm:
            sharded.gather(sharded.engine.device)
        with nullcontext() if self.use_vllm else self.accelerator.autocast():
            generated = _stock(self)._generate(*args, **kwargs)
        if self.is_in_train:
            sharded.hollow()
        return generated

    def save_model(self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with self._policy.sharded.gathered_where(self.args.should_save) if self._policy else nullcontext():
            _stock(self).save_model(output_dir, _internal_call)

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        self.optimizer.save(Path(output_dir), self.args.should_save)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        if checkpoint and (path := Path(checkpoint, SCHEDULER_NAME)).exists():  # save_only_model writes none.
            self.optimizer.load(Path(checkpoint))
            self.lr_scheduler.load_state_dict(torch.load(path, weights_only=True))


def _stock(trainer: UnderPlan) -> Any:
    return super(UnderPlan, trainer)
