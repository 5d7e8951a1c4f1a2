"""A model as the layout sees it: a chain of blocks, each made of units that can go to different ranks."""

import hashlib
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from trainer.errors import InputError
from trainer.families import is_built_in
from trainer.layout.state import FP32, ElementBytes
from trainer.plan import SplitName
from trainer.tables import BlockTable, Family, Recurrent

Kind = Literal["embed", "attn", "mlp", "head"]
UNIT_NAMES: dict[Kind, str] = {
    "embed": "vocabulary rows",
    "attn": "heads",
    "mlp": "channels",
    "head": "vocabulary rows",
}


@dataclass(frozen=True)
class Segment:
    """A stretch of a parameter's sharded dimension has `slots` slices of `size` indices, spread over the units.

    A query matrix has a slot for each head. A key matrix has one for each KV head, which several heads share. With one
    slot, every rank holds it all. With more slots than units, each slot has one holder.
    """

    slots: int
    size: int

    def slots_of(self, units: range, total_units: int) -> range:
        rounding = total_units - 1 if self.slots < total_units else 0
        return range(units.start * self.slots // total_units, (units.stop * self.slots + rounding) // total_units)


class Quantized(NamedTuple):
    """A matrix in 4 bits is a record for each block of its inputs, which has their codes and then their scale."""

    format: str  # It is bitsandbytes' nf4 or fp4, or mxfp4.
    axis: int  # The dimension of the inputs.

    @property
    def block(self) -> int:
        return 32 if self.format == "mxfp4" else 64

    @property
    def record_bytes(self) -> int:
        return self.block // 2 + (1 if self.format == "mxfp4" else FP32)

    def fits(self, param: "Param") -> bool:
        """A shard's inputs must be one span, so that it can be cut from the blocks that cover it."""
        in_one = param.dim != self.axis or len(param.segments) == 1
        return self.axis >= 0 and in_one and not param.shape[self.axis] % self.block

    def covering(self, span: range, dim: int) -> range:
        """Returns the records that a span of values needs."""
        return range(span.start // self.block, -(-span.stop // self.block)) if dim == self.axis else span


@dataclass(frozen=True)
class Param:
    name: str
    shape: tuple[int, ...]
    dim: int = 0
    segments: tuple[Segment, ...] = ()  # None: every rank holds the whole parameter.
    trainable: bool = True
    lora_scale: float | None = None  # For an adapter's A and B: the factor on their product.
    buffer: bool = False  # Stored with the weights and never trained, such as a routing bias.
    token_ids: tuple[int, ...] = ()  # For rows that train in the place of a frozen embedding's or head's.
    quantized: Quantized | None = None
    unpacked: "Param | None" = None  # A packed parameter holds the bytes of this one.

    @cached_property
    def packed(self) -> "Param":
        """This is the tensor that ranks hold, send and store. It is the parameter itself, unless that is quantized."""
        if not (form := self.quantized):
            return self
        blocks = (size // form.block if dim == form.axis else size for dim, size in enumerate(self.shape))
        return replace(self, shape=(*blocks, form.record_bytes), quantized=None, unpacked=self)

    @property
    def whole(self) -> range:
        return range(self.shape[self.dim])

    @cached_property
    def is_matrix(self) -> bool:
        """A matrix is one of a block's large weights, which compute takes in its own precision."""
        depthwise = len(self.shape) == 3 and self.shape[1] == 1 and self.dim == 0 and not self.unpacked
        return bool(self.segments) and len(self.shape) > 1 and not (self.is_adapter or depthwise)

    @property
    def is_adapter(self) -> bool:
        return self.lora_scale is not None or bool(self.token_ids)

    def spans(self, units: range, total_units: int) -> tuple[range, ...]:
        """Returns the indices along `dim` that these units need. A shard stores its spans end to end."""
        if self.unpacked and (form := self.unpacked.quantized):
            return tuple(form.covering(span, self.dim) for span in self.unpacked.spans(units, total_units))
        if not self.segments or len(units) == total_units:
            return (self.whole,)
        spans, offset = [], 0
        for segment in self.segments:
            slots = segment.slots_of(units, total_units)
            spans.append(range(offset + slots.start * segment.size, offset + slots.stop * segment.size))
            offset += segment.slots * segment.size
        return tuple(spans)

    def shape_of(self, *spans: range) -> tuple[int, ...]:
        return (*self.shape[: self.dim], sum(map(len, spans)), *self.shape[self.dim + 1 :])

    def elements(self, *spans: range) -> int:
        return math.prod(self.shape_of(*spans))


class Kernel(NamedTuple):
    """What an attention's kernel takes, besides a query for each head."""

    kv_heads: int
    key_size: int  # A query's too.
    value_size: int  # A head's output's too.


@dataclass(frozen=True)
class Block:
    """One link of the chain. A tied vocabulary matrix is listed under `embed` alone."""

    name: str
    kind: Kind
    units: int
    params: tuple[Param, ...]
    layer: int | None = None
    variant: str = ""  # What sets its cost apart, other than shapes: a sliding window, say.
    spanning_norms: int = 0  # Norms over all its units. Each costs its group a sum in the forward and in the backward.
    table: BlockTable | None = None  # Of a layer's block, with only the paths that this layer has.
    projected: bool = False  # Whether the trainer can run its first and last matmuls, beside the exchanges.
    keeps_matmuls: bool = True  # If it may overwrite their results, light recomputation has to be full.
    chunkable: bool = True  # Not if the proof has ruled that out.
    more_in: int = 0  # What travels with each token besides the hidden vector: to the block,
    more_out: int = 0  # and from it.
    top_k: int = 0  # With experts, how many a token takes.
    state_size: int = 0  # Of each channel of a recurrent mixer.
    experts: int = 0  # Their number, if the trainer can run them itself, and so share them out whole.
    kernel: Kernel | None = None  # Of an attention that mixes its tokens nowhere else.
    window: int | None = None  # The most keys that a query sees, for predictions.
    by_document: bool = False  # Whether it is a recurrence that the trainer can run on any documents and units.

    @property
    def splits(self) -> tuple[SplitName, ...]:
        """These are the strategies by which a group can shard it."""
        if self.experts:
            return "tp", "ep", "ep_all_to_all"
        return ("tp", "cp") if self.kernel or self.by_document else ("tp",)

    @property
    def deferred_matrices(self) -> list[Param]:
        """The trainer makes these gradients by its own matmuls, which a zero-bubble schedule can put off."""
        own = (p for p in self.matrices if self.projected or (self.experts and self.is_routed(p)))
        return [param for param in own if param.trainable and self.layer is not None]

    def is_routed(self, param: Param) -> bool:
        """Says whether a parameter has a slice for each expert."""
        home = self.params[0].name.rpartition(".")[0]
        if param.is_adapter:
            return bool(self.experts) and param.name.startswith(f"{home}.")
        return bool(self.experts and param.segments) and param.name.rpartition(".")[0] == home

    @property
    def routing_bias(self) -> Param | None:
        """Some families add this to the scores by which a token's experts are chosen, to balance them."""
        return next((p for p in self.params if self.experts and p.name.endswith(".e_score_correction_bias")), None)

    @property
    def expert_width(self) -> int:
        """This is the width of an expert's input and output. For latent experts it is not the hidden size."""
        return self.params[0].shape[3 - self.params[0].dim]

    @property
    def signature(self) -> tuple[object, ...]:
        shapes = tuple(param.packed.shape for param in self.params)
        return self.kind, self.units, self.variant, self.more_in, self.more_out, shapes

    @property
    def mixes_sequence(self) -> bool:
        """A mixer needs whole sequences. Any other block works on each token alone."""
        return self.kind == "attn"

    @cached_property
    def matrices(self) -> list[Param]:
        """In a layer's block, the output projection comes first."""
        return [param for param in self.params if param.is_matrix]

    def share_used(self, matrix: Param) -> float:
        """Returns the fraction of a matrix that one token uses."""
        return min(self.top_k / matrix.shape[0], 1) if self.top_k and len(matrix.shape) == 3 else 1


@dataclass(frozen=True)
class ModelShape:
    family: str
    hidden: int
    tied: bool
    blocks: tuple[Block, ...]
    table: Family
    logit_scale: float = 1.0
    logit_cap: float | None = None
    max_positions: int | None = None  # With learned positions, the longest sequence.
    balanced_experts: int = 0  # The number of experts, if the router's auxiliary loss is on.
    unpadded: int | None = None  # The logits that a model's own head keeps, if it drops some.
    encoders: tuple[Param, ...] = ()  # The tensors of a multimodal model that text does not reach.

    @property
    def vocabulary(self) -> int:
        return self.unpadded or self.blocks[0].params[0].shape[0]

    @cached_property
    def recurrent(self) -> bool:
        return any(isinstance(block.table, Recurrent) for block in self.blocks)

    @cached_property
    def packs(self) -> bool:
        """This says whether packed documents can be kept apart."""
        return self.table.found.packs if self.table.found else self.built_in or not self.recurrent

    @cached_property
    def pipelines(self) -> bool:
        """A model can run as a pipeline if a layer needs nothing from earlier ones but their output."""
        carries = self.blocks[0].more_out or any(block.more_in for block in self.blocks)
        return self.table.found.pipelines if self.table.found else not carries

    @property
    def tier_words(self) -> str:
        found, limits = self.table.found, []
        if not found:
            tier = f"has a {'built-in' if self.built_in else 'registered'} table"
        elif found.whole:
            ends = ", and it runs its own head, with the full logits" if found.own_ends else ""
            tier = f"has no table, so its layers stay whole{ends}. That passed the proof on a shrunken copy"
            limits.append("tensor parallelism" + ("" if found.own_ends else " in the layers"))
        else:
            tier = "has an inferred table, which passed the proof on a shrunken copy"
            limits += [f"tensor parallelism in {block.module}" for block in found.uncut]
        limits += ["pipelines"] * (not self.pipelines) + ["packing"] * (not self.packs)
        limits += ["chunks in the layers"] * bool(found and not found.chunks)
        return f"The model {tier}." + (f" Ruled out: {', '.join(limits)}." if limits else "")

    def with_layers(self, layers: Collection[int | None]) -> "ModelShape":
        """Where a layer may need more of earlier ones than their output, those stay too."""
        last = max(layer or 0 for layer in layers)
        kept = {None, *(layers if self.pipelines else range(last + 1))}
        return replace(self, blocks=tuple(block for block in self.blocks if block.layer in kept))

    @property
    def built_in(self) -> bool:
        return is_built_in(self.family, self.table)

    @property
    def routed(self) -> bool:
        return any(block.top_k for block in self.blocks)

    @cached_property
    def layer_blocks(self) -> tuple[Block, ...]:
        """These are all blocks but the embedding and the head."""
        return tuple(block for block in self.blocks if block.layer is not None)

    @cached_property
    def layers(self) -> tuple[tuple[Block, ...], ...]:
        """This has each layer's blocks, in the order in which they run."""
        return tuple(tuple(blocks) for _, blocks in groupby(self.layer_blocks, attrgetter("layer")))

    @property
    def heads(self) -> int:
        """This counts the heads of the first mixer."""
        return next(block.units for block in self.blocks if block.mixes_sequence)

    def require_length(self, positions: int, origin: str) -> None:
        if self.max_positions and positions > self.max_positions:
            raise InputError(
                f"{origin}: has sequences of {positions} tokens, but this model has learned only {self.max_positions} "
                "positions. Use shorter sequences."
            )

    @cached_property
    def elements(self) -> int:
        return sum(math.prod(param.shape) for block in self.blocks for param in block.params if not param.buffer)

    @cached_property
    def trained_elements(self) -> int:
        return sum(param.elements(param.whole) for block in self.blocks for param in block.params if param.trainable)

    @property
    def least_state_bytes(self) -> int:
        """This bounds the sum over all ranks from below, under any plan and in any precision."""
        frozen = self.elements - self.trained_elements - sum(math.prod(param.shape) for param in self.quantized)
        packed = sum(math.prod(param.packed.shape) for param in self.quantized)
        return ElementBytes().owned * self.trained_elements + ElementBytes.frozen(2).owned * frozen + packed

    @cached_property
    def quantized(self) -> tuple[Param, ...]:
        return tuple(param for block in self.blocks for param in block.params if param.quantized)

    @property
    def quantized_as(self) -> str | None:
        return " and ".join(sorted({param.quantized.format for param in self.quantized if param.quantized})) or None

    @cached_property
    def adapters(self) -> tuple[Param, ...]:
        return tuple(param for block in self.blocks for param in block.params if param.is_adapter)

    def element_bytes(self, param: Param, weight_bytes: int) -> ElementBytes:
        """The frozen matrices under adapters have no master in fp32, and are kept only in the compute's precision."""
        weight = 1 if param.unpacked else weight_bytes if param.is_matrix else FP32
        return ElementBytes(weight) if param.trainable else ElementBytes.frozen(weight, has_master=not self.adapters)

    @cached_property
    def classes(self) -> dict[str, tuple[Block, ...]]:
        """This groups identical blocks, which cost the same, under the name of the first of them."""
        alike: dict[object, list[Block]] = {}
        for block in self.blocks:
            alike.setdefault(block.signature, []).append(block)
        return {blocks[0].name: tuple(blocks) for blocks in alike.values()}

    @cached_property
    def class_of(self) -> dict[str, str]:
        return {block.name: name for name, blocks in self.classes.items() for block in blocks}

    @property
    def fingerprint(self) -> str:
        """It is equal for models that differ only in weights and adapters. It is stored, so it must not change."""
        shapes = [(b.kind, b.units, sorted(p.shape for p in b.params if not p.is_adapter)) for b in self.blocks]
        flat = sorted(shape for _, _, own in shapes for shape in own)  # It is the same in every tier.
        known = self.family, self.tied, flat if self.table.found else shapes
        return hashlib.sha256(repr(known).encode()).hexdigest()[:16]

    @property
    def summary(self) -> str:
        lora = f", of which LoRA trains {self.trained_elements:,}" if self.adapters else ""
        size = f"{self.elements:,} parameters{lora}" + (
            f", on matrices in {self.quantized_as}" if self.quantized else ""
        )
        if encoders := sum(math.prod(param.shape) for param in self.encoders if not param.buffer):
            size += f", and {encoders:,} in encoders that stay as they are"
        return f"{self.family}, {len(self.layers)} layers, hidden {self.hidden}, {size}"
