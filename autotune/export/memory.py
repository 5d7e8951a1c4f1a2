"""The memory that an export needs: roughly beside the plan's, and by formula beside a predicted plan's limit."""

import warnings
from functools import cache
from itertools import accumulate, pairwise
from math import prod

from autotune.cost.figures import by_formula
from autotune.cost.model import Prediction
from autotune.export.mesh import Mesh
from autotune.export.outline import Outline
from trainer.layout.shape import ModelShape
from trainer.layout.state import ElementBytes
from trainer.plan import Plan
from trainer.units import format_bytes

STATE = ElementBytes()


class RoughMemory:
    """Counts the fullest rank's state and activations quickly enough for tens of thousands of meshes."""

    def __init__(self, own: Outline) -> None:
        self._own, shape = own, own.job.source.shape
        routed = {block.name for block in shape.blocks if block.top_k}
        self._dense_and_routed = cache(
            lambda stages, pp: {
                (sum(n for name, n in held.items() if name not in routed), sum(held.get(name, 0) for name in routed))
                for held in _elements(shape, stages, pp)
            }
        )
        self._own_bytes = max(
            sum(_state_bytes(count, *own.blocks[name]) for name, count in held.items())
            for held in _elements(shape, own.stages, own.mesh.pp)
        )

    def excess(self, mesh: Mesh) -> float:
        """Returns the factor by which the mesh may need more memory than the plan, or 1."""
        shardings = [(shards, mesh.stage_size // shards, mesh.zero) for shards in (mesh.tp, mesh.experts.tp)]
        state_bytes = max(
            _state_bytes(dense, *shardings[0]) + _state_bytes(routed, *shardings[1])
            for dense, routed in self._dense_and_routed(mesh.stages, mesh.pp)
        )
        waiting = min(mesh.pp / mesh.micro_batches, 1) / min(self._own.mesh.pp / self._own.micro_batches, 1)
        return round(max(state_bytes / self._own_bytes, 1) * max(waiting, 1), 6)


def _elements(shape: ModelShape, stages: tuple[int, ...], pp: int) -> list[dict[str, int]]:
    """Counts each block's elements, by stage."""
    counts = {block.name: sum(prod(param.shape) for param in block.params) for block in shape.blocks}
    if shape.tied and stages[1:]:
        counts["head"] = counts["embed"]
    edges = [0, *(1 + sum(map(len, shape.layers[:stop])) for stop in accumulate(stages[:-1])), len(shape.blocks)]
    spans = list(pairwise(edges))
    return [{each.name: counts[each.name] for a, b in spans[n::pp] for each in shape.blocks[a:b]} for n in range(pp)]


def _state_bytes(elements: int, shards: int, replicas: int, zero: int) -> float:
    whole = STATE.unsharded(zero)
    return elements / shards * (whole + (STATE.owned - whole) / replicas)


class MemoryLimit:
    """The limit that a predicted plan was made for. If it does not record that, its own peak stands in."""

    def __init__(self, limit_bytes: int, recorded: bool) -> None:
        self.limit_bytes, self.recorded = limit_bytes, recorded
        self._predictions: dict[object, Prediction] = {}

    @classmethod
    def of(cls, plan: Plan) -> "MemoryLimit | None":
        """A tuned plan's figures are of its own hardware, which the formula does not describe."""
        if not plan.predicted or plan.tuned_on:
            return None
        limit_bytes = plan.predicted.memory_limit_bytes
        return cls(limit_bytes or plan.predicted.peak_memory_bytes, recorded=bool(limit_bytes))

    def predict(self, mesh: Mesh) -> Prediction:
        if (key := (mesh.words, mesh.recomputed)) not in self._predictions:
            job = mesh.job
            self._predictions[key] = by_formula(job.source, mesh.layout(), job.global_batch, job.seq_len)
        return self._predictions[key]

    def peak_bytes(self, mesh: Mesh) -> int:
        return self.predict(mesh).peak_memory_bytes

    def fits(self, mesh: Mesh) -> bool:
        return self.peak_bytes(mesh) <= self.limit_bytes

    def verdict(self, mesh: Mesh) -> str:
        """Returns a line for the export. If the mesh does not fit, that is also a warning."""
        peak, limit = format_bytes(self.peak_bytes(mesh)), format_bytes(self.limit_bytes)
        bound = f"the limit of {limit}" if self.recorded else f"the plan's own predicted {limit}"
        if self.fits(mesh):
            return f"Its predicted peak is {peak} a rank, within {bound}."
        claim = "is predicted not to fit" if self.recorded else "may not fit"
        return warned(
            f"The export {claim}: its predicted peak is {peak} a rank, above {bound}. "
            "Plan again with more ranks, or with shorter sequences."
        )


def warned(line: str) -> str:
    warnings.warn(line, stacklevel=3)
    return line
