"""One rank's shard of a stock model. The model's own forward runs, on this rank's tokens.

Only the attention and MLP calls are wrapped: gather the group's tokens, compute this shard, scatter the sum.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.layout.order import Phase
from trainer.layout.shape import Block
from trainer.layout.shards import Layout
from trainer.layout.tokens import layout_cut
from trainer.models.families import FAMILIES, Part
from trainer.parallel.batch import Batch
from trainer.parallel.heads import keep_heads
from trainer.parallel.links import Links
from trainer.parallel.route import Route
from trainer.parallel.vocabulary import VocabularyShard

Watcher = Callable[[Phase, str], None]  # Told, in order, as each block ends its forward and then its backward.
LayerInputs = dict[int, tuple[tuple[Any, ...], dict[str, Any]]]  # By layer: its arguments, less the hidden states.


class ShardedModel:
    def __init__(self, skeleton: Any, layout: Layout, links: Links, device: torch.device, dtype: torch.dtype) -> None:
        """Takes over `skeleton`, a weightless model. Layers that the layout lacks are passed over."""
        self.layout, self.links, self.device, self.dtype = layout, links, device, dtype
        self.params = self._allocate(skeleton)
        self._base = skeleton.train().base_model
        self._groups = {block.name: layout.group(block, links.rank) for block in layout.shape.blocks}
        self._padding_id = skeleton.get_input_embeddings().padding_idx
        embed, *middle, head = layout.shape.blocks
        self._embed = VocabularyShard(skeleton.get_input_embeddings().weight, layout.units(embed, links.rank))
        self._head = VocabularyShard(skeleton.get_output_embeddings().weight, layout.units(head, links.rank))

        family = FAMILIES[layout.shape.family]
        layers = skeleton.get_submodule(family.layers)
        self._attention = {block.layer: block.name for block in middle if block.kind == "attn"}
        self._first, self._last = middle[0].layer, middle[-1].layer
        for block in middle:
            self._wrap(block, layers[block.layer], family.attn if block.kind == "attn" else family.mlp)
        for index, layer in enumerate(layers):
            layer.gradient_checkpointing = False  # The plan decides what is recomputed.
            layer.forward = partial(self._run_layer, index, layer.forward)

        self._plain_inputs: dict[tuple[int, int], LayerInputs] = {}
        # The state of the pass in progress.
        self._recording: LayerInputs | None = None
        self._inputs: dict[range, LayerInputs] = {}
        self._routes: dict[str, Route] = {}
        self._seq_len = 0
        self._watch: Watcher = lambda phase, block: None

    def _allocate(self, skeleton: nn.Module) -> dict[str, nn.Parameter]:
        """Puts an unfilled fp32 shard in the place of each parameter. Tied parameters stay one tensor."""
        params, by_identity = {}, {}
        for name, (_, param) in self.layout.params.items():
            shard = torch.empty(
                param.shape_of(*self.layout.held(name, self.links.rank)), dtype=torch.float32, device=self.device
            )
            params[name] = by_identity[skeleton.get_parameter(name)] = nn.Parameter(shard, param.trainable)
        for module in skeleton.modules():
            for name, tensor in list(module.named_parameters(recurse=False)):
                setattr(module, name, by_identity.get(tensor, tensor))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(self.device))
        return params

    def _wrap(self, block: Block, layer: nn.Module, part: Part) -> None:
        module: Any = layer.get_submodule(part.module)
        if block.kind == "attn":
            keep_heads(module, self.layout.units(block, self.links.rank), self.device)
        output = module.get_submodule(part.output)
        bias, output.bias = output.bias, None
        module.forward = partial(self._run_block, block, module.forward, bias)

    def forward_backward(self, batch: Batch, loss_scale: float, watch: Watcher) -> Tensor:
        """Adds one micro-batch's partial gradients to the shards', and returns this rank's share of its loss."""
        rows, self._seq_len = batch.ids.shape
        cut = layout_cut(self.layout, rows, self._seq_len)
        routes = {g: Route(self.links, g, cut.counts(g), cut.span(g), self.dtype) for g in set(self._groups.values())}
        self._routes = {name: routes[group] for name, group in self._groups.items()}
        self._watch = watch
        spans = {self._routes[name].span for name in self._attention.values()}
        self._inputs = {span: self._layer_inputs(batch, span) for span in spans}

        embed, head = self._routes["embed"], self._routes["head"]
        ids_T, targets_T = self._to_device(batch.ids, embed.span), self._to_device(batch.targets, head.span)
        positions = torch.arange(self._seq_len).expand(rows, -1) if batch.positions is None else batch.positions
        positions_N = self._to_device(positions, cut.owned[self.links.rank] or range(1))

        embedded_NH = self._embed.embed(ids_T, embed).requires_grad_()
        with self._autocast():
            hidden_NH = self._base(
                inputs_embeds=embedded_NH[None],
                position_ids=positions_N[None],
                attention_mask=embedded_NH.new_zeros(1, 1, 1, 1),  # Unused. A 4-D mask stops the model building one.
                use_cache=False,
            )[0].squeeze(0)
        loss, grad_NH = self._head.loss(hidden_NH, targets_T, head, loss_scale)
        watch("forward", "head")
        hidden_NH.backward(grad_NH.to(hidden_NH.dtype))
        assert embedded_NH.grad is not None
        self._embed.embed_backward(ids_T, embedded_NH.grad, embed, self._padding_id)
        watch("backward", "embed")
        self._inputs = {}
        return loss

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def _to_device(self, tensor: Tensor, span: range) -> Tensor:
        part = tensor.reshape(-1)[span.start : span.stop]
        return part.contiguous().pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else part

    def _layer_inputs(self, batch: Batch, span: range) -> LayerInputs:
        """The mask and rotary tables of a group's sequences, from a pass of the model with its layers stubbed out."""
        rows = range(span.start // self._seq_len, span.stop // self._seq_len) or range(1)
        batch = batch.rows(rows)
        size = len(rows), self._seq_len
        plain = batch.mask is None and batch.positions is None
        if plain and size in self._plain_inputs:
            return self._plain_inputs[size]
        mask, positions = (None if t is None else t.to(self.device) for t in (batch.mask, batch.positions))
        blank = torch.zeros((), dtype=self.dtype, device=self.device).expand(*size, self.layout.shape.hidden)
        inputs: LayerInputs = {}
        self._recording = inputs
        try:
            with torch.no_grad(), self._autocast():
                self._base(inputs_embeds=blank, attention_mask=mask, position_ids=positions, use_cache=False)
        finally:
            self._recording = None
        if plain:  # Keep one length's only, or batches of many lengths would grow this without bound.
            self._plain_inputs = {key: kept for key, kept in self._plain_inputs.items() if key[1] == self._seq_len}
            self._plain_inputs[size] = inputs
        return inputs

    def _run_layer(self, index: int, stock: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._recording is not None:
            self._recording[index] = args, kwargs
        if self._recording is not None or index not in self._attention:
            return hidden
        if index == self._first:
            self._watch("forward", "embed")
        attention = self._attention[index]
        self._tell_on_backward(hidden, attention)
        args, kwargs = self._inputs[self._routes[attention].span][index]
        hidden = stock(hidden, *args, **kwargs)
        self._watch("forward", f"layers.{index}.mlp")
        if index == self._last:
            self._tell_on_backward(hidden, "head")
        return hidden

    def _run_block(
        self, block: Block, stock: Callable[..., Any], bias: Tensor | None, *args: Any, **kwargs: Any
    ) -> Any:
        hidden, *rest = args or [kwargs.pop("hidden_states")]
        route, attention = self._routes[block.name], block.kind == "attn"

        def compute(own_NH: Tensor) -> Tensor:
            tokens_TH = route.gather(own_NH)
            if not route.span:
                return tokens_TH
            rows = len(route.span) // self._seq_len if attention else 1
            result = stock(tokens_TH.unflatten(0, (rows, -1)), *rest, **kwargs)
            return (result[0] if attention else result).flatten(0, 1)

        own_NH = hidden.squeeze(0)
        recompute = block.name in self.layout.recomputed
        own_NH = route.scatter(checkpoint(compute, own_NH, use_reentrant=False) if recompute else compute(own_NH))
        hidden = (own_NH if bias is None else own_NH + bias).unsqueeze(0)
        if not attention:
            return hidden
        self._watch("forward", block.name)
        self._tell_on_backward(hidden, f"layers.{block.layer}.mlp")
        return hidden, None

    def _tell_on_backward(self, start: Tensor, block: str) -> None:
        """`start` is the last tensor made before `block`. Autograd runs the newest ready node first, so by the time
        that it reaches `start`, it has finished everything made later."""
        start.register_hook(lambda _: self._watch("backward", block))
