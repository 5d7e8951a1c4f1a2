"""Checks that the hooks and patches inside a block give the same result on a plan's shards as on the whole block.

A trial runs each such block on a few tokens, once whole and once for each shard, and compares the output and the
input's gradient. Its weights are views of a few random numbers, so it holds no more than one block's matrices.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from trainer.blocks.attention.heads import keep_heads, keep_states
from trainer.blocks.projections import is_stock
from trainer.checks.arguments import is_unproved, require_proved
from trainer.comm.world import on_every_rank
from trainer.engine.isolation import is_users, isolated, isolating, rebind_patches
from trainer.errors import InputError, one_line
from trainer.layout.shape import Block, Param
from trainer.layout.shards import Layout
from trainer.layout.splits import SPLITS
from trainer.layout.splits.base import members_of
from trainer.models.lora.experts import MERGING, ExpertAdapter
from trainer.models.lora.projections import ADAPTED, Adapted
from trainer.models.parts import output_of, part_at, text_path
from trainer.models.weights import fork_rng, generator
from trainer.private.hf import set_attention_kernel, set_experts_kernel
from trainer.private.pytorch import GLOBAL_MODULE_HOOKS, MODULE_HOOKS, hooks_of
from trainer.tables import Attention, Experts, Recurrent, Uncut

TOKENS = 8
OURS = (*ADAPTED.values(), ExpertAdapter)
# Of the input and of the output's gradient. A clamp shows only where it has values of about its size.
SCALES = (0.1, 1e-5), (1.0, 1e-3), (12.0, 1.0)
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 3e-2}


def check_own_code(skeleton: Any, layout: Layout, device: torch.device, dtype: torch.dtype) -> None:
    """Refuses a plan under which the user's code would train another model. Every rank raises, if one has such code."""
    on_every_rank(partial(_require_right_shards, skeleton, layout, dist.get_rank(), device, dtype))
    require_proved(skeleton, layout)


def _require_right_shards(skeleton: Any, layout: Layout, rank: int, device: torch.device, dtype: torch.dtype) -> None:
    suspects = {
        block: places
        for block in layout.blocks_of(rank)
        if block.layer is not None and not isinstance(block.table, Uncut)
        if len(layout.group(block, rank)) > 1 and not layout.split(block).local
        if (places := _own_code(skeleton, layout, block))
    }
    for precision in dict.fromkeys((torch.float32, dtype)) if suspects else ():  # Some kernels take only bf16.
        try:
            with fork_rng(device), isolating(*GLOBAL_MODULE_HOOKS), torch.no_grad():
                return _try_blocks(skeleton, layout, rank, suspects, device, precision)
        except InputError:
            raise
        except Exception as error:
            if precision == dtype:
                raise InputError(
                    f"{_has(*next(iter(suspects.items())))} The model could not be tried on a few tokens, so its "
                    f"result may depend on the plan. The cause: {one_line(error)} Give each block that has such code "
                    "tp 1."
                ) from error


def _has(block: Block, places: list[str]) -> str:
    return f"{block.name} has a hook or code of its own on {', '.join(places)}."


def _parts(model: Any, layout: Layout, block: Block) -> dict[str, Any]:
    """Returns the modules whose outputs the group sums. Gemma 4's experts lie beside an MLP, and so make two."""
    table: Any = block.table
    paths = [table.module] if table.module else [table.shared_expert, table.output.rpartition(".")[0]]
    return {path: model.get_submodule(f"{layout.shape.table.layers}.{block.layer}.{path}") for path in paths}


def _own_code(skeleton: Any, layout: Layout, block: Block) -> list[str]:
    """Lists where a block has the user's code. A hook on the block gets the sum, and the model's file has a proof."""
    proved = type(skeleton).__module__ if is_unproved(type(skeleton), layout.shape) else None
    places = ["all modules"] * any(GLOBAL_MODULE_HOOKS)
    for name, part in _parts(skeleton, layout, block).items():
        for path, module in part.named_modules(prefix=name):
            known = is_stock(module) or type(module) in OURS or type(module).__module__ == proved
            patched = "forward" in vars(module) or any(callable(v) and is_users(v) for v in vars(module).values())
            hooked = not _gets_sum(block, path) and any(hook not in MERGING for hook in hooks_of(module))
            if patched or not known or hooked:
                places.append(path)
    return places


