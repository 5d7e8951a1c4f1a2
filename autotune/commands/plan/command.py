"""The work of `autotune plan`."""

import math
import tempfile
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

from autotune.cost.figures import figures, mesh_words
from autotune.cost.hardware import PlannedCluster
from autotune.cost.ranges import range_words
from autotune.planner.length import fitted_length, fitted_rows, memory_holds, sized_in_tokens
from autotune.planner.planner import MIXING, SPANNING, Candidate, Planner
from autotune.planner.shortfall import four_bit_words, shortfall_words
from autotune.planner.space import Among, is_standard, is_uniform
from autotune.report.display import Display
from profiles.data.sample import open_sample
from trainer.errors import InputError
from trainer.files import parse_record, require_replaceable, require_writable, write_record
from trainer.layout.resolving import as_plan
from trainer.layout.shards import Layout
from trainer.models.finding import find_model
from trainer.plan import MAX_WORLD_SIZE, BlockPlan, Lora, Plan, load_plan
from trainer.run.config.data import with_added_tokens
from trainer.run.config.finding import find_data
from trainer.run.config.settings import Settings
from trainer.step_size import StepSize
from trainer.units import format_bytes, format_seconds
from trainer.workers.cluster import MAX_RANKS

MOST_LISTED = 512  # For more ranks, the file has no alternatives, and is kept short.

SEQ_LEN, STEP_TOKENS = 4096, 2**24  # These are the default length, and the most tokens in a default batch.
SHOWN = 4


@dataclass(frozen=True)
class PlanRequest:
    model: str
    world_size: int
    tokens: int | None
    trusted: bool
    lora: Lora | None
    data: Settings  # Only the settings of the data count.
    given: Settings


