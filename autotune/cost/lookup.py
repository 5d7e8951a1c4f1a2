"""What the cost model asks of the hardware, and a profile's answers, between and beyond its samples."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from statistics import median

import numpy as np

from profiles.format import BlockSample, CollectiveSample, OffloadSample, Profile
from trainer.errors import InputError
from trainer.layout.documents.load import DocumentLoad
from trainer.layout.state import UPDATE_BYTES
from trainer.plan import BlockOptions, Recompute, SplitName

# These are assumed. A copy takes no processors from compute. A host's update moves about 50 bytes, at 50 GB/s.
COPY_OVERLAP, HOST_ELEMENT_S = 0.9, 1e-9


class HardwareCosts(ABC):
    overlap: float
    token_bytes: int
    element_s: float  # The optimizer takes this long for each element.
    splits: set[tuple[str, SplitName]]  # It can price these besides tp, each with its class's first block.
    host_factor = 1.0  # It scales the table of the host's times. It is 0 for a CPU, which is its own host.
    attended_share = 1.0  # Attention's arithmetic on the job's documents, over that on rows of one document each.
    documents: DocumentLoad | None = None  # It is set if the step is sized in tokens.
    offload: OffloadSample

    @abstractmethod
    def shard_s(self, block: str, degree: int, units: int, tokens: int, split: SplitName = "tp") -> np.ndarray:
        """Returns the forward's and the backward's time."""

    @abstractmethod
    def shard_bytes(self, block: str, options: BlockOptions, degree: int, units: int, tokens: int) -> np.ndarray:
        """Returns the saved and the peak bytes."""

    @abstractmethod
    def collective_s(self, op: str, ranks: int, stride: int, size_bytes: float, hosts: int = 1) -> float:
        """`hosts` is how many the ranks are on."""

    @property
    def send_overlap(self) -> float:
        """This is the share of a send between stages that compute beside it hides."""
        return self.overlap

    @property
    def copied_byte_s(self) -> float:
        return 2 * self.element_s / UPDATE_BYTES  # Both wait for memory alone.

    def exposed_s(self, traffic_s: float, beside_s: float) -> float:
        """Returns what traffic adds to a step when this much compute runs beside it."""
        return traffic_s - self.overlap * min(traffic_s, beside_s)

    def offloading_s(self, size_bytes: float, beside_s: float) -> float:
        """Returns what a copy to or from host memory adds. On a CPU, nothing runs beside it."""
        copy_s = size_bytes * self.offload.byte_s
        return copy_s - COPY_OVERLAP * bool(self.host_factor) * min(copy_s, beside_s)


def assumed_offload(bytes_per_s: float, ranks_on_host: int) -> OffloadSample:
    return OffloadSample(byte_s=1 / bytes_per_s, element_s=HOST_ELEMENT_S * ranks_on_host)


class Lookup(HardwareCosts):
    def __init__(self, profile: Profile) -> None:
        self._profile, self.overlap = profile, profile.overlap
        self.attended_share = profile.data.attended_share if profile.data else 1.0
        self.documents = profile.documents
        self.offload = profile.offload or assumed_offload(25e9, max(profile.hardware.ranks_by_host))
        self.token_bytes = 2 if profile.precision == "bf16" else 4
        self.host_factor = float(profile.hardware.device_type == "cuda")
        self.element_s = median(sample.time_s / sample.elements for sample in profile.optimizer)
        self.splits = {(sample.block, sample.split) for sample in profile.blocks if sample.split != "tp"}
        self._curve, self._sweep = cache(self._nearest_curve), cache(self._nearest_sweep)
        self._shard = cache(self._read_shard)

    def shard_s(self, block: str, degree: int, units: int, tokens: int, split: SplitName = "tp") -> np.ndarray:
        return self._shard(block, split, False, degree, units, tokens, "forward_s", "backward_s")

    def shard_bytes(self, block: str, options: BlockOptions, degree: int, units: int, tokens: int) -> np.ndarray:
        return self._shard(block, options.split, options.recompute, degree, units, tokens, "saved_bytes", "peak_bytes")

    def _read_shard(
        self, block: str, split: SplitName, recompute: Recompute, degree: int, units: int, tokens: int, *fields: str
    ) -> np.ndarray:
        curve = self._curve(block, split, recompute, degree, units)
        counts = [0, *(sample.tokens for sample in curve)]
        values = [_interpolate(tokens, counts, [0, *(getattr(s, field) for s in curve)]) for field in fields]
        return np.array(values) * units / curve[0].units

    def _nearest_curve(
        self, block: str, split: SplitName, recompute: Recompute, degree: int, units: int
    ) -> list[BlockSample]:
        def distance(sample: BlockSample) -> tuple[bool, float, int]:
            return sample.recompute != recompute, abs(math.log(sample.units / units)), abs(sample.degree - degree)

        own = (s for s in self._profile.blocks if (s.block, s.split) == (block, split))
        if not (samples := [s for s in own if s.recompute in (False, recompute)]):
            raise InputError(
                f"The profile has no measurement of {block} under {split}. Make it again, on 2 ranks or more."
            )
        near = min(samples, key=distance)
        alike = (s for s in samples if (s.recompute, s.units, s.degree) == (near.recompute, near.units, near.degree))
        return sorted(alike, key=lambda sample: sample.tokens)

    def collective_s(self, op: str, ranks: int, stride: int, size_bytes: float, hosts: int = 1) -> float:
        return 0.0 if ranks == 1 else _interpolate(size_bytes, *self._sweep(op, ranks, stride, hosts > 1))

    def _nearest_sweep(self, op: str, ranks: int, stride: int, between_hosts: bool) -> tuple[tuple[float, ...], ...]:
        def distance(s: CollectiveSample) -> tuple[int, ...]:
            return s.op != op, bool(s.between_hosts) != between_hosts, abs(s.ranks - ranks), abs(s.stride - stride)

        def sweep(s: CollectiveSample) -> object:
            return s.op, s.ranks, s.stride, s.between_hosts

        near = sweep(min(self._profile.collectives, key=distance))
        points = sorted((s.bytes, s.time_s) for s in self._profile.collectives if sweep(s) == near)
        return tuple(zip(*points, strict=True))


def _interpolate(x: float, xs: Sequence[float], ys: Sequence[float]) -> float:
    return ys[-1] * x / xs[-1] if x > xs[-1] else float(np.interp(x, xs, ys))
