"""Attention needs the mask and rotary tables of its group's sequences, and not of a rank's own tokens.

They are recorded in a pass of the stock model over those sequences, with its layers stubbed out.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from trainer.batch import Batch
from trainer.blocks.attention.kernels import MASKLESS
from trainer.blocks.attention.rotary import ExampleRotary
from trainer.blocks.attention.visibility import SplitVisibility, Visibility, Window
from trainer.comm.world import upload
from trainer.layout.shape import ModelShape
from trainer.models.weights import fork_rng
from trainer.private.hf import attention_kernel
from trainer.private.pytorch import tree_flatten, tree_unflatten

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # They leave out the hidden states.
LayerInputs = dict[int, Arguments]  # By layer.
Rows = range | tuple[int, ...]
Scalar = bool | int | float | str | None
POSITIONS = "position_embeddings", "position_ids"  # These arguments have an entry for each token.
MOST_SHAPES = 16  # cuDNN, the fastest kernel for plain rows on some GPUs, builds a plan for each shape that it meets.


class Recorded(Exception):
    """Ends a recording after the rank's last layer."""


def rows_of(span: range, seq_len: int) -> range:
    """A group with no token gets some row's inputs, which it does not use."""
    return range(span.start // seq_len, span.stop // seq_len) or range(1)


def is_one_row(arguments: Arguments) -> bool:
    """Says whether a mixer with these arguments takes its rows end to end."""
    return any(isinstance(each, Visibility | SplitVisibility) for each in (*arguments[0], *arguments[1].values()))


def for_part(given: Arguments, whole: Arguments, part: Arguments) -> Arguments | None:
    """A layer that was called with `whole` has `given` these to its mixer. This is what it would give for `part`.

    That is unknown, and None, if it has made a tensor of its own or passes an object that may hold one.
    """

    def flat(arguments: Arguments) -> Any:
        return tree_flatten((arguments[0], tuple(arguments[1].values())), lambda each: not isinstance(each, tuple))

    (passed, tree), (of_whole, whole_tree), (of_part, part_tree) = map(flat, (given, whole, part))
    if whole_tree != part_tree:
        return None
    pairs = list(zip(of_whole, of_part, strict=True))
    twins = {id(own): twin for own, twin in pairs if isinstance(own, Tensor | Visibility)}
    settled = all(isinstance(twin, Scalar) and own == twin for own, twin in pairs if isinstance(own, Scalar))
    if not (settled and all(isinstance(each, Scalar) or id(each) in twins for each in passed)):
        return None
    args, values = tree_unflatten([twins.get(id(each), each) for each in passed], tree)
    return args, dict(zip(given[1], values, strict=True))


class InputRecorder:
    def __init__(self, base: Any, shape: ModelShape, device: torch.device, dtype: torch.dtype, fused: bool) -> None:
        self._base, self._device, self._dtype, self._fused = base, device, dtype, fused
        self._widths = list(filter(None, (shape.hidden, shape.blocks[0].more_out)))
        self._recurrent = shape.recurrent
        self._sinks = bool(shape.table.attn and shape.table.attn.per_head)
        self.recording: LayerInputs | None = None  # While it is set, the layers must only fill it in.
        self._plain: dict[tuple[int, int], LayerInputs] = {}
        self._shapes: set[tuple[int, ...]] = set()
        self._varied = False  # Once it is set, plain rows are treated as packed, so that one graph serves both.
        self.rotary = ExampleRotary(base)

    def embeddings(self, first: Tensor, second: Tensor | None = None) -> dict[str, Tensor]:
        """Returns the embeddings as the keywords that the model's forward takes."""
        by_layer = {} if second is None else {"per_layer_inputs": second.unflatten(-1, (len(self._base.layers), -1))}
        return {"inputs_embeds": first, **by_layer}

    def record(self, batch: Batch, rows: Rows, splitting: bool = False) -> LayerInputs:
        """In a placed micro-batch, `rows` is a span of its tokens. With `splitting`, documents may be split."""
        span = range(rows[0], rows[-1] + 1)
        batch, device = batch.taken(slice(span.start, span.stop)) if batch.pieces else batch.rows(rows), self._device
        size = _, seq_len = len(batch.ids), batch.ids.shape[1]
        plain = batch.mask is None and batch.positions is None and (batch.padding is None or not self.rotary.modules)
        if plain and size in self._plain:
            return self._plain[size]
        maskless = attention_kernel(self._base.config) == MASKLESS
        mask: Any = None if batch.mask is None or (maskless and not self._recurrent) else upload(batch.mask, device)
        if maskless:  # With no mask, the model would read the positions back from the device, to look for documents.
            by_type = {"full_attention": Window(None), "linear_attention": mask}
            mask = by_type if self._recurrent else torch.ones(size, dtype=torch.bool, device=device)
        positions = upload(torch.arange(seq_len)[None] if batch.positions is None else batch.positions, device)
        zero = torch.zeros((), dtype=self._dtype, device=device)
        blank = self.embeddings(*(zero.expand(*size, width) for width in self._widths))
        recorded: LayerInputs = {}
        self.recording, self.rotary.shown = recorded, (batch, positions)
        try:
            # The embedding's dropout must not use up random numbers.
            with torch.no_grad(), fork_rng(device), suppress(Recorded):
                self._base(**blank, attention_mask=mask, position_ids=positions, use_cache=False)
        finally:
            self.recording = self.rotary.shown = None
        inputs = self._with_visibility(recorded, batch, span if splitting else None)
        if plain:  # Keep one length's only, or batches of many lengths would grow this without bound.
            self._plain = {key: kept for key, kept in self._plain.items() if key[1] == seq_len}
            self._plain[size] = inputs
        return inputs

    def _with_visibility(self, recorded: LayerInputs, batch: Batch, split: range | None) -> LayerInputs:
        capped = bool(getattr(self._base.config, "attn_logit_softcapping", None))
        if not self._varied:
            self._shapes.add(batch.ids.shape)
            packed = batch.positions is not None and bool((batch.positions.diff() != 1).any())
            if packed or batch.pieces or len(self._shapes) > MOST_SHAPES:
                self._varied, self._plain = True, {}

        @cache
        def seen_through(window: Window) -> Visibility | SplitVisibility | None:
            kernel: dict[str, Any] = {
                "capped": capped,
                "sinks": self._sinks,
                "device": self._device,
                "fused": self._fused,
            }
            seen_in: Callable[..., Visibility] = partial(Visibility, window=window.size, **kernel)
            if split:
                return SplitVisibility(batch, split, window.size, seen_in)
            seen = seen_in(batch)
            return None if seen.causal and not self._varied else seen

        @cache
        def end_to_end(table: Any) -> Any:
            if not isinstance(table, Tensor):
                return table and tuple(map(end_to_end, table))
            # A copy, so that its strides do not depend on the rows that it had.
            rows = table.expand(*batch.ids.shape, *table.shape[2:])
            return rows.flatten(0, 1)[None].clone(memory_format=torch.contiguous_format)

        def filled(value: Any) -> Any:
            return seen_through(value) if isinstance(value, Window) else value

        inputs = {}
        for layer, (args, kwargs) in recorded.items():
            inputs[layer] = own = tuple(map(filled, args)), {name: filled(value) for name, value in kwargs.items()}
            if is_one_row(own):
                own[1].update({name: end_to_end(kwargs[name]) for name in POSITIONS if name in kwargs})
        return inputs
