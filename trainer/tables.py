"""These tables say where a model's blocks are, and how they are sharded. See docs/reference/families.md.

The defaults describe Llama. A table is plain data, so it travels to the workers with the model's shape. A path that
ends in "?" may be absent from a layer.
"""

from dataclasses import dataclass, fields
from typing import ClassVar, Literal


class _Table:
    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            if isinstance(field.default, tuple):  # Users may give a list, or one name without its comma.
                value = getattr(self, field.name)
                object.__setattr__(self, field.name, (value,) if isinstance(value, str) else tuple(value))


@dataclass(frozen=True, kw_only=True)
class Attention(_Table):
    """Describes an attention block. `module` and `norms` are paths from the layer, and the others start at `module`."""

    mixes: ClassVar[bool] = True

    module: str = "self_attn"
    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # Their outputs and biases are sharded.
    output: str = "o_proj"  # Its input is sharded. Its bias is added after the sum.
    norms: tuple[str, ...] = ("input_layernorm",)  # Modules around the block, which see only a rank's own tokens.
    shared: tuple[str, ...] = ()  # Modules inside it that every rank holds whole, such as a norm of each head.
    dropout: str | None = None  # The module or the rate of a dropout on its output, which is moved after the sum.
    fused: Literal["stacked", "by_head"] | None = None  # One input holds all q, all k, all v; or each head's q, k, v.
    spanning_norms: tuple[str, ...] = ()  # RMS norms over all heads at once.
    per_head: tuple[str, ...] = ()  # Parameters with a value for each head, such as sinks.
    head_size: str = "head_dim"
    # Attributes from which its forward reads a size. Each is set to the shard's.
    heads: str | None = None
    kv_heads: str | None = None
    width: str | None = None
    returns: int = 2  # The length of the tuple that starts with its output, or 0 for the output alone.


@dataclass(frozen=True, kw_only=True)
class Recurrent(_Table):
    """Describes a mixer with a state for each head, such as Gated DeltaNet or Mamba-2. The defaults are Qwen3.5's."""

    mixes: ClassVar[bool] = True
    dropout: ClassVar[None] = None

    module: str = "linear_attn"
    inputs: tuple[str, ...] = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    output: str = "out_proj"
    norms: tuple[str, ...] = ("input_layernorm",)
    shared: tuple[str, ...] = ("norm",)
    per_head: tuple[str, ...] = ("conv1d.weight", "dt_bias", "A_log")
    units: str = "num_k_heads"  # The attribute with the number of groups of heads that need no other.
    sizes: tuple[str, ...] = ("num_v_heads", "key_dim", "value_dim", "conv_dim")  # Others that shrink with a shard.
    # Modules whose width is stacked, each with the widths of its sections: attributes, or products of them.
    sections: tuple[str, ...] = ("in_proj_qkv key_dim key_dim value_dim", "conv1d key_dim key_dim value_dim")
    state_size: str = "head_k_dim"  # The attribute with the size of a channel's state, for the cost model.
    returns: int = 0


@dataclass(frozen=True, kw_only=True)
class Mlp(_Table):
    mixes: ClassVar[bool] = False

    module: str = "mlp"
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    output: str = "down_proj"
    norms: tuple[str, ...] = ("post_attention_layernorm",)
    shared: tuple[str, ...] = ()
    dropout: str | None = None
    fused: Literal["stacked", "interleaved"] | None = None  # One input holds the gate and the up projection.
    returns: int = 0


@dataclass(frozen=True, kw_only=True)
class Experts(Mlp):
    """Describes a mixture of experts. Every rank of a group holds the router, and its channels of every expert."""

    inputs: tuple[str, ...] = ("experts.gate_up_proj",)
    output: str = "experts.down_proj"
    fused: Literal["stacked", "interleaved"] | None = "stacked"
    router: str = "gate"
    jitter: str | None = None  # The attribute with the size of the noise on its input.
    stored_as: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # One expert's matrices, in weight files.
    shared_expert: str | None = None  # An MLP that every token takes. Its channels are sharded in proportion.
    once: tuple[str, ...] = ()  # Other biases that add to the output, and so count on one rank of a group.
    balanced: bool = True  # Whether output_router_logits adds an auxiliary loss.


@dataclass(frozen=True, kw_only=True)
class Uncut(_Table):
    """Describes a block that is not sharded. With no `module`, the block is the layer itself."""

    dropout: ClassVar[None] = None

    module: str = ""
    norms: tuple[str, ...] = ()
    mixes: bool = True
    returns: int = 0


BlockTable = Attention | Recurrent | Mlp | Uncut


@dataclass(frozen=True, kw_only=True)
class Traits(_Table):
    """Records what tracing a shrunken copy showed of a model with no table. Names have * for each number."""

    whole: bool = False  # Its layers stay whole, and the model's own forward runs on whole sequences.
    own_ends: bool = False  # So do its embedding and its head.
    uncut: tuple[Uncut, ...] = ()  # The blocks that stay whole in an inferred table.
    layer_returns: int = 0
    after: tuple[str, ...] = ()  # The parameters that are first used after the last layer.
    unused: tuple[str, ...] = ()  # Those that get no gradient.
    uncalled: tuple[str, ...] = ()  # Linear modules whose weights are read directly, so an adapter would do nothing.
    packs: bool = True  # Whether position_ids keep packed documents apart.
    pipelines: bool = True  # Whether a layer needs nothing from earlier ones but their output.
    chunks: bool = True  # Whether a block's module may run on one chunk at a time.
    shifts_labels: bool = True  # Some decoders expect labels that have been shifted.


@dataclass(frozen=True, kw_only=True)
class Family(_Table):
    attn: Attention | None = Attention()
    mlp: Mlp | None = Mlp()
    experts: Experts | None = None  # Takes the place of `mlp` in the layers that have a router.
    recurrent: Recurrent | None = None  # With it, a layer has only the blocks whose projections it has.
    layers: str = "model.layers"
    final_norm: str | None = "model.norm"
    positions: str | None = None  # A learned position embedding.
    layer_embedding: str | None = None  # A second embedding, of which each layer gets a part.
    before: tuple[str, ...] = ()  # Other modules before the first layer.
    logit_divisor: str | None = None  # The config field by which logits are divided,
    logit_factor: str | None = None  # or multiplied.
    logit_cap: str | None = None  # The config field with the logits' soft cap.
    stored_as: tuple[tuple[str, str], ...] = ()  # Parts of parameter names, each with its spelling in weight files.
    text_types: tuple[str, ...] = ()  # For a multimodal model, the text models that the table is for.
    found: Traits | None = None
