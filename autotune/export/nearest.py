"""The expressible plan that is nearest to a given one, for when no time is known."""

from dataclasses import replace
from itertools import chain, filterfalse, islice
from math import log
from statistics import fmean

from autotune.export.memory import MemoryLimit, RoughMemory
from autotune.export.mesh import Mesh, Target, meshes, with_settings
from autotune.export.outline import Outline
from trainer.errors import InputError
from trainer.plan import Plan

# A large world has over a thousand meshes. So many of the nearest are predicted, and then of the most finely sharded.
MESHES_PREDICTED = 32


class Neighbours:
    """It ranks the meshes of a plan's job by their distance from the plan."""

    def __init__(self, plan: Plan, own: Outline, target: Target) -> None:
        self._plan, self._own, self._target = plan, own, target
        self.memory = RoughMemory(own)
        tensor_only = own.mesh.cp == own.mesh.ep == 1
        best_tp = plan.measured.best_uniform_tp if plan.measured and tensor_only else None
        blocks = own.job.source.shape.blocks
        dense, routed = ([own.blocks[b.name][0] for b in blocks if bool(b.top_k) == has] for has in (False, True))
        self._log_tp = log(best_tp) if best_tp else fmean(map(log, dense))
        self._log_experts = (log(best_tp) if best_tp else fmean(map(log, routed))) if routed else 0
        self._meshes = list(meshes(own.job, own.mesh if own.even else None))

    def _sharding_distance(self, mesh: Mesh) -> tuple[float, ...]:
        """Keeping the plan's cp and ep comes first. Either is taken up only to come nearer in something else."""
        own = self._own.mesh
        pairs = (own.cp, mesh.cp), (own.ep, mesh.ep)
        return (
            self._own.dropped_by(mesh),
            round(sum(abs(log(other / ours)) for ours, other in pairs if ours > 1), 6),
            abs(log(mesh.pp / own.pp)),
            round(abs(log(mesh.tp) - self._log_tp), 6),
            round(abs(log(mesh.experts.tp) - self._log_experts), 6),
            mesh.experts.options.split != own.experts.options.split,
            mesh.cp if own.cp == 1 else 1,
        )

    def _setting_distance(self, mesh: Mesh) -> tuple[float, ...]:
        own = self._own
        batches = abs(log(mesh.micro_batches / own.micro_batches))
        pipeline = (mesh.stages != own.stages) + (mesh.zero_bubble != own.mesh.zero_bubble)
        return abs(mesh.zero - min(own.zeros)), pipeline, batches, -mesh.tp, -mesh.experts.tp

    def nearest(self) -> Mesh:
        """Returns the nearest of those that need no more memory than the plan, or else that need the least more."""
        ranked = ((self._sharding_distance(mesh), mesh) for mesh in self._meshes)
        listed = [(far, each) for far, mesh in ranked for each in with_settings(mesh)]
        listed.sort(key=lambda entry: (self.memory.excess(entry[1]), entry[0], self._setting_distance(entry[1])))
        for _, mesh in listed:
            if allowed := self._target.allowed(mesh, self._own.recomputed):
                return allowed[0]
        faults = filter(None, (self._target.why_not(mesh) for _, mesh in listed))
        causes = list(dict.fromkeys(faults))[:3] or ["no degree divides them"]
        raise InputError(
            f"{self._plan.origin}: {self._target.name} can express no plan of this job on {self._plan.world_size} "
            f"ranks: {'; '.join(causes)}. Use a global_batch that is a multiple of the ranks, or other ranks."
        )

    def nearest_within(self, limit: MemoryLimit) -> Mesh | None:
        """Returns the nearest shardings that fit in any setting, in the fastest setting that fits."""
        near = sorted(self._meshes, key=lambda mesh: (self._sharding_distance(mesh), self._setting_distance(mesh)))
        fine = sorted(near, key=lambda mesh: (-mesh.dense.tp, -mesh.ep))
        tried = chain(*(islice(filter(None, map(self._settings, order)), MESHES_PREDICTED) for order in (near, fine)))
        return next(filter(None, (self._fitting(settings, limit) for settings in tried)), None)

    def _settings(self, mesh: Mesh) -> list[Mesh]:
        return sorted(filterfalse(self._target.why_not, with_settings(mesh)), key=self._setting_distance)

    def _fitting(self, settings: list[Mesh], limit: MemoryLimit) -> Mesh | None:
        """Predictions are slow, so a setting is passed over if it would not fit even with the most micro-batches."""
        leanest = max(settings, key=lambda mesh: (mesh.zero, mesh.micro_batches))
        variants = self._target.allowed(leanest) + self._target.allowed(leanest, self._own.recomputed)
        variants.sort(key=lambda mesh: len(mesh.recomputed))
        if not limit.fits(variants[-1]):
            return None
        found = (replace(each, zero=s.zero, micro_batches=s.micro_batches) for each in variants for s in settings)
        fitting = [m for m in found if limit.fits(replace(m, micro_batches=leanest.micro_batches)) and limit.fits(m)]
        # Of those within 1% of the fastest, it is the one with the least recomputation and the nearest setting.
        least_s = min(limit.predict(mesh).step_time_s for mesh in fitting)
        return next(mesh for mesh in fitting if limit.predict(mesh).step_time_s <= 1.01 * least_s)
