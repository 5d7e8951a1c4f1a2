"""The memory that each rank may use, on its device and for offloading."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from trainer.errors import InputError
from trainer.units import format_bytes, parse_bytes

Sizes = int | tuple[int, ...]  # It is one size for all ranks, or one for each.
MOST_UNEQUAL = 128  # Unequal ranks have no symmetry, so the planner prices each one.


def parse_limits(value: str | int | Sequence[str | int] | None, option: str) -> Sizes | None:
    parts = value.split(",") if isinstance(value, str) else value if isinstance(value, Sequence) else [value]
    sizes = tuple(size for part in parts if (size := parse_bytes(part, option)))
    if len(sizes) > MOST_UNEQUAL:
        raise InputError(f"{option} has {len(sizes)} sizes, and the limit is {MOST_UNEQUAL}. Give one for all ranks.")
    return sizes if sizes[1:] else next(iter(sizes), None)


def parse_host_memory(value: str | int | None, option: str) -> int | None:
    return 0 if str(value).strip() == "0" else parse_bytes(value, option)


@dataclass(frozen=True)
class MemoryLimits:
    by_rank: tuple[int, ...]  # It has a single size if all ranks have that.
    host_bytes: int = 0  # Each rank may offload so much.

    @classmethod
    def of(cls, sizes: Sizes, hosts: Sequence[int], host_bytes: int = 0) -> "MemoryLimits":
        """`hosts` has the number of ranks on each host, and `host_bytes` is what each host has for all of them."""
        listed = (sizes,) if isinstance(sizes, int) else tuple(sizes)
        if len(listed) not in (1, sum(hosts)):
            raise InputError(
                f"--memory-limit has {len(listed)} sizes for {sum(hosts)} ranks. Give one for all, or one for each."
            )
        return cls(listed if len(set(listed)) > 1 else listed[:1], host_bytes // max(hosts))

    @property
    def unequal(self) -> bool:
        return len(self.by_rank) > 1

    @property
    def most(self) -> int:
        return max(self.by_rank)

    @property
    def least(self) -> int:
        return min(self.by_rank)

    def at(self, rank: int) -> int:
        return self.by_rank[rank if self.unequal else 0]

    def total(self, world_size: int) -> int:
        """Sums the devices' limits and the host's."""
        return (sum(self.by_rank) if self.unequal else self.most * world_size) + self.host_bytes * world_size

    def scaled(self, factor: float) -> "MemoryLimits":
        return MemoryLimits(tuple(int(size * factor) for size in self.by_rank), int(self.host_bytes * factor))

    def for_any_rank(self) -> "MemoryLimits":
        return replace(self, by_rank=(self.least,))

    @property
    def words(self) -> str:
        return sizes_words(self.by_rank) + (" by rank" if self.unequal else " a rank")


def sizes_words(sizes: Sequence[float]) -> str:
    """Lists sizes by rank, as in "2 × 20 GiB, 70 GiB"."""
    runs = ((words, len(list(run))) for words, run in groupby(map(format_bytes, sizes)))
    return ", ".join(words if count == 1 else f"{count} × {words}" for words, count in runs)
