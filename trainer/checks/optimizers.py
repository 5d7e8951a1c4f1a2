"""Checks that an optimizer trains a plan's shards as it would train the whole model.

One that is not known is judged by a trial: a few updates of small stand-ins for the parameters, once whole and once
sharded as this rank holds them.
"""

import gc
import inspect
import math
import re
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.checkpoint.optimizer import is_stock, pack
from trainer.checks.optimizer_twins import same_settings, with_hooks
from trainer.comm.world import gathered, on_every_rank, wire_device
from trainer.engine.agreement import alike
from trainer.engine.engine import Engine, OptimizerFactory, named
from trainer.engine.isolation import isolating
from trainer.errors import InputError, one_line
from trainer.layout.shape import Param
from trainer.layout.shards import Layout
from trainer.models.weights import fork_rng
from trainer.private.pytorch import GLOBAL_STEP_HOOKS, STEP_HOOKS

LEAST_STEPS, MOST_STEPS = 12, 128
WIDE, NARROW = 288, 72  # The sides of the first stand-in of each shape, and of the others.
# Some methods begin to look at a whole matrix later than a trial ends, or only for a larger one.
USUALLY_WHOLE = re.compile(r" (muon|ada ?factor|shampoo|soap|lamb|lars|novo ?grad|ga ?lore)w? ", re.IGNORECASE)
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
WATCH_EVERY, DRIFT = 100, 1e-6
TOLERANCE = 1e-4
QUANTIZED_TOLERANCE = 0.15  # Sharding moves the edges of the blocks that share a scale, and so changes the rounding.
SAMPLED = 16  # The elements of a stand-in's update that the ranks compare.
REMEDY = "Use an element-wise optimizer such as AdamW, trainer.MuonAdamW, or a plan with tp 1, no ZeRO and one stage."
SAME_DRAWS = (
    "Turn its noise off, or let it draw from a generator of its own that has the same fixed seed on every rank, under "
    "a plan with tp 1, no ZeRO and one stage."
)


class CheckedOptimizer:
    """Gives an engine a user's optimizer if that passes the checks, and watches it from then on.

    Every rank raises, or none. `factory` builds another optimizer like it, for the trials.
    """

    def __init__(self, optimizer: Optimizer, engine: Engine, factory: OptimizerFactory | None = None) -> None:
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"optimizer(params) returned a {type(optimizer).__name__}, not a torch optimizer.")
        self._optimizer, self._shards, self._layout = optimizer, engine.trained, engine.layout
        self._factory, self._hooks = factory or same_settings(optimizer), hook_ids(optimizer)
        tried = self._check(factory or with_hooks(self._factory, optimizer))
        self._watched = None if tried else 0  # It counts the updates since the ranks' weights could begin to drift.
        (self._rates_alike,) = alike([plain_rates(optimizer)], engine.device)  # Ranks may have different groups.
        engine.use_optimizer(optimizer)

    @classmethod
    def made_by(cls, factory: OptimizerFactory, engine: Engine) -> Self:
        """A factory that keeps its optimizer, as for a scheduler, is called only once."""
        optimizer = factory(list(engine.trained.values()))
        if not (isinstance(optimizer, Optimizer) and _needs_trial(optimizer)):
            return cls(optimizer, engine)
        first = weakref.ref(optimizer)
        del optimizer
        gc.collect()
        return cls(kept, engine) if (kept := first()) else cls(factory(list(engine.trained.values())), engine, factory)

    def _check(self, factory: OptimizerFactory) -> bool:
        """Returns False if the optimizer could not be tried on some rank, where it gets only whole tensors."""
        optimizer, shards = self._optimizer, self._shards

        def try_here() -> dict[str, list[float]] | None:
            _require_own_shards(optimizer, shards)
            return _trial(optimizer, factory, shards, self._layout) if _needs_trial(optimizer) else {}

        sampled = on_every_rank(try_here)
        _require_same_settings(optimizer, shards)
        _require_same_updates(optimizer, filter(None, sampled))
        return None not in sampled

    def shared_rates(self) -> list[float]:
        """Returns the learning rates that must be equal on all ranks."""
        return plain_rates(self._optimizer) if self._rates_alike else []

    def has_new_hooks(self) -> bool:
        return hook_ids(self._optimizer) != self._hooks

    def check_hooks(self) -> None:
        self._check(with_hooks(self._factory, self._optimizer))
        self._hooks, self._watched = hook_ids(self._optimizer), 0  # Only some ranks may have the hook.

    def require_no_drift(self) -> None:
        """Follows each update. If weights may drift, it compares the ranks' at first, and then now and again."""
        if self._watched is None:
            return
        self._watched += 1
        if self._watched > LEAST_STEPS and self._watched % WATCH_EVERY:
            return
        shards = [shard.detach() for shard in self._shards.values()]
        sizes = torch.stack([torch.stack([shard.sum(dtype=torch.float64), shard.norm().double()]) for shard in shards])
        first: dict[object, float] = {}
        for rank, of_rank in enumerate(gathered(sizes.tolist())):
            for name, (total, norm) in zip(self._shards, of_rank, strict=True):
                if abs(first.setdefault((name, self._layout.owners(name)[rank]), total) - total) > DRIFT * norm:
                    raise InputError(
                        f"{type(self._optimizer).__name__} or a hook on it gave the ranks different updates of {name}, "
                        f"so their copies of it have drifted apart. Give every rank the same hooks. {SAME_DRAWS}"
                    )


