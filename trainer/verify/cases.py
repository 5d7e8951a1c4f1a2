"""What to check: the plan with accumulation on, and on copies with fewer layers when the model is too large."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from trainer.errors import InputError
from trainer.layout.chunks import of_whole_sequences
from trainer.layout.resolving import as_plan
from trainer.layout.shape import Block
from trainer.layout.shards import Layout
from trainer.layout.tokens import token_shards
from trainer.models.lora.quantized import with_formats
from trainer.plan import Plan
from trainer.units import format_bytes

LONGEST = 32
HEADROOM = 0.7  # The rest is for activations, and for the differences as they are taken.


@dataclass(frozen=True)
class Case:
    layout: Layout
    rows: int
    seq_len: int

    @property
    def layers(self) -> list[int]:
        return [layer[0].layer or 0 for layer in self.layout.shape.layers]

    @property
    def plan(self) -> Plan:
        return as_plan(self.layout)

    @property
    def needed_bytes(self) -> int:
        """Each rank holds the reference's weights, gradients and logits, beside its own shards."""
        layout, shape = self.layout, self.layout.shape
        shards = max(map(layout.elements, range(layout.world_size)))
        logits = self.rows * self.seq_len * shape.vocabulary
        return int((8 * shape.elements + (12 if layout.shards_state else 8) * shards + 16 * logits) / HEADROOM)

    def keeping(self, layers: Collection[int]) -> "Case":
        shape = self.layout.shape.with_layers(layers)
        groups = {block.name: self.layout.groups[block.name] for block in shape.blocks}
        return replace(self, layout=replace(self.layout, shape=shape, groups=groups))


def _rows_of_a_pass(plan: Plan, layout: Layout, seq_len: int) -> int:
    """Sizes the smaller of two micro-batches, which shards tokens as the plan's do or gives every rank a row.

    A mixer whose chunks are whole sequences may need more, or it would be checked with one chunk.
    """
    world, asked = layout.world_size, layout.having("chunks")
    own = plan.global_batch // plan.micro_batches if plan.global_batch else 2 * world
    mixers = (b for b in layout.shape.layer_blocks if b.name in asked and layout.split(b).by_sequence(b))
    groups = {(group, asked[block.name]) for block in mixers for group in layout.groups[block.name] if len(group) > 1}

    def in_chunks(rows: int) -> set[tuple[range, int]]:
        both = [token_shards(layout, count, seq_len) for count in (rows, rows + 1) if count]
        return {(g, most) for g, most in groups for own in both if of_whole_sequences(own.counts(g), most, seq_len) > 1}

    trained = in_chunks(own)
    return next(rows for rows in range(min(own, world), own + 1) if in_chunks(rows) >= trained)


def plan_cases(plan: Plan, layout: Layout, limit_bytes: int, most_bytes: int) -> list[Case]:
    """Takes the whole model if it fits in `limit_bytes`, or else one layer of each kind and layout.

    It takes as many of those at a time as fit. A single layer may take up to `most_bytes`.
    """
    seq_len = min(plan.seq_len or LONGEST, LONGEST, layout.shape.max_positions or LONGEST)
    step = layout.step._replace(micro_batches=2, copies=1)
    checked = replace(layout, shape=with_formats(layout.shape, {}), step=step)  # The stock model has no 4-bit form.
    whole = Case(checked, 2 * _rows_of_a_pass(plan, layout, seq_len) + 1, seq_len)
    if whole.needed_bytes <= limit_bytes:
        return [whole]

    def traits(block: Block) -> object:
        return block.signature, layout.groups[block.name], layout.options_of(block.name)

    distinct: dict[object, int] = {}
    for block in layout.shape.layer_blocks:
        distinct.setdefault(traits(block), block.layer or 0)
    sets: list[list[int]] = []
    for layer in sorted(set(distinct.values())):
        if sets and whole.keeping([*sets[-1], layer]).needed_bytes <= limit_bytes:
            sets[-1].append(layer)
        else:
            sets.append([layer])
    # Each stage needs a layer where it first comes, and so does the head's virtual stage.
    owners = layout.schedule.owners
    needed_in = {*map(owners.index, range(len(layout.stages))), len(owners) - 1}
    spans = [sorted({b.layer for b in layout.virtual_stages[v].blocks if b.layer is not None}) for v in needed_in]

    def in_every_stage(layers: list[int]) -> tuple[int, ...]:
        return tuple(sorted([*layers, *(span[0] for span in spans if span and not set(span).intersection(layers))]))

    cases = list(map(whole.keeping, dict.fromkeys(map(in_every_stage, sets))))
    if (needed := max(case.needed_bytes for case in cases)) > most_bytes:
        raise InputError(
            f"Even with one layer, the check needs {format_bytes(needed)} on each rank, and a rank has "
            f"{format_bytes(most_bytes)}. Check a config with a smaller vocabulary or width."
        )
    return cases