def _gets_sum(block: Block, path: str) -> bool:
    table: Any = block.table
    return bool(path == (table.module or table.shared_expert))


def _try_blocks(
    skeleton: Any, layout: Layout, rank: int, suspects: dict[Block, list[str]], device: torch.device, dtype: torch.dtype
) -> None:
    """The model's own forward gives each block its mask and its rotary tables."""
    draws, tolerance = torch.Generator().manual_seed(0), TOLERANCES[dtype]
    twins = {id(tensor): _stand_in(tensor.shape, draws, device) for tensor in skeleton.parameters()}
    model = _copy(skeleton, twins | {id(buffer): buffer.to(device, copy=True) for buffer in skeleton.buffers()}).eval()
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            set_attention_kernel(config, "eager")
            set_experts_kernel(config, "eager")
    for block, places in suspects.items():
        split, subject = layout.split(block), _has(block, places)
        widths = split.widths(block, members_of(layout.group(block, rank), layout.widths))
        weights = [(param, part_at(model, param.name)) for param in block.params]
        for path, part in _parts(model, layout, block).items():
            for kind in MODULE_HOOKS if _gets_sum(block, path) else ():
                getattr(part, kind).clear()
            trial = _BlockTrial(block, _copy(part, {}), weights, widths, split is not SPLITS["tp"], subject, tolerance)
            part.forward = partial(trial.run, part.forward)
    base = model.get_submodule(path) if (path := text_path(model)) else model.base_model
    with torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False):
        base(input_ids=torch.arange(TOKENS, device=device)[None], use_cache=False)


def _stand_in(shape: torch.Size, draws: torch.Generator, device: torch.device) -> nn.Parameter:
    """Each row of a matrix is the row before it, moved by one. All experts are the same."""
    values = torch.randn(sum(shape) + 1, generator=draws)
    values = values / max(shape[-2:]) ** 0.5 if len(shape) > 1 else 0.5 + 0.2 * values
    strides = [int(dim >= len(shape) - 2 or shape[1] == 1) for dim in range(len(shape))]
    return nn.Parameter(values.to(device).as_strided(shape, strides), requires_grad=False)


def _copy(module: nn.Module, twins: dict[int, Any]) -> Any:
    """It shares the parameters that have no twin, and has copies of the hooks and patches."""
    memo = {id(tensor): tensor for tensor in module.parameters()} | twins
    copied, functions = copy.deepcopy(module, memo), dict[int, Any]()
    rebind_patches(copied, module)
    for each in copied.modules():
        own = {name: value for name, value in vars(each).items() if name in MODULE_HOOKS or callable(value)}
        vars(each).update({name: isolated(value, functions) for name, value in own.items()})
        functions[id(own)] = own  # So that no id in there is used again.
    return copied


