"""Attention over documents that are split among ranks. A piece's queries stay, and the keys before them come to it.

T counts a group's tokens, A heads, K KV heads, and D a head's size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainer.blocks.attention.kernels import attend
from trainer.blocks.attention.visibility import SplitVisibility
from trainer.comm.chunks import concatenated, parts_of
from trainer.comm.fetch import Fetcher


class SplitAttention:
    """`fetcher` gives the exchange of the micro-batch in progress, for a window. `kv_heads` has each head's KV head."""

    def __init__(self, fetcher: Callable[[int | None], Fetcher], kv_heads: list[int]) -> None:
        self._fetcher, self._count = fetcher, len(set(kv_heads))
        self._firsts = [kv_heads.index(head) for head in dict.fromkeys(kv_heads)]

    @torch.compiler.disable  # It is also called where no document is split, so that all steps have the same graphs.
    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, seen: SplitVisibility, *scoring: Any
    ) -> tuple[Tensor, None]:
        if (fetcher := self._fetcher(seen.window)).idle:
            return attend(module, query, key, value, seen.sections[0].seen, *scoring)
        both_TKD = torch.cat([key.to(value.dtype), value], 3)[0].transpose(0, 1)
        if (
            copied := key.shape[1] > self._count
        ):  # Each head has its own copy of its KV head, but one is enough to send.
            both_TKD = torch.stack([both_TKD[:, first] for first in self._firsts], 1)
        arrive = fetcher.bring(both_TKD.flatten(0, 1))

        sizes = [section.size for section in seen.sections]
        inputs = list(zip(*(parts_of(each[0].transpose(0, 1), sizes) for each in (query, key, value)), strict=True))

        def attended(number: int, *inputs_TAD: Tensor) -> Tensor:
            query, key, value = (each.transpose(0, 1)[None] for each in inputs_TAD)
            return attend(module, query, key, value, seen.sections[number].seen, *scoring)[0][0]

        # The whole documents are computed while the keys travel.
        outputs = {n: attended(n, *inputs[n]) for n, section in enumerate(seen.sections) if section.document is None}
        wanted_TKD = arrive().unflatten(0, (-1, self._count))
        wanted_TKD = wanted_TKD.index_select(1, module.kv_of_head) if copied else wanted_TKD
        wanted = list(zip(fetcher.wants, parts_of(wanted_TKD, [len(w.tokens) for w in fetcher.wants]), strict=True))
        for number, (document, keys, _, _) in enumerate(seen.sections):
            for want, rows_TKD in wanted:
                if want.document == document and keys.start in want.tokens:
                    own_TKD = rows_TKD[keys.start - want.tokens.start : keys.stop - want.tokens.start]
                    outputs[number] = attended(
                        number, inputs[number][0], *own_TKD.split([key.shape[3], value.shape[3]], 2)
                    )
        return concatenated([outputs[number] for number in range(len(sizes))])[None], None
