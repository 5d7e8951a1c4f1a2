"""A plan as the program handles it: each block's degree and options, with no rank named.

The other two forms are the file, trainer.plan.Plan, and the Layout that says which rank holds what.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import starmap
from typing import Any, NamedTuple

from trainer.layout.ranges import Groups
from trainer.layout.shape import ModelShape
from trainer.layout.shards import PLAIN, Layout, stage_ranks
from trainer.plan import BlockOptions, SplitName, StepOptions, chosen_options, split_key
from trainer.units import counted

OPTION_WORDS: dict[tuple[str, Any], str] = {
    ("recompute", True): "recomputed",
    ("recompute", "light"): "lightly recomputed",
}
OPTION_WORDS |= {("zero", 1): "ZeRO-1", ("zero", 3): "ZeRO-3"}
OPTION_WORDS |= {("schedule", "interleaved"): "an interleaved schedule"}
OPTION_WORDS |= {("schedule", "zero-bubble"): "a zero-bubble schedule"}
UNCOMPILED = StepOptions(compile=False)


def option_words(name: str, value: Any) -> str:
    if name in ("chunks", "copies"):
        return f"{value} {name}"
    if name == "offload":
        return f"offloaded {' and '.join(value)}"
    return OPTION_WORDS.get((name, value), name if value is True else f"{name} {value}")


def on_blocks(option: str, by_block: Mapping[str, Any]) -> list[str]:
    """Counts the blocks that have each value of an option, as in "2 chunks on 4 blocks"."""
    counts = sorted(Counter(by_block.values()).items())
    return [f"{option_words(option, value)} on {counted(blocks, 'block')}" for value, blocks in counts]


class BlockStrategy(NamedTuple):
    tp: int = 1  # This is the size of its largest group, under any split.
    options: BlockOptions = PLAIN

    @classmethod
    def of(cls, degree: int, split: SplitName = "tp") -> "BlockStrategy":
        return cls(degree, BlockOptions(split=split))

    @property
    def sharding(self) -> "BlockStrategy":
        """Returns its split and degree, with every other option at its default."""
        return self.of(self.tp, self.options.split)

    @property
    def words(self) -> list[str]:
        split, others = self.options.split, chosen_options(self.options._replace(split="tp"))
        exchange = " by all-to-all" if split == "ep_all_to_all" else ""
        return [f"{split_key(split)} {self.tp}{exchange}", *starmap(option_words, others.items())]


@dataclass(frozen=True)
class Strategy:
    blocks: dict[str, BlockStrategy]  # The blocks are in the model's order.
    step: StepOptions = UNCOMPILED  # Unlike a plan, it always says whether it is compiled.
    stages: tuple[int, ...] = ()  # A pipeline has the number of layers in each virtual stage here.
    owners: tuple[int, ...] = ()  # If it is interleaved, this has the stage that runs each of those.

    def __hash__(self) -> int:
        return hash((frozenset(self.blocks.items()), self.step, self.stages, self.owners))

    @classmethod
    def of(cls, layout: Layout, compiled: bool = False) -> "Strategy":
        blocks = {
            name: BlockStrategy(max(map(len, own)), layout.options_of(name)) for name, own in layout.groups.items()
        }
        stages = layout.stage_layers if len(layout.stages) > 1 else ()
        return cls(
            blocks, layout.step._replace(compile=compiled), stages, layout.schedule.owners * layout.schedule.interleaved
        )

    @property
    def pp(self) -> int:
        """This counts the stages of ranks."""
        return len(set(self.owners) if self.stages and self.owners else self.stages) or 1

    def layout(self, shape: ModelShape, stages: Groups, group: Callable[[range, int], Groups]) -> Layout:
        """`stages` has each stage's ranks, and group(ranks, degree) makes a block's groups of them."""
        virtual = [stages[owner] for owner in self.owners] if self.stages and self.owners else stages
        ranks = stage_ranks(shape, list(zip(virtual, self.stages or [len(shape.layers)], strict=True)))
        group = cache(group)
        groups = {name: group(ranks[name], block.tp) for name, block in self.blocks.items()}
        return Layout(shape, groups, {name: block.options for name, block in self.blocks.items()}, self.step)

    def with_step(self, **changes: Any) -> "Strategy":
        return replace(self, step=self.step._replace(**changes))

    def with_chunks(self, counts: Mapping[str, int]) -> "Strategy":
        blocks = {
            name: own._replace(options=own.options._replace(chunks=counts[name])) for name, own in self.blocks.items()
        }
        return replace(self, blocks=blocks)

    @property
    def tp(self) -> dict[str, int]:
        return {name: block.tp for name, block in self.blocks.items()}

    @property
    def uniform(self) -> bool:
        """Says whether all blocks have tensor parallelism at one degree."""
        return len({(block.tp, block.options.split) for block in self.blocks.values()}) == 1

    def having(self, option: str) -> dict[str, Any]:
        """Returns the blocks in which an option is not at its default, each with its value."""
        values = {name: getattr(block.options, option) for name, block in self.blocks.items()}
        return {name: value for name, value in values.items() if value != getattr(PLAIN, option)}

    def by_kind(self) -> dict[str, dict[int, BlockStrategy]]:
        """Groups the blocks by kind, and then by layer. The embedding and the head count as layer 0."""
        found: dict[str, dict[int, BlockStrategy]] = {}
        for name, block in self.blocks.items():
            *_, layer, kind = f"0.{name}".split(".")
            found.setdefault(kind, {})[int(layer)] = block
        return found

    @property
    def layers(self) -> int:
        return 1 + max(map(max, self.by_kind().values()))

    def to_fields(self) -> dict[str, Any]:
        """Returns the form that a study stores and `autotune trials` prints. Recomputation is two lists of blocks."""
        fields: dict[str, Any] = {option: self.having(option) for option in BlockOptions._fields}
        given = fields["recompute"].items()
        fields["recompute"], fields["light"] = ([name for name, own in given if own == how] for how in (True, "light"))
        return {
            "tp": self.tp,
            "stages": list(self.stages),
            "owners": list(self.owners),
            **self.step._asdict(),
            **fields,
        }

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Strategy":
        """An option that the study's release lacked has its default."""
        values = {option: fields.get(option, {}) for option in BlockOptions._fields}
        values["recompute"] = dict.fromkeys(fields.get("light", ()), "light") | dict.fromkeys(values["recompute"], True)
        values["offload"] = {name: tuple(kinds) for name, kinds in values["offload"].items()}
        blocks = {
            name: BlockStrategy(
                tp, BlockOptions(**{option: own[name] for option, own in values.items() if name in own})
            )
            for name, tp in fields["tp"].items()
        }
        step = UNCOMPILED._replace(**{option: fields[option] for option in StepOptions._fields if option in fields})
        return cls(blocks, step, tuple(fields.get("stages", ())), tuple(fields.get("owners", ())))

    @property
    def words(self) -> str:
        """Describes it on one line, as in "embed 2, attn cp 2, mlp 2 (3 layers) 1 (1 layer), head 2"."""
        words = []
        for kind, blocks in self.by_kind().items():
            counts = Counter(block.words[0].removeprefix("tp ") for block in blocks.values())
            degrees = (f"{tp} ({counted(n, 'layer')})" if len(counts) > 1 else str(tp) for tp, n in counts.items())
            words.append(" ".join([kind, *degrees]))
        if self.uniform:
            words = [f"uniform tp {self.blocks['embed'].tp}"]
        if self.stages:
            words.append(self.stage_words)
        if self.step.micro_batches > 1:
            words.append(f"{self.step.micro_batches} micro-batches")
        recomputed = Counter(self.having("recompute").values())
        words += [f"{recomputed[how]} {option_words('recompute', how)}" for how in (True, "light") if recomputed[how]]
        return ", ".join([*words, *self.other_words, "compiled"] if self.step.compile else words + self.other_words)

    @property
    def recipe_words(self) -> str:
        """Describes a standard recipe by its degrees, as in "tp 2, ep 4, pp 2"."""
        degrees = {split_key(block.options.split): block.tp for block in self.blocks.values()}
        degrees |= {"tp": self.blocks["embed"].tp} | ({"pp": self.pp} if self.stages else {})
        return ", ".join(f"{key} {degrees[key]}" for key in ("tp", "cp", "ep", "pp") if key in degrees)

    @property
    def stage_words(self) -> str:
        layers, kind = self.stages, "virtual stages" if self.owners else "stages"
        words = f"{kind} of {' + '.join(map(str, layers))} layers"
        if len(layers) > 16:
            words = f"{len(layers)} {kind} of {' to '.join(map(str, sorted({min(layers), max(layers)})))} layers"
        return f"{words} on {self.pp} stages" if self.owners else words

    @property
    def other_words(self) -> list[str]:
        """Describes the options that have no place of their own in a plan's line or picture."""
        others = sorted(option for option in BlockOptions._fields if option not in ("recompute", "split"))
        step = chosen_options(self.step._replace(micro_batches=1, compile=None))
        by_block = [words for option in others for words in on_blocks(option, self.having(option))]
        return [*by_block, *starmap(option_words, step.items())]
