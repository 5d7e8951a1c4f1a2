"""What --hardware names, with its options: a card, a mix of cards, a profile of nccl-tests, or one of the model."""

import math
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from statistics import median

from autotune.cost.gpu.arithmetic import Arithmetic
from autotune.cost.gpu.calibrated import Calibrated
from autotune.cost.gpu.roofline import Roofline
from autotune.cost.lookup import Lookup
from autotune.cost.ranges import Ranges, ranges_of
from autotune.cost.topology import Topology
from profiles.cards import find_cards
from profiles.data.sample import DataSample
from profiles.degrees import Hosts, fill_hosts
from profiles.devices import GPU_SHARE, memory_limits
from profiles.format import LinkProfile, Profile, load_any_profile
from profiles.known import KNOWN, Gpu, between_hosts, gpu_named, pcie_curve
from profiles.network import RINGS, Network
from trainer.data.workload import Workload
from trainer.errors import InputError
from trainer.limits import MemoryLimits, Sizes
from trainer.models.source import ModelSource
from trainer.run.config.data import other_data_words
from trainer.units import counted, format_bytes

NODE_SIZE, MAX_NODE_SIZE = 8, 72
HOST_BYTES = 2**38  # Each host is assumed to have this much for offloading.
NETWORK_GBPS = 400.0  # For a profile of one host whose GPU is not known.


@dataclass(frozen=True)
class HardwareOptions:
    """The options that describe the hardware, as the command line gives them."""

    name: str
    node_size: int | None = None
    network_gbps: float | None = None
    links: Path | None = None


class _Extended(Lookup):
    """A profile's own times inside a host, and a fitted network's between any number of hosts."""

    def __init__(self, profile: Profile, network: Network, refitted_inside: bool) -> None:
        super().__init__(profile)
        self._network, self._refitted_inside = network, refitted_inside

    def collective_s(self, op: str, ranks: int, stride: int, size_bytes: float, hosts: int = 1) -> float:
        if hosts > 1 or self._refitted_inside:
            return self._network.time_s(op, ranks, hosts, size_bytes)
        return super().collective_s(op, ranks, stride, size_bytes)


def _rate(card: Gpu) -> float:
    return median(card.matmul_tflops)


def _weakest(cards: list[Gpu]) -> Gpu:
    """The slowest card is the unit of speed. A mix has no NVLink, and talks at the rate of its worst link."""
    if len(kinds := set(cards)) == 1:
        return cards[0]
    host = min(card.host_bytes_per_s for card in kinds)
    curve = pcie_curve(min(0.8 * host, *(card.all_gather.bytes_per_s for card in kinds)) / 1e9)
    return min(cards, key=_rate)._replace(all_gather=curve, all_reduce=curve, host_bytes_per_s=host)


