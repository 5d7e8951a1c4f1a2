"""One rank's shard of an attention or an MLP. Its split, in layout/splits/, decides what is exchanged and when."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from trainer.blocks.attention.context import ContextKernel
from trainer.blocks.attention.heads import keep_heads, keep_states, kv_heads_of, span_norm
from trainer.blocks.attention.inputs import Arguments, is_one_row
from trainer.blocks.attention.split import SplitAttention
from trainer.blocks.dispatch import Dispatch
from trainer.blocks.experts import fit_experts
from trainer.blocks.fusion import fuse
from trainer.blocks.grouped import GroupedExperts
from trainer.blocks.passes import Pass
from trainer.blocks.projections import (
    GatherAndProject,
    Handover,
    ProjectAndScatter,
    Projection,
    draw_kept,
    is_plain,
    is_stock,
    is_untouched,
)
from trainer.blocks.recompute import keeping_inputs, keeping_matmuls, norm_function, wrap_norm
from trainer.blocks.recurrent import Recurrence
from trainer.comm.chunks import Chunks
from trainer.comm.route import Route, cast
from trainer.errors import InputError
from trainer.families import first_projections, is_latent
from trainer.layout.shape import Block
from trainer.layout.shards import Layout
from trainer.layout.splits import SPLITS
from trainer.layout.splits.base import members_of, recomputation
from trainer.models.kernels import forward_without_hub
from trainer.models.lora.projections import Adapted
from trainer.models.parts import output_of, part_at
from trainer.models.weights import derive_seed
from trainer.plan import BlockOptions
from trainer.state.gradients import WeightGradients
from trainer.tables import Attention, Experts, Mlp, Recurrent, Uncut


@dataclass
class _Visit:
    """One call of a block, for the exchanges inside its module. A recomputation gets the same one."""

    chunks: Chunks
    seq_len: int
    light: bool
    loads_E: Tensor | None  # The experts' loads are added here.
    counted: set[int] = field(default_factory=set)  # These chunks are in those loads.
    dispatch: Dispatch | None = None
    chunk: int = 0  # The module is running on this one.


@dataclass
class ShardCall:
    """The operations of which a split makes one call of a block."""

    chunks: Chunks
    norm: Callable[[Tensor], Tensor]
    stock: Callable[..., Tensor]
    inputs: list[Projection]
    output: Projection | None
    widening: int  # The output has so many more columns than the input.
    has_experts: bool  # This is true only if the trainer runs them itself.
    joins_chunks: bool  # The whole module must then have all chunks at once.
    rows: int  # The module gets the group's tokens in so many rows, if it gets them all at once.
    entered: bool = False  # A second entry or exit is a recomputation's.
    left: bool = False
    keeping_inputs, keeping_matmuls = staticmethod(keeping_inputs), staticmethod(keeping_matmuls)

    @property
    def route(self) -> Route:
        return self.chunks.route

    @property
    def has_projections(self) -> bool:
        """This says whether the trainer runs the first and last matmuls, beside the exchanges."""
        return bool(self.output and self.route.span)

    def whole_module(self, own_NH: Tensor, fused: bool) -> Tensor:
        """Gathers, runs the stock module, and scatters."""
        again, self.left, chunks = self.left, True, self.chunks

        def compute(arriving: Iterator[Tensor]) -> Iterator[Tensor]:
            if not self.route.span:
                yield pad(next(arriving), (0, self.widening))
            elif self.joins_chunks:
                yield from chunks.dealt(self.stock(chunks.joined(list(arriving)), fused=fused))
            else:
                yield from (self.stock(tokens, fused=fused, chunk=number) for number, tokens in enumerate(arriving))

        return chunks.through(compute, self.norm(own_NH), again)

    def gather_and_project(self, own_NH: Tensor, regather: bool) -> tuple[Tensor, ...]:
        again, self.entered = self.entered, True
        own_NH = self.route.sendable(self.norm(own_NH))
        return GatherAndProject.apply(own_NH, self.chunks, self.inputs, self.rows, regather, again)

    def inner(self, *products: Tensor, fused: bool = True) -> Tensor:
        """The module takes nothing but the batch's shape from its input."""
        return self.stock(products[0], products, fused)

    def project_and_scatter(self, inner: Tensor) -> Tensor:
        again, self.left = self.left, True
        return ProjectAndScatter.apply(cast(inner, self.route.dtype), self.chunks, self.output, again)


