"""Attention needs the mask and rotary tables of its group's sequences, and not of a rank's own tokens.

They are recorded in a pass of the stock model over those sequences, with its layers stubbed out.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.models.weights import fork_rng
from trainer.parallel.batch import Batch

LayerInputs = dict[int, tuple[tuple[Any, ...], dict[str, Any]]]  # By layer: its arguments, less the hidden states.


class InputRecorder:
    def __init__(self, base: Any, hidden: int, device: torch.device, dtype: torch.dtype) -> None:
        self._base, self._hidden, self._device, self._dtype = base, hidden, device, dtype
        self.recording: LayerInputs | None = None  # While it is set, the layers must only fill it in.
        self._plain: dict[tuple[int, int], LayerInputs] = {}
        self._last_position = 0
        for module in base.modules():
            if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope")):
                module.forward = partial(self._rotate, module.forward)

    def record(self, batch: Batch, span: range) -> LayerInputs:
        seq_len = batch.ids.shape[1]
        rows = range(span.start // seq_len, span.stop // seq_len) or range(1)
        batch, size = batch.rows(rows), (len(rows), seq_len)
        plain = batch.mask is None and batch.positions is None
        if plain and size in self._plain:
            return self._plain[size]
        mask, positions = (None if t is None else t.to(self._device) for t in (batch.mask, batch.positions))
        blank = torch.zeros((), dtype=self._dtype, device=self._device).expand(*size, self._hidden)
        inputs: LayerInputs = {}
        self.recording, self._last_position = inputs, batch.last_position
        try:
            with torch.no_grad(), fork_rng(self._device):  # The embedding's dropout must not use up random numbers.
                self._base(inputs_embeds=blank, attention_mask=mask, position_ids=positions, use_cache=False)
        finally:
            self.recording = None
        if plain:  # Keep one length's only, or batches of many lengths would grow this without bound.
            self._plain = {key: kept for key, kept in self._plain.items() if key[1] == seq_len}
            self._plain[size] = inputs
        return inputs

    def _rotate(
        self, stock: Callable[..., Any], states: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """These frequencies depend on the furthest position in the whole batch, so the module is shown that too."""
        if self.recording is None:
            return None
        positions = torch.nn.functional.pad(position_ids, (0, 1), value=self._last_position)
        return tuple(table[:, :-1] for table in stock(states, positions, *args, **kwargs))
