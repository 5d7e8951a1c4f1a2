"""Implements LoRA on routed experts, whose matrices are one parameter for each projection.

E counts experts, I inputs, O outputs, and R an adapter's rank.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from trainer.errors import InputError
from trainer.layout.shape import ModelShape
from trainer.models.parts import part_at

SUFFIX = "_lora"  # The adapter of `experts.down_proj` is the module `experts.down_proj_lora`.
FUSED, HALVES, OUTPUT = "gate_up_proj", ("gate_proj", "up_proj"), "down_proj"


class ExpertAdapter(nn.Module):
    """Has an A and a B for each expert. If they are views of peft's, each knows its `original`."""

    def __init__(self, a_ERI: Tensor, b_EOR: Tensor, scale: float, originals: tuple[Tensor, ...] = ()) -> None:
        super().__init__()
        self.lora_A, self.lora_B = (nn.Parameter(each.detach()) for each in (a_ERI, b_EOR))
        for own, original in zip(self.parameters(), originals, strict=False):
            own.requires_grad_(original.requires_grad)
            vars(own)["original"] = original
        self.lora_scale = scale


def adapter_of(experts: Any, name: str) -> ExpertAdapter | None:
    return getattr(experts, name + SUFFIX, None)


def with_adapter(weight: Tensor, a: Tensor, b: Tensor, scale: float, inputs_first: bool) -> Tensor:
    """Returns a matrix, or each expert's, with its adapter merged."""
    left, right = (each.to(weight.dtype) for each in ((a.mT, b.mT) if inputs_first else (b, a)))
    return (weight.addmm if weight.ndim == 2 else weight.baddbmm)(left, right, alpha=scale)


def attach_to_experts(experts: Any, name: str, adapter: ExpertAdapter) -> None:
    """The class stays as it is, since transformers chooses the experts' kernel by it."""
    if not _adapted(experts):
        experts.register_forward_pre_hook(_show_merged)
        experts.register_forward_hook(_drop_merged, always_call=True)
    experts.add_module(name + SUFFIX, adapter)


def _adapted(experts: Any) -> dict[str, ExpertAdapter]:
    return {name.removesuffix(SUFFIX): each for name, each in experts.named_children() if type(each) is ExpertAdapter}


def _show_merged(experts: Any, _: Any) -> None:
    """An attribute of the instance hides a parameter from the stock forward. The trainer's own forward needs none."""
    for name, each in _adapted(experts).items() if "forward" not in vars(experts) else ():
        weight = getattr(experts, name)
        vars(experts)[name] = with_adapter(weight, each.lora_A, each.lora_B, each.lora_scale, experts.is_transposed)


def _drop_merged(experts: Any, *_: Any) -> None:
    for name in _adapted(experts):
        vars(experts).pop(name, None)


MERGING = _show_merged, _drop_merged


def require_no_adapter(experts: Any, block: str) -> None:
    if _adapted(experts):
        raise InputError(f"The experts of {block} have a forward or a kernel of their own, so they cannot have LoRA.")


def routed_matrices(model: Any, shape: ModelShape) -> list[tuple[Any, str]]:
    """Returns each module of experts with the name of each of its matrices, where the trainer runs them itself."""
    paths = (p.name.rpartition(".") for block in shape.blocks for p in block.matrices if block.is_routed(p))
    return [(part_at(model, path), name) for path, _, name in paths if not name.endswith("_bias")]


def expert_targets(names: Collection[str], shape: ModelShape) -> dict[str, str]:
    """Returns the targets that reach matrices with these `names`, each with the usual name for what it means."""
    if not (names and shape.table.experts):
        return {}
    usual = (*HALVES, OUTPUT) if FUSED in names else (HALVES[1], OUTPUT)
    return {name: name for name in (*usual, *names)} | dict(zip(shape.table.experts.stored_as, usual, strict=True))


def rank_factor(name: str, targets: Collection[str]) -> int:
    """Returns 0 if a matrix is no target. As in peft, a fused one has twice the rank if it is named by its halves."""
    halves = [half for half in HALVES if half in targets] if name == FUSED else []
    if len(halves) == 1:
        raise InputError(
            f"The experts' {' and '.join(HALVES)} are one matrix, so LoRA cannot target {halves[0]} alone. Name both."
        )
    return len(halves) or int(name in targets)


def rank_and_targets(shapes: Mapping[str, Sequence[int]]) -> tuple[int, list[str]]:
    """Tells LoRA's settings from the shapes of its adapters. Where their ranks differ, it gives the largest."""
    found = [
        (key.split(".")[-2].removesuffix(SUFFIX), own[-2]) for key, own in shapes.items() if key.endswith(".lora_A")
    ]
    ranks = dict(sorted(found))
    rank = max((own for target, own in ranks.items() if target != FUSED), default=0) or ranks[FUSED]
    return rank, sorted({*ranks} - {FUSED} | {*HALVES} if ranks.get(FUSED) == 2 * rank else ranks)
