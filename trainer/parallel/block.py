"""One rank's shard of an attention or an MLP: gather the group's tokens, compute this shard, scatter the sum."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from trainer.layout.shape import Block
from trainer.models.families import Attention, Experts, Mlp
from trainer.parallel.experts import Balance, fit_experts
from trainer.parallel.gradients import Products
from trainer.parallel.heads import keep_heads, span_norm
from trainer.parallel.projections import GatherAndProject, Handover, ProjectAndScatter, Projection, is_plain, is_stock
from trainer.parallel.route import Route


@dataclass(frozen=True)
class Pass:
    """What the blocks need to know of the micro-batch in progress."""

    routes: dict[str, Route]
    seq_len: int
    recomputed: frozenset[str]
    balance: Balance | None
    counted_N: Tensor | None  # With `balance`: which of this rank's tokens are no padding.


class ShardedBlock:
    """Calls a stock module whose weights are cut. What is not linear in the shards is moved outside the exchange."""

    def __init__(self, block: Block, module: Any, table: Attention | Mlp, current: Callable[[], Pass]) -> None:
        self._block, self._module, self._table, self._current = block, module, table, current
        self._stock = module.forward
        self._bias: Tensor | None = None
        self._dropout: nn.Module | None = None
        self._jitter = 0.0
        self._inputs: dict[Handover, Projection] = {}
        self._output: Projection | None = None

    def adapt(self, units: range, hidden: int, device: torch.device, dtype: torch.dtype) -> None:
        block, module, table = self._block, self._module, self._table
        for conv in (part for part in module.modules() if isinstance(part, Conv1D)):
            conv.nf = conv.weight.shape[1]
        output = attrgetter(table.output)(module)
        biased = getattr(output, "bias", None) is not None
        if getattr(output, "_forward_hooks", None) and (biased or len(units) < block.units):
            warnings.warn(
                f"{block.name}: a hook on {table.output} sees this rank's partial sum, without the bias. "
                f"If it changes that, another model is trained. Hook {table.module} instead.",
                stacklevel=1,
            )
        if biased:
            self._bias = output.bias
            del output.bias
            output.bias = torch.zeros_like(self._bias) if isinstance(output, Conv1D) else None  # Conv1D needs one.
        if table.dropout:
            dropout = getattr(module, table.dropout)
            self._dropout = dropout if isinstance(dropout, nn.Module) else nn.Dropout(dropout or 0.0)
            setattr(module, table.dropout, nn.Identity() if dropout is self._dropout else 0.0)
        if isinstance(table, Experts):
            fit_experts(module, table, hidden, dtype)
            if table.jitter:  # Each rank would draw other noise, and route a token to other experts.
                self._jitter = getattr(module, table.jitter)
                setattr(module, table.jitter, 0.0)
        if isinstance(table, Attention) and len(units) < block.units:
            keep_heads(module, table, units, device)
            for path in table.spanning_norms:
                (segment,) = next(p.segments for p in block.params if p.name.endswith(f".{path}.weight"))
                width = segment.slots * segment.size
                span_norm(module.get_submodule(path), width, units, block.units, segment.size, self._total)

    def take_projections(self, products: Products) -> None:
        """Only for a module that is known to use its input in its projections alone, and to end with the last."""
        module, table = self._module, self._table
        if isinstance(table, Experts) or not is_stock(module):
            return
        found = {path: module.get_submodule(path) for path in (*table.inputs, table.output)}
        if not all(map(is_plain, found.values())):
            return
        products.weights.update(projection.weight for projection in found.values())
        self._output = Projection(found.pop(table.output), products)
        module.set_submodule(table.output, nn.Identity())
        for path, projection in found.items():
            module.set_submodule(path, handover := Handover())
            self._inputs[handover] = Projection(projection, products)

    def compile(self) -> None:
        """Experts' shapes depend on the data, and a spanning norm has a collective inside."""
        if not (isinstance(self._table, Experts) or self._block.spanning_norms):
            # Or a recomputation may pick a newer graph than its forward did (pytorch issue 166926).
            torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
            self._stock = torch.compile(self._stock)

    def _total(self, partial_T: Tensor) -> Tensor:
        return self._current().routes[self._block.name].total(partial_T)

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        now, training = self._current(), self._module.training
        own_NH, route = hidden.squeeze(0), now.routes[self._block.name]
        if self._jitter and training:
            own_NH = own_NH * torch.empty_like(own_NH).uniform_(1 - self._jitter, 1 + self._jitter)
        if now.balance and now.counted_N is not None and isinstance(self._table, Experts):
            logits_NE, _, chosen_NK = self._module.get_submodule(self._table.router)(own_NH)
            now.balance.observe(logits_NE, chosen_NK, now.counted_N)
        stock = partial(self._run_stock, now.seq_len, args, kwargs)
        projected = bool(self._output and route.span)
        compute = partial(self._project, count(), route, stock) if projected else partial(_gathered, route, stock)
        recompute = self._block.name in now.recomputed and torch.is_grad_enabled()
        result = checkpoint(compute, own_NH, use_reentrant=False) if recompute else compute(own_NH)
        own_NH = route.padded(result) if projected else route.scatter(result)
        if self._bias is not None:
            own_NH = own_NH + self._bias
        if self._dropout and training:
            own_NH = self._dropout(own_NH)
        return own_NH.unsqueeze(0)

    def _project(self, calls: Iterator[int], route: Route, stock: Callable[..., Tensor], own_NH: Tensor) -> Tensor:
        products = GatherAndProject.apply(route.sendable(own_NH), route, list(self._inputs.values()))
        inner_TW = stock(products[0], products)  # The module takes nothing but the batch's shape from its input.
        del products
        return ProjectAndScatter.apply(inner_TW.to(route.dtype), route, self._output, next(calls) > 0)

    def _run_stock(self, seq_len: int, args: Any, kwargs: Any, tokens: Tensor, products: Any = ()) -> Tensor:
        attention = self._block.kind == "attn"
        batch = (-1, seq_len) if attention else (1, -1)
        for handover, product in zip(self._inputs, products, strict=True):
            handover.product = product.unflatten(0, batch)
        try:
            output = self._stock(tokens.unflatten(0, batch), *args, **kwargs)
        finally:
            for handover in self._inputs:
                handover.product = None
        return (output[0] if attention else output).flatten(0, 1)


def _gathered(route: Route, stock: Callable[[Tensor], Tensor], own_NH: Tensor) -> Tensor:
    tokens_TH = route.gather(own_NH)
    return stock(tokens_TH) if route.span else tokens_TH
