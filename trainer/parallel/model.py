"""One rank's shard of a stock model. The model's own forward runs, on this rank's tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import RunError
from trainer.layout.order import Phase, Reach, weight_uses
from trainer.layout.shape import Block
from trainer.layout.shards import Layout
from trainer.layout.tokens import layout_cut
from trainer.models.describe import mlp_table
from trainer.models.families import BUILT_IN
from trainer.parallel.batch import Batch
from trainer.parallel.block import Pass, ShardedBlock
from trainer.parallel.experts import Balance
from trainer.parallel.gradients import Products
from trainer.parallel.inputs import InputRecorder, LayerInputs
from trainer.parallel.links import Links
from trainer.parallel.route import Route
from trainer.parallel.vocabulary import VocabularyShard
from trainer.parallel.zero import Zero, set_resident

Watcher = Callable[[Phase, str], None]  # Told, in order, as each block ends its forward and then its backward.


def unwatched(phase: Phase, block: str) -> None:
    pass


class ShardedModel:
    def __init__(self, skeleton: Any, layout: Layout, links: Links, device: torch.device, dtype: torch.dtype) -> None:
        """Takes over `skeleton`, a weightless model. Layers that the layout lacks are passed over."""
        self.layout, self.links, self.device, self.dtype = layout, links, device, dtype
        shape = layout.shape
        self.params = self._allocate(skeleton)
        self.zero = Zero(self.params, layout, links)
        self.products = Products()
        self.base = skeleton.train().base_model
        self._groups = {block.name: layout.group(block, links.rank) for block in shape.blocks}
        embed, *middle, head = shape.blocks
        embedding, projection = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        self._padding_id = embedding.padding_idx
        embed_scale = float(getattr(embedding, "embed_scale", 1))  # Gemma's embedding multiplies by it.
        self._embed = VocabularyShard(embedding.weight, layout.units(embed, links.rank), self.products, embed_scale)
        self._head = VocabularyShard(
            projection.weight, layout.units(head, links.rank), self.products, shape.logit_scale, shape.logit_cap
        )
        self.products.weights.add(projection.weight)
        self._head_owner = "embed" if shape.tied else "head"
        self._recorder = InputRecorder(self.base, shape.hidden, device, dtype)
        if shape.table.experts:
            self.base.config.output_router_logits = False  # Balance takes the place of the stock auxiliary loss.

        layers = skeleton.get_submodule(shape.table.layers)
        self._attention = {block.layer: block.name for block in middle if block.kind == "attn"}
        self._first, self._last = middle[0].layer, middle[-1].layer
        for block in middle:
            self._wrap(block, layers[block.layer])
        for index, layer in enumerate(layers):
            layer.gradient_checkpointing = False  # The plan decides what is recomputed.
            layer.forward = partial(self._run_layer, index, layer.forward)

        # The state of the pass in progress.
        self._pass: Pass
        self._inputs: dict[range, LayerInputs] = {}
        self._watch: Watcher = unwatched
        self._finished: set[str] = set()

    def _allocate(self, skeleton: nn.Module) -> dict[str, nn.Parameter]:
        """Puts an unfilled shard in the place of each parameter. Tied parameters stay one tensor."""
        params, by_identity = {}, {}
        for name, (block, param) in self.layout.params.items():
            fetched = self.layout.stage(name) == 3
            # Autocast's copy of an fp32 matrix would be kept for the backward, and so undo ZeRO-3.
            dtype = self.dtype if fetched and block.layer is not None else torch.float32
            size = param.shape_of(*self.layout.held(name, self.links.rank))
            shard = torch.empty(size, dtype=dtype, device=self.device)
            params[name] = by_identity[skeleton.get_parameter(name)] = nn.Parameter(shard, param.trainable)
            set_resident(shard, not fetched)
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

    def _wrap(self, block: Block, layer: nn.Module) -> None:
        shape = self.layout.shape
        table = shape.table.attn if block.kind == "attn" else mlp_table(shape.table, layer)
        module: Any = layer.get_submodule(table.module)
        sharded = ShardedBlock(block, module, table, lambda: self._pass)
        sharded.adapt(self.layout.units(block, self.links.rank), shape.hidden, self.device, self.dtype)
        if shape.table == BUILT_IN.get(shape.family):
            sharded.take_projections(self.products)
        if self.layout.compiled:
            sharded.compile()
            for norm in map(layer.get_submodule, table.norms):
                norm.forward = torch.compile(norm.forward)
        module.forward = partial(self._run_block, block, sharded)

    def new_balance(self) -> Balance | None:
        if experts := self.layout.shape.balanced_experts:
            return Balance(experts, self.base.config.router_aux_loss_coef, self.links, self.device)
        return None

    @torch.no_grad()
    def count_choices(self, batch: Batch, balance: Balance) -> None:
        self._forward(batch, unwatched, balance, "layers")

    @torch.no_grad()
    def summed_loss(self, batch: Batch) -> Tensor:
        hidden_NH, head = self._forward(batch, unwatched, None, "head")[2], self._pass.routes["head"]
        with self.zero.fetched(self._head_owner):
            return self._head.summed_loss(hidden_NH, self._to_device(batch.targets, head.span), head)

    def forward_backward(
        self, batch: Batch, loss_scale: float, watch: Watcher, balance: Balance | None = None
    ) -> Tensor:
        """Adds one micro-batch's partial gradients to the shards', and returns this rank's share of its loss."""
        ids_T, embedded_NH, hidden_NH = self._forward(batch, watch, balance, "backward")
        embed, head = self._pass.routes["embed"], self._pass.routes["head"]
        with self.zero.fetched(self._head_owner):
            loss, grad_NH = self._head.loss(hidden_NH, self._to_device(batch.targets, head.span), head, loss_scale)
        roots, grads = [hidden_NH], [grad_NH.to(hidden_NH.dtype)]
        if balance:
            auxiliary = balance.take_loss()
            roots, grads, loss = [*roots, auxiliary], [*grads, torch.ones_like(auxiliary)], loss + auxiliary.detach()
        watch("forward", "head")
        torch.autograd.backward(roots, grads)
        assert embedded_NH.grad is not None
        self._embed.make_grad()
        self._embed.embed_backward(ids_T, embedded_NH.grad, embed, self._padding_id)
        watch("backward", "embed")
        self._inputs = {}
        return loss

    def _forward(
        self, batch: Batch, watch: Watcher, balance: Balance | None, reach: Reach
    ) -> tuple[Tensor, Tensor, Tensor]:
        self.zero.begin(weight_uses(self.layout.shape, reach))
        rows, seq_len = batch.ids.shape
        cut = layout_cut(self.layout, rows, seq_len)
        owned = cut.owned[self.links.rank]
        by_group = {g: Route(self.links, g, cut.counts(g), cut.span(g), self.dtype) for g in set(self._groups.values())}
        routes = {name: by_group[group] for name, group in self._groups.items()}
        counted_N = None
        if balance:
            unmasked = torch.ones_like(batch.ids) if batch.mask is None else batch.mask
            counted_N = self._to_device(unmasked, owned or range(1)).float() * bool(owned)
        self._pass = Pass(routes, seq_len, self.layout.recomputed, balance, counted_N)
        self._watch, self._finished = watch, set()

        ids_T = self._to_device(batch.ids, routes["embed"].span)
        positions = torch.arange(seq_len).expand(rows, -1) if batch.positions is None else batch.positions
        positions_N = self._to_device(positions, owned or range(1))
        with self.zero.fetched("embed"):
            embedded_NH = self._embed.embed(ids_T, routes["embed"]).requires_grad_(torch.is_grad_enabled())
        with torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False):
            spans = {routes[name].span for name in self._attention.values()}
            self._inputs = {span: self._recorder.record(batch, span) for span in spans}
            hidden_NH = self.base(
                inputs_embeds=embedded_NH[None],
                position_ids=positions_N[None],
                attention_mask=embedded_NH.new_zeros(1, 1, 1, 1),  # Unused. A 4-D mask stops the model building one.
                use_cache=False,
            )[0].squeeze(0)
        return ids_T, embedded_NH, hidden_NH

    def _to_device(self, tensor: Tensor, span: range) -> Tensor:
        part = tensor.reshape(-1)[span.start : span.stop]
        return part.contiguous().pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else part

    def _run_layer(self, index: int, stock: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        recording = self._recorder.recording
        if recording is not None:
            recording[index] = args, kwargs
        if recording is not None or index not in self._attention:
            return hidden
        if index == self._first:
            self._watch("forward", "embed")
        attention = self._attention[index]
        self._tell_on_backward(hidden, attention)
        args, kwargs = self._inputs[self._pass.routes[attention].span][index]
        hidden = stock(hidden, *args, **kwargs)
        self._watch("forward", f"layers.{index}.mlp")
        if index == self._last:
            self._tell_on_backward(hidden, "head")
        return hidden

    def _run_block(self, block: Block, sharded: ShardedBlock, *args: Any, **kwargs: Any) -> Any:
        with self.zero.fetched(block.name):
            hidden = sharded(*(args or [kwargs.pop("hidden_states")]), **kwargs)
        if block.kind == "attn":
            self._watch("forward", block.name)
            self._tell_on_backward(hidden, f"layers.{block.layer}.mlp")
        if hidden.requires_grad and self.layout.zero:
            hidden.register_hook(lambda _: self.zero.fetch(block.name))
        return (hidden, None) if block.kind == "attn" else hidden

    def _tell_on_backward(self, start: Tensor, block: str) -> None:
        """`start` is the last tensor made before `block`. Autograd runs the newest ready node first, so by the time
        that it reaches `start`, it has finished everything made later."""

        def tell(_: Tensor) -> None:
            self._finished.add(block)
            self.zero.release(block)
            self._watch("backward", block)

        if start.requires_grad:
            start.register_hook(tell)
