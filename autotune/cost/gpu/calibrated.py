"""A known GPU's costs, scaled to a profile that was made on one card of its kind."""

from typing import Any

import numpy as np

from autotune.cost.gpu.roofline import Roofline
from autotune.cost.lookup import Lookup
from profiles.format import Profile
from trainer.plan import BlockOptions, SplitName


class Calibrated(Roofline):
    """One card can time only whole blocks. So those come from the profile, and the tables say how a shard differs."""

    def __init__(self, profile: Profile, *args: Any) -> None:
        super().__init__(*args)
        self._measured, self._tokens = Lookup(profile), [sample.tokens for sample in profile.blocks]
        self.element_s, self.offload = self._measured.element_s, profile.offload or self.offload

    def _whole(self, block: str, degree: int, tokens: int) -> tuple[int, int, int]:
        """Returns the degree, units and tokens of a whole block with as much work, as far as those were measured."""
        return 1, self._arithmetic.blocks[block].units, min(max(tokens // degree, min(self._tokens)), max(self._tokens))

    def _time_s(self, name: str, degree: int, units: int, tokens: int, split: SplitName) -> np.ndarray:
        whole = self._whole(name, degree, tokens)
        factors = self._measured.shard_s(name, *whole) / super()._time_s(name, *whole, "tp")
        return np.asarray(factors * super()._time_s(name, degree, units, tokens, split))

    def shard_bytes(self, block: str, options: BlockOptions, degree: int, units: int, tokens: int) -> np.ndarray:
        whole = block, BlockOptions(options.recompute), *self._whole(block, degree, tokens)
        factors = self._measured.shard_bytes(*whole) / np.maximum(super().shard_bytes(*whole), 1)
        return np.asarray(factors * super().shard_bytes(block, options, degree, units, tokens))