class ShardedBlock:
    """Calls a stock module whose weights are sharded. What is not linear in them moves outside the exchange."""

    def __init__(
        self, block: Block, layer: nn.Module, layout: Layout, rank: int, current: Callable[[], Pass], fused: bool
    ) -> None:
        self._block, self._current, self._fused = block, current, fused
        group = layout.group(block, rank)
        self._size, self._member = len(group), rank - group.start
        self._members = members_of(group, layout.widths)
        options = layout.options_of(block.name).in_group_of(self._size)
        self._split, self._chunks = SPLITS[options.split], options.chunks
        self.widths = self._split.widths(block, self._members)[self._member]
        table: Any = block.table
        self._table = table
        self._module = module = part_at(layer, self._table.module)
        self.entry = module  # The module whose forward this takes over.
        # Experts' shapes depend on the data, so only their activation is fused. A recurrence has a loop, or a kernel.
        self._unfused = forward = forward_without_hub(module)
        self._stock = fuse(forward) if fused and type(self._table) in (Attention, Mlp) else forward
        self._norm: Callable[[Tensor], Tensor] = lambda own_NH: own_NH
        self._bias: Tensor | None = None
        self._dropout: nn.Module | None = None
        self._jitter, self._clears_padding = 0.0, False
        self._inputs: dict[Handover, Projection] = {}
        self._output: Projection | None = None
        self._experts: GroupedExperts | None = None
        self._holder_E: Tensor
        self._kernel: ContextKernel | None = None
        self._recurrence: Recurrence | None = None
        self._visit: _Visit | None = None

    def adapt(self, weight_grads: WeightGradients, device: torch.device, dtype: torch.dtype) -> None:
        block, module, table, units = self._block, self._module, self._table, self.widths
        for path, adapted in module.named_modules():
            # Gemma 4's experts have the whole layer as their module.
            if isinstance(adapted, Adapted) and any(p.name.endswith(f".{path}.lora_A") for p in block.params):
                adapted.draw_kept = partial(self._draw_kept, adapted, path)
        if isinstance(table, Uncut):
            return
        for conv in (part for part in module.modules() if isinstance(part, Conv1D)):
            conv.nf = conv.weight.shape[1]
        output = attrgetter(table.output)(module)
        # The bias and the dropout come after the sum, unless a user's code follows them and the sum is whole already.
        is_shard, ends_there = len(units) < block.units, is_stock(module)
        if getattr(output, "bias", None) is not None and (is_shard or (ends_there and is_plain(output))):
            self._bias = output.bias
            del output.bias
            output.bias = torch.zeros_like(self._bias) if isinstance(output, Conv1D) else None  # Conv1D needs one.
        if table.dropout and (is_shard or ends_there):
            dropout = getattr(module, table.dropout)
            self._dropout = dropout if isinstance(dropout, nn.Module) else nn.Dropout(dropout or 0.0)
            setattr(module, table.dropout, nn.Identity() if dropout is self._dropout else 0.0)
        if isinstance(table, Experts):
            self._take_experts(weight_grads, device, dtype)
            # Under ep, an expert's bias is added where the expert is.
            once = set(table.once) - (set() if self._split is SPLITS["tp"] else {f"{table.output}_bias"})
            for path, _, name in (path.rpartition(".") for path in once) if units.start else ():
                owner = module.get_submodule(path)
                vars(owner)[name] = torch.zeros_like(getattr(owner, name))  # It hides the parameter.
            if table.jitter:  # Each rank would draw other noise, and route a token to other experts.
                self._jitter = getattr(module, table.jitter)
                setattr(module, table.jitter, 0.0)
        if getattr(module, "store_full_length_kv", False) and not block.more_out:  # No layer would borrow them.
            module.store_full_length_kv = False
        if isinstance(table, Recurrent):
            keep_states(module, table, len(units))
            self._recurrence = Recurrence(module, block, units) if block.by_document and ends_there else None
            if self._split.local and not self._recurrence:
                raise InputError(f"{block.name} has cp, but its mixer has a forward of its own. Use tp.")
        if block.kernel:
            fetcher = lambda window: self._current().fetcher(block, window)  # noqa: E731
            module.split_attention = SplitAttention(fetcher, kv_heads_of(module, units))
        if isinstance(table, Attention) and self._split.local:
            self._kernel = ContextKernel(module, block, self._size, self._member, self._chunks, device)
        if isinstance(table, Attention) and len(units) < block.units:
            keep_heads(module, table, units, device)
            for path in table.spanning_norms:
                (segment,) = next(p.segments for p in block.params if p.name.endswith(f".{path}.weight"))
                width = segment.slots * segment.size
                span_norm(module.get_submodule(path), width, units, block.units, segment.size, self._total)

    def _take_experts(self, weight_grads: WeightGradients, device: torch.device, dtype: torch.dtype) -> None:
        block, whole = self._block, self._split is SPLITS["tp"]
        experts = self._module.get_submodule(self._table.output.rpartition(".")[0])
        if not (block.experts and is_stock(experts)):
            if not whole:
                raise InputError(f"{block.name} has ep, but its experts have a forward of their own. Use tp.")
            return fit_experts(experts, block, dtype, self._fused)
        shares = [range(block.experts)] * self._size if whole else self._split.units(block, self._members)
        self._experts = GroupedExperts(experts, shares[self._member], weight_grads, self._fused)
        if self._split.local:
            self._holder_E = torch.tensor([member for member, own in enumerate(shares) for _ in own], device=device)
        experts.forward = self._run_experts

    def _run_experts(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        visit = self._visit
        assert self._experts and visit
        if visit.loads_E is not None and visit.chunk not in visit.counted:
            self._count(visit, visit.loads_E, chosen)
        if not self._split.local:
            return self._experts.start(tokens, chosen, weights, visit.light)()
        visit.dispatch = visit.dispatch or Dispatch(visit.chunks.route, self._holder_E, chosen)
        return visit.dispatch.run(self._experts, tokens, weights, visit.light)

    def _count(self, visit: _Visit, loads_E: Tensor, chosen_TK: Tensor) -> None:
        """Each token counts once. Where a whole group routes it, its first member does that."""
        visit.counted.add(visit.chunk)
        now, route = self._current(), visit.chunks.route
        span = now.shards.owned[route.comm.rank] if self._split.local else range(0) if self._member else route.span
        if span:
            real_T = now.real(span)
            real_T = real_T if len(real_T) == len(chosen_TK) else visit.chunks.dealt(real_T)[visit.chunk]
            loads_E.scatter_add_(0, chosen_TK.flatten(), real_T[:, None].expand_as(chosen_TK).flatten())

    @torch.compiler.disable
    def _draw_kept(self, adapted: Adapted, path: str, tokens: int) -> Tensor:
        """A module that runs on one chunk gets that chunk's part of the group's mask."""
        draw, visit = partial(draw_kept, adapted, partial(self._dropout_seed, path)), self._visit
        if not visit or self._split.local or len(visit.chunks) == 1 or tokens == len(visit.chunks.route.span):
            return draw(tokens)
        return visit.chunks.dealt(draw(len(visit.chunks.route.span)))[visit.chunk]

    def _dropout_seed(self, path: str) -> int:
        """The input projections of a group all read the same tokens. Each output projection has inputs of its own."""
        route = (now := self._current()).chunks[self._block.name].route
        own = self._split.local or path.split(".")[-1] == getattr(self._table, "output", "").split(".")[-1]
        drawer = route.comm.rank if own else route.group.start
        return derive_seed(now.seed, self._block.name, path, drawer)

    def take_projections(self, layer: nn.Module, weight_grads: WeightGradients) -> None:
        """Takes over the first and last matmuls, if the module is known to begin and end with them."""
        module, table = self._module, self._table
        recurrent = isinstance(table, Recurrent)  # Only a stock layer is known to give it its mask by name.
        if not is_stock(module) or (recurrent and not is_stock(layer)):
            return
        self._clears_padding = recurrent  # With hooks too, since a peer that has none projects this rank's tokens.
        found = {path: module.get_submodule(path) for path in (*first_projections(table), table.output)}
        if not all(map(is_plain, found.values())):
            return
        module.adapted = nn.ModuleList(each for each in found.values() if isinstance(each, Adapted))  # For eval().
        taken = partial(Projection, weight_grads=weight_grads, mixing=self._block.mixes_sequence)
        self._output = taken(found.pop(table.output))
        module.set_submodule(table.output, nn.Identity())
        for path, projection in found.items():
            module.set_submodule(path, handover := Handover())
            self._inputs[handover] = taken(projection)

    def take_norms(self, layer: nn.Module, norm_first: bool) -> None:
        """With `norm_first`, the first norm is known to serve this block alone. It then runs inside the block, so that
        a recomputation starts from the residual stream, and the norm's output need not be kept."""
        norms = [layer.get_submodule(path) for path in self._table.norms]
        if norm_first and self._output and is_untouched(self._module) and is_untouched(norms[0]):
            self._norm = norm_function(norms[0], self._fused)
            norms.pop(0).forward = lambda hidden: hidden
        for norm in norms:
            wrap_norm(norm, self._fused, lambda: bool(self._options().recompute))
        # A fused norm keeps only its input as it is. In the other two, all between the projections is made again.
        if self._output and not (self._fused or isinstance(self._table, Recurrent) or is_latent(self._table)):
            for path in self._table.shared:
                wrap_norm(self._module.get_submodule(path), False, lambda: self._options().recompute == "light")

    def _options(self) -> BlockOptions:
        """With no backward to come, nothing is recomputed."""
        now, block = self._current(), self._block
        options = now.layout.options_of(block.name)
        if now.pool and block.mixes_sequence and recomputation(block, options) == "light":
            # All ranks must repeat the exchange of split documents, or none, whatever hooks each of them has.
            repeated = is_latent(self._table) or block.by_document or not block.projected
            options = options._replace(recompute=repeated or ("light" if self._output else False))
        return options if torch.is_grad_enabled() else options._replace(recompute=False)

    @torch.compiler.disable
    def _total(self, partial_T: Tensor) -> Tensor:
        return self._current().chunks[self._block.name].route.total(partial_T)

    def __call__(self, hidden: Tensor, given: Arguments, by_chunk: list[Arguments]) -> Tensor:
        """A mixer that has `by_chunk` runs on each chunk's sequences, with those arguments in place of `given`."""
        now, training = self._current(), self._module.training
        own_NH, chunks = hidden.squeeze(0), now.chunks[self._block.name]
        route = chunks.route
        if self._jitter and training:
            own_NH = own_NH * torch.empty_like(own_NH).uniform_(1 - self._jitter, 1 + self._jitter)
        if now.balance and now.counted_N is not None and isinstance(self._table, Experts):
            logits_NE, _, chosen_NK = self._module.get_submodule(self._table.router)(own_NH)
            now.balance.observe(logits_NE, chosen_NK, now.counted_N)
        options = self._options()
        loads_E = now.loads.get(self._block.name) if now.loads else None
        visit = _Visit(chunks, now.seq_len, recomputation(self._block, options) == "light", loads_E)
        clears = self._clears_padding and (route.owned or not self._split.local)
        mask_RS = given[1].get("attention_mask") if clears else None
        if mask_RS is not None:
            given = given[0], given[1] | {"attention_mask": None}
        call = ShardCall(
            chunks.alone if self._split.local and route.span else chunks,
            self._norm if mask_RS is None else partial(self._cleared, mask_RS.flatten()[route.own, None]),
            partial(self._run_stock, visit, by_chunk or [given]),
            list(self._inputs.values()),
            self._output,
            self._block.more_out - self._block.more_in,
            bool(self._experts),
            self._block.mixes_sequence and not by_chunk,
            len(route.span) // now.seq_len if self._in_rows(given) else 1,
        )
        own_NH = self._leave(self._split.run(self._block, options, call, self._enter(own_NH)))
        if self._bias is not None:
            own_NH = own_NH + self._bias.to(route.dtype)
        if self._dropout and training:
            own_NH = self._dropout(own_NH)
        return cast(own_NH, route.dtype).unsqueeze(0)

    def _in_rows(self, arguments: Arguments) -> bool:
        """Says whether the module gets its sequences as rows, and not all its tokens as one."""
        return self._block.mixes_sequence and not (self._kernel or self._by_document or is_one_row(arguments))

    @property
    def _by_document(self) -> bool:
        """This says whether it is a recurrence that must be told of this pass's documents."""
        return self._current().by_document(self._block)

    def _run_documents(self, tokens_1TH: Tensor) -> Tensor:
        now, block = self._current(), self._block
        if not self._recurrence:  # Its own forward gets the documents as rows.
            return now.document_rows(block).run(self._unfused, [tokens_1TH[0]])[None]
        fetcher = now.fetcher(block) if now.pool or (self._split.local and not now.placed) else None
        return self._recurrence(tokens_1TH, now.document_rows(block), fetcher)

    def _cleared(self, mask_N1: Tensor, own_NH: Tensor) -> Tensor:
        """A stock recurrent mixer clears its input at the padding. That must come before the products that we make."""
        own_NH = self._norm(own_NH)
        return (own_NH * mask_N1).to(own_NH.dtype)

    def _enter(self, own_NH: Tensor) -> Tensor:
        """Adds the block's `more_in` columns."""
        return own_NH

    def _leave(self, own_NH: Tensor) -> Tensor:
        """Takes away its `more_out` columns."""
        return own_NH

    def _run_stock(
        self,
        visit: _Visit,
        arguments: list[Arguments],
        tokens: Tensor,
        products: Any = (),
        fused: bool = True,
        chunk: int = 0,
    ) -> Tensor:
        self._visit, visit.chunk, (args, kwargs) = visit, chunk, arguments[chunk if arguments[1:] else 0]
        if not products:  # Products come in rows and their result stays so, which spares the graph a view.
            tokens = tokens.unflatten(0, (-1, visit.seq_len) if self._in_rows((args, kwargs)) else (1, -1))
        if self._kernel:
            kwargs = self._kernel.begin(visit.chunks.route, visit.seq_len, kwargs)
        for handover, product in zip(self._inputs, products, strict=True):
            vars(handover)["product"] = product  # A module's own __setattr__ is slow.
        try:
            stock = self._stock if fused else self._unfused
            output = self._run_documents(tokens) if self._by_document else stock(tokens, *args, **kwargs)
        finally:
            self._visit = None
            for handover in self._inputs:
                vars(handover)["product"] = None
        if self._kernel:
            self._kernel.require_called()
        return output_of(output) if products else output_of(output).flatten(0, -2)
