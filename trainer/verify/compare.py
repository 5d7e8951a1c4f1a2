"""One rank's part of the check. It trains the stock model by itself, and compares its own shards with that."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.blocks.attention.rotary import rotating_each_example
from trainer.comm.move import take
from trainer.data.packing import IGNORED
from trainer.engine.engine import Engine
from trainer.engine.start import ModelObject
from trainer.errors import RunError
from trainer.layout.tokens import micro_batch_rows, token_shards
from trainer.models.parts import as_result, encoder_tensors, output_of, part_at, stand_in, text_config
from trainer.models.source import ModelSource
from trainer.models.weights import derive_seed, generator
from trainer.private.hf import set_experts_kernel
from trainer.tables import Attention, Experts, Family, Mlp, Uncut
from trainer.verify.cases import Case
from trainer.workers.worker import Worker

CLIP = 0.1
LEARNING_RATE = 0.5
# A gradient that is zero but for rounding, such as a key bias's, is judged against this share of all.
LEAST_SHARE = 1e-3
ROUNDING = torch.finfo(torch.float32).eps


@dataclass
class Errors:
    """The largest relative errors seen, by name."""

    totals: dict[str, float] = field(default_factory=dict)  # Of the loss and the gradient norm.
    outputs: dict[str, float] = field(default_factory=dict)  # Of each block, in the first forward.
    gradients: dict[str, float] = field(default_factory=dict)
    updates: dict[str, float] = field(default_factory=dict)

    def include(self, other: "Errors") -> None:
        for kind, errors in vars(other).items():
            for name, error in errors.items():
                _note(getattr(self, kind), name, error)


def _note(errors: dict[str, float], name: str, error: float) -> None:
    errors[name] = max(errors.get(name, 0.0), math.inf if math.isnan(error) else error)


def _norm(tensor: Tensor) -> float:
    return math.sqrt(tensor.detach().square().sum().item())  # On the CPU, sum() keeps digits that norm() loses.


def _sgd(params: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(params, lr=LEARNING_RATE)  # Adam would hide an error of scale.


class _Skipped(nn.Module):
    """The model's forward may read a layer's attributes."""

    def __init__(self, layer: nn.Module, returns: int) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(layer).items() if not name.startswith("_")})
        self._returns = returns

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return as_result(args[0] if args else kwargs["hidden_states"], self._returns)


def compare_rank(worker: Worker, source: ModelSource, case: Case, seed: int) -> Errors:
    return compare(worker, _reference(source, case, seed, worker.device), case, seed)


def compare(worker: Worker, reference: Any, case: Case, seed: int) -> Errors:
    errors = Errors()
    _require_declared_dropout(reference, case, worker.device)
    source = ModelObject(reference, case.layout.shape.table)
    with Engine(source, case.plan, _sgd, CLIP, precision="fp32") as engine:
        for step, batch in enumerate(_batches(reference, case, seed)):
            with ExitStack() as stack:
                if step == 0:
                    stack.enter_context(_OutputCheck(reference, engine.model.stock, case, worker.rank, errors))
                _compare_step(engine, reference, batch, errors)
            worker.report()
    return errors


def stock_loss(model: Any, batch: dict[str, Tensor], table: Family, device: torch.device) -> Tensor:
    inputs = {key: value.to(device) for key, value in batch.items()}
    if table.found and not table.found.shifts_labels:
        inputs["labels"] = nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORED)
    with rotating_each_example(model, batch):
        loss: Tensor = model(**inputs, use_cache=False).loss
    return loss


def measure_rounding(worker: Worker, source: ModelSource, case: Case, seed: int) -> float:
    """Returns how far the stock model's gradients move, relatively, when each weight changes in its last bit."""
    reference, largest = _reference(source, case, seed, worker.device), 0.0
    for batch in _batches(reference, case, seed):
        loss = partial(stock_loss, reference, batch, source.shape.table, worker.device)
        reference.zero_grad()
        loss().backward()
        sizes = {weight: _norm(weight.grad) for weight in reference.parameters() if weight.grad is not None}
        for weight in sizes:
            weight.data.addcmul_(weight.data, torch.randn_like(weight), value=ROUNDING)
        loss().neg().backward()  # It leaves the difference, in the same memory.
        least = LEAST_SHARE * math.hypot(*sizes.values())
        largest = max(largest, *(_norm(weight.grad) / max(size, least) for weight, size in sizes.items()))
        worker.report()
    return largest


