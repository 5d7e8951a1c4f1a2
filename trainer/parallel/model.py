"""One rank's shard of a stock model. The model's own forward runs, on this rank's tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import RunError
from trainer.families import POST_NORM
from trainer.layout.order import Reach, training_reach, weight_uses
from trainer.layout.shape import Block
from trainer.layout.shards import Layout
from trainer.layout.splits import Phase
from trainer.layout.tokens import layout_cut
from trainer.models.describe import mlp_table
from trainer.parallel.attention import MASKLESS, can_go_maskless
from trainer.parallel.batch import Batch
from trainer.parallel.block import Pass, ShardedBlock
from trainer.parallel.experts import Balance
from trainer.parallel.fusion import is_fused
from trainer.parallel.gradients import WeightGradients
from trainer.parallel.groups import ProcessGroups
from trainer.parallel.inputs import InputRecorder, LayerInputs
from trainer.parallel.projections import is_stock
from trainer.parallel.recompute import wrap_norm
from trainer.parallel.route import Route
from trainer.parallel.vocabulary import VocabularyShard
from trainer.parallel.world import upload
from trainer.parallel.zero import Zero, set_resident

Watcher = Callable[[Phase, str], None]  # Told, in order, as each block ends its forward and then its backward.
# A token's weight in the loss: one for all, one for each, or a function that makes those from token_losses().
# With one for each, the loss's value is the caller's to count.
Scale = float | Tensor | Callable[[Tensor], Tensor]


def unwatched(phase: Phase, block: str) -> None:
    pass


@dataclass
class InFlight:
    """A micro-batch between its forward and its backward."""

    now: Pass
    ids_T: Tensor | None
    start_NH: Tensor  # The embeddings, or the activations from the stage before.
    hidden_NH: Tensor
    loss: Tensor  # This rank's share.
    grad_NH: Tensor | None = None  # The loss's, at `hidden_NH`.
    auxiliary: Tensor | None = None


class ShardedModel:
    def __init__(
        self, skeleton: Any, layout: Layout, comm: ProcessGroups, device: torch.device, dtype: torch.dtype
    ) -> None:
        """Takes over `skeleton`, a weightless model. Layers that the layout lacks are passed over."""
        self.layout, self.comm, self.device, self.dtype = layout, comm, device, dtype
        shape = layout.shape
        self.fused = is_fused(layout.step.compile, device.type)
        self.params = self._allocate(skeleton)
        self.zero = Zero(self.params, layout, comm)
        self.weight_grads = WeightGradients()
        self.base = skeleton.train().base_model
        self._blocks = blocks = layout.blocks_of(comm.rank)
        self._groups = {block.name: layout.group(block, comm.rank) for block in blocks}
        middle = [block for block in blocks if block.layer is not None]
        embedding, projection = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        self._padding_id = embedding.padding_idx
        self._embed: VocabularyShard | None = None
        self._head: VocabularyShard | None = None
        if "embed" in self._groups:
            embed_scale = float(getattr(embedding, "embed_scale", 1))  # Gemma's embedding multiplies by it.
            self._embed = VocabularyShard(
                embedding.weight, layout.units(blocks[0], comm.rank), self.weight_grads, embed_scale
            )
        elif shape.table.positions:
            skeleton.get_submodule(shape.table.positions).forward = lambda *_, **__: torch.zeros((), device=device)
        if "head" in self._groups:
            rows = layout.units(blocks[-1], comm.rank)
            logits = shape.logit_scale, shape.logit_cap
            self._head = VocabularyShard(projection.weight, rows, self.weight_grads, *logits, self.fused)
            self.weight_grads.weights.add(projection.weight)
            wrap_norm(skeleton.get_submodule(shape.table.final_norm), self.fused, lambda: False)
        else:
            skeleton.get_submodule(shape.table.final_norm).forward = lambda hidden: hidden
        self._head_owner = "embed" if shape.tied else "head"
        self._recorder = InputRecorder(self.base, shape.hidden, device, dtype)
        if shape.table.experts:
            self.base.config.output_router_logits = False  # Balance takes the place of the stock auxiliary loss.

        layers = skeleton.get_submodule(shape.table.layers)
        self._layers = {own[0].layer: own for own in shape.layers if own[0].name in self._groups}
        self._attention = {block.layer: block.name for block in middle if block.mixes_sequence}
        self._following = {a.name: b.name for own in self._layers.values() for a, b in pairwise(own)}
        self._first, self._last = middle[0].layer, middle[-1].layer
        self._go_maskless([layers[index].get_submodule(shape.table.attn.module) for index in self._attention])
        for block in middle:
            self._wrap(block, layers[block.layer])
        for index, layer in enumerate(layers):
            layer.gradient_checkpointing = False  # The plan decides what is recomputed.
            layer.forward = partial(self._run_layer, index, layer.forward)

        # The state of the pass in progress.
        self.seed = 0  # For what all ranks of a group must draw alike.
        self._pass: Pass
        self._inputs: dict[range, LayerInputs] = {}
        self._watch: Watcher = unwatched
        self._finished: set[str] = set()
        self._arrived: Tensor | None = None
        self._leaving: Tensor

    def _allocate(self, skeleton: nn.Module) -> dict[str, nn.Parameter]:
        """Puts an unfilled shard in the place of each parameter. Tied parameters stay one tensor."""
        params, by_identity = {}, {}
        for name, (block, param) in self.layout.params.items():
            dtype = self.dtype if param.is_matrix else torch.float32
            size = param.shape_of(*self.layout.held(name, self.comm.rank))
            shard = torch.empty(size, dtype=dtype, device=self.device)
            params[name] = by_identity[skeleton.get_parameter(name)] = nn.Parameter(shard, param.trainable)
            params[name].grad_dtype = torch.float32
            set_resident(shard, self.layout.zero_of(name) != 3)
            if param.trainable and not param.segments:
                params[name].register_hook(partial(self._require_in_time, name, block.name))
        for module in skeleton.modules():
            for name, tensor in list(module.named_parameters(recurse=False)):
                setattr(module, name, by_identity.get(tensor, tensor))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(self.device))
        return params

    def _require_in_time(self, name: str, block: str, grad: Tensor) -> None:
        # Otherwise the gradient would be lost, but only at sizes where a bucket happens to end at this block.
        if block in self._finished:
            raise RunError(f"The family's table puts {name} in {block}, but the model uses it before that block.")

    def _go_maskless(self, attentions: list[Any]) -> None:
        known = self.layout.shape.built_in and is_stock(self.base) and all(map(is_stock, attentions))
        if known and all(map(can_go_maskless, attentions)):
            for module in (self.base, *attentions):
                module.config._attn_implementation = MASKLESS

    def _wrap(self, block: Block, layer: nn.Module) -> None:
        shape = self.layout.shape
        table = shape.table.attn if block.kind == "attn" else mlp_table(shape.table, layer)
        module: Any = layer.get_submodule(table.module)
        sharded = ShardedBlock(block, module, table, lambda: self._pass, self.fused)
        sharded.adapt(self.layout.units(block, self.comm.rank), shape.hidden, self.device, self.dtype)
        if shape.built_in:
            sharded.take_projections(self.weight_grads)
        sharded.take_norms(layer, shape.built_in and shape.family not in POST_NORM and is_stock(layer))
        module.forward = partial(self._run_block, block, sharded)

    def new_balance(self) -> Balance | None:
        if experts := self.layout.shape.balanced_experts:
            return Balance(experts, self.base.config.router_aux_loss_coef, self.comm, self.device)
        return None

    @torch.no_grad()
    def count_choices(self, batch: Batch, arrived_NH: Tensor | None, balance: Balance) -> Tensor:
        return self._forward(batch, arrived_NH, unwatched, balance, "layers").hidden_NH

    @torch.no_grad()
    def token_losses(self, batch: Batch, arrived_NH: Tensor | None) -> Tensor:
        """This rank's share of each token's cross-entropy. Before the last stage, the activations for the next."""
        hidden_NH = self._forward(batch, arrived_NH, unwatched, None, "head").hidden_NH
        if not self._head:
            return hidden_NH
        with self.zero.fetched(self._head_owner):
            return self._token_losses(self._head, batch, hidden_NH)

    def _token_losses(self, head: VocabularyShard, batch: Batch, hidden_NH: Tensor) -> Tensor:
        route, losses = self._pass.routes["head"], torch.zeros(batch.ids.numel(), device=self.device)
        targets_T = batch.targets.flatten()[route.span.start : route.span.stop]
        losses[route.span.start : route.span.stop] = head.token_losses(hidden_NH, targets_T, route)
        return losses.view(batch.ids.shape)

    def forward(
        self, batch: Batch, arrived_NH: Tensor | None, scale: Scale, watch: Watcher, balance: Balance | None = None
    ) -> InFlight:
        """`arrived_NH` is the activations from the stage before. The last stage's goes on through the loss."""
        reach = training_reach(len(self.layout.stages), "forward")
        assert reach
        flight = self._forward(batch, arrived_NH, watch, balance, reach)
        if self._head:
            with self.zero.fetched(self._head_owner):
                head = self._pass.routes["head"]
                targets_T = batch.targets.flatten()[head.span.start : head.span.stop]
                if callable(scale):
                    scale = scale(self._token_losses(self._head, batch, flight.hidden_NH))
                if isinstance(scale, Tensor):
                    scale = scale.flatten()[head.span.start : head.span.stop]
                losses_T, flight.grad_NH = self._head.loss(flight.hidden_NH, targets_T, head, scale)
                if not isinstance(scale, Tensor):
                    flight.loss = losses_T.sum(dtype=torch.float64) * scale
        if balance and (auxiliary := balance.take_loss()) is not None:
            flight.auxiliary, flight.loss = auxiliary, flight.loss + auxiliary.detach()
        if self._head:
            watch("forward", "head")
        return flight

    def backward(self, flight: InFlight, arrived_NH: Tensor | None, watch: Watcher) -> Tensor:
        """Adds a micro-batch's partial gradients to the shards'. Returns the gradient for the stage before."""
        if reach := training_reach(len(self.layout.stages), "backward"):
            self.zero.begin(weight_uses(self._blocks, self.layout.shape.tied, reach))
        self._pass, self._watch, self._finished = flight.now, watch, set()
        grad_NH = flight.grad_NH if self._head else arrived_NH
        assert grad_NH is not None
        roots, grads = [flight.hidden_NH], [grad_NH.to(flight.hidden_NH.dtype)]
        if flight.auxiliary is not None:
            roots, grads = [*roots, flight.auxiliary], [*grads, torch.ones_like(flight.auxiliary)]
        torch.autograd.backward(roots, grads)
        assert flight.start_NH.grad is not None
        if self._embed and flight.ids_T is not None:
            self._embed.make_grad()
            self._embed.embed_backward(flight.ids_T, flight.start_NH.grad, self._pass.routes["embed"], self._padding_id)
            watch("backward", "embed")
        self._inputs = {}
        return flight.start_NH.grad

    def forward_backward(self, batch: Batch, loss_scale: float, watch: Watcher) -> None:
        """For a model with no stages."""
        self.backward(self.forward(batch, None, loss_scale, watch), None, watch)

    def _forward(
        self, batch: Batch, arrived_NH: Tensor | None, watch: Watcher, balance: Balance | None, reach: Reach
    ) -> InFlight:
        self.zero.begin(weight_uses(self._blocks, self.layout.shape.tied, reach))
        rows, seq_len = batch.ids.shape
        cut = layout_cut(self.layout, rows, seq_len)
        owned = cut.owned[self.comm.rank]
        by_group = {g: Route(self.comm, g, cut.counts(g), cut.span(g), self.dtype) for g in set(self._groups.values())}
        routes = {name: by_group[group] for name, group in self._groups.items()}
        counted_N = None
        if balance:
            unmasked = torch.ones_like(batch.ids) if batch.mask is None else batch.mask
            unmasked = unmasked if batch.padding is None else unmasked.masked_fill(batch.padding, 0)
            counted_N = self._to_device(unmasked, owned or range(1)).float() * bool(owned)
        self._pass = Pass(routes, seq_len, self.layout, balance, counted_N, self.seed)
        self._watch, self._finished = watch, set()

        positions = torch.arange(seq_len).expand(rows, -1) if batch.positions is None else batch.positions
        positions_N = self._to_device(positions, owned or range(1))
        ids_T, start_NH = None, arrived_NH
        if self._embed:
            with self.zero.fetched("embed"):
                ids_T = self._to_device(batch.ids, routes["embed"].span)
                start_NH = self._embed.embed(ids_T, routes["embed"])
        assert start_NH is not None
        start_NH.requires_grad_(torch.is_grad_enabled())
        # What the model does to its embeddings before the first layer must not be done again in a later stage.
        embedded_NH, self._arrived = (start_NH, None) if self._embed else (start_NH.detach().clone(), start_NH[None])
        with torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False):
            spans = {routes[name].span for name in self._attention.values()}
            self._inputs = {span: self._recorder.record(batch, span) for span in spans}
            hidden_NH = self.base(
                inputs_embeds=embedded_NH[None],
                position_ids=positions_N[None],
                attention_mask=embedded_NH.new_zeros(1, 1, 1, 1),  # Unused. A 4-D mask stops the model building one.
                use_cache=False,
            )[0].squeeze(0)
        if not self._head:  # Nor must what follows the last layer be done before the last stage.
            hidden_NH = self._leaving.squeeze(0)
        self._arrived, self._leaving = None, hidden_NH.new_empty(0)
        loss = torch.zeros((), dtype=torch.float64, device=self.device)
        return InFlight(self._pass, ids_T, start_NH, hidden_NH, loss)

    def _to_device(self, tensor: Tensor, span: range) -> Tensor:
        return upload(tensor.reshape(-1)[span.start : span.stop], self.device)

    def _run_layer(self, index: int, stock: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        recording = self._recorder.recording
        if recording is not None:
            recording[index] = args, kwargs
        if recording is not None or index not in self._layers:
            return hidden
        if index == self._first and self._arrived is not None:
            hidden = self._arrived
        elif index == self._first:
            hidden = hidden.to(self.dtype)  # Learned positions are in fp32.
            self._watch("forward", "embed")
        self._tell_on_backward(hidden, self._layers[index][0].name)
        if attention := self._attention.get(index):
            args, kwargs = self._inputs[self._pass.routes[attention].span][index]
        hidden = stock(hidden, *args, **kwargs)
        self._watch("forward", self._layers[index][-1].name)
        if index == self._last and self._head:
            self._tell_on_backward(hidden, "head")
        elif index == self._last:
            self._leaving = hidden
        return hidden

    def _run_block(self, block: Block, sharded: ShardedBlock, *args: Any, **kwargs: Any) -> Any:
        with self.zero.fetched(block.name):
            hidden = sharded(*(args or [kwargs.pop("hidden_states")]), **kwargs)
        if following := self._following.get(block.name):  # The layer's last block ends with the layer.
            self._watch("forward", block.name)
            self._tell_on_backward(hidden, following)
        if hidden.requires_grad and self.zero.in_use:
            hidden.register_hook(lambda _: self.zero.fetch(block.name))
        return (hidden, None) if block.mixes_sequence else hidden

    def _tell_on_backward(self, start: Tensor, block: str) -> None:
        """`start` is the last tensor made before `block`. Autograd runs the newest ready node first, so by the time
        that it reaches `start`, it has finished everything made later."""

        def tell(_: Tensor) -> None:
            self._finished.add(block)
            self.zero.release(block)
            self._watch("backward", block)

        if start.requires_grad:
            start.register_hook(tell)
