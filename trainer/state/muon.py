"""Muon for the hidden matrices, with AdamW for the rest.

Muon needs whole matrices, and an update must need no other rank. So before a step's commit, each matrix's direction
goes to one rank, which orthogonalizes it, and sends the result to all that keep some of its state. That changes no
state, and gives every copy the same bits.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from trainer.comm.groups import ProcessGroups, first_sends
from trainer.comm.world import wire_device
from trainer.errors import InputError
from trainer.layout.muon import WholeMatrices, is_hidden, muon_waves
from trainer.layout.ranges import each_span, local_offset, pieces
from trainer.layout.shards import Layout
from trainer.layout.state import MOMENT_SLOTS
from trainer.private.pytorch import PRE_STEP_HOOKS

MOMENTUM = "momentum_sum"
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # These are torch.optim.Muon's.
ADAMW_RMS = 0.2  # An update is scaled to about the size of AdamW's, so that one rate serves both.


def orthogonalize(matrices: Tensor) -> Tensor:
    """Takes a matrix or a stack of them in bf16, and brings each one's singular values near to 1."""
    (a, b, c), tall = NEWTON_SCHULZ, matrices.shape[-2] > matrices.shape[-1]
    x, add_product = matrices.mT if tall else matrices, torch.baddbmm if matrices.ndim == 3 else torch.addmm
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    wide = torch.float32 if x.is_cpu else x.dtype  # Many CPUs multiply in bf16 dozens of times slower.

    def rounded(product: Tensor) -> Tensor:
        return product.bfloat16().to(wide)

    x = x.to(wide)
    for _ in range(ITERATIONS):
        gram = rounded(x @ x.mT)
        x = rounded(add_product(x, rounded(add_product(gram, gram, gram, beta=b, alpha=c)), x, beta=a))
    x = x.bfloat16()
    return x.mT if tall else x


class MuonAdamW(torch.optim.Optimizer):
    """It is torch's Muon with `adjust_lr_fn="match_rms_adamw"` for the hidden matrices, and AdamW for the rest.

    The trainer says which tensors are hidden. A group with `"muon": False` gets AdamW for all of its own.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
    ) -> None:
        if not (min(lr, eps, weight_decay, momentum, *betas) >= 0 and max(momentum, *betas) < 1):
            raise InputError("MuonAdamW takes no negative setting, and its betas and momentum must be below 1.")
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, settings | {"muon": True, "fused": True})
        self.hidden: dict[Tensor, float] | None = None  # Each has the factor on its rate.
        self.updates: dict[Tensor, Tensor] = {}  # The hidden tensors' own parts of this step's orthogonal matrices.

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """As torch's fused optimizers do, it divides the gradients by a `grad_scale` that the trainer may have set."""
        if self.hidden is None or closure or getattr(self, PRE_STEP_HOOKS):
            raise InputError("MuonAdamW steps only inside Trainer.step, with no closure and no hook before its step.")
        scale = vars(self).get("grad_scale")
        for group in self.param_groups:
            self._adamw([each for each in group["params"] if each not in self.hidden], group, scale)
            for tensor in (each for each in group["params"] if each in self.hidden):
                state = self.state[tensor]
                if not state:
                    state[MOMENTUM] = torch.zeros_like(tensor)
                # Each operation rounds once, so an element's result does not depend on its place in a shard.
                state[MOMENTUM].mul_(group["momentum"]).add_(tensor.grad if scale is None else tensor.grad.div_(scale))
                if group["weight_decay"]:
                    tensor.mul_(1 - group["lr"] * group["weight_decay"])
                update = self.updates.pop(tensor).to(tensor.device).float()
                tensor.sub_(update.mul_(group["lr"] * self.hidden[tensor]))

    def _adamw(self, tensors: list[Tensor], group: dict[str, Any], scale: Tensor | None) -> None:
        tensors = [tensor for tensor in tensors if tensor.grad is not None]
        for tensor in (tensor for tensor in tensors if not self.state[tensor]):
            moments = {slot: torch.zeros_like(tensor) for slot in MOMENT_SLOTS}
            self.state[tensor] = {"step": torch.zeros((), device=tensor.device), **moments}
        means, squares, steps = ([self.state[each][slot] for each in tensors] for slot in (*MOMENT_SLOTS, "step"))
        grads: list[Any] = [tensor.grad for tensor in tensors]
        adamw(tensors, grads, means, squares, [], steps, fused=True, grad_scale=scale, **adamw_settings(group))


