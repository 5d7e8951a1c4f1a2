"""The bytes that one block keeps on each rank, at the moments at which a step's memory can peak.

The memory at a moment is the sum of every block's *held* bytes, plus the largest *passing* bytes among the attentions,
plus the largest among the MLPs: only one block of each kind has its buffers at a time.
"""

from dataclasses import dataclass

import numpy as np

from trainer.layout.shape import SECOND_BYTES, STATE_BYTES, Kind

# The loss; the backward of the last MLP and attention, and of the first; the embedding's; the end of the step.
MOMENTS = LOSS, LAST_MLP, LAST_ATTN, FIRST_MLP, FIRST_ATTN, EMBED, END = range(7)


@dataclass(frozen=True)
class Elements:
    """Of one block's parameters, by rank."""

    whole: np.ndarray  # Outside ZeRO.
    staged: np.ndarray  # Those of them that are copied to be summed.
    held: np.ndarray  # Under ZeRO.
    owned: np.ndarray
    # The fields above count only what is trained.
    frozen: np.ndarray  # Those that it keeps: outside ZeRO, or as their owner.
    frozen_gathered: np.ndarray  # Under ZeRO, those that it holds,
    frozen_sent: np.ndarray  # and those of them that it owns.
    padding: np.ndarray  # What NCCL's buffers have besides, where owners have unequal numbers of experts.
    seconded: np.ndarray  # Other ranks' that it keeps a second copy of: trained ones,
    frozen_seconded: np.ndarray  # and frozen ones.

    @property
    def gathered(self) -> np.ndarray:
        return self.held + self.frozen_gathered


def whole_bytes(token_bytes: int) -> int:
    """For each element outside ZeRO: its state and, in bf16, the copy that compute reads."""
    return STATE_BYTES + (token_bytes if token_bytes < 4 else 0)


def footprint(
    kind: Kind,
    zero: int,
    own: Elements,
    tied: Elements | None,
    activations: np.ndarray,
    accumulating: bool,
    token_bytes: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Held and passing bytes, by moment and rank. `tied` is the embedding's elements, for a head that uses them."""
    (saved, peak), first, third = activations, zero == 1, zero == 3
    kept = 4 * own.held if first and accumulating else 0  # Stage 1's gradients, between passes.
    lent = 4 if token_bytes == 4 else 0  # At stage 1 an fp32 shard repeats its master, which has no memory in a step.
    lasting = whole_bytes(token_bytes) * own.whole + token_bytes * (own.frozen + own.frozen_seconded)
    lasting = lasting + SECOND_BYTES * own.seconded
    landed = 4 * own.staged  # The change at the end of its last backward.
    if third:
        lasting = lasting + STATE_BYTES * own.owned
    elif first:
        lasting = lasting + kept + (token_bytes * own.held + (12 - lent) * own.owned)
        landed = (4 + lent) * own.owned - kept + landed
    held, passing = np.zeros((2, len(MOMENTS), len(saved)))
    held += lasting
    held[END] += landed + 4 * own.seconded

    cut = tied or own
    weights = token_bytes * cut.gathered if third else 0
    arriving = token_bytes * (cut.gathered + cut.padding + cut.owned + cut.frozen_sent) if third else 0
    gradient, scattering = (4 * cut.held if third or not accumulating else 0), 8 * (own.held + own.padding)
    if kind == "embed":
        held[:END] += saved
        held[EMBED] += np.maximum(peak - saved + gradient, weights + arriving)
        held[END] += scattering
    elif kind == "head":
        held[LOSS] += np.maximum(peak + weights + gradient, weights + arriving)
        held[LAST_MLP:EMBED] += gradient if tied else np.maximum(landed, 0)  # A tied gradient waits for the embedding.
        held[EMBED] += np.maximum(landed, 0)
        held[LAST_MLP] += scattering
    else:
        mine, other = ((LAST_MLP, FIRST_MLP), (LAST_ATTN, FIRST_ATTN))[:: 1 if kind == "mlp" else -1]
        running = np.maximum(peak + weights + gradient, saved + weights + arriving)
        held[:FIRST_MLP] += saved
        held[FIRST_MLP:END] += np.maximum(landed, 0)
        passing[mine[0]], passing[mine[1]] = running - saved, running - np.maximum(landed, 0)
        if kind == "mlp":
            passing[LOSS] = arriving
            passing[other[0]], passing[other[1]] = arriving + scattering - saved, scattering
        else:
            passing[other[0]], passing[other[1]] = arriving, arriving + scattering + saved - np.maximum(landed, 0)
            passing[EMBED] = scattering
    return held, passing
