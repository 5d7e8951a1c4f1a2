"""What NVML has to say of a GPU that has slowed or failed. It needs no CUDA, so the supervisor can ask."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

import pynvml

from profiles.devices import open_nvml, read_nvml
from profiles.format import Device
from profiles.sensors import abnormal, throttle_reasons
from trainer.units import counted

MOST_EVENTS = 100


class Health(ExitStack):
    """It counts errors from its own start."""

    def __init__(self, devices: Sequence[Device]) -> None:
        super().__init__()
        handles = self.enter_context(open_nvml([device.uuid for device in devices]))
        self._handles = handles or [None] * len(devices)
        self._ecc_before = [_ecc_errors(handle) for handle in self._handles]
        self._events = [self._subscribe(handle) for handle in self._handles]

    def _subscribe(self, handle: Any) -> Any:
        if handle is None or (events := read_nvml(pynvml.nvmlEventSetCreate)) is None:
            return None
        self.callback(read_nvml, pynvml.nvmlEventSetFree, events)
        read_nvml(pynvml.nvmlDeviceRegisterEvents, handle, pynvml.nvmlEventTypeXidCriticalError, events)
        return events

    def describe(self, index: int) -> str:
        """Returns a sentence about one GPU, or nothing if there is nothing to tell."""
        handle, findings = self._handles[index] if index < len(self._handles) else None, []
        if handle is None:
            return ""
        if reasons := abnormal(throttle_reasons(handle) or (), list(map(throttle_reasons, self._handles))):
            clock = read_nvml(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM)
            findings.append(f"its clock is held {f'at {clock} MHz' if clock else 'down'} by {' and '.join(reasons)}")
        for kind, count in _ecc_errors(handle).items():
            if (new := count - self._ecc_before[index].get(kind, 0)) > 0:
                findings.append(counted(new, f"{kind} ECC error"))
        waiting = iter(lambda: read_nvml(pynvml.nvmlEventSetWait_v2, self._events[index], 0), None)
        findings += [f"Xid {xid}" for xid in sorted({event.eventData for event in islice(waiting, MOST_EVENTS)})]
        return f"NVML, of GPU {index}: {', '.join(findings)}." if findings else ""


def _ecc_errors(handle: Any) -> dict[str, int]:
    kinds = {
        "corrected": pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
        "uncorrected": pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
    }
    query = pynvml.nvmlDeviceGetTotalEccErrors
    return {name: read_nvml(query, handle, kind, pynvml.NVML_VOLATILE_ECC) or 0 for name, kind in kinds.items()}
