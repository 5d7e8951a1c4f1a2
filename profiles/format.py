"""The profile file. See docs/reference/files.md."""

import hashlib
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainer.errors import InputError
from trainer.files import Record, parse_record, read_json
from trainer.layout.documents.load import DocumentLoad
from trainer.plan import Count, Lora, Positive, Quantize, Recompute, Seconds, SplitName

CollectiveOp = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]


class Device(Record):
    """One rank's device. A reading that the device or its driver does not offer is absent."""

    name: str
    memory_bytes: int  # For a CPU, the whole machine's.
    uuid: str | None = None
    free_bytes: int | None = None  # On a GPU, what was left with this rank's context and first communicator made.
    host_memory_bytes: int | None = None  # For a GPU, its machine's.
    threads: int | None = None
    max_clock_mhz: int | None = None
    max_memory_clock_mhz: int | None = None
    power_limit_w: float | None = None
    pcie_generation: int | None = None
    pcie_lanes: int | None = None
    nvlinks: int | None = None


class Connection(Record):
    ranks: list[int]
    kind: Literal["nvlink", "pcie", "unknown"]
    pcie_path: str | None = None


class Hardware(Record):
    device_type: Literal["cpu", "cuda"]
    devices: list[Device]
    connections: list[Connection] = Field(default_factory=list)  # Inside hosts.
    hosts: list[Count] | None = None  # The number of ranks on each, if there are several.

    @property
    def ranks_by_host(self) -> tuple[int, ...]:
        return tuple(self.hosts or [len(self.devices)])

    @property
    def fingerprint(self) -> str:
        """It is equal for machines of one build. Plans and studies store it, so it must not change."""
        devices = [(device.name, round(device.memory_bytes / 2**30), device.threads) for device in self.devices]
        links = [(connection.ranks, connection.kind) for connection in self.connections]
        build = (self.device_type, devices, links, *([self.hosts] if self.hosts else []))
        return hashlib.sha256(repr(build).encode()).hexdigest()[:16]

    @property
    def summary(self) -> str:
        names = Counter(
            f"{d.name} ({d.memory_bytes / 2**30:.0f} GiB" + (f", {d.threads}-thread ranks)" if d.threads else ")")
            for d in self.devices
        )
        kinds: list[str] = sorted({connection.kind for connection in self.connections})
        kinds += [f"on hosts of {' + '.join(map(str, self.hosts))} ranks"] if self.hosts else []
        return ", ".join([*(f"{count} × {name}" for name, count in names.items()), *kinds])


class BlockSample(Record):
    """One shard of one block, with its norm and residual, and with no communication."""

    block: str  # The first of its class of identical blocks.
    split: SplitName = "tp"
    degree: Count
    units: Count
    tokens: Count  # The group's.
    recompute: Recompute
    forward_s: Seconds | None = None  # With `recompute` only the memory is measured.
    backward_s: Seconds | None = None
    saved_bytes: int  # What the forward leaves for the backward.
    peak_bytes: int  # The most that is live in its forward or backward, above what was live before its forward.

    @model_validator(mode="after")
    def _timed(self) -> Self:
        if not self.recompute and None in (self.forward_s, self.backward_s):
            raise ValueError("needs forward_s and backward_s.")
        return self


class OptimizerSample(Record):
    """What a step does once for each element held: clearing gradients, their norm, clipping and the update."""

    elements: Count
    time_s: Seconds


class OffloadSample(Record):
    """These are one rank's times, while all ranks of its host do the same."""

    byte_s: Seconds  # For a copy between the device and pinned host memory.
    element_s: Seconds  # For the update in host memory, and the weight's cast there.


class _Collective(Record):
    op: CollectiveOp
    ranks: Count
    stride: Count = 1  # The distance between members: 1 for a block's group, its degree for the replicas of a shard.
    between_hosts: bool | None = None

    @property
    def among(self) -> str:
        apart = f", {self.stride} apart" if self.stride > 1 else ""
        return f"{self.ranks} ranks{apart}{', between hosts' if self.between_hosts else ''}"


