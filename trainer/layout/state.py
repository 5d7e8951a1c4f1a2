"""What one element of a parameter takes in memory, and which parts of that each ZeRO stage shards.

Layouts, the cost model, exports and the check of a model's size all count from this.
"""

from typing import NamedTuple

FP32 = 4
MOMENT_SLOTS = "exp_avg", "exp_avg_sq"  # AdamW keeps these, in fp32.
UPDATE_BYTES = 44  # The norm, the clipping and AdamW read and write so much for each element.


class ElementBytes(NamedTuple):
    weight: int = FP32  # Compute reads this. Outside ZeRO, a weight that is as precise as its master is the master.
    master: int = FP32  # The optimizer updates this, and a checkpoint stores it.
    gradient: int = FP32
    moments: int = FP32 * len(MOMENT_SLOTS)

    @classmethod
    def frozen(cls, weight: int, has_master: bool = False) -> "ElementBytes":
        return cls(weight, FP32 if has_master else weight, 0, 0)

    @property
    def replicated(self) -> int:
        """A replica of the state keeps this. It has a gradient only from the end of the backward on."""
        return self.master + self.moments

    @property
    def owned(self) -> int:
        """Every ZeRO stage shards this among the holders. Outside ZeRO, each of them owns all that it holds."""
        return self.replicated + self.gradient

    def held(self, zero: int) -> int:
        """Returns what every holder keeps besides, between steps. Stage 3 shards the weight too."""
        return 0 if zero == 3 or (not zero and self.weight == self.master) else self.weight

    @property
    def offloaded(self) -> int:
        """An owner keeps this in host memory. The device fetches the weight, so it is there beside a wider master."""
        return self.owned + self.weight * (self.weight != self.master)

    def unsharded(self, zero: int) -> int:
        """Returns all that a stage leaves whole on each holder while the micro-batches' gradients add up."""
        return self.held(zero) + {0: self.owned, 1: self.gradient, 3: 0}[zero]
