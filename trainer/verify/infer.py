"""Guesses a table from a model's modules, and the order in which they ran. Only the proof says whether it is right."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from trainer.families import LATENT
from trainer.models.parts import part_at
from trainer.tables import Attention, BlockTable, Experts, Family, Mlp, Recurrent, Traits, Uncut
from trainer.verify.trace import Trace

MIXERS = re.compile(r"attn|attention|mixer|mamba|conv|temporal|ssm")
LINEAR = nn.Linear, Conv1D


def candidates(trace: Trace) -> Iterator[Family]:
    """Yields the tables that may fit, best first."""
    found, head = trace.traits(), trace.head()
    bare = Family(attn=None, mlp=None, layers=trace.path, final_norm=None)
    if head is not None:
        known: Any = head
        # What one layer left for another would be sharded for the first one's groups, and a plan may give each its own.
        carries = len(trace.layers) > 1 and not found.pipelines
        if not carries and (inferred := _inferred(trace, replace(bare, **known), found)):
            yield inferred
            if inferred.attn and inferred.attn.fused == "stacked":
                yield replace(inferred, attn=replace(inferred.attn, fused="by_head"))
        yield replace(bare, **known, found=replace(found, whole=True))
    yield replace(bare, found=replace(found, whole=True, own_ends=True, pipelines=False))


def _inferred(trace: Trace, bare: Family, found: Traits) -> Family | None:
    """Each layer must be at most a mixer and then a token-wise block, with no matrix beside them."""
    tables: dict[Any, Any] = {}
    for layer in trace.layers:
        children = {name: own for name, own in layer.named_children() if any(p.ndim > 1 for p in own.parameters())}
        if not children or any(isinstance(each, LINEAR) or each not in trace.results for each in children.values()):
            return None
        names = sorted(children, key=lambda name: trace.calls.index(children[name]))
        own = [_table(trace, name, children[name]) for name in names]
        if [table.mixes for table in own] not in ([True], [False], [True, False]):
            return None
        norms = tuple(f"{name}?" for name, child in layer.named_children() if type(child).__name__.endswith("Norm"))
        for table in (replace(own[0], norms=norms), *own[1:]):
            tables.setdefault(table.module if isinstance(table, Uncut) else type(table), table)
    uncut = tuple(table for table in tables.values() if isinstance(table, Uncut))
    if len(uncut) == len(tables):
        return None
    kinds = {"attn": Attention, "recurrent": Recurrent, "mlp": Mlp, "experts": Experts}
    chosen: Any = {field: tables.get(kind) for field, kind in kinds.items()}
    return replace(bare, **chosen, found=replace(found, uncut=uncut))


def _table(trace: Trace, name: str, module: Any) -> BlockTable:
    linear = [path for path, child in module.named_children() if isinstance(child, LINEAR) and child in trace.results]
    linear.sort(key=lambda path: trace.calls.index(getattr(module, path)))
    if mixes := bool(MIXERS.search(name)):
        table: Any = _delta_net(module) or _attention(trace, module, linear)
    else:
        table = None if list(module.parameters(recurse=False)) else _experts(module) or _mlp(trace, module, linear)
    return replace(table or Uncut(mixes=mixes), module=name, norms=(), returns=trace.returns(module))


def _others(module: nn.Module, known: list[str]) -> dict[str, nn.Module]:
    return {path: child for path, child in module.named_children() if path not in known and list(child.parameters())}


def _dropout(trace: Trace, module: nn.Module, output: str) -> str | None:
    """Finds a dropout module that runs after the output projection, or a rate that is named for that place."""
    later = set(trace.calls[trace.calls.index(getattr(module, output)) :])
    ran = (path for path, child in module.named_children() if isinstance(child, nn.Dropout) and child in later)
    rates = (path for path in ("residual_dropout", "hidden_dropout") if isinstance(getattr(module, path, None), float))
    return next(ran, next(rates, None))


def _delta_net(module: nn.Module) -> Recurrent | None:
    for table in (Recurrent(), Recurrent(inputs=("in_proj_qkvz", "in_proj_ba"))):
        if all(part_at(module, path) is not None for path in (*table.inputs, *table.per_head, *table.sizes)):
            return table
    return None


def _attention(trace: Trace, module: Any, linear: list[str]) -> Attention | None:
    if hasattr(module, "kv_b_proj"):
        paths = [path.removesuffix("?") for path in (*LATENT.inputs, *LATENT.shared, LATENT.output)]
        return None if _others(module, paths) else replace(LATENT, heads=_attribute(module, "num_heads"))
    size = _attribute(module, "head_dim head_size attention_head_size")
    own = dict(module.named_parameters(recurse=False))
    if not size or not 2 <= len(linear) <= 5 or own.keys() - {"sinks"} or hasattr(module, "conv1d"):
        return None
    others = _others(module, linear)
    leaves = {path: {tuple(p.shape) for p in own.parameters()} for path, own in others.items() if not [*own.children()]}
    shared = [path for path, shapes in leaves.items() if shapes == {(getattr(module, size),)}]
    spanning = [path for path in others if path not in shared and hasattr(others[path], "variance_epsilon")]
    if len(shared) + len(spanning) < len(others):
        return None
    return Attention(
        inputs=tuple(f"{path}?" for path in linear[:-1]),
        output=linear[-1],
        shared=tuple(f"{path}?" for path in shared),
        spanning_norms=tuple(spanning),
        per_head=("sinks?",) if hasattr(module, "sinks") else (),
        dropout=_dropout(trace, module, linear[-1]),
        fused="stacked" if len(linear) == 2 else None,
        head_size=size,
        heads=_attribute(module, "num_heads num_attention_heads n_heads"),
        kv_heads=_attribute(module, "num_key_value_heads num_kv_heads"),
        width=_attribute(module, "split_size embed_dim hidden_size"),
    )


def _attribute(module: nn.Module, names: str) -> str | None:
    return next((name for name in names.split() if isinstance(getattr(module, name, None), int)), None)


def _mlp(trace: Trace, module: Any, linear: list[str]) -> Mlp | None:
    others = _others(module, linear)  # An activation may have a few parameters.
    if len(linear) not in (2, 3) or any(p.numel() > 1 for each in others.values() for p in each.parameters()):
        return None
    first, last = getattr(module, linear[0]).weight, getattr(module, linear[-1]).weight
    return Mlp(
        inputs=tuple(linear[:-1]),
        output=linear[-1],
        shared=tuple(others),
        dropout=_dropout(trace, module, linear[-1]),
        fused="stacked" if first.numel() == 2 * last.numel() else None,
    )


def _experts(module: Any) -> Experts | None:
    """Recognizes only the experts that are in transformers' own form."""
    experts: Any = getattr(module, "experts", None)
    router = next((name for name in ("gate", "router") if hasattr(module, name)), None)
    if not (router and hasattr(experts, "is_concatenated")) or getattr(experts, "has_post_expert_norm", False):
        return None
    children = (name for name, _ in module.named_children())
    shared = next((name for name in children if part_at(module, f"{name}.up_proj.weight") is not None), None)
    if (others := _others(module, ["experts", router, shared or ""]).keys()) - {"shared_expert_gate"}:
        return None
    return Experts(
        inputs=("experts.gate_up_proj" if experts.has_gate else "experts.up_proj",),
        fused=("stacked" if experts.is_concatenated else "interleaved") if experts.has_gate else None,
        router=router,
        jitter="jitter_noise" if hasattr(module, "jitter_noise") else None,
        shared_expert=shared,
        shared=tuple(others),
    )
