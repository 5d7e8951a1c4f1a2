"""NVML, against a fake that numbers the GPUs in another order than CUDA and lacks some readings."""

import json
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch

from profiles.devices import describe_gpus, find_hardware, usable_memory_bytes
from profiles.format import Device
from profiles.health import Health
from profiles.sensors import Sensors, abnormal
from tests.profiles import nvml_tape

FULL = {"sm": 1980, "memory": 2619, "milliwatts": 700_000, "generation": 5, "lanes": 16, "links": [1, 1, 0, 1]}
GPUS = {"GPU-c": {}, "GPU-b": {**FULL, "milliwatts": 350_000}, "GPU-a": FULL}  # In NVML's order.
SEEN_BY_CUDA = [Device(name="H100", memory_bytes=80 * 2**30, uuid=f"GPU-{letter}") for letter in "abc"]


@pytest.fixture
def nvml(monkeypatch):
    def reading(handle, key):
        if key not in GPUS[handle]:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return GPUS[handle][key]

    def by_uuid(uuid):
        if uuid not in GPUS:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    def link_state(handle, link):
        if link >= len(reading(handle, "links")):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return GPUS[handle]["links"][link]

    def p2p(first, second, capability):
        assert capability == pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        return pynvml.NVML_P2P_STATUS_OK if reading(first, "links") and reading(second, "links") else None

    calls = []
    clocks = {pynvml.NVML_CLOCK_SM: "sm", pynvml.NVML_CLOCK_MEM: "memory"}
    for name, fake in {
        "nvmlInit": lambda: calls.append("init"),
        "nvmlShutdown": lambda: calls.append("shutdown"),
        "nvmlDeviceGetHandleByIndex": lambda index: list(GPUS)[index],
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetMaxClockInfo": lambda handle, clock: reading(handle, clocks[clock]),
        "nvmlDeviceGetEnforcedPowerLimit": lambda handle: reading(handle, "milliwatts"),
        "nvmlDeviceGetMaxPcieLinkGeneration": lambda handle: reading(handle, "generation"),
        "nvmlDeviceGetMaxPcieLinkWidth": lambda handle: reading(handle, "lanes"),
        "nvmlDeviceGetNvLinkState": link_state,
        "nvmlDeviceGetP2PStatus": p2p,
        "nvmlDeviceGetTopologyCommonAncestor": lambda first, second: pynvml.NVML_TOPOLOGY_HOSTBRIDGE,
    }.items():
        monkeypatch.setattr(pynvml, name, fake)
    return calls


def test_gpus_are_matched_by_uuid_and_unsupported_readings_are_left_out(nvml):
    hardware = describe_gpus(SEEN_BY_CUDA)
    first, second, third = hardware.devices
    assert (first.power_limit_w, second.power_limit_w) == (700, 350)
    assert (first.max_clock_mhz, first.max_memory_clock_mhz) == (1980, 2619)
    assert (first.pcie_generation, first.pcie_lanes, first.nvlinks) == (5, 16, 3)
    assert third == SEEN_BY_CUDA[2]
    assert [(c.ranks, c.kind) for c in hardware.connections] == [([0, 1], "nvlink"), ([0, 2], "pcie"), ([1, 2], "pcie")]
    assert hardware.summary == "3 × H100 (80 GiB), nvlink, pcie"
    assert usable_memory_bytes(hardware) == 72 * 2**30
    assert nvml == ["init", "shutdown"]


def test_a_gpu_that_nvml_does_not_know_keeps_what_cuda_said(nvml):
    devices = [SEEN_BY_CUDA[0], Device(name="slice", memory_bytes=2**30, uuid="GPU-z")]
    hardware = describe_gpus(devices)
    assert hardware.devices[1] == devices[1] and hardware.connections[0].kind == "unknown"