def plan(request: PlanRequest, cluster: PlannedCluster, out: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:  # It takes the token ids if no cache can.
        _plan(request, cluster, out, Path(scratch))


def _plan(request: PlanRequest, cluster: PlannedCluster, out: Path, scratch: Path) -> None:
    given = request.given
    require_replaceable(
        out, lambda path: (old := load_plan(path)).predicted and not old.measured, "an earlier predicted plan"
    )
    source = find_model(request.model, False, request.trusted, lora=request.lora, quantize=given.quantize)
    world_size = request.world_size
    limits, display = cluster.limits(world_size, given.memory_limit_bytes, given.host_memory_bytes), Display()
    source = with_added_tokens(source, sources := find_data(request.data), out.parent, display.bar)
    planned = limits.scaled(1 / (1 + cluster.memory_error))
    seq_len = usual = given.seq_len or min(SEQ_LEN, source.longest or SEQ_LEN)
    in_tokens = sized_in_tokens(source, sources, given.global_batch, given.batch_tokens)
    if cluster.profile and given.global_batch is None and given.batch_tokens is None:
        in_tokens = bool(cluster.profile.batch_tokens)
    if cluster.profile and not given.seq_len:
        seq_len = usual = cluster.profile.seq_len
    elif not given.seq_len:
        holds = memory_holds(source, cluster.hosts(world_size), "cuda", planned, in_tokens)
        seq_len = fitted_length(usual, source, sources, out.parent, holds, display.bar, in_tokens)
    source.check_length(seq_len, "The job")

    def size_on(ranks: int) -> StepSize:
        each = cluster.profile.global_batch / cluster.profile.world_size if cluster.profile else 4
        if in_tokens:
            profiled = cluster.profile and cluster.profile.batch_tokens
            rank_tokens = profiled / cluster.profile.world_size if cluster.profile and profiled else each * usual
            asked = given.batch_tokens or (given.global_batch or 0) * seq_len  # Pairs fill those rows.
            return StepSize(None, seq_len, asked or min(math.ceil(rank_tokens * ranks), STEP_TOKENS))
        rows = fitted_rows(math.ceil(each * ranks), usual, seq_len, source)
        return StepSize(given.global_batch or max(min(rows, STEP_TOKENS // seq_len), 1), seq_len)

    job = source.job_fields | (size := size_on(world_size))._asdict()
    parse_record(Plan, {"world_size": world_size, **job}, "The job")
    data = open_sample(
        sources,
        request.data,
        source,
        size if in_tokens else StepSize(1, seq_len),
        world_size,
        scratch,
        False,
        display.bar,
    )

    def planner_on(ranks: int, size: StepSize | None = None) -> Planner:
        rows, length = (size or size_on(ranks)).in_rows(
            ranks, bool(data or (cluster.profile and cluster.profile.batch_tokens))
        )
        length = data.workload.row_length if data and not in_tokens else length
        own = replace(planned, host_bytes=planned.host_bytes * max(hosts) // max(cluster.hosts(ranks)))
        return Planner(
            cluster.topology(source, seq_len, ranks, data=data).within(own), source.shape, rows, length, own.most
        )

    hosts, alike = cluster.hosts(world_size), not (limits.unequal or cluster.mixed)
    planner = planner_on(world_size)
    display.report(f"Predicting a plan for {source.name} ({source.shape.summary})")
    display.report(f"on {cluster.words(world_size)},\nat {size.words}. Nothing is run.\n{source.shape.tier_words}\n")
    with display.busy("Planning"):
        found = planner.candidates(SHOWN, (is_standard, is_uniform))
    if not found:
        words = [
            f"{source.name} is predicted not to fit on {cluster.words(world_size)}, at {seq_len} tokens a sequence and "
            f"{limits.words}, with {cluster.memory_error:.0%} of headroom.",
            shortfall_words(planner, planned),
            four_bit_words(source, hosts, "cuda", planned, seq_len),
        ]
        if alike:
            least = max(world_size + 1, math.ceil(source.shape.least_state_bytes / (planned.most + planned.host_bytes)))
            with display.busy("It does not fit. Looking for the smallest world that does"):
                enough = smallest_world(lambda ranks: planner_on(ranks).fits(), least, cluster.node_size)
            remedy = f"The smallest --world-size at which it is predicted to fit is {enough}."
            words.append(remedy if enough else "More ranks would not help. Use a shorter --seq-len, or more memory.")
        raise InputError(" ".join(filter(None, words)))
    first, best = found[0], _shown(found)
    layout = planner.space.layout(first.strategy)
    predicted, words = figures(layout, cluster, source, size, limits, request.tokens, data)
    if world_size > MOST_LISTED:
        predicted = predicted.model_copy(update={"peak_memory_bytes_by_rank": None})
    others = [as_plan(planner.space.layout(other.strategy)) for other in best[1:]] if world_size <= MOST_LISTED else []
    require_writable(out.parent)
    write_record(out, _short(layout).model_copy(update=job | {"predicted": predicted, "alternatives": others or None}))

    if data:
        display.report(f"It is priced for {data.words}.\n")
    if first.strategy.uniform:
        display.report(f"  {first.strategy.words}")
    else:
        display.picture(first.strategy)
    display.report("\n".join([f"  {mesh_words(layout)}\n", *words]))
    display.report(f"It leaves {cluster.memory_error:.0%} of headroom in memory.")
    roomier = [] if first.strategy.uniform else planner.candidates(0, [is_uniform], limit_bytes=limits.most)
    display.report("\n".join(_choice_words(best, found, roomier)))
    if alike and world_size > cluster.node_size and (idle := world_size % cluster.node_size):
        fewer = planner_on(world_size - idle, size).best()
        if fewer and fewer.time_s < predicted.step_time_s:
            display.report(
                f"Whole hosts are predicted to be faster: {format_seconds(fewer.time_s)} a step at the same batch, "
                f"with --world-size {world_size - idle}."
            )
    within = partial(range_words, within=cluster.ranges(source).time, words=format_seconds)
    if lines := [f"  {format_seconds(c.time_s):>10} ({within(c.time_s)})  {c.strategy.words}" for c in best[1:]]:
        display.report("\n".join(["\nAlternatives, fastest first:", *lines]))
    if world_size <= MOST_LISTED:
        display.report(f"\nSaved to {out}. On such a cluster, `autotune run --start-from` with it tries these first.")
    elif world_size <= MAX_RANKS:
        display.report(f"\nSaved to {out}. `autotune run --start-from`, `train --plan` and `export` take it.")
    else:
        display.report(f"\nSaved to {out}. Our trainer launches at most {MAX_RANKS:,} ranks: see `autotune export`.")


def _shown(found: list[Candidate]) -> list[Candidate]:
    """Returns the plan to take, and then the fastest plans of the fastest families."""
    by_family: dict[object, Candidate] = {}
    for each in sorted(found, key=lambda entry: entry.time_s):
        by_family.setdefault(each.family, each)
    return [found[0], *(each for each in by_family.values() if each is not found[0])][:SHOWN]


def smallest_world(fits: Callable[[int], bool], least: int, node_size: int) -> int | None:
    """Doubles the hosts until the job fits, and then bisects over whole hosts, and last over the ranks of one more."""
    ranks = node_size << (math.ceil(least / node_size) - 1).bit_length()
    # After 8 sizes the state is a hundredth of the memory, and the activations are what does not fit.
    doubled = takewhile(lambda size: size <= MAX_WORLD_SIZE, (ranks << power for power in range(8)))
    if not (enough := next(filter(fits, doubled), None)):
        return None
    hosts = range(enough, max(least - 1, enough // 2 if enough > ranks else 0), -node_size)[::-1]
    enough = hosts[bisect_left(hosts[:-1], True, key=fits)]
    fewer = range(max(least, enough - node_size + 1), enough)
    return fewer.start + bisect_left(fewer, True, key=fits)


def _short(layout: Layout) -> Plan:
    """A list of thousands of groups stands once for up to ten layers, or the file would pass its limit."""
    whole = as_plan(layout)
    if layout.world_size <= MOST_LISTED:
        return whole
    blocks: dict[str, BlockPlan] = {}
    alike = defaultdict(list)
    for block in layout.shape.blocks:
        if whole.blocks[block.name].listed_groups and block.layer is not None:
            sharding = id(layout.groups[block.name]), layout.options_of(block.name)
            alike[block.layer // 10 or "", block.kind, sharding].append(block)
        else:
            blocks[block.name] = whole.blocks[block.name]
    for (tens, kind, _), found in alike.items():
        blocks[f"layers.{tens}[{''.join(str(b.layer)[-1] for b in found)}].{kind}"] = whole.blocks[found[0].name]
    return whole.model_copy(update={"blocks": blocks})


def _fastest(found: list[Candidate], among: Among) -> Candidate | None:
    return min((entry for entry in found if among(entry.family)), key=lambda entry: entry.time_s, default=None)


def _choice_words(best: list[Candidate], found: list[Candidate], with_no_headroom: list[Candidate]) -> Iterator[str]:
    first, standard = best[0], _fastest(found, is_standard)
    uniform, roomier = _fastest(found, is_uniform), _fastest(with_no_headroom, is_uniform)
    gain = uniform.time_s / first.time_s if uniform else math.inf
    if first.family.standard:
        yield f"It is a standard recipe: {first.strategy.recipe_words}."
    elif standard:
        rival = f"{standard.strategy.recipe_words}; {format_seconds(standard.time_s)}"
        yield f"Predicted gain over the best standard recipe: {standard.time_s / first.time_s:.3f}× ({rival})."
    if not uniform:
        yield "No plan with one degree for all blocks is predicted to fit."
    elif first.strategy.uniform:
        yield "Predicted gain over the best uniform plan: none. This is a uniform plan."
    else:
        rival = f"{uniform.strategy.words}; {format_seconds(uniform.time_s)}"
        yield f"Predicted gain over the best uniform plan, which has tp alone: {gain:.3f}× ({rival})."
    if roomier and gain > 1 and (left := roomier.time_s / first.time_s) - 1 < min((gain - 1) / 2, 0.25):
        yield (
            "That gain comes from the headroom in memory. "
            f"If {format_bytes(roomier.prediction.peak_memory_bytes)} fits, "
            f"a uniform plan takes {format_seconds(roomier.time_s)}, and the gain is {left:.3f}× "
            f"({roomier.strategy.words})."
        )
    if best[1:] and best[1].time_s < first.time_s:
        yield (
            f"The first alternative is predicted to be {first.time_s / best[1].time_s - 1:.1%} faster, which is too "
            f"little to trust. A less simple plan must gain {MIXING - 1:.0%}, and one with groups across hosts "
            f"{SPANNING - 1:.0%} more."
        )
