"""The energy that a rank's GPU uses, and why its clocks are held down, from NVML."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import pynvml
import torch

from profiles.devices import gpu_uuid, open_nvml, read_nvml

POWER_CAP = "power cap"
# The reasons that cost speed. The others say that the GPU is idle, or that its clocks were set by hand.
THROTTLES = {
    pynvml.nvmlClocksEventReasonSwPowerCap: POWER_CAP,
    pynvml.nvmlClocksEventReasonHwSlowdown: "hardware slowdown",
    pynvml.nvmlClocksEventReasonSwThermalSlowdown: "thermal slowdown",
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "hardware thermal slowdown",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "power brake",
}


def throttle_reasons(handle: Any) -> list[str] | None:
    mask = read_nvml(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    return None if mask is None else [name for bit, name in THROTTLES.items() if mask & bit]


def abnormal(own: Sequence[str], every: Sequence[Sequence[str] | None]) -> list[str]:
    """Keeps those of a GPU's reasons that are worth a word. A healthy GPU that is busy runs at its power cap."""
    all_capped = all(POWER_CAP in reasons for reasons in every if reasons is not None)
    return [reason for reason in own if not (reason == POWER_CAP and all_capped)]


class Sensors(ExitStack):
    """A reading is None on a CPU, and on a GPU that does not offer it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        (self._handle,) = self.enter_context(open_nvml([gpu_uuid(device) if device.type == "cuda" else None])) or [None]
        self._start_mj = read_nvml(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)
        self.throttled: list[str] | None = None  # The reasons seen at any sample.

    def sample(self) -> None:
        if (reasons := throttle_reasons(self._handle)) is not None:
            self.throttled = sorted({*(self.throttled or ()), *reasons})

    def energy_j(self) -> float | None:
        """Returns the energy since the start, or None if the counter, which ticks at about 10 Hz, has not moved."""
        now_mj = read_nvml(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)
        return (now_mj - self._start_mj) / 1000 if now_mj and self._start_mj and now_mj > self._start_mj else None
