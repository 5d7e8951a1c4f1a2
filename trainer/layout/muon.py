"""Says which matrices Muon updates, and which rank orthogonalizes each."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from trainer.layout.ranges import each_span, pieces
from trainer.layout.shape import Block, Param
from trainer.layout.shards import Layout

WAVE_ELEMENTS = 2**26  # A rank holds whole matrices of about so many elements at a time, and at least one.


def is_hidden(block: Block, param: Param) -> bool:
    """The layers' matrices and their adapters are hidden. The embedding, the head, routers and biases are not."""
    is_matrix = param.is_matrix or param.lora_scale is not None
    return block.layer is not None and param.trainable and is_matrix and not param.name.endswith("bias")


class WholeMatrices(NamedTuple):
    """One matrix, or some experts' matrices, that the `worker` orthogonalizes."""

    param: Param
    rows: range  # This is its part of the parameter's first dimension.
    worker: int

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.param.shape[1:]

    def within(self, span: range) -> range:
        """Returns what it has of a span of the sharded dimension."""
        return span if self.param.dim else range(max(span.start, self.rows.start), min(span.stop, self.rows.stop))


def muon_waves(layout: Layout) -> list[list[WholeMatrices]]:
    """Deals the matrices out, the costliest first, each to the least loaded rank that has some of its state.

    A rank's load counts against its share of the tokens, which follows its speed.
    """

    @cache
    def parts(first: str, shape: tuple[int, ...], dim: int) -> list[tuple[range, np.ndarray]]:
        return list(_parts(layout, Param(first, shape, dim)))

    def cost(param: Param, rows: range) -> int:
        short, long = sorted(param.shape[-2:])
        return (len(rows) if param.shape[2:] else 1) * short**2 * (2 * long + short)

    hidden = [param for block, param in layout.params.values() if is_hidden(block, param)]
    todo = [
        (param, *part) for param in hidden for part in parts(layout.first_alike[param.name], param.shape, param.dim)
    ]
    speeds = np.array(layout.shares or [1.0] * layout.world_size).clip(1e-6)
    loads, held = np.zeros(layout.world_size), np.zeros(layout.world_size, int)
    waves: dict[int, list[WholeMatrices]] = {}
    for param, rows, ranks in sorted(todo, key=lambda entry: -cost(*entry[:2])):
        worker = int(ranks[((loads[ranks] + cost(param, rows)) / speeds[ranks]).argmin()])
        waves.setdefault(int(held[worker]) // WAVE_ELEMENTS, []).append(WholeMatrices(param, rows, worker))
        loads[worker] += cost(param, rows)
        held[worker] += min(len(rows) * int(np.prod(param.shape[1:])), WAVE_ELEMENTS)
    return [wave for _, wave in sorted(waves.items())]


def _parts(layout: Layout, param: Param) -> Iterator[tuple[range, np.ndarray]]:
    """Yields the spans of the first dimension that go to one rank, each with the ranks that may take it."""
    owners = layout.owners(param.name)
    everyone = sorted({rank for rank, span in each_span(owners) if span})
    if not param.shape[2:]:
        yield range(param.shape[0]), np.array(everyone)
        return
    for experts, ranks in [(range(param.shape[0]), tuple(everyone))] if param.dim else pieces(owners):
        count = max(min(WAVE_ELEMENTS // (param.shape[1] * param.shape[2]), -(-len(experts) // len(ranks))), 1)
        yield from ((experts[at : at + count], np.array(ranks)) for at in range(0, len(experts), count))
