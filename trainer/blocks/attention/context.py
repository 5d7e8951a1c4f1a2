"""Context parallelism: an attention module runs on a rank's own tokens, and its kernel on whole sequences.

N counts own tokens, T the group's, A heads, and D a head's size.
"""

import copy
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from trainer.blocks.attention.heads import group_heads, kernel_of
from trainer.blocks.attention.inputs import POSITIONS
from trainer.comm.route import Route
from trainer.errors import RunError
from trainer.layout.shape import Block
from trainer.layout.splits import CONTEXT_PARALLEL
from trainer.private.hf import set_attention_kernel

BY_SEQUENCE = "tp_autotune_by_sequence"
Arrival = Callable[[], tuple[Tensor, ...]]


class ContextKernel:
    """Takes the place of an attention's kernel. Queries, keys and values reach it rotated already."""

    def __init__(
        self, module: Any, block: Block, group_size: int, member: int, chunks: int, device: torch.device
    ) -> None:
        assert block.kernel
        self._name, self._sizes, self._member, self._module = block.name, block.kernel, member, module
        self._chunks = CONTEXT_PARALLEL.heads(block, group_size, chunks)
        self._by_member = list(chain(*zip(*self._chunks, strict=True)))
        self._kv_index = torch.tensor([head for own in self._by_member for head in own.sent], device=device)
        # For each chunk, the real kernel sees a stand-in for the module, which has this rank's heads.
        self._seen = [copy.copy(module) for _ in self._chunks]
        for seen, chunk in zip(self._seen, self._chunks, strict=True):
            group_heads(seen, chunk[member].queries, device)
        self._kernels, self._stock_kernel = list(map(kernel_of, self._seen)), kernel_of(module)
        module.config, module.context_kernel = copy.copy(module.config), self
        set_attention_kernel(module.config, BY_SEQUENCE)
        self._call: tuple[Route, int, Tensor | None] | None = None

    def begin(self, route: Route, seq_len: int, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns the module's arguments, with the positions of this rank's own tokens for those of the group's."""

        def own(table: Any) -> Any:
            if not isinstance(table, Tensor):
                return table and tuple(map(own, table))
            length = table.shape[1]  # Its rows may lie end to end.
            first = tokens.start // length
            rows = table.expand(len(route.span) // length, *table.shape[1:])[first : -(-tokens.stop // length)]
            return rows.flatten(0, 1)[None, tokens.start - first * length : tokens.stop - first * length]

        if len(route.group) == 1:  # The documents are placed, and so this rank keeps its own.
            return kwargs
        tokens = route.own if route.owned else slice(0, 1)
        self._call = route, seq_len, kwargs.get("position_ids")
        return {name: own(value) if name in POSITIONS else value for name, value in kwargs.items()}

    def require_called(self) -> None:
        if self._call:
            raise RunError(f"{self._name} has cp, but its module does not call transformers' attention interface.")

    @torch.compiler.disable
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        if not self._call:
            return self._stock_kernel(self._module, query, key, value, *args, **kwargs)
        (route, seq_len, positions), self._call, member = self._call, None, self._member
        if "position_ids" in kwargs:  # Flash attention finds the documents by them.
            kwargs["position_ids"] = positions
        arriving, returning = self._send(query, key, value, route), []
        for number, inputs in enumerate(self._inputs(arriving, seq_len)):
            output, widths = self._attend(number, (*inputs, *args), kwargs), [own.back for own in self._chunks[number]]
            sends, receives = [n * widths[member] for n in route.counts], [route.owned * n for n in widths]
            returning.append(route.launch_all_to_all(sends, receives, output.to(route.dtype).flatten()))
        by_chunk = [
            arrive()[0].split([route.owned * own.back for own in chunk])
            for arrive, chunk in zip(returning, self._chunks, strict=True)
        ]
        parts = zip(chain(*zip(*by_chunk, strict=True)), self._by_member, strict=True)
        own = torch.cat([part.view(route.owned, heads.back) for part, heads in parts], 1)
        return route.padded(own).unflatten(1, (-1, self._sizes.value_size))[None], None

    def _send(self, query: Tensor, key: Tensor, value: Tensor, route: Route) -> list[Arrival]:
        """A chunk has, for each member in turn, each own token's queries, keys and values of that member's heads."""
        query_NAD, *shared = (route.sendable(each[0].transpose(0, 1)) for each in (query, key, value))
        if len(self._kv_index) > self._sizes.kv_heads:
            shared = [each.index_select(1, self._kv_index) for each in shared]
        parts = [query_NAD.split([len(own.queries) for own in self._by_member], 1)]
        parts += [each.split([len(own.sent) for own in self._by_member], 1) for each in shared]
        by_member, count, arriving = list(zip(*parts, strict=True)), len(self._chunks), []
        for number, chunk in enumerate(self._chunks):
            packed = [torch.cat([each.flatten(1) for each in own], 1).flatten() for own in by_member[number::count]]
            sends, receives = list(map(len, packed)), [n * chunk[self._member].there for n in route.counts]
            arriving.append(route.launch_all_to_all(sends, receives, torch.cat(packed)))
        return arriving

    def _inputs(self, arriving: list[Arrival], seq_len: int) -> Iterator[list[Tensor]]:
        """Yields each chunk's queries, keys and values. The last two may be those of the chunk before."""
        (_, key_size, value_size), shared = self._sizes, list[Tensor]()
        for arrive, own in zip(arriving, (chunk[self._member] for chunk in self._chunks), strict=True):
            sizes = (len(own.queries), key_size), (len(own.sent), key_size), (len(own.sent), value_size)
            parts = arrive()[0].view(-1, seq_len, own.there).split([heads * size for heads, size in sizes], 2)
            query, *new = (part.unflatten(2, size) for part, size in zip(parts, sizes, strict=True))
            shared = new if own.sent else shared
            yield [each.transpose(1, 2) for each in (query, *shared)]

    def _attend(self, number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        seen, heads = self._seen[number], self._chunks[number][self._member].queries
        seen.training = self._module.training
        if (sinks_A := kwargs.get("s_aux")) is not None:
            kwargs = kwargs | {"s_aux": sinks_A[heads.start : heads.stop]}
            vars(seen)["sinks"] = kwargs["s_aux"]
        output: Tensor = self._kernels[number](seen, *args, **kwargs)[0]
        vars(seen).pop("sinks", None)
        return output


AttentionInterface.register(BY_SEQUENCE, lambda module, *args, **kwargs: module.context_kernel(*args, **kwargs))
