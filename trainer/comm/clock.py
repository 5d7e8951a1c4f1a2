"""Where a step's time goes, in the device's own time."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch

from trainer.comm.world import synchronize


class Stopwatch:
    """Marks moments without making the host wait for the device. A mark names the lap that it ends."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[tuple[tuple[str, ...], Any]] = []
        self.mark()

    def mark(self, *label: str) -> None:
        moment: Any = time.perf_counter()
        if self._device.type == "cuda":
            moment = torch.cuda.Event(enable_timing=True)
            moment.record(torch.cuda.current_stream(self._device))
        self._marks.append((label, moment))

    def laps_s(self) -> list[tuple[tuple[str, ...], float]]:
        synchronize(self._device)
        cuda = self._device.type == "cuda"
        return [(label, a.elapsed_time(b) / 1000 if cuda else b - a) for (_, a), (label, b) in pairwise(self._marks)]

    def by_block_s(self) -> dict[tuple[str, str], float]:
        """Sums an engine's laps by block and by cause: "work", "tp", "gradient" or "pipeline".

        What follows the last backward has the block "".
        """
        seconds: dict[tuple[str, str], float] = defaultdict(float)
        block = ""
        for (cause, *ended), lap_s in reversed(self.laps_s()):
            block = ended[0] if ended else block
            seconds[block, cause] += lap_s
        return dict(seconds)
