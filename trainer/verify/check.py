"""The supervisor's part of the check: runs each case, and judges the errors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.errors import RunError
from trainer.models.source import ModelSource
from trainer.verify.cases import Case
from trainer.verify.compare import Errors, compare_rank
from trainer.workers.launcher import Launcher

TOLERANCE = 1e-3
SILENCE_S = 1800
ROUTED_ATTEMPTS = 3


@dataclass(frozen=True)
class Verification:
    errors: Errors
    layers: list[int]
    all_layers: int

    @property
    def largest_error(self) -> float:
        return _largest(self.errors)

    @property
    def scope(self) -> str:
        if len(self.layers) == self.all_layers:
            return f"all {self.all_layers} layers"
        return f"{len(self.layers)} of {self.all_layers} layers, which cover each kind and layout of block"

    def require_passed(self) -> None:
        if self.largest_error <= TOLERANCE:
            return
        errors, findings = self.errors, []
        if wrong := [path for path, error in errors.outputs.items() if error > TOLERANCE]:
            findings.append(
                f"The forward first differs in the output of {wrong[0]}, by {errors.outputs[wrong[0]]:.1e}."
            )
        for kind, found in (("gradient", errors.gradients), ("update", errors.updates)):
            if wrong := sorted((name for name in found if found[name] > TOLERANCE), key=lambda name: -found[name]):
                others = f", and {len(wrong) - 1} other {kind}s are wrong too" if wrong[1:] else ""
                findings.append(f"The {kind} of {wrong[0]} is off by {found[wrong[0]]:.1e}{others}.")
                break
        findings += [f"The {name} is off by {error:.1e}." for name, error in errors.totals.items() if error > TOLERANCE]
        raise RunError(
            f"This plan does not train the same model as one process. {' '.join(findings)} "
            f"The tolerance is {TOLERANCE:.0e}, relative."
        )


def _largest(errors: Errors) -> float:
    return max(error for found in vars(errors).values() for error in found.values())


def check(
    launcher: Launcher,
    source: ModelSource,
    cases: Sequence[Case],
    device_type: str,
    seed: int,
    log: Path,
    on_progress: Callable[[float], None],
) -> Verification:
    errors = Errors()
    for done, case in enumerate(cases):
        on_progress(done / len(cases))
        # Rounding can tip a router's near tie, and send a token to another expert. A fault shows on every batch.
        for attempt in range(ROUTED_ATTEMPTS if source.shape.table.experts else 1):
            found = Errors()
            for of_rank in launcher.run(
                compare_rank,
                *(source, case, seed + attempt),
                world_size=case.layout.world_size,
                device_type=device_type,
                log=log,
                silence_s=SILENCE_S,
            ):
                found.include(of_rank)
            if _largest(found) <= TOLERANCE:
                break
        errors.include(found)
    return Verification(errors, [layer for case in cases for layer in case.layers], len(source.shape.blocks) // 2 - 1)
