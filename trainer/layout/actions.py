"""A step as one list of actions, which all ranks of a pipeline stage share.

It adds ZeRO's gathers and frees and the gradients' collectives to the schedule. engine/pipeline.py executes the list,
order.py derives the order of the collectives from it, and the cost model counts its actions.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Literal, NamedTuple

from trainer.layout.schedule import Swap, program
from trainer.layout.shape import Block, Kind
from trainer.layout.shards import Layout
from trainer.layout.splits.base import Phase

# A "count" is a forward with no head, for the routers' choices. A "score" is a forward that no backward follows.
Goal = Literal["forward", "backward", "count", "score"]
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
    """Runs one micro-batch through a stage's blocks."""

    goal: Goal
    part: int
    blocks: dict[str, Around]  # They are in the order in which they run.

    @property
    def phase(self) -> Phase:
        return "backward" if self.goal == "backward" else "forward"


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
    shape, own = layout.shape, layout.blocks_of(layout.stages[stage][0])
    yielding, blocks = first_in_line(layout, own), []
    for block in own:
        owner = shape.blocks[0] if block.kind == "head" and shape.tied else block
        zero = max((layout.zero_of(param.name) for param in owner.params), default=0)
        blocks.append(StageBlock(block.name, block.kind, owner.name, zero, yielding.get(block.name)))
    return _stage_actions(blocks, stage, len(layout.stages), parts, training, bool(shape.balanced_experts))


def _stage_actions(
    blocks: Sequence[StageBlock], stage: int, stages: int, parts: int, training: bool, balanced: bool
) -> list[Action]:
    actions: list[Action] = []
    stale = frozenset(block.weights for block in blocks if block.zero in (1, 2))  # These are gathered once a step.
    plan_pass = cache(partial(_plan_pass, blocks, stages == 1))  # Most micro-batches' passes are alike.

    def add(scheduled: Sequence[tuple[Goal, int] | Swap]) -> None:
        nonlocal stale
        for each in scheduled:
            if isinstance(each, Swap):
                actions.append(each)
                continue
            goal, part = each
            balances = balanced and stages == 1 and (goal, part) == ("forward", 0)
            opening, around, stale = plan_pass(goal, stale, balances, part == parts - 1)
            actions.extend([*opening, RunPass(goal, part, around)])

    def forwards(goal: Goal) -> list[tuple[Goal, int] | Swap]:
        return [each if isinstance(each, Swap) else (goal, each.part) for each in program(stage, stages, parts, False)]

    if not training:
        add(forwards("score"))
        return actions
    # The auxiliary loss needs all choices before any backward. With one stage, the first forward counts its own.
    if balanced and stages == 1:
        add(forwards("count")[1:])
    elif balanced:
        add(forwards("count"))
        actions.append(BALANCE)
    add(program(stage, stages, parts))
    if stage:
        actions.append(StateAction("reduce", "embed"))  # The last stage holds a tied matrix too.
    return actions


def _plan_pass(
    blocks: Sequence[StageBlock], alone: bool, goal: Goal, stale: frozenset[str], balances: bool, last: bool
) -> tuple[list[StateAction], dict[str, Around], frozenset[str]]:
    """Returns the actions that open a pass, those around each of its blocks, and the weights that are still stale.

    Each block's weights are gathered while the block before it runs. In a stage that is `alone`, a backward follows
    its forward at once, so the forward's last block gathers for the backward's first.
    """
    backward = goal == "backward"
    running = blocks[::-1] if backward else [block for block in blocks if (goal, block.kind) != ("count", "head")]
    layers = [block for block in reversed(blocks) if block.kind in ("attn", "mlp")]  # Only their backward has weights.
    users = layers if backward else running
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
    for block in running if backward else ():
        if last:
            after[block.name].append(StateAction("reduce", block.name, block.yields_to))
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
    blocks = [StageBlock("", kind, "", zero)]
    for action in _stage_actions(blocks, 0, 1, parts, training=True, balanced=balanced):
        if isinstance(action, RunPass):
            for before, after in action.blocks.values():
                tally.update((action.phase, verb) for verb in ("run", *(each.verb for each in (*before, *after))))
    return tally
