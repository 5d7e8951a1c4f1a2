"""The plan file: which ranks share each block. See docs/reference/plan.md."""

import os
from collections.abc import Sequence
from itertools import chain, permutations
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import Field, PrivateAttr, field_validator, model_validator

from trainer.errors import InputError
from trainer.files import Record, parse_record, read_json
from trainer.step_size import StepSize

MAX_WORLD_SIZE = 2**17
MAX_STEP_TOKENS = 2**28
MAX_FALLBACKS = 64
MAX_LORA_RANK = 4096
MAX_CHUNKS = 64

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Seconds = Annotated[float, Field(ge=0)]
ByRank = list[Annotated[float, Field(ge=1e-6, le=1e9)]]  # In any unit.
FigureRange = Annotated[list[float], Field(min_length=2, max_length=2)]
ZeroStage = Literal[0, 1, 3]
Recompute = bool | Literal["light"]
SplitName = Literal["tp", "ep", "ep_all_to_all", "cp"]  # "ep" gathers and scatters.
Offload = Literal["optimizer", "weights", "activations"]
Quantize = Literal["nf4"]
ScheduleName = Literal["1f1b", "interleaved", "zero-bubble"]
BY_RANK = "shares", "widths", "state_shares"
GROUP_KEYS = "tp", "groups", "ep", "cp"
RECOMPUTATIONS: tuple[Recompute, ...] = False, "light", True  # From the most memory to the least.


class BlockOptions(NamedTuple):
    """The keys of a block's entry besides its groups, each with its default.

    Layouts, strategies, studies, pages and exports carry these and StepOptions by name, so a new key is declared here
    alone. See "Adding a plan option" in docs/architecture.md.
    """

    recompute: Recompute = False
    zero: int = 0
    split: SplitName = "tp"  # An entry says it by the key that has its groups, and by its exchange.
    chunks: int = 1
    offload: tuple[Offload, ...] = ()  # They are in the order of Offload.

    @property
    def state_on_host(self) -> bool:
        """Offloaded weights are fetched from their masters, so those are in host memory in both cases."""
        return "optimizer" in self.offload or "weights" in self.offload

    @property
    def zero_stage(self) -> int:
        """Offloaded state is sharded too. At stage 2 the weights stay, and each micro-batch's gradient leaves."""
        return 3 if "weights" in self.offload else max(self.zero, 2 * self.state_on_host)

    def in_group_of(self, size: int) -> "BlockOptions":
        """A rank that is a group by itself has the whole block and exchanges nothing, as under tp."""
        return self if size > 1 or (self.split, self.chunks) == ("tp", 1) else self._replace(split="tp", chunks=1)


class StepOptions(NamedTuple):
    """The keys of a plan that hold for the whole step."""

    micro_batches: int = 1
    compile: bool | None = None  # None leaves it to the device.
    copies: int = 1
    placement: Literal["documents", "rows"] | None = None  # None places documents wherever the model allows.
    schedule: ScheduleName | None = None  # None is 1F1B, or interleaved if any ranks stand in several stages.


def chosen_options(options: BlockOptions | StepOptions) -> dict[str, Any]:
    """Returns the options that are not at their defaults."""
    defaults = type(options)()
    return {name: value for name, value in options._asdict().items() if value != getattr(defaults, name)}


def split_key(split: SplitName) -> str:
    """Returns the split's key in a plan: tp, ep or cp."""
    return split.partition("_")[0]