def hook_ids(optimizer: Optimizer) -> list[int]:
    own = (getattr(optimizer, kind, {}) for kind in STEP_HOOKS)
    return [key for hooks in (*own, *GLOBAL_STEP_HOOKS) for key in hooks]


def _needs_trial(optimizer: Optimizer) -> bool:
    return not is_stock(optimizer) or bool(hook_ids(optimizer))


def plain_rates(optimizer: Optimizer) -> list[float]:
    """Returns the learning rates, but not those on a device, which would have to be waited for."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [float(rate) for rate in rates if rate is not None and (not isinstance(rate, Tensor) or rate.is_cpu)]


def _require_own_shards(optimizer: Optimizer, shards: dict[str, nn.Parameter]) -> None:
    """It may leave out shards, or hold more than the shards. Both at once is a mix-up."""
    held = {tensor for group in optimizer.param_groups for tensor in group["params"]}
    missing = [name for name, shard in shards.items() if shard not in held and shard.numel()]
    if missing and (foreign := held - set(shards.values())):
        raise InputError(
            f"The optimizer holds {len(foreign)} tensors that the trainer does not train, and lacks {len(missing)} "
            f"that it does, {missing[0]} among them. Build it from the list that optimizer(params) is given, and not "
            "from model.parameters(). Each tensor there has a param_name, for making groups."
        )


def _require_same_settings(optimizer: Optimizer, shards: dict[str, nn.Parameter]) -> None:
    def settings(group: dict[str, Any]) -> list[tuple[str, Any]]:
        return sorted((key, value) for key, value in group.items() if isinstance(value, int | float | str | tuple))

    found = {tensor: settings(group) for group in optimizer.param_groups for tensor in group["params"]}
    mine = [(type(optimizer).__name__, found.get(shard)) if shard.numel() else None for shard in shards.values()]
    for name, same in zip(shards, alike(mine, wire_device()), strict=True):
        if not same:
            raise InputError(
                f"The ranks' optimizers have different settings for {name}. Give every rank the same, and make groups "
                "by param_name or ndim, since the size of a shard depends on its rank."
            )


def _require_same_updates(optimizer: Optimizer, sampled: Iterable[dict[str, list[float]]]) -> None:
    """An optimizer may repeat itself on each rank and still differ between them, as one that seeds by rank does."""
    first: dict[str, list[float]] = {}
    for name, values in (entry for samples in sampled for entry in samples.items()):
        if math.dist(first.setdefault(name, values), values) > TOLERANCE * math.hypot(*values) + 1e-8:
            raise InputError(
                f"{type(optimizer).__name__} gave the ranks different updates of {name} from the same gradients, so "
                f"their copies of it would drift apart. {SAME_DRAWS}"
            )


def _trial(
    real: Optimizer, factory: OptimizerFactory, shards: dict[str, nn.Parameter], layout: Layout
) -> dict[str, list[float]] | None:
    """Raises InputError if it fails. Returns samples of its updates for the ranks to compare, if it could be tried."""
    kind, device = type(real).__name__, wire_device()
    subject = f"{kind} with its step hooks" if hook_ids(real) else kind
    closure = inspect.signature(type(real).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise InputError(
            f"{kind} needs a closure that repeats the step, and the trainer has none. Use another optimizer."
        )
    params = [layout.params[name][1] for name in shards]
    held = [shard.shape[param.dim] / len(param.whole) for shard, param in zip(shards.values(), params, strict=True)]
    try:
        whole, optimizer = _updates(factory, params, [1.0] * len(params), device)
        again, _ = _updates(factory, params, [1.0] * len(params), device)
    except Exception as error:
        if all(share == 1 for share in held):  # It gets what it would get with no trainer.
            return None if layout.world_size > 1 else {}
        raise InputError(
            f"{kind} could not be tried on small stand-ins for the parameters, so its result may depend on the plan. "
            f"The cause: {one_line(error)} Pass Trainer a function that builds it from any list of tensors, by their "
            "param_name and ndim, and that keeps no reference to it. A scheduler can take trainer.optimizer. "
            "What a step hook does after the update can follow trainer.step() instead."
        ) from error
    values = [value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values()]
    if not all(value is None or type(value) is Tensor or isinstance(value, int | float) for value in values):
        pack(optimizer)
    try:
        sharded, _ = _updates(factory, params, held, device)
    except Exception as error:
        raise InputError(
            f"{kind} fails on this plan's shards, some of which may be empty: {one_line(error)} {REMEDY}"
        ) from error
    stored = (value for value in values if isinstance(value, Tensor))
    quantized = any(value.ndim and (value.element_size() == 1 or type(value) is not Tensor) for value in stored)
    samples: dict[tuple[int, ...], tuple[str, list[float]]] = {}  # One for each shape.
    for param, first, second in zip(params, whole, again, strict=True):
        _require_equal_copies(subject, param, layout, not torch.equal(first, second), quantized)
    for param, first, second, part in zip(params, whole, again, sharded, strict=True):
        expected, repeated = (update.narrow(param.dim, 0, part.shape[param.dim]) for update in (first, second))
        allowed = (QUANTIZED_TOLERANCE if quantized else TOLERANCE) * expected.norm() + 3 * (repeated - expected).norm()
        if (part - expected).norm() > allowed + 1e-8 * math.sqrt(part.numel()):  # The weights' own rounding.
            raise InputError(
                f"{subject} does not update each element on its own: in a trial, its update of {param.name} changed "
                f"when the model was sharded as this plan shards it. {REMEDY}"
            )
        if part.numel() and param.shape not in samples and _updated_rows(layout.owners(param.name)) > len(param.whole):
            samples[param.shape] = param.name, first.flatten()[:SAMPLED].tolist()
    if any(0 < share < 1 for share in held) and USUALLY_WHOLE.search(f" {' '.join(WORD.findall(kind))} "):
        raise InputError(
            f"{kind} is named after a method that needs whole matrices, and a short trial on small ones cannot show "
            f"that this one does not. {REMEDY} If it does update each element on its own, give its class another name."
        )
    return dict(samples.values())


def _require_equal_copies(kind: str, param: Param, layout: Layout, noisy: bool, quantized: bool) -> None:
    """The ranks that update the same element must all come to the same value."""
    owners, rows = layout.owners(param.name), len(param.whole)
    if noisy and _updated_rows(owners) > rows:
        raise InputError(
            f"{kind} draws random numbers, and under this plan several ranks update {param.name}, whose copies would "
            f"drift apart. {SAME_DRAWS}"
        )
    if quantized and _updated_rows(set(owners)) > rows:
        raise InputError(
            f"{kind} quantizes its state by blocks, and this plan has rows of {param.name} in two different "
            "shards, whose copies would drift apart. Use degrees that divide the KV heads."
        )


def _updated_rows(owners: Iterable[Sequence[range]]) -> int:
    return sum(len(span) for spans in owners for span in spans)


@torch.no_grad()
def _updates(
    factory: OptimizerFactory, params: list[Param], held: list[float], device: torch.device
) -> tuple[list[Tensor], Optimizer]:
    """Returns how far each stand-in moves. `held` is the share of each that is kept: all, none, or its first half."""
    generator = torch.Generator().manual_seed(0)
    widest = set({param.shape: param.name for param in reversed(params)}.values())

    def draw(param: Param, share: float, scale: float) -> Tensor:
        # 8-bit optimizers pass over tensors of under 4,096 elements. The halves differ, so that a norm or a mean does.
        side = WIDE if param.name in widest else NARROW
        limits = (8192,) if len(param.shape) == 1 else (*[2] * (len(param.shape) - 2), side, side)
        values = scale * (torch.randn(list(map(min, param.shape, limits)), generator=generator) + 0.3)
        half = (values.shape[param.dim] + 1) // 2
        values.narrow(param.dim, half, values.shape[param.dim] - half).mul_(-3)
        kept = values if share == 1 else values.narrow(param.dim, 0, half if share else 0)
        return kept.contiguous().to(device)

    starts = [draw(param, share, 0.02) for param, share in zip(params, held, strict=True)]
    tensors = [named(nn.Parameter(start.clone()), param.name) for start, param in zip(starts, params, strict=True)]
    with fork_rng(device), isolating(*GLOBAL_STEP_HOOKS), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.seed() if device.type == "cpu" else torch.cuda.seed()  # So that its own noise shows between two runs.
        optimizer = factory(list(tensors))
        for group in optimizer.param_groups:
            if isinstance(group.get("lr"), int | float):
                group["lr"] = max(group["lr"], 0.01)  # A warm-up may start at 0.
        if callable(train := getattr(optimizer, "train", None)):
            train()  # Schedule-free optimizers step only in this mode.
        # A whole number among its settings may be the step at which it changes its ways.
        counts = [n for each in (vars(optimizer), *optimizer.param_groups) for n in each.values() if type(n) is int]
        for step in range(max([LEAST_STEPS, *(count + 2 for count in counts if count <= MOST_STEPS)])):
            for tensor, param, share in zip(tensors, params, held, strict=True):
                tensor.grad = draw(param, share, 10.0 ** (step % 3 - 2))
            optimizer.step()
    return [tensor - start for tensor, start in zip(tensors, starts, strict=True)], optimizer