def adamw_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a parameter group's settings as torch's functional AdamW takes them."""
    settings = {key: group[key] for key in ("lr", "weight_decay", "eps")}
    return settings | {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}


class _Leg(NamedTuple):
    """A span of some whole matrices, which travels between their worker and a rank that keeps it."""

    whole: WholeMatrices
    span: range
    keeper: int
    replica: bool = False


class Orthogonalizer:
    def __init__(
        self,
        optimizer: MuonAdamW,
        layout: Layout,
        masters: Mapping[str, Tensor],
        replicas: Mapping[str, Tensor],
        comm: ProcessGroups,
    ) -> None:
        self._optimizer, self._layout, self._comm, self._tensors = optimizer, layout, comm, (masters, replicas)
        groups = {tensor: group for group in optimizer.param_groups for tensor in group["params"]}
        hidden = {
            name: param
            for name, (block, param) in layout.params.items()
            if is_hidden(block, param) and groups.get(masters[name], {}).get("muon")
        }
        numbers = {id(group): number for number, group in enumerate(optimizer.param_groups)}
        self._groups = {name: numbers[id(groups[masters[name]])] for name in hidden}  # A load makes new groups.
        optimizer.hidden = {
            own[name]: ADAMW_RMS * math.sqrt(max(param.shape[-2:]))
            for name, param in hidden.items()
            for own in self._tensors
            if name in own
        }
        self._pieces = cache(lambda first: pieces(layout.owners(first)))
        waves = [[whole for whole in wave if whole.param.name in hidden] for wave in muon_waves(layout)]
        self._waves = [(self._legs(wave, arriving=True), self._legs(wave, arriving=False)) for wave in waves]
        if layout.world_size > 1:
            ends = {(leg.keeper, leg.whole.worker) for wave in self._waves for legs in wave for leg in legs}
            comm.send_state(*first_sends(ends | {pair[::-1] for pair in ends}, wire_device()))

    def _legs(self, wave: list[WholeMatrices], arriving: bool) -> list[_Leg]:
        """Lists those that begin or end on this rank, in an order that all ranks share."""
        found, rank = [], self._comm.rank
        for whole in wave:
            placement, worker = self._layout.placement(name := whole.param.name), whole.worker
            if arriving:
                parts = self._pieces(self._layout.first_alike[name])
                legs = [(span, worker if worker in own else own[worker % len(own)], False) for span, own in parts]
            else:
                both = enumerate((placement.owners, placement.replicas))
                kept = (
                    (kind, each_span(held) if worker == rank else [(rank, s) for s in held[rank]])
                    for kind, held in both
                )
                legs = [(span, keeper, bool(kind)) for kind, spans in kept for keeper, span in spans]
            mine = (_Leg(whole, whole.within(span), keeper, replica) for span, keeper, replica in legs)
            found += [leg for leg in mine if leg.span and rank in (worker, leg.keeper)]
        return found

    def _kept(self, tensor: Tensor, leg: _Leg) -> Tensor:
        """Returns a leg's part of a tensor that is shaped like the keeper's master, or like its replica."""
        param, rows, _ = leg.whole
        placement = self._layout.placement(param.name)
        spans = (placement.replicas if leg.replica else placement.owners)[leg.keeper]
        part = tensor.narrow(param.dim, local_offset(spans, leg.span), len(leg.span))
        return part[rows.start : rows.stop] if param.dim else part

    @staticmethod
    def _worked(whole: Tensor, leg: _Leg) -> Tensor:
        param, rows, _ = leg.whole
        return whole.narrow(param.dim, leg.span.start - (0 if param.dim else rows.start), len(leg.span))

    def _direction(self, leg: _Leg, clipping: float) -> Tensor:
        """Returns what torch's Muon would orthogonalize, with Nesterov's momentum."""
        name, optimizer = leg.whole.param.name, self._optimizer
        master, momentum = self._tensors[0][name], optimizer.param_groups[self._groups[name]]["momentum"]
        assert master.grad is not None
        direction = self._kept(master.grad, leg) * (clipping * (1 - momentum**2))
        if state := optimizer.state.get(master):
            direction.add_(self._kept(state[MOMENTUM], leg), alpha=(1 - momentum) * momentum**2)
        return direction.bfloat16()

    @torch.no_grad()
    def prepare(self, clipping: float) -> None:
        """Leaves the optimizer its `updates` for the summed gradients, which it will multiply by `clipping`."""
        rank, device, optimizer = self._comm.rank, wire_device(), self._optimizer
        optimizer.updates = {each: torch.empty_like(each, dtype=torch.bfloat16) for each in optimizer.hidden or ()}

        def update_of(leg: _Leg) -> Tensor:
            return self._kept(optimizer.updates[self._tensors[leg.replica][leg.whole.param.name]], leg)

        for arriving, leaving in self._waves:
            own = dict.fromkeys(leg.whole for leg in arriving if leg.whole.worker == rank)
            wholes = {whole: torch.empty(whole.shape, dtype=torch.bfloat16, device=device) for whole in own}
            self._deliver(
                [(leg.whole.worker, self._direction(leg, clipping)) for leg in arriving if leg.keeper == rank],
                [(leg.keeper, self._worked(wholes[leg.whole], leg)) for leg in arriving if leg.whole in own],
            )
            wholes = _orthogonalized(wholes)
            self._deliver(
                [(leg.keeper, self._worked(wholes[leg.whole], leg)) for leg in leaving if leg.whole in own],
                [(leg.whole.worker, update_of(leg)) for leg in leaving if leg.keeper == rank],
            )

    def _deliver(self, given: list[tuple[int, Tensor]], places: list[tuple[int, Tensor]]) -> None:
        """Fills the places from what their peers give, in order. Each pair of ranks has one message each way."""
        rank, device, (outgoing, incoming) = self._comm.rank, wire_device(), map(_by_peer, (given, places))
        for place, values in zip(incoming.pop(rank, []), outgoing.pop(rank, []), strict=True):
            place.copy_(values)
        sizes = {peer: [place.numel() for place in own] for peer, own in incoming.items()}
        arrived = {peer: torch.empty(sum(own), dtype=torch.bfloat16, device=device) for peer, own in sizes.items()}
        if outgoing or incoming:
            sends = [(peer, torch.cat([each.to(device).reshape(-1) for each in own])) for peer, own in outgoing.items()]
            self._comm.send_state(sends, arrived.items())
        for peer, own in incoming.items():
            for place, values in zip(own, arrived[peer].split(sizes[peer]), strict=True):
                place.copy_(values.view(place.shape))


def _by_peer(tensors: list[tuple[int, Tensor]]) -> dict[int, list[Tensor]]:
    found = defaultdict(list)
    for peer, tensor in tensors:
        found[peer].append(tensor)
    return dict(found)


def _orthogonalized(wholes: dict[WholeMatrices, Tensor]) -> dict[WholeMatrices, Tensor]:
    """On a GPU, matrices of one shape are stacked, since small ones would keep it waiting for the launches."""
    alike = defaultdict(list)
    for whole, values in wholes.items():
        alike[whole.shape if values.is_cuda and values.ndim == 2 else whole].append(whole)
    found = dict[WholeMatrices, Tensor]()
    for same in alike.values():
        taken = [wholes.pop(whole) for whole in same]
        found.update(
            zip(same, orthogonalize(torch.stack(taken)) if taken[1:] else map(orthogonalize, taken), strict=True)
        )
    return found