def _reference(source: ModelSource, case: Case, seed: int, device: torch.device) -> Any:
    shape = case.layout.shape
    skeleton, weights = source.start(seed, device, shape)
    layers = skeleton.get_submodule(shape.table.layers)
    for index in set(range(len(layers))) - set(case.layers):
        layers[index] = _Skipped(layers[index], shape.table.found.layer_returns if shape.table.found else 0)
    filled: dict[int, Tensor] = {
        id(tensor): stand_in(tensor, device) for tensor in encoder_tensors(skeleton).values() if tensor.is_meta
    }
    embedding = skeleton.get_input_embeddings()
    padding_id = getattr(embedding, "padding_idx", None)
    for name, stored in weights:
        param = case.layout.params[name][1]
        take(stored, weight := torch.empty(param.shape, device=device), (param.whole,), param.dim)
        if weight.ndim == 1 or name.endswith((".lora_B", "_bias")):  # Zeros and ones would hide faults.
            noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
            weight += noise.to(device) * 0.1 * weight.abs().clamp(min=0.2)
        elif padding_id is not None and part_at(skeleton, name) is embedding.weight:
            weight[padding_id] += weight[padding_id - 1].flip(0)  # From zeros, the norms' gradients would overflow.
        filled[id(part_at(skeleton, name))] = weight if param.buffer else nn.Parameter(weight, param.trainable)
    if shape.balanced_experts:
        text_config(skeleton.config).output_router_logits = shape.routed
    set_experts_kernel(skeleton.config, "eager")  # The plainest, and it takes any width.
    return copy.deepcopy(skeleton, filled).to(device).eval()


def _blocks(case: Case) -> Iterator[tuple[str, Any]]:
    """Yields the path and the table of each block that is a module of its layer."""
    for block in case.layout.shape.layer_blocks:
        if block.table and block.table.module:
            yield f"{case.layout.shape.table.layers}.{block.layer}.{block.table.module}", block.table


@torch.no_grad()
def _require_declared_dropout(reference: Any, case: Case, device: torch.device) -> None:
    """The comparison runs with dropout off. This finds noise that the ranks would not share, by its random numbers."""
    states: list[Tensor] = []

    def keep(*_: object) -> None:
        states[:] = [generator(device).get_state()]

    def require_no_draw(path: str, place: str, *_: object) -> None:
        if states and not torch.equal(states.pop(), generator(device).get_state()):
            raise RunError(f"{path} draws random numbers {place}. Name that dropout in its table.")

    with ExitStack() as stack:
        for path, table in _blocks(case):
            module, routed = reference.get_submodule(path), isinstance(table, Experts)
            if type(table) in (Attention, Mlp) and not table.dropout:
                stack.enter_context(module.get_submodule(table.output).register_forward_hook(keep))
                after = partial(require_no_draw, path, "after its output projection")
                stack.enter_context(module.register_forward_hook(after))
            if case.layout.shape.table.found and not (isinstance(table, Uncut) or (routed and table.jitter)):
                stack.enter_context(module.register_forward_pre_hook(keep, prepend=True))
                before = partial(require_no_draw, path, "for its input")
                for watched in [module] if routed else [part_at(module, name) for name in table.inputs]:
                    stack.enter_context(watched.register_forward_hook(before))
        reference.train()(torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False)
    reference.eval()