class PlannedCluster:
    """Hosts of one kind, as many as a plan needs, or a mix of cards."""

    def __init__(self, given: HardwareOptions) -> None:
        if given.node_size is not None and not 1 <= given.node_size <= MAX_NODE_SIZE:
            raise InputError(f"--node-size is {given.node_size}. Use 1 to {MAX_NODE_SIZE}.")
        if given.network_gbps is not None and not 0.001 <= given.network_gbps <= 1e5:
            raise InputError(f"--network is {given.network_gbps}. Give each GPU's Gbit/s, from 0.001 to 100000.")
        self._given = given
        self.gpu, self.cards = find_cards(given.name)  # `cards` has each rank's, if they are counted.
        self.gpu = _weakest(self.cards) if self.cards else self.gpu
        found = None if self.gpu else load_any_profile(Path(given.name))
        links = load_any_profile(given.links) if given.links else found if isinstance(found, LinkProfile) else None
        if isinstance(links, Profile):
            raise InputError(f"--links is {given.links}. Give a file from `autotune profile --from-nccl-tests`.")
        self.profile, self._links = found if isinstance(found, Profile) else None, links
        if isinstance(found, LinkProfile):
            if not (gpu := gpu_named(found.device)):
                raise InputError(
                    f"{given.name}: has no times of a model, and its GPU, {found.device}, is not known. Give it as "
                    f"--links, with a profile or one of {', '.join(KNOWN)} as --hardware."
                )
            self.gpu = gpu
        elif self.profile:
            if not self.profile.hardware.devices:
                raise InputError(f"{given.name}: lists no devices. Make the profile again.")
            self.gpu = gpu_named(self.profile.hardware.devices[0].name)
        self._one_card = bool(self.profile and self.profile.world_size == 1 and self.gpu)  # Its links are its kind's.
        measured = max(self.profile.hardware.ranks_by_host) if self.profile and not self._one_card else NODE_SIZE
        logged = [math.ceil(s.ranks / s.hosts) for s in links.collectives if s.hosts] if links else []
        self.node_size = given.node_size or (measured if self.profile else max(logged, default=measured))
        self._inside_refitted = bool(links and any(sample.hosts == 1 for sample in links.collectives))
        if self.profile and self.node_size > measured and not (self._inside_refitted or self._one_card):
            raise InputError(
                f"--node-size is {self.node_size}, but {given.name} was measured on hosts of {measured}. Use at most "
                "that, or give --links."
            )
        if links and self.gpu and self._inside_refitted and (gpu_named(links.device) or self.gpu).name != self.gpu.name:
            warnings.warn(
                f"--links is from {links.device}, and its times inside a host now stand for {self.gpu.name}'s.",
                stacklevel=2,
            )
        self.network, self._between_words = self._network()

    def _network(self) -> tuple[Network, str]:
        gbps = self._given.network_gbps or (self.gpu.network_gbps if self.gpu else NETWORK_GBPS)
        samples = []
        if profile := self.profile:
            size = max(profile.hardware.ranks_by_host)
            samples = [
                s.model_copy(update={"hosts": min(max(math.ceil(s.ranks * s.stride / size), 2), s.ranks)})
                if s.between_hosts
                else s
                for s in profile.collectives
            ]
        logged = self._links.collectives if self._links else []
        inside = self.gpu.network.inside if self.gpu else {}
        network = Network(inside, between_hosts(gbps)).refitted(samples).refitted(logged)
        between = {sample.op for sample in (*samples, *logged) if sample.between_hosts}
        if self._given.network_gbps:
            return Network(network.inside, between_hosts(gbps)), f"{gbps:g} Gbit/s a rank"
        if not between.intersection(RINGS):
            sends = " for all but sends" if "send_recv" in between else ""
            return network, f"an assumed {gbps:g} Gbit/s a rank{sends}"
        sends = "" if "send_recv" in between else f", with sends at an assumed {gbps:g} Gbit/s"
        return network, f"the measured network{sends}"

    def hosts(self, world_size: int) -> Hosts:
        if self._as_measured(world_size) and self.profile:
            return self.profile.hardware.ranks_by_host
        return fill_hosts(world_size, self.node_size)

    def _as_measured(self, world_size: int) -> bool:
        unchanged = self._given == HardwareOptions(self._given.name)
        return bool(self.profile and self.profile.world_size == world_size and unchanged)

    def topology(
        self, source: ModelSource, seq_len: int, world_size: int, doubting: bool = False, data: DataSample | None = None
    ) -> Topology:
        """With no `data`, a profile stands for whatever it was measured on."""
        network = replace(self.network, doubting=doubting)
        if not (profile := self.profile):
            assert self.gpu
            arithmetic, hosts = Arithmetic(source, seq_len, data.workload if data else None), self.hosts(world_size)
            speeds = tuple(round(_rate(card) / _rate(self.gpu), 2) for card in self._mix(world_size))
            return Topology(
                Roofline(self.gpu, network, arithmetic, max(hosts), world_size),
                hosts,
                speeds if len(set(speeds)) > 1 else None,
            )
        lacking = source.shape.classes.keys() - {sample.block for sample in profile.blocks}
        if lacking or (profile.model_fingerprint, profile.seq_len) != (source.shape.fingerprint, seq_len):
            raise InputError(
                f"{self._given.name} is the profile of {profile.model} at {profile.seq_len} tokens a sequence, and "
                f"this is {source.name} at {seq_len}. Make a profile for this job."
            )
        if (profile.lora, profile.quantize) != (source.lora, source.quantize):
            raise InputError(f"{self._given.name} was measured with other LoRA options. Make a profile for this job.")
        if data and (other := other_data_words(profile.data_name, profile.data_fingerprint, data.data)):
            raise InputError(
                f"{self._given.name} was measured {other}. Make it with `autotune profile` and the same --data, or "
                "leave out --data."
            )
        if self._as_measured(world_size):
            return replace(Topology.of(profile), hosts=self.hosts(world_size))
        if self._one_card:
            workload = data.workload if data else replace(Workload.plain(seq_len), load=profile.documents)
            arithmetic, hosts = Arithmetic(source, seq_len, workload), self.hosts(world_size)
            return Topology(Calibrated(profile, self.gpu, network, arithmetic, max(hosts), world_size), hosts)
        return Topology(_Extended(profile, network, self._inside_refitted), self.hosts(world_size))

    def _mix(self, world_size: int) -> list[Gpu]:
        """Returns each rank's card, if they differ."""
        if self.cards and len(self.cards) != world_size and self.mixed:
            raise InputError(
                f"--hardware has {counted(len(self.cards), 'card')}, but the job has {counted(world_size, 'rank')}."
            )
        return self.cards if self.mixed else []

    @cached_property
    def mixed(self) -> bool:
        return len(set(self.cards)) > 1

    def flops(self, world_size: int) -> float | None:
        return self.gpu and (sum(card.flops for card in self._mix(world_size)) or self.gpu.flops * world_size)

    def limits(self, world_size: int, asked: Sizes | None = None, host_bytes: int | None = None) -> MemoryLimits:
        usable: Sizes
        if self.profile:
            measured = memory_limits(self.profile.hardware)
            usable = measured.by_rank if self._as_measured(world_size) else measured.least
        else:
            assert self.gpu
            usable = tuple(int(GPU_SHARE * card.memory_gib * 2**30) for card in self._mix(world_size) or [self.gpu])
        if host_bytes is None:
            host_bytes = 0 if self.profile and self.profile.hardware.device_type == "cpu" else HOST_BYTES
        most, found = (MemoryLimits.of(each, self.hosts(world_size), host_bytes) for each in (usable, asked or usable))
        ranks = range(max(len(most.by_rank), len(found.by_rank)))
        if over := [found.at(rank) for rank in ranks if found.at(rank) > most.at(rank) / GPU_SHARE + 1]:
            warnings.warn(f"--memory-limit is {format_bytes(over[0])}, which is more than a rank has.", stacklevel=2)
        return found

    @property
    def memory_error(self) -> float:
        """A plan leaves this headroom. A profile's own counts are closer than a formula."""
        return 0.05 if self.profile and not self._one_card else 0.1

    def ranges(self, source: ModelSource) -> Ranges:
        on_cpus = self.profile and not self.gpu and not self.profile.hardware.devices[0].uuid
        return ranges_of(bool(on_cpus), source.shape.routed)

    def words(self, world_size: int) -> str:
        gpu: Gpu | None = None if self.profile else self.gpu
        device = gpu.name if gpu else f"{self.profile.hardware.devices[0].name} as profiled" if self.profile else ""
        device += f" on {self.profile.data_name}" if self.profile and self.profile.data else ""
        hosts = self.hosts(world_size)
        sizes = " and ".join(f"{counted(n, 'host')} of {size}" for size, n in Counter(hosts).items())
        placed = f", in {sizes}, over {self._between_words}" if len(hosts) > 1 else ""
        mix = " + ".join(f"{len(list(run))} × {card.name}" for card, run in groupby(self._mix(world_size)))
        return f"{mix or f'{world_size:,} × {device}'}{placed}" + (
            ", with the collectives of nccl-tests" if self._links else ""
        )
