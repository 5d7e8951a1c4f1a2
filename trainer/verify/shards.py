"""Checks each sharding of a kind of block once, on a shrunken copy, so it fits beside a run's own state."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from trainer.errors import InputError, RunError
from trainer.layout.ranges import partition
from trainer.layout.resolving import as_plan, resolve
from trainer.layout.shape import Block, ModelShape
from trainer.layout.shards import PLAIN, Layout, stage_ranks
from trainer.layout.splits import split_of
from trainer.models.configs import on_meta
from trainer.models.describe import describe
from trainer.models.parts import text_config
from trainer.models.source import ModelSource
from trainer.plan import BlockOptions, Plan, ScheduleName, StepOptions
from trainer.verify.cases import Case, plan_cases
from trainer.verify.check import Verification, check, check_by
from trainer.verify.shrink import shrunken
from trainer.workers.supervisor import Supervisor, WorkerFailure

SEQ_LEN = 13
UNCHECKED = "The plan cannot be checked against one process."


class BlockSharding(NamedTuple):
    degree: int
    even: bool
    options: BlockOptions
    schedule: ScheduleName | None  # It is None with no pipeline.


WHOLE = BlockSharding(1, True, PLAIN, None)


def _sharding(layout: Layout, block: Block) -> BlockSharding:
    sizes, options = set(map(len, layout.groups[block.name])), layout.options_of(block.name)
    options = options._replace(chunks=min(options.chunks, 2))
    schedule = layout.step.schedule or "1f1b"
    return BlockSharding(max(sizes), len(sizes) == 1, options, schedule if layout.stages[1:] else None)


def _shardings(layout: Layout) -> dict[str, list[BlockSharding]]:
    """Lists the shardings of each class of blocks."""
    classes = layout.shape.classes.items()
    return {first: list(dict.fromkeys(_sharding(layout, block) for block in own)) for first, own in classes}


def _shrunken_copy(source: ModelSource) -> ModelSource:
    config = shrunken(source.model_class, source.config)
    if source.shape.balanced_experts:
        text_config(config).output_router_logits = True
    shape = describe(on_meta(source.model_class, config), source.shape.table)
    plain = replace(source, config=config, shape=shape, folder=None, stored=None, quantization=None, lora=None)
    return plain.with_lora(source.lora)


def _cases(copy: ModelSource, layout: Layout, new: dict[str, list[BlockSharding]]) -> list[Case]:
    """Each case gives one sharding to all blocks of a class. A class with nothing new repeats one of the plan's."""
    shardings, count = _shardings(layout), max(map(len, new.values()))
    chosen = [{first: (new[first][index:] or own)[0] for first, own in shardings.items()} for index in range(count)]
    return [_case(copy.shape, layout, each) for each in chosen]


def check_within(
    supervisor: Supervisor,
    source: ModelSource,
    plan: Plan,
    memory: tuple[int, int],
    device_type: str,
    seed: int,
    log: Path,
    on_progress: Callable[[float], None],
) -> Verification:
    """Checks a plan on the model's own layers, or on a shrunken copy if those do not fit. Raises RunError if it cannot.

    `memory` has the two sizes that plan_cases() takes.
    """
    layout, where = resolve(plan, source.shape), (device_type, seed, log, on_progress)
    try:
        return check(supervisor, source, plan_cases(plan, layout, *memory), *where)
    except (InputError, WorkerFailure) as error:
        if isinstance(error, WorkerFailure) and error.cause != "oom":
            raise
        too_large = error
    try:
        copy = _shrunken_copy(source)
    except InputError as error:
        raise RunError(f"{UNCHECKED} {error} {too_large}") from error
    return replace(check(supervisor, copy, _cases(copy, layout, _shardings(layout)), *where), shrunken=True)


class ShardingChecks:
    """With no shrunken copy, it checks a few of the model's own layers, if a rank's `rank_bytes` have room for that."""

    def __init__(self, source: ModelSource, rank_bytes: Callable[[], float]) -> None:
        self._source, self._rank_bytes = source, rank_bytes
        self._passed = {(first, WHOLE) for first in source.shape.classes}

    @cached_property
    def _copy(self) -> ModelSource | InputError:
        try:
            return _shrunken_copy(self._source)
        except InputError as error:
            return error

    def require_sound(self, layout: Layout, run: Callable[..., list[Any]], seed: int) -> None:
        """Raises RunError if a new sharding trains another model, or cannot be checked. `run` is as for check_by()."""
        new = {first: [w for w in own if (first, w) not in self._passed] for first, own in _shardings(layout).items()}
        if not any(new.values()):
            return
        if isinstance(copy := self._copy, ModelSource):
            check_by(run, copy, _cases(copy, layout, new), seed).require_passed()
        else:
            # The ranks hold the state of the old plan and of the new one.
            room_bytes = max(min(self._rank_bytes(), sys.maxsize) - 2 * max(layout.state_bytes(4)), 0)
            try:
                cases = plan_cases(as_plan(layout), layout, 0, int(room_bytes))
            except InputError as error:
                raise RunError(f"{UNCHECKED} {copy} {error}") from error
            check_by(run, self._source, cases, seed).require_passed()
        self._passed |= {(first, sharding) for first, own in new.items() for sharding in own}


def _case(shape: ModelShape, real: Layout, shardings: dict[str, BlockSharding]) -> Case:
    """The copy has fewer layers and heads. So it has two stages for any pipeline, and may have smaller groups."""
    world, layers, stages = real.world_size, len(shape.layers), real.stages
    middle = stages[len(stages) // 2].start
    halves = [(range(middle), layers // 2), (range(middle, world), layers - layers // 2)]
    if real.schedule.interleaved:
        counts = map(len, partition(range(layers), min(layers, 4)))
        halves = [(halves[virtual % 2][0], count) for virtual, count in enumerate(counts)]
    ranks = stage_ranks(shape, halves if middle and layers > 1 else [(range(world), layers)])
    groups, options = {}, {}
    for block in shape.blocks:
        sharding, own = shardings.get(real.shape.class_of.get(block.name, ""), WHOLE), ranks[block.name]
        degree = min(sharding.degree, split_of(block, sharding.options.split).limit(block)[0])
        groups[block.name], options[block.name] = partition(own, -(-len(own) // degree)), sharding.options
    layout = Layout(shape, groups, options, StepOptions(micro_batches=2, compile=False, schedule=real.step.schedule))
    return Case(layout, 4 * world + 1, min(SEQ_LEN, shape.max_positions or SEQ_LEN))
