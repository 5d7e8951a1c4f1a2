"""What the ranks run on: GPUs and their connections through NVML, or the CPU."""

import platform
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import combinations
from pathlib import Path
from typing import Any

import psutil
import pynvml
import torch
import torch.distributed as dist

from profiles.degrees import Hosts, host_ranks, hosts_of
from profiles.format import Connection, Device, Hardware
from trainer.comm.world import gathered
from trainer.limits import MOST_UNEQUAL, MemoryLimits, Sizes
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

GPU_SHARE, RAM_SHARE = 0.9, 0.8
ALIKE = 1.15  # GPUs whose usable memory differs by less all get the least, which keeps their plans even.
COMMUNICATORS_BYTES = 3 * 2**30  # Left free for those that a plan makes. Its trial finds what they really take.
PCIE_PATHS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "same board",
    pynvml.NVML_TOPOLOGY_SINGLE: "one switch",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "several switches",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "host bridge",
    pynvml.NVML_TOPOLOGY_NODE: "same NUMA node",
    pynvml.NVML_TOPOLOGY_SYSTEM: "across NUMA nodes",
}


def find_hardware(supervisor: Supervisor, world_size: int, device_type: str, log: Path) -> Hardware:
    """Asks the ranks, since only CUDA knows which GPU each one gets, and the supervisor never touches CUDA."""
    hosts = hosts_of(supervisor.cluster.hosts, range(world_size)) if supervisor.cluster else (world_size,)
    found = supervisor.call(_own_host, hosts, world_size=world_size, device_type=device_type, log=log, silence_s=600)
    parts = [(ranks.start, found[ranks.start]) for ranks in host_ranks(hosts)]
    moved = (
        c.model_copy(update={"ranks": [first + r for r in c.ranks]}) for first, part in parts for c in part.connections
    )
    return Hardware(
        device_type=found[0].device_type,
        devices=[device for _, part in parts for device in part.devices],
        connections=list(moved),
        hosts=list(hosts) if hosts[1:] else None,
    )


def _own_host(worker: Worker, hosts: Hosts) -> Hardware | None:
    """Each host's first rank describes it, since NVML sees only that host's GPUs."""
    dist.barrier()  # So that the free memory is read with every rank connected.
    devices = gathered(own_device(worker))
    if not (ranks := next((ranks for ranks in host_ranks(hosts) if ranks.start == worker.rank), None)):
        return None
    own = devices[ranks.start : ranks.stop]
    return describe_gpus(own) if worker.device.type == "cuda" else Hardware(device_type="cpu", devices=own)


def gpu_uuid(device: torch.device) -> str:
    """Spells a GPU's UUID as NVML does."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def own_device(worker: Worker) -> Device:
    if worker.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(worker.device)
        free_bytes = torch.cuda.mem_get_info(worker.device)[0]
        return Device(
            name=gpu.name,
            memory_bytes=gpu.total_memory,
            uuid=gpu_uuid(worker.device),
            free_bytes=free_bytes,
            host_memory_bytes=psutil.virtual_memory().total,
        )
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    clock = psutil.cpu_freq()
    return Device(
        name=next(names, platform.machine()),
        memory_bytes=psutil.virtual_memory().total,
        threads=torch.get_num_threads(),
        max_clock_mhz=round(clock.max or clock.current) if clock else None,
    )


def describe_gpus(devices: list[Device]) -> Hardware:
    """Adds NVML's readings to what CUDA knows."""
    with open_nvml([device.uuid for device in devices]) as handles:
        if handles is None:
            return Hardware(device_type="cuda", devices=devices)
        return Hardware(
            device_type="cuda",
            devices=[d.model_copy(update=_readings(handle)) for d, handle in zip(devices, handles, strict=True)],
            connections=[_connection(a, b, handles[a], handles[b]) for a, b in combinations(range(len(devices)), 2)],
        )


@contextmanager
def open_nvml(uuids: Sequence[str | None]) -> Iterator[list[Any] | None]:
    """Yields each GPU's handle, or None with no driver. NVML has its own order, so GPUs are matched by UUID."""
    with ExitStack() as stack:
        handles = None
        if any(uuids):
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                stack.callback(read_nvml, pynvml.nvmlShutdown)
                handles = [read_nvml(pynvml.nvmlDeviceGetHandleByUUID, uuid) for uuid in uuids]
        yield handles


def read_nvml(query: Callable[..., Any], *args: Any) -> Any:
    """Returns None where there is no such reading. Any NVML query may be unsupported, on any GPU."""
    try:
        return None if any(arg is None for arg in args) else query(*args)
    except pynvml.NVMLError:
        return None


def _readings(handle: Any) -> dict[str, Any]:
    milliwatts = read_nvml(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)
    links = [read_nvml(pynvml.nvmlDeviceGetNvLinkState, handle, link) for link in range(pynvml.NVML_NVLINK_MAX_LINKS)]
    return {
        "max_clock_mhz": read_nvml(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
        "max_memory_clock_mhz": read_nvml(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM),
        "power_limit_w": None if milliwatts is None else milliwatts / 1000,
        "pcie_generation": read_nvml(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
        "pcie_lanes": read_nvml(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
        "nvlinks": None if set(links) == {None} else links.count(pynvml.NVML_FEATURE_ENABLED),
    }


def _connection(a: int, b: int, first: Any, second: Any) -> Connection:
    nvlink = read_nvml(pynvml.nvmlDeviceGetP2PStatus, first, second, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    path = PCIE_PATHS.get(read_nvml(pynvml.nvmlDeviceGetTopologyCommonAncestor, first, second))
    if nvlink == pynvml.NVML_P2P_STATUS_OK:
        return Connection(ranks=[a, b], kind="nvlink", pcie_path=path)
    return Connection(ranks=[a, b], kind="pcie" if path else "unknown", pcie_path=path)


def usable_memory_bytes(hardware: Hardware) -> int:
    """Returns what every rank may reserve for tensors. The rest is for CUDA, NCCL, other programs or the system."""
    return min(_usable_by_rank(hardware))


def memory_limits(hardware: Hardware, asked: Sizes | None = None, host_bytes: int | None = None) -> MemoryLimits:
    """Finds the limits that are not given. A CPU rank's own memory is the host's, so by default it offloads nothing."""
    usable = _usable_by_rank(hardware)
    alike = max(usable) < ALIKE * min(usable) or len(usable) > MOST_UNEQUAL
    if host_bytes is None:
        host_bytes = int(RAM_SHARE * min(device.host_memory_bytes or 0 for device in hardware.devices))
    return MemoryLimits.of(asked or (min(usable) if alike else usable), hardware.ranks_by_host, host_bytes)


def _usable_by_rank(hardware: Hardware) -> tuple[int, ...]:
    if hardware.device_type == "cpu":
        return (int(RAM_SHARE * min(device.memory_bytes for device in hardware.devices) / max(hardware.ranks_by_host)),)
    sharing = Counter(device.uuid for device in hardware.devices if device.uuid)

    def usable(gpu: Device) -> float:
        free = gpu.memory_bytes if gpu.free_bytes is None else gpu.free_bytes
        spare = min(COMMUNICATORS_BYTES, free / 4) if hardware.devices[1:] else 0
        return min(GPU_SHARE * gpu.memory_bytes, free - spare) / max(sharing[gpu.uuid or ""], 1)

    return tuple(int(usable(gpu)) for gpu in hardware.devices)
