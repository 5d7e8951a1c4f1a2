"""A step as one list of actions, which all ranks of a pipeline stage share.

It adds ZeRO's gathers and frees and the gradients' collectives to the schedule. engine/pipeline.py executes the list,
order.py derives the order of the collectives from it, and the cost model counts its actions.

Offloaded state uses ZeRO's actions, even with one holder: a gather uploads, and a scatter downloads.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import chain, pairwise
from typing import Literal, NamedTuple

from trainer.layout.schedule import Compute, Schedule, Swap
from trainer.layout.shape import Block, Kind
from trainer.layout.shards import Layout

# A "count" is a forward with no head, for the routers' choices. A "score" is a forward that no backward follows.
# "weights" makes the weights' gradients, which the backward of a zero-bubble schedule has left.
Goal = Literal["forward", "backward", "weights", "count", "score"]
Verb = Literal[
    "drain",  # Waits for ZeRO's collectives of the pass before, so that their buffers do not add to this one's peak.
    "gather",  # Starts the all-gather of a block's weights, which may come from host memory.
    "fetch",  # Waits for that gather, and puts the weights in place.
    "free",  # Frees the gathered weights.
    "scatter",  # Starts the reduce-scatter of a block's gradients under ZeRO.
    "reduce",  # Starts the all-reduce of the gradient buckets that a block's backward has completed.
    "balance",  # Sums the routers' choices over all ranks, for their auxiliary loss.
]


class StateAction(NamedTuple):
    verb: Verb
    block: str = ""
    behind: str | None = None  # For a "reduce": the block whose first exchanges of tokens are launched before it.


class Around(NamedTuple):
    before: Sequence[StateAction]
    after: Sequence[StateAction]


class RunPass(NamedTuple):
    """Runs one micro-batch through a virtual stage's blocks."""

    goal: Goal
    compute: Compute
    blocks: dict[str, Around]  # They are in the order in which they run.


class StageBlock(NamedTuple):
    """All that the actions depend on, of one block."""

    name: str
    kind: Kind
    weights: str  # The block whose weights it uses. That is itself, or the embedding for a tied head.
    zero: int  # The ZeRO stage of those weights.
    yields_to: str | None = None  # See first_in_line().


Action = RunPass | Swap | StateAction
BALANCE = StateAction("balance")


def first_in_line(layout: Layout, blocks: Sequence[Block]) -> dict[str, str]:
    """Maps each block whose gradient buckets let the backward's next block go first to that next block.

    The next block can do little until its tokens have come, while a bucket has the rest of the backward. So a bucket
    waits for one of its collectives for each chunk that its group takes. ZeRO's reduce-scatters do not wait in this
    way, since that would keep a whole gradient alive for longer.
    """
    return {
        block.name: following.name
        for following, block in pairwise(blocks)
        if layout.ranks(following) == layout.ranks(block)
        and min(map(len, layout.groups[following.name])) > 1
        and not (following.mixes_sequence and layout.split(following).local)  # It begins with a projection.
    }


def step_actions(layout: Layout, stage: int, parts: int, training: bool = True) -> list[Action]:
    """Lists what a stage's ranks do for `parts` micro-batches, up to the step's closing sum or for an evaluation."""
    shape, by_virtual = layout.shape, dict[int, list[StageBlock]]()
    for virtual in layout.schedule.virtual_of(stage):
        yielding = first_in_line(layout, own := layout.virtual_stages[virtual].blocks)
        for block in own:
            owner = shape.blocks[0] if block.kind == "head" and shape.tied else block
            zero = max((layout.zero_of(param.name) for param in owner.params), default=0)
            found = StageBlock(block.name, block.kind, owner.name, zero, yielding.get(block.name))
            by_virtual.setdefault(virtual, []).append(found)
    return _stage_actions(by_virtual, layout.schedule, stage, parts, training, bool(shape.balanced_experts))


