"""A step's batch is checked on the host, where its labels are shifted."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.data.packing import IGNORED
from trainer.errors import InputError
from trainer.layout.shape import ModelShape

KEYS = ("input_ids", "labels", "attention_mask", "position_ids")


@dataclass(frozen=True)
class Batch:
    """Its host tensors have the shape (rows, seq_len). `targets` holds the token that each position must predict."""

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
        """This has each token's position, also where the batch gives none."""
        return torch.arange(self.ids.shape[1]).expand_as(self.ids) if self.positions is None else self.positions

    @property
    def real(self) -> Tensor:
        """This marks the tokens that are neither masked nor padding."""
        unmasked = torch.ones_like(self.ids, dtype=torch.bool) if self.mask is None else self.mask != 0
        return unmasked if self.padding is None else unmasked & ~self.padding

    @property
    def starts(self) -> Tensor:
        """This marks the first token of each example."""
        if self.mask is None:
            return pad(self.position_ids.diff() != 1, (1, 0), value=True)
        return self.real & (self.real.cumsum(1) == 1)

    def rows(self, rows: range | tuple[int, ...]) -> "Batch":
        part = slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)
        return replace(self, **{name: tensor[part] for name, tensor in vars(self).items() if tensor is not None})


def read_batch(batch: Mapping[str, Any] | Batch, shape: ModelShape) -> Batch:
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

    ids, mask = ids.long(), tensors.get("attention_mask")
    labels = tensors.get("labels", ids if mask is None else ids.masked_fill(mask == 0, IGNORED)).long()
    for key, values in (("input_ids", ids), ("labels", labels[labels != IGNORED])):
        if len(outside := values[(values < 0) | (values >= shape.vocabulary)]):
            raise InputError(
                f"{key} holds the token id {int(outside[0])}, but the model's ids are 0 to {shape.vocabulary - 1}."
            )
    targets = pad(labels[:, 1:], (0, 1), value=IGNORED)
    positions = tensors.get("position_ids")
    if not shape.packs and positions is not None and mask is None and (positions.diff() != 1).any():
        raise InputError(
            "position_ids start again inside a row, but this model cannot keep packed documents apart. "
            "Give each document a row of its own."
        )
    shape.require_length(ids.shape[1] if positions is None else int(positions.max()) + 1, "The batch")
    return Batch(ids, targets, mask=mask, positions=positions)
