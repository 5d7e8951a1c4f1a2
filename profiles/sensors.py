"""The energy that a rank's GPU uses, and why its clocks are held down, from NVML."""

from contextlib import ExitStack, suppress
from typing import Any

import pynvml
import torch

from profiles.devices import gpu_uuid, read_nvml

# The reasons that cost speed. The others say that the GPU is idle, or that its clocks were set by hand.
THROTTLES = {
    pynvml.nvmlClocksEventReasonSwPowerCap: "power cap",
    pynvml.nvmlClocksEventReasonHwSlowdown: "hardware slowdown",
    pynvml.nvmlClocksEventReasonSwThermalSlowdown: "thermal slowdown",
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "hardware thermal slowdown",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "power brake",
}


class Sensors(ExitStack):
    """A reading is None on a CPU, and on a GPU that does not offer it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._handle: Any = None
        if device.type == "cuda":
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self.callback(pynvml.nvmlShutdown)
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid(device))
        self._start_mj = read_nvml(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)
        self.throttled: list[str] | None = None  # The reasons seen at any sample.

    def sample(self) -> None:
        if (mask := read_nvml(pynvml.nvmlDeviceGetCurrentClocksEventReasons, self._handle)) is not None:
            self.throttled = sorted({*(self.throttled or ()), *(name for bit, name in THROTTLES.items() if mask & bit)})

    def energy_j(self) -> float | None:
        """Since the start. None if the counter has not ticked, which it does some ten times a second."""
        now_mj = read_nvml(pynvml.nvmlDeviceGetTotalEnergyConsumption, self._handle)
        return (now_mj - self._start_mj) / 1000 if now_mj and self._start_mj and now_mj > self._start_mj else None
