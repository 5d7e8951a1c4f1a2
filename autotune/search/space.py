"""The plans that the search can reach: for each class of identical blocks, how many of them take each choice."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement, product
from typing import Any, NamedTuple

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.study.record import TrialRecord
from profiles.degrees import Hosts, block_degrees, degree_groups, hosts_of, stage_groups
from trainer.layout.balance import shares_by_speed
from trainer.layout.shape import Kind, ModelShape
from trainer.layout.shards import Groups, Layout, stage_ranks
from trainer.plan import Recompute

Degrees = tuple[tuple[int, ...], ...]  # For each class, the degree of each of its members.
RECOMPUTATIONS = [(False, False), (False, True), (True, False)]  # In full and light, from the most memory to the least.


class Choice(NamedTuple):
    degree: int
    recompute: bool = False
    zero: int = 0
    light: bool = False

    @property
    def recomputation(self) -> Recompute:
        return "light" if self.light else self.recompute


@dataclass(frozen=True)
class Candidate:
    # For each class, its members' choices, falling with depth. The last layers end their backward first, so that is
    # where a low degree's large gradient sums have the most compute to hide behind.
    choices: tuple[tuple[Choice, ...], ...]
    micro_batches: int = 1
    compiled: bool = False
    stages: tuple[int, ...] = ()  # For a pipeline, the layers of each. See stage_groups() for their ranks.

    @classmethod
    def bare(cls, degrees: Degrees, compiled: bool = False) -> "Candidate":
        return cls(tuple(tuple(map(Choice, of_class)) for of_class in degrees), compiled=compiled)

    @property
    def degrees(self) -> Degrees:
        return tuple(tuple(choice.degree for choice in of_class) for of_class in self.choices)

    @property
    def uniform(self) -> bool:
        return len({choice.degree for of_class in self.choices for choice in of_class}) == 1


@dataclass(frozen=True)
class BlockClass:
    name: str
    kind: Kind
    members: tuple[tuple[str, ...], ...]  # Each member is a block, or the tied embed and head.
    options: tuple[int, ...]  # The degrees.

    def counter(self, degree: int) -> str:
        return f"{self.name}.layers_at_tp{degree}"


def micro_batch_counts(ranks: int, rows: int) -> list[int]:
    """Those that give each rank a power of two of sequences, or of a sequence."""
    sizes = {math.ceil(ranks * 2.0**power) for power in range(-ranks.bit_length(), rows.bit_length() + 1)}
    return sorted({math.ceil(rows / size) for size in sizes})


class Space:
    def __init__(
        self,
        shape: ModelShape,
        world_size: int,
        rows: int,
        degrees_only: bool = False,
        surviving: bool = False,
        speeds: Sequence[float] | None = None,
        hosts: Hosts = (),
        folded: Groups = (),
        degrees: Collection[int] = (),
        compiled: bool = False,
        compiled_by_default: bool = False,
    ) -> None:
        """With `surviving`, it has only the plans that keep a second copy of all their state.

        A world that is `folded` has these stages, and each stands for several copies of itself.
        `degrees` narrows the usual ones. `compiled` is how the profile ran, and `compiled_by_default` is how the
        device runs a plan that does not say.
        """
        self.compiled, self._compiled_by_default = compiled, compiled_by_default
        self._folded = folded
        self.surviving, self._speeds, self.hosts = surviving, speeds, hosts or (world_size,)
        self.shape, self.world_size, self._degrees_only = shape, world_size, degrees_only
        kinds = Counter(blocks[0].kind for blocks in shape.classes.values())
        self.classes = []
        for blocks in shape.classes.values():
            first, options = blocks[0], tuple(block_degrees(blocks[0], self.hosts))
            options = tuple(degree for degree in options if degree < world_size or not surviving)
            options = tuple(degree for degree in options if degree in degrees or not degrees)
            if shape.tied and first.kind == "embed":
                self.classes.append(BlockClass("vocabulary", "embed", (("embed", "head"),), options))
            elif not (shape.tied and first.kind == "head"):
                name = first.kind if kinds[first.kind] == 1 else f"{first.kind}_like_{first.layer}"
                self.classes.append(BlockClass(name, first.kind, tuple((block.name,) for block in blocks), options))
        self.micro_batch_options = [1] if degrees_only else micro_batch_counts(world_size, rows)

    def has_replicas(self, degree: int, ranks: int) -> bool:
        return degree < ranks or bool(self._folded)

    def stage_ranks(self, stages: int) -> Groups:
        return self._folded or stage_groups(self.hosts, stages)

    def choices(self, cls: BlockClass) -> list[Choice]:
        """A block with one group has no replicas for ZeRO, and the vocabulary has nothing to recompute."""
        saving = not self._degrees_only
        return [
            Choice(degree, recompute, zero, light)
            for degree in cls.options
            for recompute, light in (RECOMPUTATIONS if saving and cls.kind in ("attn", "mlp") else RECOMPUTATIONS[:1])
            for zero in (
                (0, 1, 3) if saving and self.has_replicas(degree, self.world_size) and not self.surviving else (0,)
            )
        ]

    def uniform(self) -> list[Degrees]:
        shared = set.intersection(*(set(cls.options) for cls in self.classes))
        return [tuple((degree,) * len(cls.members) for cls in self.classes) for degree in sorted(shared)]

    def everything(self) -> Iterator[Degrees]:
        return product(*(combinations_with_replacement(cls.options[::-1], len(cls.members)) for cls in self.classes))

    def neighbours(self, degrees: Degrees) -> Iterator[Degrees]:
        """Plans in which one class takes the next degree up or down, in all its members or in half of them."""
        for index, (cls, current) in enumerate(zip(self.classes, degrees, strict=True)):
            half = len(current) // 2
            for step, moved in ((1, slice(None)), (-1, slice(None)), (1, slice(half, None)), (-1, slice(half or 1))):
                places = [cls.options.index(degree) for degree in current]
                places[moved] = [min(max(place + step, 0), len(cls.options) - 1) for place in places[moved]]
                changed = tuple(sorted((cls.options[place] for place in places), reverse=True))
                yield (*degrees[:index], changed, *degrees[index + 1 :])

    def distributions(self) -> dict[str, BaseDistribution]:
        found: dict[str, BaseDistribution] = {}
        for cls in self.classes:
            if len(cls.members) == 1:
                found[f"{cls.name}.tp"] = CategoricalDistribution(cls.options)
            else:
                found |= {cls.counter(degree): IntDistribution(0, len(cls.members)) for degree in cls.options[1:]}
        return found

    def to_params(self, degrees: Degrees) -> dict[str, int]:
        params = {}
        for cls, chosen in zip(self.classes, degrees, strict=True):
            if len(cls.members) == 1:
                params[f"{cls.name}.tp"] = chosen[0]
            else:
                params |= {cls.counter(degree): chosen.count(degree) for degree in cls.options[1:]}
        return params

    def as_trial(self, candidate: Candidate) -> tuple[dict[str, int], dict[str, BaseDistribution]]:
        """What the search chooses, in counts, as the study shows it."""
        flat, blocks = [choice for of_class in candidate.choices for choice in of_class], len(self.shape.blocks)
        chosen = {
            "micro_batches": (
                candidate.micro_batches,
                IntDistribution(1, max(self.micro_batch_options[-1], candidate.micro_batches)),
            ),
            "recomputed_blocks": (sum(choice.recompute for choice in flat), IntDistribution(0, blocks - 2)),
            "light_blocks": (sum(choice.light for choice in flat), IntDistribution(0, blocks - 2)),
            "zero1": (int(any(choice.zero for choice in flat)), IntDistribution(0, 1)),
            "zero3_blocks": (sum(choice.zero == 3 for choice in flat), IntDistribution(0, blocks)),
            "stages": (len(candidate.stages) or 1, IntDistribution(1, self.world_size)),
            "compile": (int(candidate.compiled), IntDistribution(0, 1)),
        }
        params = self.to_params(candidate.degrees) | {name: value for name, (value, _) in chosen.items()}
        return params, self.distributions() | {name: values for name, (_, values) in chosen.items()}

    def from_params(self, params: Mapping[str, Any]) -> Degrees:
        """Blocks that are left over take degree 1. Counts that add up to too many are scaled down."""
        degrees: list[tuple[int, ...]] = []
        for cls in self.classes:
            size = len(cls.members)
            if size == 1:
                degrees.append((params[f"{cls.name}.tp"],))
                continue
            counts = {degree: params[cls.counter(degree)] for degree in cls.options[:0:-1]}
            total = max(sum(counts.values()), size)
            chosen = [degree for degree, count in counts.items() for _ in range(math.ceil(count * size / total))]
            degrees.append(tuple([*chosen, *[1] * size][:size]))
        return tuple(degrees)

    def candidate_of(self, trial: TrialRecord) -> Candidate:
        recomputed, light = set(trial.recompute), set(trial.light)

        def choice(name: str) -> Choice:
            return Choice(trial.tp[name], name in recomputed, trial.zero.get(name, 0), name in light)

        choices = tuple(tuple(choice(name) for name, *_ in cls.members) for cls in self.classes)
        return Candidate(choices, trial.micro_batches, trial.compile, tuple(trial.stages))

    def candidate_for(self, layout: Layout) -> Candidate | None:
        """None if the search cannot reach it. Its shares and its compiling are the search's to choose."""
        degrees = {name: max(map(len, groups)) for name, groups in layout.groups.items()}
        layers = Counter(map(layout.ranks, self.shape.blocks[1:-1:2]))
        record = TrialRecord(0, "running", degrees, {}, layout.micro_batches, list(layout.recomputed), zero=layout.zero)
        record = replace(record, light=list(layout.light), compile=self.compiled)
        found = replace(self.candidate_of(record), stages=tuple(layers.values()) * (len(layers) > 1))
        known = all(set(own) <= set(cls.options) for cls, own in zip(self.classes, found.degrees, strict=True))
        return found if known and self.layout(found).groups == layout.groups else None

    def record(self, candidate: Candidate) -> dict[str, Any]:
        """The fields of a TrialRecord from which candidate_of() gives the candidate back."""
        chosen = self.by_block(candidate)
        return {
            "tp": {name: choice.degree for name, choice in chosen.items()},
            "micro_batches": candidate.micro_batches,
            "recompute": [name for name, choice in chosen.items() if choice.recompute],
            "light": [name for name, choice in chosen.items() if choice.light],
            "zero": {name: choice.zero for name, choice in chosen.items() if choice.zero},
            "compile": candidate.compiled,
            "stages": list(candidate.stages),
        }

    def by_block(self, candidate: Candidate) -> dict[str, Choice]:
        found = {
            name: choice
            for cls, of_class in zip(self.classes, candidate.choices, strict=True)
            for member, choice in zip(cls.members, of_class, strict=True)
            for name in member
        }
        return {block.name: found[block.name] for block in self.shape.blocks}

    def layout(self, candidate: Candidate) -> Layout:
        chosen = self.by_block(candidate)
        layers = candidate.stages or (len(chosen) // 2 - 1,)
        ranks = stage_ranks(self.shape, list(zip(self.stage_ranks(len(layers)), layers, strict=True)))
        hosts = {stage: hosts_of(self.hosts, stage) for stage in set(ranks.values())}
        groups = {name: degree_groups(hosts[ranks[name]], c.degree, ranks[name].start) for name, c in chosen.items()}
        return Layout(
            self.shape,
            groups,
            frozenset(name for name, choice in chosen.items() if choice.recompute),
            candidate.micro_batches,
            {name: choice.zero for name, choice in chosen.items() if choice.zero},
            None if candidate.compiled == self._compiled_by_default else candidate.compiled,
            shares_by_speed({groups[b.name] for b in self.shape.blocks if b.kind == "attn"}, self._speeds),
            frozenset(name for name, choice in chosen.items() if choice.light),
        )
