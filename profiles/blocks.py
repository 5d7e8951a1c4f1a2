"""Times each distinct block and measures its memory, with the trainer's own code and all ranks busy at once.

A probe is the model reduced to one layer of each kind, under a real layout, with its collectives left out.
"""

import gc
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor

from profiles.data.probe_rows import OwnRows, random_rows
from profiles.data.sample import fully_scored
from profiles.degrees import Hosts, block_degrees, degree_groups, world_degrees
from profiles.format import BlockSample, OptimizerSample
from profiles.memory import meter, require_within
from trainer.batch import Batch
from trainer.comm.clock import Stopwatch
from trainer.comm.groups import Pending, ProcessGroups
from trainer.comm.move import take
from trainer.comm.world import DTYPES, default_precision, weight_bytes
from trainer.engine.engine import fused_adamw
from trainer.engine.layers import unwatched
from trainer.engine.model import ShardedModel
from trainer.layout.order import gradient_buckets
from trainer.layout.shape import ModelShape
from trainer.layout.shards import Layout
from trainer.layout.tokens import attention_groups, shard_tokens, token_shards
from trainer.models.files.blockwise import sample_record
from trainer.models.lora.quantized import as_held
from trainer.models.source import ModelSource
from trainer.plan import RECOMPUTATIONS, BlockOptions, SplitName, StepOptions
from trainer.state.gradients import Gradients, sum_of_squares
from trainer.state.update import update
from trainer.workers.process import is_out_of_memory
from trainer.workers.worker import Worker

MAX_RANK_TOKENS = 2**15  # Past this a block's cost is linear in its tokens, and is extrapolated.
REPEATS, MOST_REPEATS = 3, 9
TIMED_S = 0.3  # A pass is timed twice, and then again while its repeats have taken less than this.
PROBED: tuple[tuple[SplitName, ...], ...] = (), ("cp", "ep"), ("ep_all_to_all",)  # A probe's splits, besides tp.


@dataclass(frozen=True)
class Probe:
    layout: Layout
    rows: tuple[int, ...]


