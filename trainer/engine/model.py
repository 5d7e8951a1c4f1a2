"""One rank's shard of a stock model. The model's own forward runs, on this rank's tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.batch import Batch
from trainer.blocks.experts import Balance, keep_routers_exact
from trainer.blocks.figures import PLAIN, ScoreForm, cross_entropies
from trainer.blocks.fusion import is_fused
from trainer.blocks.passes import Pass
from trainer.blocks.vocabulary import EmbeddingShard, HeadShard
from trainer.comm.chunks import Chunks
from trainer.comm.groups import ProcessGroups
from trainer.comm.route import Route
from trainer.comm.world import upload
from trainer.engine.layers import BlockHooks, ShardedLayers, Watcher
from trainer.engine.whole import OwnHead, WholeLayers
from trainer.errors import RunError
from trainer.layout.documents.step import exchanging_pools
from trainer.layout.shards import Layout
from trainer.layout.tokens import TokenShards, token_shards
from trainer.models.parts import part_at, stand_in, text_config
from trainer.state.gradients import WeightGradients
from trainer.state.unpacking import Unpacker
from trainer.state.zero import Zero, set_resident

# A token's weight in the loss: one for all, one for each, or a function that makes those from token_losses().
# With one for each, the loss's value is the caller's to count.
Scale = float | Tensor | Callable[[Tensor], Tensor]
KEPT_ROUTES = 4  # A step's micro-batches have two sizes at most, and so have an evaluation's.


@dataclass
class InFlight:
    """A micro-batch between its forward and its backward."""

    now: Pass
    ids_T: Tensor | None
    starts: list[Tensor]  # The embeddings, or the activations from the stage before.
    hidden_NH: Tensor
    loss: Tensor  # This rank's share.
    grad_NH: Tensor | None = None  # The loss's, at `hidden_NH`.
    auxiliary: Tensor | None = None
    scores_T: Tensor | None = None  # They are of the head's tokens, if those all have one weight.


class ShardedModel:
    def __init__(
        self,
        skeleton: Any,
        layout: Layout,
        comm: ProcessGroups,
        device: torch.device,
        dtype: torch.dtype,
        scoring: ScoreForm = PLAIN,
    ) -> None:
        """Takes over `skeleton`, a weightless model. Layers that the layout lacks are passed over."""
        self.layout, self.comm, self.device, self.dtype = layout, comm, device, dtype
        found, self.scoring = layout.shape.table.found, scoring
        self.fused, self.stock = is_fused(layout.step.compile, device.type), skeleton.train()
        self.seed = 0  # For what all ranks of a group must draw alike.
        self.loads: dict[str, Tensor] | None = None  # If it is set, a step counts the experts' tokens there.
        self._blocks = blocks = layout.blocks_of(comm.rank)
        self._groups = {block.name: layout.group(block, comm.rank) for block in blocks}
        self._routes: dict[tuple[int, int], tuple[Layout, TokenShards, dict[str, Chunks]]] = {}
        self._pool = next((pool for pool in exchanging_pools(layout) if comm.rank in pool), None)
        self._unpacker = Unpacker(layout, comm.rank, dtype)
        self.params = self._allocate(skeleton)
        keep_routers_exact(skeleton)
        self.zero = Zero(self.params, layout, comm)
        self.weight_grads = WeightGradients(layout.schedule.zero_bubble)
        self._embeddings: list[EmbeddingShard] = []
        self._head: HeadShard | OwnHead | None = OwnHead(scoring) if found and found.own_ends else None
        if not self._head:
            self._take_ends(skeleton)
        arguments = skeleton, layout, comm.rank, self.zero, dtype
        whole = found and found.whole
        self._layers = WholeLayers(*arguments) if whole else ShardedLayers(*arguments, self.fused, self.weight_grads)
        self.base, self.prepared = self._layers.base, self._layers.prepared
        self.places = layout.places and self._layers.places

    def _take_ends(self, skeleton: Any) -> None:
        layout, shape, rank = self.layout, self.layout.shape, self.comm.rank
        if "embed" in self._groups:
            modules = skeleton.get_input_embeddings(), part_at(skeleton, shape.table.layer_embedding)
            self._embeddings = [EmbeddingShard(each, layout.units(shape.blocks[0], rank)) for each in modules if each]
        if "head" in self._groups:
            rows = layout.units(shape.blocks[-1], rank)
            self._head = HeadShard(
                skeleton.get_output_embeddings(), rows, shape, self.fused, self.weight_grads, self.scoring
            )

    def _allocate(self, skeleton: nn.Module) -> dict[str, nn.Parameter]:
        """Puts an unfilled shard in the place of each parameter. Tied parameters stay one tensor."""
        params, by_identity = {}, {}
        for name, (block, param) in self.layout.params.items():
            dtype = torch.uint8 if param.unpacked else self.dtype if param.is_matrix else torch.float32
            size = param.shape_of(*(held := self.layout.held(name, self.comm.rank)))
            shard = torch.empty(size, dtype=dtype, device=self.device)
            params[name] = nn.Parameter(shard, param.trainable)
            if not param.unpacked:
                params[name].grad_dtype = torch.float32
            if held:
                weight = self._unpacker.weight_of(name, shard) if param.unpacked else params[name]
                by_identity[part_at(skeleton, name)] = weight
            set_resident(shard, self.layout.zero_of(name) != 3)
            if param.trainable and not param.segments:
                params[name].register_hook(partial(self._require_in_time, name, block.name))
        for module in skeleton.modules():
            for name, tensor in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, by_identity[tensor] if tensor in by_identity else stand_in(tensor, self.device))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, by_identity[buffer] if buffer in by_identity else buffer.to(self.device))
        return params

    def _require_in_time(self, name: str, block: str, grad: Tensor) -> None:
        # Otherwise the gradient would be lost, but only at sizes where a bucket happens to end at this block.
        if block in self._layers.finished:
            raise RunError(f"The family's table puts {name} in {block}, but the model uses it before that block.")

    def _unpacking(self, hooks: BlockHooks) -> BlockHooks:
        def before(block: str) -> None:
            hooks.before(block)
            self._unpacker.unpack(block)

        def after(block: str) -> None:
            self._unpacker.drop(block)
            hooks.after(block)

        return BlockHooks(before, after, hooks.watch) if self.layout.shape.quantized else hooks

    def chunks_of(self, block: str) -> int:
        """Counts the chunks that this rank's group takes for a block, in the pass that is under way."""
        return self._layers.now.chunks[block].route.chunks

    def new_balance(self) -> Balance | None:
        if experts := self.layout.shape.balanced_experts:
            return Balance(experts, text_config(self.stock.config).router_aux_loss_coef, self.comm, self.device)
        return None

    @torch.no_grad()
    def count_choices(
        self, batch: Batch, virtual: int, arrived_NH: Tensor | None, hooks: BlockHooks, balance: Balance | None
    ) -> Tensor:
        return self._forward(batch, virtual, arrived_NH, hooks, balance).hidden_NH

    @torch.no_grad()
    def token_losses(self, batch: Batch, virtual: int, arrived_NH: Tensor | None, hooks: BlockHooks) -> Tensor:
        """Returns this rank's share of each token's score, or else the activations for the next stage."""
        hidden_NH = self._forward(batch, virtual, arrived_NH, hooks, None).hidden_NH
        if not (head := self._head_of(virtual)):
            return hidden_NH
        with hooks.around("head"):
            return self._token_losses(head, batch, hidden_NH)

    def _head_of(self, virtual: int) -> HeadShard | OwnHead | None:
        return self._head if virtual == len(self.layout.virtual_stages) - 1 else None

    def _token_losses(self, head: HeadShard | OwnHead, batch: Batch, hidden_NH: Tensor) -> Tensor:
        route = self._layers.now.chunks["head"].route
        targets_T = batch.targets.flatten()[route.span.start : route.span.stop]
        return self.among_all(batch, head.token_losses(hidden_NH, targets_T, route))

    def among_all(self, batch: Batch, scores_T: Tensor) -> Tensor:
        """Puts the scores of the head's tokens in their places in the micro-batch that is under way."""
        span, scores = self._layers.now.chunks["head"].route.span, self.no_scores(batch)
        scores.flatten(0, 1)[span.start : span.stop] = scores_T
        return scores

    def no_scores(self, batch: Batch) -> Tensor:
        return torch.zeros(*batch.ids.shape, *self.scoring.shape, device=self.device)

    def forward(
        self,
        batch: Batch,
        virtual: int,
        arrived_NH: Tensor | None,
        scale: Scale,
        hooks: BlockHooks,
        balance: Balance | None = None,
    ) -> InFlight:
        """`arrived_NH` has the activations from the stage before. The last stage's forward includes the loss."""
        flight = self._forward(batch, virtual, arrived_NH, hooks, balance)
        if shard := self._head_of(virtual):
            with hooks.around("head"):
                head = self._layers.now.chunks["head"]
                span = slice(head.route.span.start, head.route.span.stop)
                targets_T = batch.targets.flatten()[span]
                if callable(scale):
                    scale = scale(self._token_losses(shard, batch, flight.hidden_NH))
                if isinstance(scale, Tensor):
                    scale = scale.flatten()[span]
                scores_T, flight.grad_NH = shard.loss(flight.hidden_NH, targets_T, head, scale)
                if not isinstance(scale, Tensor):
                    flight.loss, flight.scores_T = cross_entropies(scores_T).sum(dtype=torch.float64) * scale, scores_T
        if balance and (auxiliary := balance.take_loss()) is not None:
            flight.auxiliary, flight.loss = auxiliary, flight.loss + auxiliary.detach()
        if shard:
            hooks.watch("forward", "head")
        return flight

    def backward(self, flight: InFlight, arrived_NH: Tensor | None, hooks: BlockHooks) -> Tensor | None:
        """Adds a micro-batch's partial gradients to the shards'. Returns the gradient for the stage before."""

        def after(block: str) -> None:
            self.weight_grads.end_backward(block)
            hooks.after(block)

        self._layers.begin(flight.now, self._unpacking(hooks._replace(after=after)))
        grad_NH = flight.grad_NH if arrived_NH is None else arrived_NH
        assert grad_NH is not None
        roots, grads = [flight.hidden_NH], [grad_NH.to(flight.hidden_NH.dtype)]
        if flight.auxiliary is not None:
            roots, grads = [*roots, flight.auxiliary], [*grads, torch.ones_like(flight.auxiliary)]
        torch.autograd.backward(roots, grads)
        arriving = [start_NH.grad for start_NH in flight.starts if start_NH.grad is not None]
        if flight.ids_T is not None:
            for embedding, grad in zip(self._embeddings, arriving, strict=True):
                embedding.embed_backward(flight.ids_T, grad, flight.now.chunks["embed"])
            hooks.watch("backward", "embed")
            after("embed")
        return arriving[0] if arriving else None

    def forward_backward(self, batch: Batch, loss_scale: float, watch: Watcher) -> None:
        """Runs one micro-batch for a profile, which has no stages and no ZeRO, and sums no gradients."""
        hooks = BlockHooks(watch=watch)
        self.backward(self.forward(batch, 0, None, loss_scale, hooks), None, hooks)

    def _forward(
        self, batch: Batch, virtual: int, arrived_NH: Tensor | None, hooks: BlockHooks, balance: Balance | None
    ) -> InFlight:
        shards, chunks = self._route(batch)
        owned, pool = shards.owned[self.comm.rank], self._pool if batch.pieces else None
        counted_N = self._to_device(batch.real, owned or range(1)).float() * bool(owned) if balance else None
        loads = self.loads if torch.is_grad_enabled() else None
        now = Pass(chunks, batch, shards, self.layout, virtual, balance, counted_N, self.seed, self.device, pool, loads)
        self._layers.begin(now, self._unpacking(hooks))

        ids_T, starts = None, [] if arrived_NH is None else [arrived_NH]
        if virtual == 0:
            with hooks.around("embed"):
                ids_T = self._to_device(batch.ids, chunks["embed"].route.span)
                starts = [embedding.embed(ids_T, chunks["embed"]) for embedding in self._embeddings]
        for start_NH in starts:
            start_NH.requires_grad_(torch.is_grad_enabled())
        embedded = starts if arrived_NH is None else [arrived_NH.detach().clone()]
        hidden_NH = self._layers.forward(batch, owned, embedded, arrived_NH)
        return InFlight(now, ids_T, starts, hidden_NH, torch.zeros((), dtype=torch.float64, device=self.device))

    def _route(self, batch: Batch) -> tuple[TokenShards, dict[str, Chunks]]:
        """Returns each rank's tokens in a micro-batch, and how this rank's travel to each block."""
        size = rows, seq_len = len(batch.ids), batch.ids.shape[1]
        if batch.pieces:
            return batch.pieces.shards, self._chunks(batch.pieces.shards, seq_len, placed=True)
        # A profile changes the layout, and so does a run that gives its ranks new shares.
        if size not in self._routes or self._routes[size][0] is not self.layout:
            self._routes = dict(list(self._routes.items())[1 - KEPT_ROUTES :])
            shards = token_shards(self.layout, rows, seq_len)
            self._routes[size] = self.layout, shards, self._chunks(shards, seq_len, placed=False)
        return self._routes[size][1:]

    def _chunks(self, shards: TokenShards, seq_len: int, placed: bool) -> dict[str, Chunks]:
        @cache
        def chunks(group: range, count: int) -> Chunks:
            route = Route(self.comm, group, shards.counts(group), shards.span(group), self.dtype, count)
            return Chunks(route, self.device)

        by_block, alone = {}, range(self.comm.rank, self.comm.rank + 1)
        for block in self._blocks:
            split, options = self.layout.split(block), self.layout.options_of(block.name)
            group = alone if placed and block.mixes_sequence and split.local else self._groups[block.name]
            by_block[block.name] = chunks(group, split.fitted(block, options, shards.counts(group), seq_len).chunks)
        return by_block

    def _to_device(self, tensor: Tensor, span: range) -> Tensor:
        return upload(tensor.reshape(-1)[span.start : span.stop], self.device)
