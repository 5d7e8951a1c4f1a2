"""A step's batch is checked on the host, where its labels are shifted."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.data.packing import IGNORED
from trainer.errors import InputError
from trainer.layout.documents.pieces import Pieces
from trainer.layout.documents.work import Documents
from trainer.layout.shape import ModelShape

KEYS = ("input_ids", "labels", "attention_mask", "position_ids")


class Pairs(NamedTuple):
    """Says that a batch's one row has pairs of examples: a prompt with its chosen and with its rejected answer."""

    reference: np.ndarray  # For each pair, the start model's log-probability of the first less that of the second.
    beta: float


@dataclass(frozen=True)
class Batch:
    """Its host tensors have the shape (rows, seq_len). `targets` holds the token that each position must predict."""

    ids: Tensor
    targets: Tensor
    _: KW_ONLY
    mask: Tensor | None = None
    positions: Tensor | None = None
    padding: Tensor | None = None  # What was added to fill the rows.
    begins: Tensor | None = None  # It marks the examples' first tokens, where the positions may not show them.
    reach: Tensor | None = None  # For a rotary embedding that needs it, this has the length of each token's example.
    pieces: Pieces | None = None  # It is set in a micro-batch whose documents are placed. That has one row.
    turned: bool = False  # An audit sets it, so that each document runs on other ranks than usual.
    pairs: Pairs | None = None  # If it is set, the loss is DPO's.

    @property
    def scored(self) -> Tensor:
        return self.targets != IGNORED

    @property
    def labels(self) -> int:
        return int(self.scored.sum())

    @property
    def terms(self) -> int:
        """The loss is a mean over so many labels or pairs."""
        return len(self.pairs.reference) if self.pairs else self.labels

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
        if self.begins is not None:
            return self.begins
        if self.mask is None:
            return pad(self.position_ids.diff() != 1, (1, 0), value=True)
        return self.real & (self.real.cumsum(1) == 1)

    @property
    def is_plain(self) -> bool:
        """This says whether each row is one example that fills it, with no positions given."""
        if self.positions is not None or self.begins is not None:
            return False
        return (self.mask is None and self.padding is None) or bool(self.real.all())

    def documents(self) -> Documents | None:
        """Returns None if the batch must stay in its rows: if it is plain, has holes, or has labels on its padding."""
        if self.is_plain:
            return None
        real, scored = self.real.numpy(), self.scored.numpy()
        starts = self.starts.numpy() & real
        if not real.any() or (scored & ~real).any() or (real[:, 1:] & ~real[:, :-1] & ~starts[:, 1:]).any():
            return None
        firsts = np.flatnonzero(starts)
        return Documents(firsts, *(np.add.reduceat(each.ravel(), firsts, dtype=int) for each in (real, scored)))

    def _changed(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        changed: dict[str, Any] = {name: change(own) for name, own in vars(self).items() if isinstance(own, Tensor)}
        return replace(self, **changed)

    def rows(self, rows: range | tuple[int, ...]) -> "Batch":
        part = slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)
        return self._changed(lambda tensor: tensor[part])

    def taken(self, places: Tensor | slice) -> "Batch":
        """Returns these of its flattened tokens as one row. None of them may be padding."""
        real = replace(self, positions=self.position_ids, mask=None, padding=None)
        return real._changed(lambda tensor: tensor.reshape(-1)[places][None])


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
