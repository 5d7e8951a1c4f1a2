"""Checks each way of cutting a kind of block once, on a shrunken copy, so it fits beside a run's own state."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from trainer.errors import InputError
from trainer.layout.ranges import partition
from trainer.layout.shape import Block, ModelShape
from trainer.layout.shards import PLAIN, Layout, stage_ranks
from trainer.layout.splits import split_of
from trainer.models.configs import on_meta
from trainer.models.describe import describe
from trainer.models.parts import text_config
from trainer.models.source import ModelSource
from trainer.plan import BlockOptions, StepOptions
from trainer.verify.cases import Case
from trainer.verify.check import check_by
from trainer.verify.shrink import shrunken

SEQ_LEN = 13


class Way(NamedTuple):
    degree: int
    even: bool
    options: BlockOptions
    staged: bool


WHOLE = Way(1, True, PLAIN, False)


def _way(layout: Layout, block: Block) -> Way:
    sizes, options = set(map(len, layout.groups[block.name])), layout.options_of(block.name)
    return Way(max(sizes), len(sizes) == 1, options._replace(chunks=min(options.chunks, 2)), len(layout.stages) > 1)


class CutChecks:
    def __init__(self, source: ModelSource, warn: Callable[[str], None]) -> None:
        self._source, self._warn = source, warn
        self._passed = {(first, WHOLE) for first in source.shape.classes}

    @cached_property
    def _copy(self) -> ModelSource | None:
        source = self._source
        try:
            config = shrunken(source.model_class, source.config)
            if source.shape.balanced_experts:
                text_config(config).output_router_logits = True
            shape = describe(on_meta(source.model_class, config), source.shape.table)
            plain = replace(source, config=config, shape=shape, folder=None, stored=None, quantization=None, lora=None)
            return plain.with_lora(source.lora)
        except InputError as error:
            self._warn(f"The run's plans are not checked against one process. {error} `autotune verify` checks one.")
            return None

    def require_sound(self, layout: Layout, run: Callable[..., list[Any]], seed: int) -> None:
        """Raises RunError if a way that is new to it trains another model. `run` is as for check_by()."""
        ways = {first: list(dict.fromkeys(_way(layout, b) for b in own)) for first, own in layout.shape.classes.items()}
        new = {first: [way for way in own if (first, way) not in self._passed] for first, own in ways.items()}
        if not (count := max(map(len, new.values()))) or not (copy := self._copy):
            return
        # Each case gives one way to all blocks of a class. One with nothing new repeats a way of the plan.
        chosen = [{first: (new[first][index:] or own)[0] for first, own in ways.items()} for index in range(count)]
        check_by(run, copy, [_case(copy.shape, layout, each) for each in chosen], seed).require_passed()
        self._passed |= {(first, way) for first, own in new.items() for way in own}


def _case(shape: ModelShape, real: Layout, ways: dict[str, Way]) -> Case:
    """The copy has fewer layers and heads. So it has two stages for any pipeline, and may have smaller groups."""
    world, layers, stages = real.world_size, len(shape.layers), real.stages
    middle = stages[len(stages) // 2].start
    halves = [(range(middle), layers // 2), (range(middle, world), layers - layers // 2)]
    ranks = stage_ranks(shape, halves if middle and layers > 1 else [(range(world), layers)])
    named = defaultdict(lambda: WHOLE, {b.name: ways[first] for first, own in real.shape.classes.items() for b in own})
    groups, options = {}, {}
    for block in shape.blocks:
        way, own = named[block.name], ranks[block.name]
        degree = min(way.degree, split_of(block, way.options.split).limit(block)[0])
        groups[block.name], options[block.name] = partition(own, -(-len(own) // degree)), way.options
    layout = Layout(shape, groups, options, StepOptions(micro_batches=2, compile=False))
    return Case(layout, 4 * world + 1, min(SEQ_LEN, shape.max_positions or SEQ_LEN))