class BlockPlan(Record):
    tp: Count | None = None
    groups: list[list[int]] | None = None
    ep: int | list[list[int]] | None = None
    cp: int | list[list[int]] | None = None
    exchange: Literal["gather", "all_to_all"] | None = None
    recompute: Recompute | None = None
    zero: ZeroStage | None = None
    chunks: Annotated[int, Field(ge=1, le=MAX_CHUNKS)] | None = None
    offload: list[Offload] | None = None

    @field_validator("recompute", mode="before")
    @classmethod
    def _known_recomputation(cls, value: object) -> object:
        if not (value is None or isinstance(value, bool) or value == "light"):
            raise ValueError(f'is {value!r:.60}. Use true, false or "light".')
        return value

    @field_validator("ep", "cp", mode="before")
    @classmethod
    def _degree_or_groups(cls, value: object) -> object:
        lists = isinstance(value, list) and all(isinstance(group, list) for group in value)
        listed = lists and all(type(rank) is int for group in value for rank in group)  # type: ignore[attr-defined]
        if not (value is None or listed or (type(value) is int and value >= 1)):
            raise ValueError(f"is {value!r:.60}. Use a degree of 1 or more, or groups as in [[0, 1], [2]].")
        return value

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if (keys := [key for key in GROUP_KEYS if getattr(self, key) is not None])[1:]:
            raise ValueError(f"has both {keys[0]} and {keys[1]}, but a block is split in one way. Keep one.")
        if self.exchange and self.ep is None:
            raise ValueError("has an exchange, which only ep has. Remove it.")
        return self

    @classmethod
    def of(cls, sharing: int | list[list[int]], options: BlockOptions) -> Self:
        fields, key = chosen_options(options._replace(split="tp")), split_key(options.split)
        fields |= {"offload": list(options.offload)} if options.offload else {}
        if key == "ep":
            fields["exchange"] = "gather" if options.split == "ep" else "all_to_all"
        return cls.model_validate(fields | {"groups" if key == "tp" and isinstance(sharing, list) else key: sharing})

    @property
    def _key(self) -> str:
        return next((key for key in GROUP_KEYS if getattr(self, key) is not None), "tp")

    @property
    def degree(self) -> int | None:
        return sharing if isinstance(sharing := getattr(self, self._key), int) else None

    @property
    def listed_groups(self) -> list[list[int]] | None:
        return sharing if isinstance(sharing := getattr(self, self._key), list) else None

    @property
    def split(self) -> SplitName:
        if self.ep is not None:
            return "ep_all_to_all" if self.exchange == "all_to_all" else "ep"
        return "tp" if self.cp is None else "cp"

    def fault(self, ranks: range, named: str) -> str | None:
        """Says why this entry cannot shard a block over these ranks, which are a world's or a stage's."""
        key, degree, groups = self._key, self.degree, self.listed_groups
        if degree is not None and len(ranks) % degree:
            return (
                f"has {key} {degree}, which does not divide {named}. Use a divisor, or list groups of unequal sizes, "
                f'as in "{"groups" if key == "tp" else key}": [[0, 1], [2]].'
            )
        if groups is not None and (not all(groups) or list(chain(*groups)) != list(ranks)):
            return (
                f"has the groups {groups!s:.80}. They must list the ranks {ranks[0]} to {ranks[-1]} once each "
                "and in order, and no group may be empty."
            )
        return None


class Stage(Record):
    ranks: Annotated[list[int], Field(min_length=1)]
    layers: Annotated[int, Field(ge=0)]  # The first stage may have the embedding alone, and the last the head.


class Lora(Record):
    """Low-rank adapters on a frozen model. It is part of the job, as the model is."""

    rank: Annotated[int, Field(ge=1, le=MAX_LORA_RANK)]
    alpha: Positive | None = None  # By default, twice the rank.
    targets: Annotated[list[str], Field(min_length=1)] | None = None  # By default, every projection that can have one.


def lora_of(rank: int | None, alpha: float | None, targets: str | None, base: Lora | None = None) -> Lora | None:
    """Builds the LoRA settings from a command's options, which override those of `base`."""
    names = None if targets is None else sorted(set(targets.replace(",", " ").split()))
    given = {key: value for key, value in (("rank", rank), ("alpha", alpha), ("targets", names)) if value is not None}
    if not given:
        return base
    if rank is None and base is None:
        raise InputError("--lora-alpha and --lora-targets go with --lora-rank. Give that too.")
    return parse_record(Lora, (base.model_dump() if base else {}) | given, "LoRA")


class Measured(Record):
    """Figures from the confirmation round. The uniform ones are absent when no uniform plan ran."""

    step_time_s: float
    tokens_per_s: float | None = None
    peak_memory_bytes: int | None = None
    best_uniform_step_time_s: float | None = None
    best_uniform_tp: int | None = None
    unmeasured_uniform_tp: list[int] | None = None
    mixed_speedup: float | None = None
    mixed_speedup_interval: FigureRange | None = None
    best_standard_trial: int | None = None
    best_standard_step_time_s: float | None = None
    best_custom_trial: int | None = None  # A custom plan is one that is no standard recipe.
    custom_speedup: float | None = None
    custom_speedup_interval: FigureRange | None = None
    rounds: int | None = None
    trial: int | None = None
    # These are from the winner's trial.
    breakdown_s: dict[str, dict[str, float]] | None = None
    energy_per_token_j: float | None = None
    throttled: list[str] | None = None