def _stage_actions(
    blocks: dict[int, list[StageBlock]], schedule: Schedule, stage: int, parts: int, training: bool, balanced: bool
) -> list[Action]:
    actions, alone = list[Action](), schedule.stages == 1
    stale = frozenset(block.weights for block in chain(*blocks.values()) if block.zero in (1, 2))  # Gathered once.
    # Most micro-batches' passes are alike.
    plan_pass = cache(lambda virtual, *rest: _plan_pass(blocks[virtual], alone, schedule.zero_bubble, *rest))

    def add(only: Goal | None = None, skipped: int = 0) -> None:
        """Adds the schedule, or with `only` its forwards for that goal."""
        nonlocal stale
        for each in schedule.program(stage, parts, backward=not only)[skipped:]:
            if isinstance(each, Swap):
                actions.append(each)
                continue
            goal = only or each.work
            balances = balanced and alone and (goal, each.part) == ("forward", 0)
            opening, around, stale = plan_pass(each.virtual, goal, stale, balances, each.part == parts - 1)
            actions.extend([*opening, RunPass(goal, each, around)])

    if not training:
        add("score")
        return actions
    # The auxiliary loss needs all choices before any backward. With one stage, the first forward counts its own.
    if balanced and alone:
        add("count", skipped=1)
    elif balanced:
        add("count")
        actions.append(BALANCE)
    add()
    if stage:
        actions.append(StateAction("reduce", "embed"))  # The head's stage holds a tied matrix too.
    return actions


def _plan_pass(
    blocks: Sequence[StageBlock],
    alone: bool,
    deferring: bool,
    goal: Goal,
    stale: frozenset[str],
    balances: bool,
    last: bool,
) -> tuple[list[StateAction], dict[str, Around], frozenset[str]]:
    """Returns the actions that open a pass, those around each of its blocks, and the weights that are still stale.

    Each block's weights are gathered while the block before it runs. In a stage that is `alone`, a backward follows
    its forward at once, so the forward's last block gathers for the backward's first. If the backward is `deferring`,
    the gradients are whole only after the weights' pass, which itself reads no weights.
    """
    backward = goal in ("backward", "weights")
    running = blocks[::-1] if backward else [block for block in blocks if (goal, block.kind) != ("count", "head")]
    layers = [block for block in reversed(blocks) if block.kind in ("attn", "mlp")]  # Only their backward has weights.
    users = [] if goal == "weights" else layers if backward else running
    gathers: list[list[StateAction]] = []
    for block in [*users, *(layers[:1] if alone and goal == "forward" else ())]:
        gathers.append([StateAction("gather", block.weights)] if block.zero == 3 or block.weights in stale else [])
        stale -= {block.weights}
    gathers.append([])

    before: dict[str, list[StateAction]] = {block.name: [] for block in running}
    after: dict[str, list[StateAction]] = {block.name: [] for block in running}
    for block, (own, following) in zip(users, pairwise(gathers), strict=False):
        before[block.name] = [StateAction("fetch", block.weights), *following] if own else following
        if block.zero == 3:
            after[block.name].append(StateAction("free", block.weights))
    for block in running if goal == ("weights" if deferring else "backward") else ():
        if last:
            after[block.name].append(StateAction("reduce", block.name, None if deferring else block.yields_to))
        if block.weights == block.name and (block.zero > 1 or (block.zero == 1 and last)):
            after[block.name].append(StateAction("scatter", block.name))
    if balances:
        after[running[-1].name].append(BALANCE)
    opens = any(block.zero for block in blocks) and not (alone and backward)
    opening = [StateAction("drain"), *gathers[0]] if opens else []
    return opening, {name: Around(before[name], after[name]) for name in before}, stale


@cache
def block_tally(kind: Kind, zero: int, balanced: bool, parts: int) -> Counter[tuple[str, str]]:
    """Counts one block's passes ("run") and the actions around them, by phase, in a step with no pipeline."""
    if parts > 2:  # Each further micro-batch adds the same actions.
        one, two = (block_tally(kind, zero, balanced, count) for count in (1, 2))
        return Counter({key: one[key] + (parts - 1) * (two[key] - one[key]) for key in two})
    tally = Counter[tuple[str, str]]()
    blocks = {0: [StageBlock("", kind, "", zero)]}
    for action in _stage_actions(blocks, Schedule(), 0, parts, training=True, balanced=balanced):
        if isinstance(action, RunPass):
            for before, after in action.blocks.values():
                verbs = "run", *(each.verb for each in (*before, *after))
                tally.update((action.compute.work, verb) for verb in verbs)
    return tally
