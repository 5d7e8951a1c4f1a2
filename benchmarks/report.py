"""Runs the cases that the command line names, and prints their figures beside their targets."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

AUTOTUNE = [sys.executable, "-m", "autotune"]
MODELS = Path(__file__).parent / "models"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

Figures = Iterator[tuple[str, float, str, bool]]  # What was measured, its value, its target, and whether that is met.


def paired_ratio(first: ArrayLike, second: ArrayLike) -> tuple[float, float]:
    """The geometric mean of each round's ratio, and its relative standard error."""
    logs = np.log(np.divide(first, second))
    return np.exp(logs.mean()), logs.std(ddof=1) / len(logs) ** 0.5


def report(cases: dict[str, Callable[[Path], Figures]]) -> None:
    """Each case gets a scratch folder."""
    if unknown := set(sys.argv[1:]) - cases.keys():
        sys.exit(f"There is no case {unknown.pop()!r}. The cases are {', '.join(cases)}.")
    rows = []
    for case in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as scratch:
            for figure in cases[case](Path(scratch)):
                print(f"{case}: {figure[0]}: {figure[1]:.4g}", flush=True)  # In case the run is cut short.
                rows.append((case, *figure))
    print_figures(rows)


def print_figures(rows: list[tuple[str, str, float, str, bool]]) -> None:
    """Exits with status 1 if a target is missed."""
    table = pd.DataFrame(rows, columns=["case", "figure", "measured", "target", "met"])
    print(table.to_string(index=False, float_format="{:.4g}".format))
    sys.exit(not table["met"].all())
