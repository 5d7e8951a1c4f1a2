"""How the tensor-parallel peers cut a decoder layer, with DTensor."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, parallelize_module


class _CutExperts(nn.Module):
    """Each rank has a slice of every expert's width. DTensor has no style for experts, so this is by hand."""

    def __init__(self, experts: Any, mesh: DeviceMesh) -> None:
        super().__init__()
        by_rank = experts.gate_up_proj.unflatten(1, (2, mesh.size(), -1)).transpose(1, 2).flatten(1, 3)
        for name, weight, dim in (("gate_up_proj", by_rank, 1), ("down_proj", experts.down_proj, 2)):
            setattr(
                experts, name, nn.Parameter(distribute_tensor(weight.detach(), mesh, [Shard(dim)], src_data_rank=None))
            )
        self.experts, self.mesh = experts, mesh

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        hidden, weights = (
            DTensor.from_local(whole, self.mesh).to_local(grad_placements=[Partial()]) for whole in (hidden, weights)
        )
        local = {name: param.to_local() for name, param in self.experts.named_parameters()}
        part = torch.func.functional_call(self.experts, local, (hidden, chosen, weights))
        return DTensor.from_local(part, self.mesh, [Partial()]).full_tensor()


def _dense_mlp(layer: Any) -> nn.Module | None:
    return getattr(layer.mlp, "shared_expert", None) if hasattr(layer.mlp, "experts") else layer.mlp


def sum_inputs_once(layer: Any, mesh: DeviceMesh) -> None:
    """One sum of each cut block's input gradient, where each of its projections would make its own."""
    by_name = {"hidden_states": Replicate()}
    mixer = PrepareModuleInput(input_kwarg_layouts=by_name, desired_input_kwarg_layouts=by_name)
    for block, style in (
        (getattr(layer, "self_attn", None) or layer.linear_attn, mixer),
        (_dense_mlp(layer), PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate())),
    ):
        if block and any(isinstance(param, DTensor) for param in block.parameters()):
            parallelize_module(block, mesh, style)


def shard_layer(layer: Any, mesh: DeviceMesh, kv_heads: int) -> None:
    """DTensor cannot cut heads that do not divide, so such an attention stays whole, as a DeltaNet does."""

    def cut(block: nn.Module, columns: list[str], rows: str) -> None:
        styles = {f"{name}_proj": ColwiseParallel() for name in columns} | {f"{rows}_proj": RowwiseParallel()}
        parallelize_module(block, mesh, styles, src_data_rank=None)

    if hasattr(layer.mlp, "experts"):
        layer.mlp.experts = _CutExperts(layer.mlp.experts, mesh)
    if mlp := _dense_mlp(layer):
        cut(mlp, ["gate", "up"], "down")
    if hasattr(layer, "self_attn") and kv_heads % mesh.size() == 0:
        cut(layer.self_attn, ["q", "k", "v"], "o")
        for name, param in layer.self_attn.named_parameters():
            if name in ("q_norm.weight", "k_norm.weight"):  # Each sees only this rank's heads.
                param.register_hook(lambda grad: DTensor.from_local(grad, mesh, [Partial()]).full_tensor())
    sum_inputs_once(layer, mesh)