class Predicted(Record):
    step_time_s: float
    peak_memory_bytes: int
    # These are from `autotune plan` and `predict`.
    tokens_per_s: float | None = None
    mfu: float | None = None
    days: float | None = None
    hardware: str | None = None
    memory_limit_bytes: int | None = None
    peak_memory_bytes_by_rank: list[int] | None = None
    offloaded_bytes: int | None = None  # It is the most that a rank keeps in host memory.
    step_time_range_s: FigureRange | None = None  # These three come from checks against measurements.
    days_range: FigureRange | None = None
    peak_memory_range_bytes: FigureRange | None = None
    step_time_at_most_s: float | None = None  # If the collectives have far more ranks than were measured.


class Verified(Record):
    largest_error: float
    layers: int


class TunedOn(Record):
    model: str
    model_fingerprint: str
    hardware: str
    hardware_fingerprint: str
    precision: str
    memory_limit_bytes: int  # It is the largest, if the ranks have limits of their own.
    memory_limit_bytes_by_rank: list[int] | None = None


class Outlook(Record):
    """One plan's measured costs of a save and of a lost rank, and what is predicted from them."""

    trial: int
    survives: bool  # Whether it has a replica of all its state.
    step_time_s: float
    checkpoint_stall_s: float
    checkpoint_write_s: float
    recovery_s: float
    checkpoint_interval_s: Positive
    expected_tokens_per_s: float


class Goodput(Record):
    mtbf_s: float
    chosen: Outlook
    passed_over: Outlook | None = None


