"""A rank's replicas of other ranks' state. It gets their summed gradients, and makes the same update."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from trainer.comm.groups import ProcessGroups, first_sends
from trainer.comm.world import synchronize, wire_device
from trainer.layout.ranges import local_offset
from trainer.layout.shards import Layout
from trainer.state.host import mark_offloaded


class StateReplica:
    """Its tensors join the optimizer, which must be a fused AdamW or MuonAdamW: those also clip their gradients."""

    def __init__(
        self, layout: Layout, masters: dict[str, nn.Parameter], optimizer: torch.optim.Optimizer, comm: ProcessGroups
    ) -> None:
        self._layout, self._masters, self._optimizer, self._comm = layout, masters, optimizer, comm
        mine = {
            name: [route for route in layout.placement(name).routes if comm.rank in (route.source, route.target)]
            for name in set(layout.first_alike.values())
        }
        self._routes = {name: mine[first] for name, first in layout.first_alike.items() if mine[first]}
        # Offloaded state passes through the device, which has room for only one parameter's at a time.
        self._batches = [[name for name in self._routes if not layout.on_host(name)]]
        self._batches += [[name] for name in self._routes if layout.on_host(name)]
        self.tensors: dict[str, nn.Parameter] = {}
        groups = {master: group["params"] for group in optimizer.param_groups for master in group["params"]}
        for name, master in masters.items():
            if spans := layout.placement(name).replicas[comm.rank]:
                values = master.new_empty(layout.params[name][1].shape_of(*spans))
                values = mark_offloaded(values) if layout.on_host(name) else values
                self.tensors[name] = nn.Parameter(values, master.requires_grad)
                groups.get(master, []).append(self.tensors[name])
        # Connect now, since fill() follows the reading of the weights, which may take one rank minutes longer.
        pairs = ((route.source, route.target) for routes in mine.values() for route in routes)
        comm.send_state(*first_sends(pairs, wire_device()))

    @torch.no_grad()
    def fill(self) -> None:
        """Copies the owners' state. From then on, only gradients are sent."""
        state = self._optimizer.state
        for name, tensor in self.tensors.items():
            for slot, value in state.get(self._masters[name], {}).items():
                state[tensor][slot] = torch.empty_like(tensor) if value.ndim else value.clone()
        self._send(lambda tensor: tensor)
        for slot in sorted({slot for own in state.values() for slot, value in own.items() if value.ndim}):
            self._send(lambda tensor, slot=slot: state.get(tensor, {}).get(slot))  # type: ignore[misc]

    @torch.no_grad()
    def take_gradients(self) -> None:
        """Gets the summed gradients, before the commit point. They have memory only until the next step begins."""
        for tensor in self.tensors.values():
            tensor.grad = torch.empty_like(tensor) if tensor.requires_grad else None
        self._send(lambda tensor: tensor.grad)

    def drop_gradients(self) -> None:
        for tensor in self.tensors.values():
            tensor.grad = None

    def _send(self, of: Callable[[Tensor], Tensor | None]) -> None:
        """of(tensor) is what travels, for a master and for its replica."""
        device = wire_device()
        if self._batches[1:]:
            synchronize(device)  # The host reads gradients that are still on their way to it.
        for names in self._batches:
            sends = [(peer, view.to(device).contiguous()) for peer, view in self._views(names, of, sending=True)]
            places = list(self._views(names, of, sending=False))
            receives = [(peer, _receiving(view, device)) for peer, view in places]
            self._comm.send_state(sends, receives)
            for (_, place), (_, arrived) in zip(places, receives, strict=True):
                if place is not arrived:
                    place.copy_(arrived)

    def _views(
        self, names: list[str], of: Callable[[Tensor], Tensor | None], sending: bool
    ) -> Iterator[tuple[int, Tensor]]:
        rank, tensors = self._comm.rank, self._masters if sending else self.tensors
        for name in names:
            placement, dim = self._layout.placement(name), self._layout.params[name][1].dim
            stored = (placement.owners if sending else placement.replicas)[rank]
            for route in self._routes[name]:
                if (route.source == rank) == sending and (whole := of(tensors[name])) is not None:
                    view = whole.detach().narrow(dim, local_offset(stored, route.span), len(route.span))
                    yield route.target if sending else route.source, view


def _receiving(place: Tensor, device: torch.device) -> Tensor:
    direct = place.is_contiguous() and place.device == device
    return place if direct else torch.empty(place.shape, dtype=place.dtype, device=device)
