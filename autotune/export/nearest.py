"""The expressible plan that is nearest to a given one, for when no time is known."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from math import log
from statistics import fmean

from autotune.export.memory import MemoryLimit, RoughMemory
from autotune.export.mesh import Mesh, Target, meshes, with_settings
from autotune.export.outline import Outline
from trainer.errors import InputError
from trainer.plan import Plan

MESHES_PREDICTED = 32  # Of the nearest, and then as many of the most finely cut. A large world has over a thousand.


class Neighbours:
    """The meshes of a plan's job, from the nearest to the farthest."""

    def __init__(self, plan: Plan, own: Outline, target: Target) -> None:
        self._plan, self._own, self._target = plan, own, target
        self.memory = RoughMemory(own)
        tensor_only = own.dense.split == own.experts.split == "tp"
        best_tp = plan.measured.best_uniform_tp if plan.measured and tensor_only else None
        blocks = own.job.source.shape.blocks
        dense, routed = ([own.blocks[b.name][0] for b in blocks if bool(b.top_k) == has] for has in (False, True))
        self._log_tp = log(best_tp) if best_tp else fmean(map(log, dense))
        self._log_experts = (log(best_tp) if best_tp else fmean(map(log, routed))) if routed else 0
        self._meshes = list(meshes(own.job, own.stages if own.even else None))

    def _cut_distance(self, mesh: Mesh) -> tuple[float, ...]:
        """It keeps the plan's cp and ep first. It takes up either only to come nearer in something else."""
        own = self._own
        pairs = (own.dense.cp, mesh.cp), (own.experts.ep, mesh.ep)
        return (
            len(own.dropped_by(mesh)),
            round(sum(abs(log(other / ours)) for ours, other in pairs if ours > 1), 6),
            abs(log(mesh.pp / len(own.stages))),
            round(abs(log(mesh.tp) - self._log_tp), 6),
            round(abs(log(mesh.experts.degree) - self._log_experts), 6),
            mesh.experts.split != own.experts.split,
            mesh.cp if own.dense.cp == 1 else 1,
        )

    def _setting_distance(self, mesh: Mesh) -> tuple[float, ...]:
        own = self._own
        batches = abs(log(mesh.micro_batches / own.micro_batches))
        return abs(mesh.zero - min(own.zeros)), mesh.stages != own.stages, batches, -mesh.tp, -mesh.experts.degree

    def _allowed(self, bare: Mesh) -> Iterator[Mesh]:
        """Its ways to recompute at least what the plan does."""
        if not self._target.why_not(bare):
            yield from (way for way in bare.recomputing(self._own.recomputed) if not self._target.why_not(way))

    def nearest(self) -> Mesh:
        """Of those that need no more memory than the plan, or else the least more."""
        ways = [
            (far, way) for mesh in self._meshes for far in [self._cut_distance(mesh)] for way in with_settings(mesh)
        ]
        ways.sort(key=lambda entry: (self.memory.excess(entry[1]), entry[0], self._setting_distance(entry[1])))
        if chosen := next((way for _, bare in ways for way in self._allowed(bare)), None):
            return chosen
        faults = filter(None, (self._target.why_not(way) for _, way in ways))
        causes = list(dict.fromkeys(faults))[:3] or ["no degree divides them"]
        raise InputError(
            f"{self._plan.origin}: {self._target.name} can express no plan of this job on {self._plan.world_size} "
            f"ranks: {'; '.join(causes)}. Use a global_batch that is a multiple of the ranks, or other ranks."
        )

    def nearest_within(self, limit: MemoryLimit) -> Mesh | None:
        """The nearest cuts that fit in any setting, in the fastest setting that fits."""
        near = sorted(self._meshes, key=lambda mesh: (self._cut_distance(mesh), self._setting_distance(mesh)))
        fine = sorted(near, key=lambda mesh: (-mesh.dense.degree, -mesh.experts.ep))
        for settings in chain(*(islice(filter(None, map(self._settings, o)), MESHES_PREDICTED) for o in (near, fine))):
            if chosen := self._fitting(settings, limit):
                return chosen
        return None

    def _settings(self, mesh: Mesh) -> list[Mesh]:
        allowed = [bare for bare in with_settings(mesh) if not self._target.why_not(bare)]
        return sorted(allowed, key=self._setting_distance)

    def _fitting(self, settings: list[Mesh], limit: MemoryLimit) -> Mesh | None:
        """Predictions are slow, so a setting is passed over if it would not fit even with the most micro-batches."""
        leanest = max(settings, key=lambda way: (way.zero, way.micro_batches))
        own = (way for way in leanest.recomputing(()) if not self._target.why_not(way))
        ways = sorted([*own, *self._allowed(leanest)], key=lambda way: len(way.recomputed))
        if not limit.fits(ways[-1]):
            return None
        found = (replace(bare, recomputed=way.recomputed) for way in ways for bare in settings)
        fitting = [
            way for way in found if limit.fits(replace(way, micro_batches=leanest.micro_batches)) and limit.fits(way)
        ]
        # Of those within 1% of the fastest, it is the one with the least recomputation and the nearest setting.
        least_s = min(limit.predict(way).step_time_s for way in fitting)
        return next(way for way in fitting if limit.predict(way).step_time_s <= 1.01 * least_s)
