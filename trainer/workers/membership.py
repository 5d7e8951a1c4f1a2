"""Which workers are in the world, which wait to join the next, and which stand by."""

from collections.abc import Iterable, Mapping


class Membership:
    def __init__(self, world: Iterable[int]) -> None:
        self.alive: dict[int, int] = {}  # The world's workers that have not been lost, each with its rank.
        self.waiting: set[int] = set()  # Those that have started, and can join the next world.
        self.spares: set[int] = set()  # The world has no slot for these.
        self.regroup({worker: worker for worker in world})

    @property
    def present(self) -> set[int]:
        return {*self.alive, *self.waiting, *self.spares}

    def is_present(self, worker: int) -> bool:
        return worker in self.alive or worker in self.waiting or worker in self.spares

    def name(self, worker: int) -> str:
        if (rank := self.alive.get(worker)) is None:
            return f"worker {worker}"
        return f"rank {worker}" if rank == worker else f"rank {rank} (worker {worker})"

    def lose(self, worker: int) -> None:
        self.alive.pop(worker, None)
        self.waiting.discard(worker)
        self.spares.discard(worker)

    def regroup(self, slots: Mapping[int, int]) -> None:
        """`slots` has the next world's workers in order, each with the full plan's rank that it stands for."""
        self.waiting, self.spares = set(), self.present - slots.keys()
        self.slots, self.world = slots, list(slots)  # Those that get the orders, by rank. Some may be lost by now.
        self.alive = {worker: rank for rank, worker in enumerate(slots)}

    def stand_by(self) -> None:
        self.spares, self.waiting = self.spares | self.waiting, set()
