"""The supervisor's part of the check: runs each case, and judges the errors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trainer.errors import RunError
from trainer.models.source import ModelSource
from trainer.verify.cases import Case
from trainer.verify.compare import Errors, compare_rank, measure_rounding
from trainer.workers.supervisor import Supervisor

TOLERANCE = 1e-3  # Or, for a model whose own rounding is larger,
ROUNDINGS = 10  # this many times that,
MOST_TOLERANCE = 2e-2  # up to this. A missing term or a wrong scale is far above it.
SILENCE_S = 1800
ROUTED_ATTEMPTS = 3


@dataclass(frozen=True)
class Verification:
    errors: Errors
    layers: list[int]
    all_layers: int
    tolerance: float = TOLERANCE
    shrunken: bool = False  # Whether it was of a shrunken copy, and not of the model's own layers.

    @property
    def largest_error(self) -> float:
        return _largest(self.errors)

    @property
    def scope(self) -> str:
        if self.shrunken:
            return "a shrunken copy"
        if len(self.layers) == self.all_layers:
            return f"all {self.all_layers} layers" if self.all_layers > 1 else "the only layer"
        return f"{len(self.layers)} of {self.all_layers} layers, which cover each kind and layout of block"

    def require_passed(self) -> None:
        if self.largest_error > self.tolerance:
            raise RunError(
                f"This plan does not train the same model as one process. {self.findings} "
                f"The tolerance is {self.tolerance:.1e}, relative."
            )

    @property
    def findings(self) -> str:
        errors, findings, tolerance = self.errors, [], self.tolerance
        if wrong := [path for path, error in errors.outputs.items() if error > tolerance]:
            error = errors.outputs[wrong[0]]
            findings.append(f"The forward first differs in the output of {wrong[0]}, by {error:.1e}.")
        for kind, found in (("gradient", errors.gradients), ("update", errors.updates)):
            if wrong := sorted((name for name in found if found[name] > tolerance), key=lambda name: -found[name]):
                others = f", and {len(wrong) - 1} other {kind}s are wrong too" if wrong[1:] else ""
                findings.append(f"The {kind} of {wrong[0]} is off by {found[wrong[0]]:.1e}{others}.")
                break
        findings += [f"The {name} is off by {error:.1e}." for name, error in errors.totals.items() if error > tolerance]
        return " ".join(findings)


def _largest(errors: Errors) -> float:
    return max(error for found in vars(errors).values() for error in found.values())


def check(
    supervisor: Supervisor,
    source: ModelSource,
    cases: Sequence[Case],
    device_type: str,
    seed: int,
    log: Path,
    on_progress: Callable[[float], None],
) -> Verification:
    run = partial(supervisor.call, device_type=device_type, log=log, silence_s=SILENCE_S)
    return check_by(run, source, cases, seed, on_progress)


def compare_case(run: Callable[..., list[Errors]], case: Case, seed: int, tolerance: float) -> tuple[Errors, int]:
    """Returns the errors over all ranks of run(case, seed, world_size=n), and the seed that gave them.

    Rounding can tip a router's near tie, so a routed model gets several seeds. A fault shows under all of them.
    """
    for tried in range(seed, seed + (ROUTED_ATTEMPTS if case.layout.shape.routed else 1)):
        found = Errors()
        for of_rank in run(case, tried, world_size=case.layout.world_size):
            found.include(of_rank)
        if _largest(found) <= tolerance:
            break
    return found, tried


def check_by(
    run: Callable[..., list[Any]],
    source: ModelSource,
    cases: Sequence[Case],
    seed: int,
    on_progress: Callable[[float], None] = lambda _: None,
) -> Verification:
    """run(function, *args, world_size=n) returns function(worker, *args) from each of at least n ranks."""
    errors, tolerance = Errors(), TOLERANCE
    for done, case in enumerate(cases):
        on_progress(done / len(cases))
        found, used_seed = compare_case(partial(run, compare_rank, source), case, seed, tolerance)
        if tolerance < _largest(found) <= MOST_TOLERANCE:
            rounding, *_ = run(measure_rounding, source, case, used_seed, world_size=1)
            tolerance = max(tolerance, min(ROUNDINGS * rounding, MOST_TOLERANCE))
        errors.include(found)
    layers = list(dict.fromkeys(layer for case in cases for layer in case.layers))
    return Verification(errors, layers, len(source.shape.layers), tolerance)
