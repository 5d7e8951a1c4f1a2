"""The private parts of torch that the trainer uses."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode  # noqa: F401
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten  # noqa: F401

_c10d: Any = torch.distributed.distributed_c10d
_Group: Any = torch.distributed.ProcessGroup
_aten = torch.ops.aten

# These attributes of a module and of an optimizer hold their hooks. The global registries serve all of them.
MODULE_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
STEP_HOOKS = PRE_STEP_HOOKS, _ = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
GLOBAL_MODULE_HOOKS = [getattr(torch.nn.modules.module, f"_global{kind}") for kind in MODULE_HOOKS]
GLOBAL_STEP_HOOKS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
MATMULS_AND_ATTENTION = [
    _aten.mm.default,
    _aten.addmm.default,
    _aten._grouped_mm.default,
    _aten._scaled_dot_product_cudnn_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
]
# Unlike SDPA, these give and take the log-normalisers.
CPU_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu
CPU_ATTENTION_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward
# A group's own methods spare the host torch's wrappers in each call. torch 2.13 renamed these two.
ALL_GATHER = getattr(_Group, "all_gather_single", None) or _Group._allgather_base
REDUCE_SCATTER = getattr(_Group, "reduce_scatter_single", None) or _Group._reduce_scatter_base
StockUnpickler, default_store = _c10d._unpickler, _c10d._get_default_store
is_view, nvml_index = torch.Tensor._is_view, torch.cuda._get_nvml_device_index


def _unless_empty(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensors, *args: operation(tensors, *args) if tensors else []


# Each of these takes a list of tensors in a few launches. All but the last work in place.
copy_each = _unless_empty(torch._foreach_copy_)
add_each = _unless_empty(torch._foreach_add_)
scale_each = _unless_empty(torch._foreach_mul_)
zero_each = _unless_empty(torch._foreach_zero_)
norm_each = _unless_empty(torch._foreach_norm)


def was_written(tensor: torch.Tensor) -> bool:
    """Says whether any operation has changed the tensor in place, even if it has no values."""
    return bool(tensor._version)


def group_timeout(group: Any, device: torch.device) -> timedelta:
    return group._get_backend(device).options._timeout


def set_object_picklers(unpickler: Callable[..., Any], pickler: Callable[..., Any] | None = None) -> None:
    """Replaces the classes by which the collectives of objects read their pickles, and make them."""
    _c10d._unpickler, _c10d._pickler = unpickler, pickler or _c10d._pickler


def mark_rows_dynamic(tensor: torch.Tensor) -> None:
    """Makes the first compiled graph serve any length of this tensor."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def set_recompile_limit(graphs: int) -> None:
    torch._dynamo.config.recompile_limit = graphs


def keep_graphs_in_order() -> None:
    """Otherwise a recomputation may pick a newer graph than its forward did (pytorch issue 166926)."""
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


def never_compile(function: Any) -> None:
    """Unlike torch.compiler.disable, this changes the function itself, and what it calls still compiles."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


def hooks_of(owner: Any) -> list[Any]:
    """Returns the hooks of a module or of a tensor, but for one of activation checkpointing that changes no value."""
    hooks = (hook for kind in MODULE_HOOKS for hook in (getattr(owner, kind, None) or {}).values())
    return [hook for hook in hooks if getattr(hook, "__name__", "") != "make_inputs_require_grads"]


def works_in_place(operation: Any) -> bool:
    return operation._schema.is_mutable


def live_groups() -> dict[Any, str]:
    """Returns each process group with its backend's name. Another thread may be making groups."""
    return {group: backend for group, (backend, _) in list(_c10d._world.pg_map.items())}


def restart_group_names() -> None:
    """Groups are named by a count, which a failed entry into a world leaves raised."""
    _c10d._world.group_count = 0


def abort_world() -> None:
    _c10d._abort_process_group()
