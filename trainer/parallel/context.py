"""Context parallelism: an attention module runs on a rank's own tokens, and its kernel on whole sequences.

N counts own tokens, T the group's, A heads, and D a head's size.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from trainer.errors import RunError
from trainer.layout.shape import Block
from trainer.layout.splits import CONTEXT_PARALLEL
from trainer.parallel.heads import group_heads, kernel_of
from trainer.parallel.route import Route

BY_SEQUENCE = "tp_autotune_by_sequence"
POSITIONS = "position_embeddings", "position_ids"


class ContextKernel:
    """Takes the place of an attention's kernel. Queries, keys and values reach it rotated already."""

    def __init__(self, module: Any, block: Block, group_size: int, member: int, device: torch.device) -> None:
        assert block.kernel
        self._name, self._sizes, self._member = block.name, block.kernel, member
        self._heads = CONTEXT_PARALLEL.units(block, group_size)
        self._kv_heads = CONTEXT_PARALLEL.kv_heads(block, group_size)
        self._there, self._back = CONTEXT_PARALLEL.columns(block, group_size)
        self._kv_index = torch.tensor([head for own in self._kv_heads for head in own], device=device)
        # The real kernel sees a stand-in for the module, which has this rank's heads.
        self._module, self._seen = module, copy.copy(module)
        group_heads(self._seen, self._heads[member], device)
        self._kernel = kernel_of(self._seen)
        module.config, module.context_kernel = copy.copy(module.config), self
        module.config._attn_implementation = BY_SEQUENCE
        self._call: tuple[Route, int, Tensor | None] | None = None

    def begin(self, route: Route, seq_len: int, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns the module's arguments, with the positions of this rank's own tokens for those of the group's."""

        def own(table: Any) -> Any:
            if not isinstance(table, Tensor):
                return table and tuple(map(own, table))
            rows = table.expand(len(route.span) // seq_len, *table.shape[1:])[first : -(-tokens.stop // seq_len)]
            return rows.flatten(0, 1)[None, tokens.start - first * seq_len : tokens.stop - first * seq_len]

        tokens = route.own if route.owned else slice(0, 1)
        first = tokens.start // seq_len
        self._call = route, seq_len, kwargs.get("position_ids")
        return {name: own(value) if name in POSITIONS else value for name, value in kwargs.items()}

    def require_called(self) -> None:
        if self._call:
            raise RunError(f"{self._name} has cp, but its module does not call transformers' attention interface.")

    @torch.compiler.disable
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        assert self._call
        (route, seq_len, positions), self._call, member = self._call, None, self._member
        heads, owned, (_, key_size, value_size) = self._heads[member], route.owned, self._sizes
        sends, receives = [owned * n for n in self._there], [n * self._there[member] for n in route.counts]
        (arrived,) = route.launch_all_to_all(sends, receives, self._packed(query, key, value, route))()
        kv_heads = len(self._kv_heads[member])
        parts = arrived.view(-1, seq_len, self._there[member]).split(
            [len(heads) * key_size, kv_heads * key_size, kv_heads * value_size], 2
        )
        inputs = (
            part.unflatten(2, (n, -1)).transpose(1, 2)
            for part, n in zip(parts, (len(heads), kv_heads, kv_heads), strict=True)
        )
        self._seen.training = self._module.training
        if "position_ids" in kwargs:  # Flash attention finds the documents by them.
            kwargs["position_ids"] = positions
        if (sinks_A := kwargs.get("s_aux")) is not None:
            kwargs["s_aux"] = vars(self._seen)["sinks"] = sinks_A[heads.start : heads.stop]
        output, _ = self._kernel(self._seen, *inputs, *args, **kwargs)
        vars(self._seen).pop("sinks", None)
        sends, receives = [n * self._back[member] for n in route.counts], [owned * n for n in self._back]
        (arrived,) = route.launch_all_to_all(sends, receives, output.to(route.dtype).flatten())()
        own = torch.cat([part.view(owned, n) for part, n in zip(arrived.split(receives), self._back, strict=True)], 1)
        return route.padded(own).unflatten(1, (-1, value_size))[None], None

    def _packed(self, query: Tensor, key: Tensor, value: Tensor, route: Route) -> Tensor:
        """For each member in turn, each own token's queries, keys and values of that member's heads."""
        query_NAD, *shared = (route.sendable(each[0].transpose(0, 1)) for each in (query, key, value))
        if len(self._kv_index) > self._sizes.kv_heads:
            shared = [each.index_select(1, self._kv_index) for each in shared]
        parts = [query_NAD.split(list(map(len, self._heads)), 1)]
        parts += [each.split(list(map(len, self._kv_heads)), 1) for each in shared]
        return torch.cat(
            [torch.cat([each.flatten(1) for each in own], 1).flatten() for own in zip(*parts, strict=True)]
        )


AttentionInterface.register(BY_SEQUENCE, lambda module, *args, **kwargs: module.context_kernel(*args, **kwargs))