class CollectiveSample(_Collective):
    hosts: Count | None = None  # How many its ranks are on, where a log says so.
    bytes: Count
    time_s: Annotated[float, Field(gt=0)]


class LinkSummary(_Collective):
    latency_s: Seconds  # The time of the smallest message.
    bandwidth_bytes_per_s: float  # `bytes` over `time_s` of the largest: nccl-tests' algbw.


class ProfiledDocuments(Record):
    """These are the fields of a DocumentLoad."""

    lengths: Annotated[list[Annotated[list[Count], Field(min_length=2, max_length=2)]], Field(min_length=1)]
    longest: Count
    filled: Positive

    @classmethod
    def of(cls, load: DocumentLoad) -> Self:
        return cls(lengths=list(map(list, load.lengths)), longest=load.longest, filled=load.filled)


class ProfiledData(Record):
    """This names the data whose rows the blocks ran on."""

    name: str
    fingerprint: str
    attended_share: Positive  # Attention's arithmetic, over that of rows which are one document each.
    documents: ProfiledDocuments | None = None  # It is set for a step that is sized in tokens.


class Profile(Record):
    version: Literal[1] = 1
    model: str
    model_fingerprint: str
    world_size: Count
    seq_len: Count
    global_batch: Count  # With `batch_tokens`, these are the rows that stand for the documents.
    batch_tokens: Count | None = None
    lora: Lora | None = None
    quantize: Quantize | None = None
    data: ProfiledData | None = None  # None means random tokens.
    precision: Literal["fp32", "bf16"]
    compiled: bool | None = None  # Whether the blocks ran fused.
    software: dict[str, str]
    hardware_fingerprint: str
    hardware: Hardware
    overlap: Annotated[float, Field(ge=0, le=1)]  # The share of a gradient sum that compute beside it hides.
    speeds: list[Positive] | None = None  # By rank, if they differ. The times below are at speed 1.
    links: list[LinkSummary]
    optimizer: Annotated[list[OptimizerSample], Field(min_length=1)]
    offload: OffloadSample | None = None
    blocks: list[BlockSample]
    collectives: list[CollectiveSample]

    @property
    def data_name(self) -> str | None:
        return self.data.name if self.data else None

    @property
    def documents(self) -> DocumentLoad | None:
        if not (own := self.data and self.data.documents):
            return None
        return DocumentLoad(tuple((length, count) for length, count in own.lengths), own.longest, own.filled)

    @property
    def data_fingerprint(self) -> str | None:
        return self.data.fingerprint if self.data else None

    @model_validator(mode="after")
    def _agrees_with_its_size(self) -> Self:
        if self.speeds is not None and len(self.speeds) != self.world_size:
            raise ValueError(f"has {len(self.speeds)} speeds for {self.world_size} ranks.")
        if self.hardware.hosts and sum(self.hardware.hosts) != self.world_size:
            raise ValueError(f"has hosts of {self.hardware.hosts} ranks, for {self.world_size} in all.")
        return self


class LinkProfile(Record):
    """Collectives alone, from the logs of nccl-tests."""

    version: Literal[1] = 1
    source: Literal["nccl-tests"]
    device: str
    logs: list[str]
    collectives: Annotated[list[CollectiveSample], Field(min_length=1)]


def load_any_profile(path: Path) -> Profile | LinkProfile:
    fields = read_json(path)
    return parse_record(LinkProfile, fields, path) if "source" in fields else parse_record(Profile, fields, path)


def load_profile(path: Path) -> Profile:
    if isinstance(profile := load_any_profile(path), LinkProfile):
        raise InputError(
            f"{path}: has the collectives of nccl-tests, and no times of a model. It serves `autotune plan` and "
            "`predict`. For a search, make a profile with `autotune profile --model`."
        )
    return profile
