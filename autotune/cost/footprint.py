"""The bytes that one block keeps on each rank, at the moments at which a step's memory can peak.

The memory at a moment is the sum of every block's *held* bytes, plus the largest *passing* bytes among the attentions,
plus the largest among the MLPs: only one block of each kind has its buffers at a time. The order of a class's blocks
is not known, so the block with the largest buffers is taken to be in the worst place.
"""

from dataclasses import dataclass

import numpy as np

from trainer.layout.shape import Kind
from trainer.layout.state import ElementBytes
from trainer.plan import BlockOptions

# These are the loss, the backwards of the last and first layer's blocks and of the embedding, and the step's end.
# The bytes in host memory are listed as one more.
MOMENTS = LOSS, LAST_MLP, LAST_ATTN, FIRST_MLP, FIRST_ATTN, EMBED, END, HOST = range(8)
PINNED_ROUNDING = 2  # torch rounds the host's buffers for activations up to powers of two.


@dataclass(frozen=True)
class Elements:
    """Counts the elements of one block's parameters, by rank."""

    whole: np.ndarray  # These are trained outside ZeRO,
    staged: np.ndarray  # and these of them are copied to be summed.
    held: np.ndarray  # These are trained under ZeRO,
    owned: np.ndarray  # and it owns these of them.
    frozen: np.ndarray  # It keeps these outside ZeRO, as their owner, or as a replica.
    frozen_gathered: np.ndarray  # It holds these under ZeRO,
    frozen_sent: np.ndarray  # and owns these of them.
    padding: np.ndarray  # NCCL's buffers have these besides, where owners have unequal numbers of experts.
    replicated: np.ndarray  # It keeps a replica of the state of these trained elements of other ranks.
    alone: np.ndarray  # It is the only holder of these offloaded elements, so they need no collective's buffer.

    @property
    def gathered(self) -> np.ndarray:
        return self.held + self.frozen_gathered


def footprint(
    kind: Kind,
    options: BlockOptions,
    own: Elements,
    tied: Elements | None,
    activations: np.ndarray,
    parts: int,
    each: ElementBytes,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the held, the passing and the saved bytes by moment and rank, in a step of so many micro-batches.

    `tied` has the embedding's elements, for a head that uses them.
    """
    (saved, peak), accumulating, zero = activations, parts > 1, options.zero_stage
    held, passing, waiting = np.zeros((3, len(MOMENTS), len(saved)))
    frozen_bytes, on_host = ElementBytes.frozen(each.weight).owned, options.state_on_host
    lasting = each.unsharded(0) * own.whole + each.held(zero) * own.held + frozen_bytes * own.frozen
    if on_host:
        held[HOST] = each.offloaded * own.owned + each.owned * own.replicated + frozen_bytes * own.frozen_sent
        lasting -= frozen_bytes * own.frozen_sent
    else:
        lasting += each.replicated * own.replicated + each.owned * own.owned
    prefetched = 0
    if "activations" in options.offload:
        waiting[HOST], prefetched, saved = PINNED_ROUNDING * saved, saved, 0 * saved
    waiting[:HOST], held[HOST] = saved, held[HOST] + waiting[HOST]
    landed = each.gradient * own.staged  # This is the change at the end of its last backward.
    if zero == 1:
        # An owner's gradient has no memory in a step, and nor has a master that its shard repeats.
        lent = (each.gradient + each.master * (each.weight == each.master)) * own.owned
        kept = each.gradient * own.held * accumulating  # The whole gradient lasts between the passes.
        lasting, landed = lasting + kept - lent, lent - kept + landed
    held[:HOST] += lasting
    held[END] += landed + each.gradient * own.replicated * (not on_host)

    used = tied or own
    weights = each.weight * used.gathered if zero == 3 else 0
    arriving = (
        each.weight * (used.gathered + used.padding + used.owned + used.frozen_sent - used.alone) if zero == 3 else 0
    )
    gradient = each.gradient * used.held if zero > 1 or not accumulating else 0
    scattering = 2 * each.gradient * (own.held + own.padding)
    leaving = each.gradient * own.owned * on_host  # It is downloaded two blocks later, after its sum so far has come.
    scattering += leaving * accumulating - each.gradient * np.minimum(own.alone, own.held)
    if kind == "embed":
        held[:END] += saved
        held[EMBED] += np.maximum(peak - saved + gradient, weights + arriving)
        held[END] += scattering
    elif kind == "head":
        held[LOSS] += np.maximum(peak + weights + gradient, weights + arriving)
        held[LAST_MLP:EMBED] += gradient if tied else np.maximum(landed, 0)  # A tied gradient waits for the embedding.
        held[EMBED] += np.maximum(landed, 0)
        held[LAST_MLP] += scattering
        held[LAST_ATTN] += leaving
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
        passing[mine[1]] += leaving
        passing[list(other)] += prefetched
    return held, passing, waiting
