"""What `Trainer` refuses."""

import torch
import torch.distributed as dist

from trainer.errors import InputError
from trainer.layout.shards import Layout
from trainer.models.weights import derive_seed
from trainer.parallel.fusion import check_compiler
from trainer.parallel.world import DTYPES
from trainer.plan import Plan

# Their update of an element depends on the rest of its tensor, which a shard lacks.
NOT_ELEMENTWISE = ("muon", "adafactor", "lbfgs", "shampoo", "soap", "lamb", "lars", "novograd", "galore")


def check_arguments(plan: object, max_grad_norm: float | None, precision: str | None) -> None:
    if not isinstance(plan, Plan):
        raise InputError(f"plan is a {type(plan).__name__}. Pass what load_plan(path) returns.")
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise InputError(f"max_grad_norm is {max_grad_norm}. Use a positive number, or None for no clipping.")
    if precision is not None and precision not in DTYPES:
        raise InputError(f"precision is {precision!r}. Use 'fp32' or 'bf16'.")


def check_world(plan: Plan, layout: Layout, seed: int, device: torch.device) -> None:
    if plan.world_size != dist.get_world_size():
        raise InputError(
            f"{plan._origin}: is for {plan.world_size} ranks, but this world has {dist.get_world_size()}. "
            f"Launch {plan.world_size}, or tune a plan for {dist.get_world_size()}."
        )
    if plan.compile:
        check_compiler(device.type, 'remove "compile" from the plan')
    recomputed = sorted(layout.recomputed), sorted(layout.light)
    settings = recomputed, layout.micro_batches, layout.zero, layout.compiled, layout.shares
    mine = derive_seed(layout.shape, layout.groups, settings, seed)
    extremes = torch.tensor([mine, -mine], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if extremes.sum().item():
        raise InputError("The ranks were given different plans, models or seeds. Give every rank the same.")


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer(params) returned a {type(optimizer).__name__}, not a torch optimizer.")
    if any(word in kind.__name__.lower() for kind in type(optimizer).__mro__ for word in NOT_ELEMENTWISE):
        raise InputError(
            f"{type(optimizer).__name__} does not update each element on its own, so its result would depend on the "
            "plan. Use an element-wise optimizer such as AdamW or SGD."
        )