class Plan(Record):
    version: Literal[1] = 1
    model: str | None = None
    world_size: Annotated[int, Field(ge=1, le=MAX_WORLD_SIZE)]
    seq_len: Annotated[int, Field(ge=2)] | None = None
    global_batch: Count | None = None
    batch_tokens: Annotated[int, Field(ge=2, le=MAX_STEP_TOKENS)] | None = None  # With it, seq_len bounds a document.
    lora: Lora | None = None
    quantize: Quantize | None = None  # Under LoRA, the frozen matrices are held in this format.
    micro_batches: Count = 1
    zero: ZeroStage | None = None  # For the blocks whose entries do not say.
    offload: list[Offload] | None = None  # For those blocks too.
    compile: bool | None = None  # Whether element-wise work is fused. By default it is on a GPU.
    copies: Annotated[int, Field(ge=1, le=2)] = 1  # With 2, all state has a replica on another rank.
    placement: Literal["documents", "rows"] | None = None
    shares: ByRank | None = None  # Each rank's share of the tokens.
    widths: ByRank | None = None  # Each rank's share of its groups' heads, channels, experts and rows.
    state_shares: ByRank | None = None  # Each rank's share of the state that ZeRO or offloading shards.
    stages: list[Stage] | None = None
    schedule: ScheduleName | None = None
    default: BlockPlan = BlockPlan(tp=1)
    blocks: dict[str, BlockPlan] = Field(default_factory=dict)
    measured: Measured | None = None
    predicted: Predicted | None = None
    verified: Verified | None = None
    tuned_on: TunedOn | None = None
    goodput: Goodput | None = None
    fallbacks: Annotated[list["Plan"], Field(max_length=MAX_FALLBACKS)] | None = None  # For lost ranks and slow links.
    alternatives: Annotated[list["Plan"], Field(max_length=MAX_FALLBACKS)] | None = None  # Predicted to come next.
    _origin: str = PrivateAttr("plan")
    _hosts: tuple[int, ...] | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.batch_tokens and self.global_batch:
            raise ValueError("has both batch_tokens and global_batch, which are two ways to size a step. Keep one.")
        if self.batch_tokens and self.placement == "rows":
            raise ValueError('has the placement "rows", but a step of batch_tokens has no rows. Remove one of the two.')
        if self.global_batch is not None and self.micro_batches > self.global_batch:
            raise ValueError(f"micro_batches is {self.micro_batches}, more than global_batch ({self.global_batch}).")
        if (tokens := (self.seq_len or 1) * (self.global_batch or 1)) > MAX_STEP_TOKENS:
            raise ValueError(f"seq_len × global_batch is {tokens:,} tokens a step. The limit is {MAX_STEP_TOKENS:,}.")
        for key in BY_RANK:
            if (given := getattr(self, key)) is not None and len(given) != self.world_size:
                raise ValueError(f"has {len(given)} {key} for {self.world_size} ranks. Give one for each rank.")
        lists = ("fallbacks", "alternatives")
        for name, index, other in ((n, i, plan) for n in lists for i, plan in enumerate(getattr(self, n) or ())):
            for key in ("model", "seq_len", "global_batch", "batch_tokens", "lora", "quantize", *lists):
                if getattr(other, key) not in (None, None if key in lists else getattr(self, key)):
                    raise ValueError(f"{name}.{index} has its own {key}, but must train the same job. Remove that.")
        self._check_stages()
        distinct = {id(block): (name, block) for name, block in [*self.blocks.items()][::-1]}
        for name, block in [("default", self.default), *reversed(distinct.values())]:
            if self.stages is None and (fault := block.fault(range(self.world_size), f"world_size {self.world_size}")):
                raise ValueError(f"{name} {fault}")
        return self

    def _check_stages(self) -> None:
        listed = [tuple(stage.ranks) for stage in self.stages or ()]
        if self.stages is not None and list(chain(*dict.fromkeys(listed))) != list(range(self.world_size)):
            raise ValueError(
                f"stages must list the ranks 0 to {self.world_size - 1} once each and in order. To interleave, a later "
                "stage may repeat all the ranks of an earlier one."
            )
        if not all(stage.layers for stage in (self.stages or [])[1:-1]):
            raise ValueError("has a stage with 0 layers. Only the first and the last may have none.")
        if self.schedule == "1f1b" and len(set(listed)) < len(listed):
            raise ValueError('has the same ranks in several stages, which "1f1b" cannot run. Use "interleaved".')
        if self.schedule not in (None, "1f1b") and len(set(listed)) < 2:
            raise ValueError(f'has the schedule "{self.schedule}", but no pipeline. Give it stages on different ranks.')
        if self.schedule == "interleaved" and len(set(listed)) == len(listed):
            raise ValueError('is "interleaved", but no stage repeats the ranks of an earlier one.')

    @property
    def origin(self) -> str:
        """This is how messages name the plan, usually by its file."""
        return self._origin

    def set_origin(self, origin: str) -> None:
        self._origin = origin

    @property
    def hosts(self) -> tuple[int, ...] | None:
        """This has each rank's host, once placed() has said where the plan runs."""
        return self._hosts

    def options_of(self, entry: BlockPlan) -> BlockOptions:
        """What an entry leaves out comes from the plan's key of that name, if there is one."""
        given = (source.__dict__.items() for source in (self, entry))
        found = {k: v for k, v in chain(*given) if k in BlockOptions._fields and v is not None}
        found["offload"] = tuple(kind for kind in get_args(Offload) if kind in found.get("offload", ()))
        return BlockOptions(**found, split=entry.split)

    @property
    def size(self) -> StepSize | None:
        """This is None if the plan leaves any of it open."""
        sized = self.global_batch or self.batch_tokens
        return StepSize(self.global_batch, self.seq_len, self.batch_tokens) if sized and self.seq_len else None

    @property
    def step_options(self) -> StepOptions:
        return StepOptions(*(getattr(self, name) for name in StepOptions._fields))

    def completed(self, **given: int | None) -> "Plan":
        """Fills in what the plan leaves to its caller. A value that contradicts the plan is refused."""
        fields = self.model_dump(exclude_none=True)
        for key, other in permutations(("global_batch", "batch_tokens")):
            if given.get(key) and other in fields:
                raise InputError(
                    f"{self._origin}: sizes its step by {other}, but {key} was asked for. Leave that out, or tune a "
                    "plan for it."
                )
        for key, value in given.items():
            if value is not None and fields.setdefault(key, value) != value:
                raise InputError(
                    f"{self._origin}: has {key} {fields[key]}, but {value} was asked for. Tune a plan for {value}."
                )
        plan = parse_record(Plan, fields, self._origin)
        plan._origin = self._origin
        return plan

    def placed(self, hosts: Sequence[int] | None, **changes: Any) -> "Plan":
        plan = self.model_copy(update=changes)
        plan._hosts = None if hosts is None else tuple(hosts)
        return plan

    def __eq__(self, other: object) -> bool:
        """The origin and the hosts do not count, but the order of the blocks does."""
        return isinstance(other, Plan) and vars(self) == vars(other) and list(self.blocks) == list(other.blocks)


def load_plan(path: str | os.PathLike[str]) -> Plan:
    """Reads a plan file. Raises InputError, naming the cause, if it is not a valid plan."""
    plan = parse_record(Plan, read_json(Path(path)), path)
    plan.set_origin(str(path))
    return plan
