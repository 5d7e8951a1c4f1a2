"""Runs a rank's layers through the stock model's forward, and says where each block ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.batch import Batch
from trainer.blocks.attention.inputs import Arguments, InputRecorder, LayerInputs, Recorded, Rows, for_part, rows_of
from trainer.blocks.attention.kernels import MASKLESS, can_go_maskless
from trainer.blocks.block import ShardedBlock
from trainer.blocks.gemma4 import block_class
from trainer.blocks.passes import Pass
from trainer.blocks.projections import is_stock
from trainer.blocks.recompute import wrap_norm
from trainer.comm.world import upload
from trainer.families import POST_NORM
from trainer.layout.shape import Block
from trainer.layout.shards import Layout
from trainer.layout.splits.base import Phase
from trainer.models.parts import as_result, output_of, part_at, text_path
from trainer.private.hf import set_attention_kernel
from trainer.state.activations import OffloadedActivations
from trainer.state.gradients import WeightGradients
from trainer.state.zero import Zero
from trainer.tables import Attention

Watcher = Callable[[Phase, str], None]


def unwatched(*_: object) -> None:
    pass


class BlockHooks(NamedTuple):
    """The stock forward and autograd drive a pass. They hand control back through these, with each block's name."""

    before: Callable[[str], None] = unwatched  # The block is about to use its weights.
    after: Callable[[str], None] = unwatched  # It has finished with them and, in a backward, made their gradients.
    watch: Watcher = unwatched  # Its phase has ended, with its norms and its residual addition.

    @contextmanager
    def around(self, block: str) -> Iterator[None]:
        self.before(block)
        yield
        self.after(block)

    def end(self, block: str) -> None:
        """Ends a block's backward, or its weights' pass."""
        self.watch("backward", block)
        self.after(block)


