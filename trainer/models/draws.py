"""Draws random start weights that are the same on every GPU.

torch gives each thread of a GPU a random stream of its own, so its values depend on the card's number of SMs. A draw on
the host would take minutes for a large model. Here each value is a hash of its index, which the GPU computes.
"""

import math
import random
from typing import Any

import torch
from torch import Tensor

from trainer.private.pytorch import TorchDispatchMode, tree_leaves, tree_map_only, works_in_place

PIECE_ELEMENTS = 2**24  # Each needs about 10 bytes of scratch memory, while the device is full of weights.
# The constants of the generator SplitMix64.
GAMMA, ROUNDS = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


class SameOnEveryCard(TorchDispatchMode):
    """Inside it, nothing draws from a GPU's generator. The rarer distributions use the host's, so seed that too."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seeds = random.Random(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if func not in DRAWS:
            return _on_host(func, args, kwargs)
        tensor, *parameters = args
        values = tensor.contiguous()
        for piece in values.view(-1).split(PIECE_ELEMENTS):
            piece.copy_(DRAWS[func](self._uniform_pairs(piece), *parameters).view(-1)[: len(piece)])
        return tensor.copy_(values)

    def _uniform_pairs(self, piece: Tensor) -> Tensor:
        """Returns two rows that together have a value for each element. The values lie strictly between 0 and 1."""
        bits = splitmix64(self._seeds.getrandbits(64), (len(piece) + 1) // 2, piece.device).view(torch.int32)
        return bits.bitwise_and_(2**23 - 1).float().add_(0.5).mul_(2**-23).view(2, -1)


def splitmix64(seed: int, count: int, device: torch.device) -> Tensor:
    """Returns that generator's first outputs, as signed integers."""
    bits = torch.arange(1, count + 1, device=device).mul_(_signed(GAMMA)).add_(_signed(seed))
    for shift, factor in ROUNDS:  # The mask clears the copies of the sign that a shift brings in.
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(_signed(factor))
    return bits


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def _uniform(pairs: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return pairs.mul_(high - low).add_(low)


def _normal(pairs: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """This is the Box-Muller transform."""
    radius, angle = pairs[0].log_().mul_(-2 * std**2).sqrt_(), pairs[1].mul_(2 * math.pi)
    return torch.stack([angle.cos(), angle.sin_()]).mul_(radius).add_(mean)


DRAWS: dict[Any, Any] = {torch.ops.aten.uniform_.default: _uniform, torch.ops.aten.normal_.default: _normal}


def _on_host(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Runs a random operation on the host, and returns its result where the operation would have left it."""
    given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    device = kwargs.get("device") or (given[0].device if given else "cpu")
    host_args, options = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
    result: Tensor = func(*host_args, **(options | {"device": "cpu"} if "device" in options else options))
    return kwargs.get("out", given[0]).copy_(result) if works_in_place(func) else result.to(device)
