"""Records NVML's replies, and plays them back: python -m tests.profiles.nvml_tape FILE.

test_devices plays each file in tests/fixtures/nvml.
"""

import json
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pynvml
import torch

from profiles.devices import describe_gpus, gpu_uuid, open_nvml, read_nvml
from profiles.format import Device
from profiles.sensors import throttle_reasons

QUERIES = [name for name in dir(pynvml) if name.startswith("nvmlDeviceGet")]


def readings(devices):
    with open_nvml([device.uuid for device in devices]) as handles:
        sensors = [
            [throttle_reasons(handle), read_nvml(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)]
            for handle in handles or ()
        ]
    return {"hardware": describe_gpus(devices).model_dump(mode="json"), "sensors": sensors}


def _play(replies, name, *args):
    if isinstance(reply := replies[f"{name}{args}"], dict):
        raise pynvml.NVMLError(reply["error"])
    return reply


def record(devices):
    """On the tape, a GPU's handle is its UUID."""
    replies, handles = {}, {}

    def ask(name, query, *args):
        try:
            if name == "nvmlDeviceGetHandleByUUID":
                handles[args[0]], reply = query(*args), args[0]
            else:
                reply = query(*(handles.get(arg, arg) for arg in args))
        except pynvml.NVMLError as error:
            reply = {"error": error.value}
        replies[f"{name}{args}"] = reply
        return _play(replies, name, *args)

    with patch.multiple(pynvml, **{name: partial(ask, name, getattr(pynvml, name)) for name in QUERIES}):
        found = readings(devices)
    return {"devices": [device.model_dump(mode="json") for device in devices], "replies": replies, "readings": found}


def replay(tape):
    queries = {name: partial(_play, tape["replies"], name) for name in QUERIES}
    with patch.multiple(pynvml, nvmlInit=lambda: None, nvmlShutdown=lambda: None, **queries):
        return readings([Device(**device) for device in tape["devices"]])


if __name__ == "__main__":
    gpus = {gpu_uuid(index): torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())}
    tape = record([Device(name=gpu.name, memory_bytes=gpu.total_memory, uuid=uuid) for uuid, gpu in gpus.items()])
    Path(sys.argv[1]).write_text(json.dumps(tape, indent=1))
    print(f"{len(tape['replies'])} replies of {len(gpus)} GPUs are in {sys.argv[1]}: {tape['readings']}")
    sys.exit(bool(gpus) and not all(device["max_clock_mhz"] for device in tape["readings"]["hardware"]["devices"]))