class Reached(Exception):
    """Ends the stock forward at the end of a stage, or before the head."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class Layers(ABC):
    base: Any  # The module whose forward is run.
    places = False  # Whether its mixers can take documents that have left their rows.

    def __init__(self, skeleton: Any, layout: Layout, rank: int, zero: Zero, dtype: torch.dtype) -> None:
        self._shape, self._dtype, self._device = layout.shape, dtype, zero.device
        self._gathers = zero.in_use or bool(layout.shape.quantized)
        self._blocks = [block for block in layout.blocks_of(rank) if block.layer is not None]
        self._own = {own[0].layer: own for own in layout.shape.layers if rank in layout.ranks(own[0])}
        self._by_virtual = [{b.layer for b in own if b.layer is not None} for _, own in layout.virtual_stages]
        self._returns = found.layer_returns if (found := layout.shape.table.found) else 0
        self._modules = skeleton.get_submodule(layout.shape.table.layers)
        self._offloading = {b.name for b in self._blocks if "activations" in layout.options_of(b.name).offload}
        self._activations = OffloadedActivations(zero.streams, zero.device, skeleton.parameters())
        # The state of the pass in progress.
        self.now: Pass
        self.finished: set[str] = set()
        self._running = set[int]()  # These are the layers of its virtual stage,
        self._first = self._last = 0  # which begins and ends at these.
        self._hooks = BlockHooks()
        self._arrived: Tensor | None = None

    def _wrap_layers(self) -> None:
        for index, layer in enumerate(self._modules):
            layer.gradient_checkpointing = False  # The plan decides what is recomputed.
            layer.forward = partial(self._run_layer, index, layer.forward)

    def begin(self, now: Pass, hooks: BlockHooks) -> None:
        """Starts a micro-batch's forward or its backward."""
        self.now, self._hooks, self.finished = now, hooks, set()
        self._running = self._by_virtual[now.virtual]
        # The embedding alone ends where the first layer would begin, and the head alone begins after the last.
        ends = self._running or {self._shape.layers[-1 if now.virtual else 0][0].layer or 0}
        self._first, self._last = min(ends), max(ends)

    def forward(self, batch: Batch, owned: range, embedded: list[Tensor], arrived_NH: Tensor | None) -> Tensor:
        """Takes this rank's tokens from the embeddings or the stage before, up to the head or the next stage."""
        self._arrived = arrived_NH
        try:
            with torch.autocast(self._device.type, torch.bfloat16, self._dtype == torch.bfloat16, cache_enabled=False):
                hidden = self._forward(batch, owned, embedded)
        except Reached as reached:
            hidden = reached.hidden
        finally:
            self._arrived = None
            self._activations.end_forward()
        return hidden.flatten(0, -2)[: None if owned else 1]

    @abstractmethod
    def _forward(self, batch: Batch, owned: range, embedded: list[Tensor]) -> Tensor: ...

    @abstractmethod
    def _call_layer(self, index: int, stock: Callable[..., Any], hidden: Tensor, args: Any, kwargs: Any) -> Any: ...

    def prepared(self, batch: Batch) -> Batch:
        """Returns a step's batch, ready for its documents to be placed."""
        return batch

    def _passes_over(self, index: int, args: Any, kwargs: Any) -> bool:
        return index not in self._running and index != self._first

    def _run_layer(self, index: int, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        hidden, *args = args or [kwargs.pop("hidden_states")]  # type: ignore[assignment]
        if self._passes_over(index, tuple(args), kwargs):
            return as_result(hidden, self._returns)
        if index == self._first and self._arrived is not None:
            # What the model does to its embeddings before the first layer must not be done again in a later stage.
            hidden = self._arrived.expand(hidden.shape[:-1].numel(), -1).reshape(hidden.shape)
        elif index == self._first:
            hidden = hidden.to(self._dtype)  # Learned positions are in fp32.
            self._hooks.watch("forward", "embed")
        if self._running:
            offloads = any(block.name in self._offloading for block in self._own[index])
            with self._activations.saving() if offloads else nullcontext():
                result = self._call_layer(index, stock, hidden, args, kwargs)
            self._end_forward(self._own[index][-1].name)
        else:
            result = as_result(hidden.clone(), self._returns)
        if index == self._last and self.now.virtual < len(self._by_virtual) - 1:  # Nor must what follows the last.
            raise Reached(output_of(result))
        if index == self._last:
            self._tell_on_backward(output_of(result), "head")
        return result

    def _end_forward(self, block: str) -> None:
        if self._offloading:
            self._activations.end_block(block in self._offloading)
        self._hooks.watch("forward", block)

    def _fetch_on_backward(self, output: Tensor, block: str) -> None:
        if output.requires_grad and self._gathers:
            output.register_hook(lambda _: self._hooks.before(block))

    def _tell_on_backward(self, start: Tensor, block: str) -> None:
        """`start` is the last tensor made before `block`. Autograd runs the newest ready node first, so by the time
        that it reaches `start`, it has finished everything made later."""

        def tell(_: Tensor) -> None:
            self.finished.add(block)
            self._hooks.end(block)

        if start.requires_grad:
            start.register_hook(tell)


class ShardedLayers(Layers):
    """The forward runs on this rank's own tokens, as one row. Each block gathers its group's."""

    def __init__(
        self,
        skeleton: Any,
        layout: Layout,
        rank: int,
        zero: Zero,
        dtype: torch.dtype,
        fused: bool,
        grads: WeightGradients,
    ) -> None:
        super().__init__(skeleton, layout, rank, zero, dtype)
        shape, path = layout.shape, text_path(skeleton)
        self.base = skeleton.get_submodule(path) if path else skeleton.base_model
        self._recorder = InputRecorder(self.base, shape, self._device, dtype, fused)
        self._inputs: dict[Rows, LayerInputs] = {}
        self._rows: dict[int | None, list[Rows]] = {}  # By layer: its mixer's, and then those of each of its chunks.
        if shape.table.experts:
            self.base.config.output_router_logits = False  # Balance takes the place of the stock auxiliary loss.
        if shape.table.layer_embedding:
            self.base.first_kv_shared_layer_idx = -1  # There it would slice its masks, to save time in generation.
        if rank in layout.virtual_stages[-1].ranks and shape.table.final_norm:
            wrap_norm(skeleton.get_submodule(shape.table.final_norm), fused, lambda: False)
        self._mixers = [block for block in self._blocks if block.mixes_sequence]
        self._following = {a.name: b.name for own in self._own.values() for a, b in pairwise(own)}
        self._go_maskless()
        for block in self._blocks:
            layer = self._modules[block.layer]
            sharded = block_class(block)(block, layer, layout, rank, lambda: self.now, fused)
            sharded.adapt(grads, self._device, dtype)
            if block.projected:
                sharded.take_projections(layer, grads)
            sharded.take_norms(layer, shape.built_in and shape.family not in POST_NORM and is_stock(layer))
            sharded.entry.forward = partial(self._run_block, block, sharded)
        self._wrap_layers()

    def _go_maskless(self) -> None:
        tables = ((self._modules[block.layer], block.table) for block in self._blocks)
        attentions = [part_at(layer, table.module) for layer, table in tables if isinstance(table, Attention)]
        known = self._shape.built_in and is_stock(self.base) and all(map(is_stock, attentions))
        if known and all(map(can_go_maskless, attentions)):
            for module in (self.base, *attentions):
                set_attention_kernel(module.config, MASKLESS)
            recurrences = (
                part_at(self._modules[b.layer], b.table.module) for b in self._mixers if b.table and b.by_document
            )
            self.places = all(map(is_stock, recurrences))

    def prepared(self, batch: Batch) -> Batch:
        return self._recorder.rotary.prepared(batch)

    def _forward(self, batch: Batch, owned: range, embedded: list[Tensor]) -> Tensor:
        mixers = (block for block in self._mixers if block.layer in self._running)
        span, self._rows = owned or range(1), {block.layer: self._rows_of(block) for block in mixers}
        wanted, splitting = dict.fromkeys(chain(*self._rows.values())), bool(self.now.pool)
        self._inputs = {own: self._recorder.record(batch, own or range(1), splitting and bool(own)) for own in wanted}
        try:
            output = self.base(
                **self._recorder.embeddings(*(tensor[None] for tensor in embedded)),
                position_ids=upload(batch.position_ids.flatten()[span.start : span.stop], self._device)[None],
                attention_mask=embedded[0].new_zeros(1, 1, 1, 1),  # Unused. A 4-D mask stops the model building one.
                use_cache=False,
            )
        finally:
            self._inputs = {}
        return output_of(output)

    def _rows_of(self, mixer: Block) -> list[Rows]:
        chunks, seq_len = self.now.chunks[mixer.name], self.now.seq_len
        if self.now.placed:
            return [chunks.route.span]
        apart = len(chunks) > 1 and self.now.layout.split(mixer).by_sequence(mixer) and not self.now.by_document(mixer)
        return [rows_of(chunks.route.span, seq_len), *(chunks.sequences(seq_len) if apart else ())]

    def _by_chunk(self, block: Block, given: Arguments) -> list[Arguments]:
        """Returns a mixer's arguments for each chunk of sequences. With none, it waits for all chunks and runs once."""
        if not (block.mixes_sequence and block.layer is not None):
            return []
        whole, *parts = (self._inputs[rows][block.layer] for rows in self._rows[block.layer])
        if block.more_in or block.more_out:  # These travel with the tokens.
            given = given[0], given[1] | {"shared_kv_states": None}
        found = [own for part in parts if (own := for_part(given, whole, part))]
        return found if len(found) == len(parts) else []

    def _passes_over(self, index: int, args: Any, kwargs: Any) -> bool:
        if (recording := self._recorder.recording) is not None:
            recording[index] = args, kwargs
            if index == self._blocks[-1].layer:  # A recording of plain rows serves all of the rank's virtual stages.
                raise Recorded
        return recording is not None or super()._passes_over(index, args, kwargs)

    def _call_layer(self, index: int, stock: Callable[..., Any], hidden: Tensor, args: Any, kwargs: Any) -> Any:
        self._tell_on_backward(hidden, self._own[index][0].name)
        if rows := self._rows.get(index):
            recorded, kwargs = self._inputs[rows[0]][index]
            args = args if self._shape.table.layer_embedding else recorded  # Its part of that is for its own tokens.
        return stock(hidden, *args, **kwargs)

    def _run_block(self, block: Block, sharded: ShardedBlock, *args: Any, **kwargs: Any) -> Any:
        hidden, given = args[0] if args else kwargs.pop("hidden_states"), (args[1:], kwargs)
        with self._hooks.around(block.name):
            hidden = sharded(hidden, given, self._by_chunk(block, given))
        if self._shape.table.found:  # Its layer may add to this in place, which would drop a view's hooks.
            hidden = hidden.clone()
        if following := self._following.get(block.name):  # The layer's last block ends with the layer.
            self._end_forward(block.name)
            self._tell_on_backward(hidden, following)
        self._fetch_on_backward(hidden, block.name)
        assert block.table
        return as_result(hidden, block.table.returns)