def test_energy_and_throttling_are_read_from_the_ranks_own_gpu(nvml, monkeypatch):
    def supported(values):
        def query(handle):
            if handle != "GPU-b":
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return values.pop(0)

        return query

    monkeypatch.setattr("profiles.sensors.gpu_uuid", lambda device: f"GPU-{'abc'[device.index]}")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", supported([7_000, 7_000, 357_000]))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", supported([0x1, 0x4, 0x42]))
    with Sensors(torch.device("cuda", 1)) as sensors:
        sensors.sample()
        assert (sensors.throttled, sensors.energy_j()) == ([], None), "idle is no throttle, and 0 J is no reading"
        sensors.sample()
        sensors.sample()
        assert (sensors.throttled, sensors.energy_j()) == (["hardware thermal slowdown", "power cap"], 350)
    for device in (torch.device("cuda", 2), torch.device("cpu")):
        with Sensors(device) as sensors:
            sensors.sample()
            assert (sensors.throttled, sensors.energy_j()) == (None, None)
    assert nvml == ["init", "shutdown"] * 2


def test_a_power_cap_is_worth_a_word_only_where_ranks_differ():
    capped, hot = ["power cap"], ["power cap", "thermal slowdown"]
    assert abnormal(capped, [capped]) == abnormal(capped, [capped, hot, None]) == []
    assert abnormal(hot, [capped, hot]) == ["thermal slowdown"]
    assert abnormal(capped, [capped, []]) == capped


def test_a_rank_gets_what_its_gpu_has_free(nvml):
    a, b, _ = (device.model_copy(update={"free_bytes": 50 * 2**30}) for device in SEEN_BY_CUDA)
    usable_gib = [usable_memory_bytes(describe_gpus(devices)) / 2**30 for devices in ([a], [a, b], [a, a])]
    assert usable_gib == [50, 47, 23.5]


def test_recorded_replies_give_the_same_readings(nvml, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda _: 0x4)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda _: 7_000)
    own = json.loads(json.dumps(nvml_tape.record(SEEN_BY_CUDA)))
    assert own["readings"]["hardware"] == describe_gpus(SEEN_BY_CUDA).model_dump(mode="json")
    monkeypatch.undo()
    for tape in (own, *(json.loads(path.read_text()) for path in Path(__file__).parents[1].glob("fixtures/nvml/*"))):
        assert nvml_tape.replay(tape) == tape["readings"]


def test_no_driver(monkeypatch):
    def absent():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", absent)
    assert describe_gpus(SEEN_BY_CUDA).devices == SEEN_BY_CUDA


def test_the_fingerprint_tells_builds_apart_but_not_twins(nvml):
    a, b, c = SEEN_BY_CUDA
    assert describe_gpus([a, b]).fingerprint == describe_gpus([b, a]).fingerprint != describe_gpus([a, c]).fingerprint


def test_the_real_devices(supervisor, device_type, tmp_path):
    (device,) = find_hardware(supervisor, 1, device_type, tmp_path / "log").devices
    assert device.name and device.memory_bytes > 2**30
    assert device.max_clock_mhz if device_type == "cuda" else device.threads


def test_a_sick_gpu_is_described_by_what_has_happened_since_the_start(nvml, monkeypatch):
    ecc, xids, freed = {0: 5, 1: 0}, {"GPU-b": [], "GPU-a": []}, []

    def only_b(value):
        def query(handle, *args):
            if handle != "GPU-b":
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return value(*args)

        return query

    def next_event(events, timeout_ms):
        if timeout_ms or not xids.get(events.gpu):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return SimpleNamespace(eventData=xids[events.gpu].pop())

    for name, fake in {
        "nvmlEventSetCreate": SimpleNamespace,
        "nvmlEventSetFree": freed.append,
        "nvmlDeviceRegisterEvents": lambda handle, kinds, events: setattr(events, "gpu", handle),
        "nvmlEventSetWait_v2": next_event,
        "nvmlDeviceGetTotalEccErrors": only_b(lambda kind, counter: ecc[kind]),
        "nvmlDeviceGetCurrentClocksEventReasons": only_b(lambda: 0x20),
        "nvmlDeviceGetClockInfo": only_b(lambda clock: 600),
    }.items():
        monkeypatch.setattr(pynvml, name, fake)
    with Health(SEEN_BY_CUDA) as health:
        ecc[1], xids["GPU-b"], xids["GPU-a"] = 2, [48, 48], [79]
        assert [health.describe(index) for index in range(3)] == [
            "NVML, of GPU 0: Xid 79.",
            "NVML, of GPU 1: its clock is held at 600 MHz by thermal slowdown, 2 uncorrected ECC errors, Xid 48.",
            "",
        ]
    assert len(freed) == 3 and nvml == ["init", "shutdown"]