def _batches(model: Any, case: Case, seed: int) -> Iterator[dict[str, Tensor]]:
    """Yields a plain batch, then one with padding and masked labels. A model with no table gets packed rows too."""
    draws, size = torch.Generator().manual_seed(seed), (case.rows, case.seq_len)
    ids = torch.randint(case.layout.shape.vocabulary, size, generator=draws)
    ids[0, 0] = getattr(model.get_input_embeddings(), "padding_idx", None) or 0
    yield {"input_ids": ids, "labels": ids}
    ids = torch.randint(case.layout.shape.vocabulary, size, generator=draws)
    mask = torch.arange(case.seq_len) < torch.randint(2, case.seq_len + 1, (case.rows, 1), generator=draws)
    labelled = mask & (torch.rand(size, generator=draws) < 0.8)
    labelled[0, 1] = True
    yield {"input_ids": ids, "labels": ids.masked_fill(~labelled, IGNORED), "attention_mask": mask.long()}
    if case.layout.shape.table.found and case.layout.shape.packs:
        lengths = torch.randint(2, case.seq_len + 1, (case.rows, 1), generator=draws)
        yield {"input_ids": ids, "labels": ids, "position_ids": torch.arange(case.seq_len) % lengths}


def _compare_step(engine: Engine, reference: Any, batch: dict[str, Tensor], errors: Errors) -> None:
    shards = engine.state.masters
    engine.model.stock.eval()  # Dropout off.
    (loss := stock_loss(reference, batch, engine.layout.shape.table, engine.device)).backward()
    trained = {name: whole for name, whole in reference.named_parameters() if name in engine.trained}
    for whole in trained.values():
        whole.grad = torch.zeros_like(whole) if whole.grad is None else whole.grad  # An expert with no token.
    norm = math.hypot(*(_norm(whole.grad) for whole in reference.parameters() if whole.grad is not None))
    if not 0 < norm < math.inf:
        raise RunError(f"The stock model itself has the gradient norm {norm}, so there is nothing to compare with.")
    nn.utils.clip_grads_with_norm_(reference.parameters(), CLIP, torch.tensor(norm))
    _sgd(reference.parameters()).step()
    result = engine.step(batch)
    _note(errors.totals, "loss", abs(result.loss / loss.item() - 1))
    _note(errors.totals, "gradient norm", abs(result.grad_norm / norm - 1))

    # A wrong gradient changes the clipping of all the others. That is undone, so that the fault keeps its name.
    rescale = min(CLIP / (norm + 1e-6), 1) / min(CLIP / (result.grad_norm + 1e-6), 1)
    for name, whole in trained.items():
        shard, expected = shards[name], torch.empty_like(shards[name])
        held, dim = engine.state.owned[name], engine.layout.params[name][1].dim
        size = max(_norm(whole.grad), LEAST_SHARE * min(norm, CLIP))
        assert shard.grad is not None
        take(whole.grad, expected, held, dim)
        _note(errors.gradients, name, _norm(expected.sub_(shard.grad, alpha=rescale)) / size)
        take(whole, expected, held, dim)
        error = _norm(expected.sub_(shard.detach())) - ROUNDING * _norm(shard)
        _note(errors.updates, name, max(error, 0) / (LEARNING_RATE * size))
        take(whole, shard, held, dim)  # Each step is judged from the same weights.
    engine.model.zero.publish()
    reference.zero_grad()


class _OutputCheck(ExitStack):
    """A wrong forward spoils every gradient. Comparing each block's output says where it starts."""

    def __init__(self, reference: Any, stock: nn.Module, case: Case, rank: int, errors: Errors) -> None:
        super().__init__()
        layout = case.layout
        self._errors = errors
        self._expected: dict[str, list[Tensor]] = {}
        self._owned = []  # This rank's tokens in the whole batch, for each micro-batch.
        for rows in micro_batch_rows(case.rows, layout.micro_batches):
            span, first = token_shards(layout, len(rows), case.seq_len).owned[rank], rows.start * case.seq_len
            self._owned.append(slice(first + span.start, first + span.stop))
        for path, _ in _blocks(case):
            ours = stock.get_submodule(path)
            self.enter_context(reference.get_submodule(path).register_forward_hook(partial(self._keep, path)))
            self.enter_context(ours.register_forward_hook(partial(self._compare, path)))

    def _keep(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        whole = output_of(output).detach().flatten(0, -2)
        self._expected[path] = [whole[owned].clone() for owned in self._owned]

    def _compare(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            expected, actual = self._expected[path].pop(0), output_of(output).flatten(0, -2)
            error = _norm(actual - expected) / max(_norm(expected), 1e-30) if len(expected) else 0.0
            _note(self._errors.outputs, path, error)
