"""The one place that chooses a run's next plan: the tuner's, or else a fallback, with work moved off slow ranks."""

import math
from dataclasses import replace

from trainer.layout.resolving import resolve
from trainer.layout.shards import Layout
from trainer.layout.tokens import micro_batch_rows, token_shards
from trainer.layout.traffic import Link
from trainer.plan import Plan
from trainer.resilience.stragglers import Stragglers
from trainer.run.controller.orders import AskTuner, BookExcess, CatchUp, Note, Orders, TellTuner
from trainer.run.controller.state import RunState
from trainer.run.controller.tuner import ClusterState
from trainer.run.worker.probe import PROBE_BYTES
from trainer.units import counted, format_bytes


def choose_plan(run: RunState) -> Orders[Plan | None]:
    """Returns the best plan for the world as it is now, or None if nothing fits."""
    slots, slow_s = list(run.members.slots.values()), _slow_links(run)
    if run.tunes and slots:
        byte_s = max(slow_s.values(), default=0) / PROBE_BYTES[run.device_type]
        out_of_memory = yield from _consult_tuner(run, ClusterState(tuple(slots), tuple(sorted(slow_s)), byte_s))
        if run.assigned:
            return run.assigned.plan
        if out_of_memory and len(slots) == run.job.plan.world_size:
            return None
    plan = run.fallbacks.choose(slots, slow_s, _hosts(run))
    yield CatchUp()
    return plan


def solve_ahead(run: RunState) -> None:
    """Finds the plan for one rank fewer, so that a loss need not wait for the solver."""
    slots = run.members.world[: run.job.plan.world_size][:-1]
    run.fallbacks.choose(slots, (), run.assignment.hosts[: len(slots)])


def why_no_plan(run: RunState) -> str:
    if not (count := len(run.members.world)):
        return "No rank is left."
    fallbacks, limit = run.fallbacks, run.fallbacks.limit_bytes
    least = min(map(fallbacks.state_bytes, fallbacks.candidates(list(run.members.slots.values()), _hosts(run))))
    why = f"its state alone takes {format_bytes(least)} a rank, of {format_bytes(limit)}"
    why = why if least > limit else "every plan ran out of memory"
    fits = "no longer fits" if count < run.job.plan.world_size else "does not fit"
    return f"The model {fits} on {counted(count, 'rank')}: {why}."


def _hosts(run: RunState) -> list[int]:
    return [run.assignment.hosts[worker] for worker in run.members.world]


def _slow_links(run: RunState) -> dict[Link, float]:
    """Returns the world's slow links, as pairs of slots, each with the time that a probe takes now."""
    slots, best_s = run.members.slots, run.congestion.best_s
    slow = run.congestion.slow.items() if run.job.settings.rebalance else ()
    found = [(sorted(slots.get(end, -1) for end in link), ratio * best_s[link]) for link, ratio in slow]
    return {(a, b): time_s for (a, b), time_s in found if a >= 0}


def search_due(run: RunState) -> bool:
    """Whether the tuner has put off a search for a repair that is no longer coming."""
    return run.search_put_off and not run.repairing


def _consult_tuner(run: RunState, cluster: ClusterState) -> Orders[bool]:
    """Hands in a turn that is over, and begins another. Returns whether the tuner has no plan for lack of memory."""
    if (before := run.assigned) and cluster == run.cluster:
        if not (len(run.timed) >= before.steps if before.steps else search_due(run)):
            return False
        if run.timed:
            yield TellTuner("timed", (run.timed, run.lead_s))
    paused_at, run.search_put_off = run.now, run.repairing  # A world that is about to grow is not worth a search.
    steps_left, held_as = run.job.settings.steps - run.steps, run.held_as if run.holders else None
    order = AskTuner(cluster, 0 if run.repairing else steps_left, held_as, dict(run.congestion.best_s))
    run.assigned, out_of_memory = yield order
    run.cluster, run.timed, run.lead_s, run.switched_at = cluster, [], None, None
    if run.assigned and before and run.assigned.trial != before.trial:
        run.switched_at, run.congestion.unwatched = paused_at, True
    if not run.in_a_turn:
        yield BookExcess()
    return bool(out_of_memory)


def adopt(run: RunState, chosen: Plan) -> Orders[None]:
    """Makes `chosen` the next world's plan, with the division that its workers were last seen to need under it."""
    run.chosen = run.plan = chosen
    if run.watched != (watched := (chosen, list(run.members.world))):
        run.watched, run.stragglers = watched, None
    if (stragglers := run.stragglers) and run.moves_tokens:
        divided = chosen.model_copy(update={key: own and list(own) for key, own in stragglers.wanted._asdict().items()})
        if stragglers.wanted.widths != stragglers.planned.widths and not run.fallbacks.fits(divided):
            give_up_division(run)
        else:
            yield from move_work(run)
            run.plan = divided if is_rebalanced(run) else chosen
    run.layout = run.fallbacks.layout_of(run.plan)


def stragglers_of(run: RunState) -> Stragglers:
    """It is made when it is first needed, so that a recovery's orders do not wait for it."""
    if not run.stragglers:
        job = run.job
        run.stragglers = Stragglers(resolve(run.chosen, job.source.shape), job.rows, job.seq_len, run.moves_widths)
    return run.stragglers


def is_rebalanced(run: RunState) -> bool:
    return bool(run.stragglers and run.stragglers.now != run.stragglers.planned)


def tokens_due(run: RunState) -> bool:
    """Whether tokens should move, which they can within a world."""
    now, wanted = stragglers_of(run).now, stragglers_of(run).wanted
    return run.moves_tokens and wanted != now and wanted.widths == now.widths


def widths_due(run: RunState) -> bool:
    """Whether new widths have been wanted for long enough to be worth a new world."""
    differ = run.moves_tokens and stragglers_of(run).wanted.widths != stragglers_of(run).now.widths
    run.widths_wanted_at = min(run.widths_wanted_at, run.now) if differ else math.inf
    return run.now - run.widths_wanted_at >= run.forming_s


def move_work(run: RunState) -> Orders[None]:
    stragglers = stragglers_of(run)
    before, now = stragglers.now, stragglers.wanted
    stragglers.use(now)
    if now == before:
        return
    layout = replace(stragglers.layout, **now._asdict())
    rows = len(micro_batch_rows(run.job.rows, layout.micro_batches)[0])
    tokens = token_shards(layout, rows, run.job.seq_len).counts(range(layout.world_size))
    words = f"The ranks now own {tokens!s:.200} of a micro-batch's tokens."
    if now.widths == before.widths:
        yield Note("rebalanced", words, {"tokens": tokens})
    else:
        widths = list(now.widths or [1.0] * layout.world_size)
        yield Note("rebalanced", f"{words} {_widths_in_words(layout)}", {"tokens": tokens, "widths": widths})


def give_up_division(run: RunState) -> None:
    """The division needs too much memory, so it is given up for good. If it had new widths, tokens may still move."""
    stragglers = stragglers_of(run)
    run.moves_tokens = {stragglers.now.widths, stragglers.wanted.widths} != {stragglers.planned.widths}
    run.moves_widths, run.stragglers = False, None


def _widths_in_words(layout: Layout) -> str:
    if not layout.widths or min(layout.widths) == max(layout.widths):
        return "Their widths are even again."
    rank = layout.widths.index(min(layout.widths))
    block = max(layout.blocks_of(rank), key=lambda block: (len(layout.group(block, rank)), block.kind == "mlp"))
    counts = [len(layout.units(block, member)) for member in layout.group(block, rank)]
    return f"Their widths have changed: rank {rank}'s group has {counts} of {block.name}."