def plan_probes(
    shape: ModelShape, hosts: Hosts, rows: int, seq_len: int, fused: bool = False, placed: bool = False
) -> list[Probe]:
    """Probes each split and degree at a few sizes, and again where wide attention would shard tokens otherwise.

    Documents that are `placed` freely have no use for cp, and any rank can have a share of them.
    """
    reduced = shape.with_layers({blocks[0].layer for blocks in shape.classes.values()})
    sizes = [min(rows, sum(hosts) * max(1, MAX_RANK_TOKENS // seq_len))]
    while sizes[0] > (sum(hosts) if placed else 1):
        sizes.insert(0, max(-(-sizes[0] // 4), sum(hosts) * placed))

    def layout(degree: int, attention: int, splits: Collection[SplitName]) -> Layout:
        groups, options = {}, {}
        for block in reduced.blocks:
            cap = attention if block.mixes_sequence else degree
            able = [split for split in splits if split in block.splits and degree in block_degrees(block, hosts, split)]
            split: SplitName = able[0] if able else "tp"
            groups[block.name] = degree_groups(hosts, max(d for d in block_degrees(block, hosts, split) if d <= cap))
            options[block.name] = BlockOptions(split=split)
        return Layout(reduced, groups, options, StepOptions(compile=fused))

    probes, shards = [], cache(lambda attention, count: shard_tokens(attention, count, seq_len))
    for degree, splits in product(world_degrees(hosts), (set(own) - {"cp"} if placed else own for own in PROBED)):
        uniform, spanning = layout(degree, degree, splits), layout(degree, sum(hosts), set(splits) - {"cp"})
        if uniform.options or not splits:
            probes.append(Probe(uniform, tuple(sizes)))
        narrow, wide = (frozenset(attention_groups(each)) for each in (uniform, spanning))
        other = [n for n in sizes if shards(narrow, n) != shards(wide, n)] if narrow != wide else []
        if other and not placed and (spanning.options or not splits):
            probes.append(Probe(spanning, tuple(other)))
    return probes


def _repeated(rows: Tensor, count: int) -> Tensor:
    """Repeats these rows until there are `count` of them."""
    filled = rows.new_empty(count, *rows.shape[1:]) if len(rows) else rows.new_zeros(count, *rows.shape[1:])
    for part in filled.split(len(rows)) if len(rows) else ():
        part.copy_(rows[: len(part)])
    return filled


class MutedGroups(ProcessGroups):
    """Sends nothing, and answers as if every member had this rank's tokens. So its experts get their real share."""

    overlaps = False  # A rank's own tokens must reach start_all_to_all(), to stand for the others'.

    def __init__(self, rank: int) -> None:
        self.rank = rank

    def start_gather(
        self, mine: Tensor, ranks: Sequence[int], counts: list[int], weights: bool = False, joined: Tensor | None = None
    ) -> Pending:
        repeated = _repeated(mine, sum(counts))
        return lambda: repeated

    def start_scatter(self, partial: Tensor, ranks: Sequence[int], counts: list[int], own: bool = True) -> Pending:
        mine = partial.split(counts)[ranks.index(self.rank)]
        received = mine.clone() if own else torch.zeros_like(mine)
        return _arriving(received, partial)

    def start_all_to_all(
        self, rows: Tensor, ranks: Sequence[int], sends: list[int], receives: list[int], spare: int = 0
    ) -> Pending:
        arrived = _repeated(rows[: sum(sends)].split(sends)[ranks.index(self.rank)], sum(receives) + spare)
        arrived[sum(receives) :] = 0
        return _arriving(arrived, rows)

    def all_reduce(self, flat: Tensor, ranks: tuple[int, ...]) -> Pending:
        return lambda: flat


def _arriving(received: Tensor, sent: Tensor) -> Pending:
    held = [sent]  # It stays in memory until the wait.

    def finish() -> Tensor:
        held.clear()
        return received

    return finish


def measure_probe(
    worker: Worker,
    source: ModelSource,
    probe: Probe,
    seq_len: int,
    limit_bytes: int,
    hurry_at: float,
    own: Batch | None = None,
) -> list[BlockSample | OptimizerSample]:
    """Stops at the first size that does not fit. There is no collective inside, so a rank can stop alone.

    Each size takes the first rows of `own`, or else random tokens.
    """
    samples: list[BlockSample | OptimizerSample] = []
    dist.barrier()
    try:
        samples.extend(_samples(worker, source, probe, seq_len, limit_bytes, hurry_at, own))
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    gc.collect()
    torch.cuda.empty_cache()
    return samples


def _samples(
    worker: Worker,
    source: ModelSource,
    probe: Probe,
    seq_len: int,
    limit_bytes: int,
    hurry_at: float,
    own: Batch | None,
) -> Iterator[BlockSample | OptimizerSample]:
    layout, device, comm = probe.layout, worker.device, MutedGroups(worker.rank)
    require_within(layout.state_bytes(weight_bytes(device.type))[worker.rank], limit_bytes)
    skeleton = source.skeleton(1 + (layout.shape.blocks[-2].layer or 0))
    model = ShardedModel(skeleton, layout, comm, device, DTYPES[default_precision(device.type)])
    for name, master in model.zero.masters.items():
        if (quantized := layout.params[name][1].unpacked) and quantized.quantized:
            master.copy_(sample_record(quantized.quantized))
        else:
            master.detach().uniform_(-0.03, 0.03)
    gradients = Gradients(model.params, layout, gradient_buckets(layout), comm, model.weight_grads)
    model.zero.adopt_gradients()
    if source.lora:
        yield _time_one_tensor(device)
    elif not layout.options:
        yield OptimizerSample(elements=layout.elements(worker.rank), time_s=_time_optimizer(model, gradients))

    embed, vocabulary = layout.shape.blocks[0], source.shape.vocabulary
    held = layout.units(embed, worker.rank) if embed.units > 1 else range(vocabulary)
    rows = OwnRows(own, held, vocabulary) if own else None
    # How evenly the routers share out the tokens depends on their weights, and on all that comes before them.
    # Those are loaded only now, since timing the optimizer has moved every weight.
    for name, whole in source.start(0, device, layout.shape)[1] if layout.shape.routed else ():
        param, master = layout.params[name][1], model.zero.masters[name]
        if param.unpacked and source.quantization and not source.stored:  # Its config alone says that it is quantized.
            continue
        take(as_held(whole, param, device), master, model.zero.owned[name], param.dim)
        if rows and param in embed.matrices:
            rows.move_embeddings(param, whole, master)
    model.zero.refresh_copies()
    for count in probe.rows:
        batch = rows.first(count) if rows else random_rows(count, seq_len, held, vocabulary)
        for model.layout in map(layout.recomputing, RECOMPUTATIONS):
            yield from _measure_pass(model, batch, gradients.buffers, limit_bytes, hurry_at)
            worker.report()


def _time_optimizer(model: ShardedModel, gradients: Gradients) -> float:
    optimizer, times = fused_adamw(list(model.zero.masters.values())), []
    for _ in range(1 + REPEATS):
        watch = Stopwatch(model.device)
        gradients.zero()
        model.weight_grads.unwritten.clear()  # As a backward would.
        for block in model.layout.shape.blocks:
            gradients.launch(block.name)
        gradients.finish(torch.zeros((), dtype=torch.float64, device=model.device))
        watch.mark("gradients")
        for buffer in gradients.buffers:
            buffer.fill_(1e-3)  # The square root of zero takes a slow path on some CPUs.
        watch.mark("fill")
        update(optimizer, 0.5, gradients, model.zero)
        model.zero.refresh_copies()
        watch.mark("update")
        laps = dict(watch.laps_s())
        times.append(laps["gradients",] + laps["update",])
    return median(times[1:])


def _time_one_tensor(device: torch.device) -> OptimizerSample:
    """The cost model also takes the memory's speed from this, which an update of small adapters would not show."""
    tensor = torch.nn.Parameter(torch.ones(2**26 if device.type == "cuda" else 2**22, device=device))
    tensor.grad = torch.empty_like(tensor)
    optimizer, watch = fused_adamw([tensor]), Stopwatch(device)
    for _ in range(1 + REPEATS):
        sum_of_squares([tensor.grad.fill_(1e-3)])
        optimizer.step()
        watch.mark("update")
    return OptimizerSample(elements=len(tensor), time_s=median(lap_s for _, lap_s in watch.laps_s()[1:]))


def _measure_pass(
    model: ShardedModel, batch: Batch, grads: list[Tensor], limit_bytes: int, hurry_at: float
) -> Iterator[BlockSample]:
    layout, rank, scale = model.layout, model.comm.rank, 1 / batch.ids.numel()
    memory: dict[tuple[str, str], tuple[int, int]] = {}
    plain, resident = not layout.having("recompute"), [*model.params.values(), *model.zero.masters.values()]
    largest = batch if batch.labels == batch.ids.numel() else fully_scored(batch)
    if model.fused:  # The compiler's own buffers must not count.
        model.forward_backward(largest, scale, unwatched)
    with meter(model.device, [*resident, *grads], limit_bytes) as bytes_meter:  # This warms up, too.
        live = bytes_meter.read()[0]
        model.forward_backward(largest, scale, lambda phase, block: memory.update({(phase, block): bytes_meter.read()}))
    if model.fused and plain and largest is not batch:  # Fewer labels may need another graph.
        model.forward_backward(batch, scale, unwatched)
    laps = defaultdict(list)
    start = time.monotonic()
    for done in range(MOST_REPEATS if plain else 0):
        if (done and time.monotonic() > hurry_at) or (done >= 2 and time.monotonic() > start + TIMED_S):
            break
        watch = Stopwatch(model.device)
        model.forward_backward(batch, scale, watch.mark)
        for label, seconds in watch.laps_s():
            laps[label].append(seconds)

    tokens = token_shards(layout, *batch.ids.shape)
    for block in layout.shape.blocks:
        forward, backward, group = ("forward", block.name), ("backward", block.name), layout.group(block, rank)
        before, (live, forward_peak) = live, memory[forward]
        options = layout.options_of(block.name).in_group_of(len(group))
        if tokens.span(group) and (options.recompute or plain):
            yield BlockSample(
                block=layout.shape.class_of[block.name],
                split=options.split,
                degree=len(group),
                units=len(layout.units(block, rank)) if group[1:] else block.units,
                tokens=len(tokens.span(group)),
                recompute=options.recompute,
                forward_s=None if options.recompute else median(laps[forward]),
                backward_s=None if options.recompute else median(laps[backward]),
                saved_bytes=live - before,
                peak_bytes=max(forward_peak, memory[backward][1]) - before,
            )
