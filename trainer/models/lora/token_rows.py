"""Trains some rows of a frozen embedding or head beside the adapters, as peft's trainable_token_indices does."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import nn

ROWS = "token_rows"


class WithTokenRows(nn.Module):
    """Uses `token_rows` in the place of the weight's rows `token_ids`. The weight itself does not change."""

    weight: nn.Parameter
    token_rows: nn.Parameter
    token_ids: tuple[int, ...]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        ids = torch.tensor(self.token_ids).to(self.weight.device, non_blocking=True)
        # An attribute of the instance hides the parameter from the stock forward.
        vars(self)["weight"] = self.weight.index_copy(0, ids, self.token_rows.to(self.weight.dtype))
        try:
            return super().forward(*args, **kwargs)
        finally:
            del vars(self)["weight"]


@cache
def _with_token_rows(stock: type) -> Any:
    return type(stock.__name__, (WithTokenRows, stock), {})


def attach_rows(module: Any, rows: nn.Parameter, token_ids: Sequence[int]) -> None:
    stock: Any = type(module)
    module.__class__ = _with_token_rows(stock)
    module.token_rows, module.token_ids = rows, tuple(token_ids)


def add_token_rows(skeleton: Any, token_ids: Sequence[int]) -> None:
    """Gives the embedding and the head rows with no values. If their weights are tied, so are the rows."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in (skeleton.get_input_embeddings(), skeleton.get_output_embeddings()):
        rows = nn.Parameter(torch.empty(len(token_ids), module.weight.shape[1], device="meta"))
        attach_rows(module, made.setdefault(module.weight, rows), token_ids)


def weight_name(rows_name: str) -> str:
    """Returns the name of the matrix whose rows these replace."""
    return rows_name.removesuffix(ROWS) + "weight"
