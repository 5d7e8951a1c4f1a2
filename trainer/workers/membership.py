"""Which workers are in the world, and which wait to join the next."""

from collections.abc import Collection


class Membership:
    def __init__(self, world: list[int]) -> None:
        self.world = world  # The workers that get the orders, by rank. Some may have been lost since it was formed.
        self.waiting: set[int] = set()  # Those that have started, and can join the next world.
        self._lost: set[int] = set()

    @property
    def alive(self) -> list[int]:
        return [worker for worker in self.world if worker not in self._lost]

    def name(self, worker: int) -> str:
        if worker not in self.alive:
            return f"worker {worker}"
        return f"rank {worker}" if (rank := self.world.index(worker)) == worker else f"rank {rank} (worker {worker})"

    def lose(self, worker: int) -> None:
        self._lost.add(worker)
        self.waiting.discard(worker)

    def regroup(self, only: Collection[int] | None = None) -> None:
        """The next world is of all that live, or of `only` these while the others wait."""
        present = {*self.alive, *self.waiting}
        self.world = sorted(present if only is None else only)
        self.waiting, self._lost = present - set(self.world), set()