@dataclass
class _BlockTrial:
    block: Block
    module: nn.Module
    weights: list[tuple[Param, Tensor]]
    widths: tuple[range, ...]
    whole_experts: bool
    subject: str
    tolerance: float

    def run(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Takes the place of the block's forward. Raises InputError if the shards do not add up to the whole."""
        hidden, *rest = args or [kwargs.pop("hidden_states")]
        drawn = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(1)).to(hidden.device)
        for size, slope in SCALES:
            self._compare(partial(self._call, size * drawn, rest, kwargs, slope), hidden.device)
        return stock(hidden, *rest, **kwargs)

    def _compare(self, call: Callable[[range, bool], tuple[Tensor, Tensor]], device: torch.device) -> None:
        whole = range(self.block.units)
        before = generator(device).get_state()
        expected = call(whole, True)
        if not (training := torch.equal(before, generator(device).get_state())):  # Its noise would hide the rest.
            expected = call(whole, False)
        remedy = f"Hook the whole block instead, treat each head or channel on its own, or give {self.block.name} tp 1."
        try:
            shards = [call(units, training) for units in self.widths]
        except Exception as error:
            raise InputError(f"{self.subject} It fails on this plan's shards: {one_line(error)} {remedy}") from error
        for what, wanted, *parts in zip(("output", "gradient"), expected, *shards, strict=True):
            if not (sum(parts) - wanted).norm() <= self.tolerance * wanted.norm():
                raise InputError(
                    f"{self.subject} Under this plan that gets one rank's partial sum, or its slice of the heads or "
                    f"channels, and in a trial the block's {what} changed. {remedy}"
                )

    @torch.enable_grad()
    def _call(
        self, hidden: Tensor, args: list[Any], kwargs: dict[str, Any], scale: float, units: range, training: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns these units' share of the output and of the input's gradient."""
        module, bias = self._shard(units, hidden.device)
        if lent := kwargs.get("shared_kv_states"):  # Gemma 4's keys and values, from an earlier layer.
            readers = getattr(self.module, "num_key_value_groups", 1)
            held = slice(units.start // readers, -(-units.stop // readers))
            kwargs = kwargs | {"shared_kv_states": {k: tuple(t[:, held] for t in pair) for k, pair in lent.items()}}
        hidden = hidden.clone().requires_grad_()
        output = output_of(module.train(training)(hidden.clone(), *args, **kwargs)).float()
        slope = torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).to(output.device)
        (grad,) = torch.autograd.grad(output, hidden, scale * slope)
        return output.detach() + bias, grad

    def _shard(self, units: range, device: torch.device) -> tuple[nn.Module, Tensor | float]:
        """Returns the module as ShardedBlock adapts it, with dropout off, and the bias that is added after it."""
        table: Any = self.block.table
        is_shard = len(units) < self.block.units
        twins = {id(tensor): self._sliced(param, tensor, units) for param, tensor in self.weights}
        module, bias = _copy(self.module, twins), 0.0
        for each in module.modules():
            for rate in ("attention_dropout", getattr(table, "jitter", None), "p" * isinstance(each, nn.Dropout)):
                if rate and isinstance(getattr(each, rate, None), float):
                    setattr(each, rate, 0.0)
            if isinstance(each, Adapted):
                each.lora_dropout = 0.0
            if isinstance(each, Conv1D):
                each.nf = each.weight.shape[1]
        if table.dropout:  # It runs after the sum, with its hooks.
            is_module = isinstance(getattr(module, table.dropout), nn.Module)
            setattr(module, table.dropout, nn.Identity() if is_module else 0.0)
        for path in getattr(table, "spanning_norms", ()):  # The trainer runs those over the whole group.
            norm = module.get_submodule(path)
            norm.forward = partial(torch.mul, norm.weight)
        if is_shard and getattr(output := part_at(module, table.output), "bias", None) is not None:
            bias, output.bias = output.bias * (units.start == 0), nn.Parameter(0 * output.bias, requires_grad=False)
        if is_shard and isinstance(table, Attention):
            keep_heads(module, table, units, device)
        if is_shard and isinstance(table, Recurrent):
            keep_states(module, table, len(units))
        return module, bias

    def _sliced(self, param: Param, whole: Tensor, units: range) -> nn.Parameter:
        block, table = self.block, self.block.table
        once = tuple(path.removesuffix("?") for path in table.once) if isinstance(table, Experts) else ()
        stacked = whole.ndim == 3 and not whole.stride(0)
        values = whole[:1] if stacked else whole
        if param.name.endswith(once):
            values = values * (units.start == 0)
        elif self.whole_experts and block.is_routed(param):  # A rank has a share of each token's experts.
            values = values * (len(units) / block.units if param is block.params[0] else 1)
        elif len(units) < block.units and param.segments:
            spans = param.spans(units, block.units)
            values = torch.cat([values.narrow(param.dim, span.start, len(span)) for span in spans], param.dim)
        return nn.Parameter(values.expand(len(whole), -1, -1) if stacked else values, requires_grad=False)
