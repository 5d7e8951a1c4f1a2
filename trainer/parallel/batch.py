"""A step's batch: checked on the host, with its labels shifted, and cut into micro-batches."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.errors import InputError
from trainer.layout.shape import ModelShape
from trainer.parallel.vocabulary import IGNORED

KEYS = ("input_ids", "labels", "attention_mask", "position_ids")


@dataclass(frozen=True)
class Batch:
    """Host tensors of shape (rows, seq_len). `targets` holds the token that each position must predict."""

    ids: Tensor
    targets: Tensor
    _: KW_ONLY
    mask: Tensor | None = None
    positions: Tensor | None = None
    padding: Tensor | None = None  # What was added to fill the rows.

    @property
    def labels(self) -> int:
        return int((self.targets != IGNORED).sum())

    @property
    def tokens(self) -> int:
        return self.ids.numel() - (0 if self.padding is None else int(self.padding.sum()))

    @property
    def position_ids(self) -> Tensor:
        """Each token's position, also where the batch gives none."""
        return torch.arange(self.ids.shape[1]).expand_as(self.ids) if self.positions is None else self.positions

    @property
    def real(self) -> Tensor:
        """True for the tokens that are neither masked nor padding."""
        unmasked = torch.ones_like(self.ids, dtype=torch.bool) if self.mask is None else self.mask != 0
        return unmasked if self.padding is None else unmasked & ~self.padding

    @property
    def starts(self) -> Tensor:
        """True for the first token of each example."""
        if self.mask is None:
            return pad(self.position_ids.diff() != 1, (1, 0), value=True)
        real, positions = self.real, self.position_ids
        latest = (real * torch.arange(real.shape[1])).cummax(1).values  # The last real token up to each place.
        return real & ((real.cumsum(1) == 1) | (positions <= positions.gather(1, pad(latest[:, :-1], (1, 0)))))

    def rows(self, rows: range | tuple[int, ...]) -> "Batch":
        part = slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)
        return replace(self, **{name: tensor[part] for name, tensor in vars(self).items() if tensor is not None})


def read_batch(batch: Mapping[str, Any] | Batch, shape: ModelShape) -> Batch:
    """Returns the global batch in a form in which no example depends on its padding or its neighbours."""
    whole = read_rows(batch, shape)
    if whole.mask is None:
        return whole
    if whole.positions is not None:
        return _without_mask(whole) if whole.starts.sum(1).max() > 1 else whole
    # Only its proof shows that a model with no table takes position_ids.
    if whole.real[:, 0].all() or (shape.table.found and not shape.packs):
        return whole
    first = whole.real.int().argmax(1, keepdim=True)
    return replace(whole, positions=(whole.position_ids - first).clamp(min=0))


def _without_mask(packed: Batch) -> Batch:
    """Transformers keeps packed documents apart only in a batch with no attention mask, so that becomes padding."""
    real, positions = packed.real, packed.position_ids
    # Padding takes the position of the token after it, which therefore starts a document.
    unmasked = replace(packed, mask=None, positions=positions.where(real, positions.roll(-1, 1)), padding=~real)
    if not torch.equal(unmasked.starts & real, packed.starts):
        raise InputError(
            "The batch packs documents by position_ids, but a document has a gap in those or in attention_mask. "
            "Close the gap, or give each document a row of its own."
        )
    return unmasked


def read_rows(batch: Mapping[str, Any] | Batch, shape: ModelShape) -> Batch:
    """Checks some rows, and shifts their labels."""
    if isinstance(batch, Batch):
        return batch
    if not isinstance(batch, Mapping):
        raise InputError(f"A batch is a mapping such as {{'input_ids': ids}}, but this is a {type(batch).__name__}.")
    tensors = {key: torch.as_tensor(value).cpu() for key, value in batch.items() if value is not None}
    if "input_ids" not in tensors or tensors.keys() - set(KEYS):
        raise InputError(f"The batch has the keys {list(tensors)}. It needs input_ids, and may have {list(KEYS[1:])}.")
    ids = tensors["input_ids"]
    if ids.ndim != 2 or not ids.numel():
        raise InputError(f"input_ids has the shape {tuple(ids.shape)}. It must be (rows, seq_len), and not empty.")
    if "position_ids" in tensors and tensors["position_ids"].shape == (1, ids.shape[1]):
        tensors["position_ids"] = tensors["position_ids"].expand_as(ids)
    for key, tensor in tensors.items():
        if tensor.shape != ids.shape:
            raise InputError(f"{key} has the shape {tuple(tensor.shape)}, but input_ids has {tuple(ids.shape)}.")
        if tensor.is_floating_point() and key != "attention_mask":
            raise InputError(f"{key} holds {tensor.dtype} values. It must hold integers.")

    ids, positions = ids.long(), tensors.get("position_ids")
    rows = Batch(ids, ids, mask=tensors.get("attention_mask"), positions=positions)
    # Nothing predicts an example's first token.
    labels = tensors["labels"].long() if "labels" in tensors else ids.masked_fill(~rows.real | rows.starts, IGNORED)
    for key, values in (("input_ids", ids), ("labels", labels[labels != IGNORED])):
        if len(outside := values[(values < 0) | (values >= shape.vocabulary)]):
            raise InputError(
                f"{key} holds the token id {int(outside[0])}, but the model's ids are 0 to {shape.vocabulary - 1}."
            )
    if not shape.packs and positions is not None and rows.starts.sum(1).max() > 1:
        raise InputError(
            "position_ids start again inside a row, but this model cannot keep packed documents apart. "
            "Give each document a row of its own."
        )
    shape.require_length(ids.shape[1] if positions is None else int(positions.max()) + 1, "The batch")
    return replace(rows, targets=pad(labels[:, 1:], (0, 1), value=IGNORED))
