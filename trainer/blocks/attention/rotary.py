"""Rotary embeddings whose frequencies depend on a sequence's length, such as longrope and dynamic NTK.

The stock module takes that length from the furthest position in its batch, and dynamic NTK also remembers it for later
batches. Here each example gets the frequencies that it would have alone. R counts rows, and S a row's tokens.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.batch import Batch
from trainer.comm.world import upload
from trainer.private.pytorch import tree_map

Shown = tuple[Batch, Tensor]  # It has some rows, and the position_ids that the model was given for them.


def depends_on_length(module: nn.Module) -> bool:
    return any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope"))


class ExampleRotary:
    """Takes over such modules of `model`. They read their positions' values, so they run on the host."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = [module for module in model.modules() if depends_on_length(module)]
        self.shown: Shown | None = None  # Set it before the model runs. With None, the modules make no tables.
        for module in self.modules:
            module.cpu().forward = partial(self._rotate, module.forward, _unscaled_length(module))

    def prepared(self, batch: Batch) -> Batch:
        """Writes into a batch what these modules read from its rows, so that its documents can leave them."""
        if not self.modules:
            return batch
        reach = _example_lengths(batch).view(batch.ids.shape)
        return replace(batch, positions=batch.position_ids - _left_padding(batch), reach=reach)

    def _rotate(
        self, stock: Callable[..., Any], unscaled: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        def tables_of(positions: Tensor) -> Any:
            return stock(torch.empty(0, dtype=x.dtype), positions.unsqueeze(-2), *args, **kwargs)

        def in_rows(*parts: Tensor) -> Tensor:
            table = torch.cat(parts, 1).index_select(1, places)
            return upload(table[0].unflatten(0, size), x.device)

        if not self.shown:
            return None
        batch, given = self.shown
        # A multimodal model passes a view that repeats the positions for each of its axes.
        on_host = batch.position_ids if position_ids.data_ptr() == given.data_ptr() else position_ids.cpu()
        size = batch.ids.shape
        positions = on_host.expand(*position_ids.shape[:-2], *size) - _left_padding(batch)
        positions = positions.masked_fill(~batch.real, 0).flatten(-2)
        lengths, order = _example_lengths(batch).flatten().clamp(min=unscaled).sort(stable=True)
        counts, places = lengths.unique_consecutive(return_counts=True)[1].tolist(), order.argsort()
        # The module forgets a length at a very short sequence, and takes up any that is longer than the last.
        tables_of(torch.zeros_like(positions[..., :1]))
        return tree_map(in_rows, *(tables_of(positions[..., tokens]) for tokens in order.split(counts)))


def _left_padding(batch: Batch) -> Tensor | int:
    """Counts each row's padding, unless positions are given. Taking it off changes no distance between tokens."""
    return batch.real.int().argmax(1, keepdim=True) if batch.positions is None else 0


def _example_lengths(batch: Batch) -> Tensor:
    """Returns the length of each token's example, which is its furthest position plus one."""
    if batch.reach is not None:
        return batch.reach
    examples = batch.starts.index_fill(1, torch.tensor(0), True).flatten().cumsum(0)
    reach = ((batch.position_ids - _left_padding(batch) + 1) * batch.real).flatten().long()
    return reach.new_zeros(len(reach) + 1).scatter_reduce(0, examples, reach, "amax")[examples]


def _unscaled_length(module: Any) -> int:
    """Returns a length up to which all sequences get the same frequencies, so that one call can serve them."""
    if not (parameters := getattr(getattr(module, "config", None), "rope_parameters", None)):
        return 0
    by_layer_type = [own for own in (parameters, *parameters.values()) if isinstance(own, dict)]
    limits = [own.get("original_max_position_embeddings") for own in by_layer_type]
    return min([getattr(module, "original_max_seq_len", 0), *filter(None, limits)])


@contextmanager
def rotating_each_example(model: nn.Module, inputs: Mapping[str, Tensor]) -> Iterator[None]:
    """Within it, a stock model that is called with the host's `inputs` gives each example its own frequencies."""
    rotary, ids = ExampleRotary(model), inputs["input_ids"]
    batch = Batch(ids, ids, mask=inputs.get("attention_mask"), positions=inputs.get("position_ids"))
    rotary.shown = batch, batch.position_ids
    try:
        yield
    finally:
        for module in rotary.modules:
            del module.forward
