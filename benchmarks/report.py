"""Runs the cases that the command line names, and prints their figures beside their targets."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

AUTOTUNE = [sys.executable, "-m", "autotune"]
MODELS = Path(__file__).parent / "models"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A figure says what was measured, its value, its target, and whether that is met.
Figures = Iterator[tuple[str, float, str, bool]]


def paired_ratio(first: ArrayLike, second: ArrayLike) -> tuple[float, float]:
    """Returns the geometric mean of each round's ratio, and its relative standard error."""
    logs = np.log(np.divide(first, second))
    return np.exp(logs.mean()), logs.std(ddof=1) / len(logs) ** 0.5


def paired_interval(first: Sequence[float], second: Sequence[float]) -> tuple[float, float, float]:
    """Returns the geometric mean of each round's ratio, and the ends of its 95% interval."""
    ratio, error = paired_ratio(first, second)
    factor = np.exp(stats.t.ppf(0.975, len(first) - 1) * error)
    return ratio, ratio / factor, ratio * factor


def report(cases: Mapping[str, Callable[[Path], Figures]], at_once: int = 1) -> None:
    """Each case gets a scratch folder. Only cases that time nothing may run several `at_once`."""
    if unknown := set(sys.argv[1:]) - cases.keys():
        sys.exit(f"There is no case {unknown.pop()!r}. The cases are {', '.join(cases)}.")

    def rows_of(case: str) -> list[tuple[str, str, float, str, bool]]:
        rows = []
        with tempfile.TemporaryDirectory() as scratch:
            for figure in cases[case](Path(scratch)):
                print(f"{case}: {figure[0]}: {figure[1]:.4g}", flush=True)  # The run may be stopped before its end.
                rows.append((case, *figure))
        return rows

    with ThreadPoolExecutor(at_once) as pool:
        each = pool.map if at_once > 1 else map  # A case that handles signals needs the main thread.
        print_figures([row for rows in each(rows_of, sys.argv[1:] or cases) for row in rows])


def print_figures(rows: list[tuple[str, str, float, str, bool]]) -> None:
    """Exits with status 1 if a target is missed."""
    table = pd.DataFrame(rows, columns=["case", "figure", "measured", "target", "met"])
    print(table.to_string(index=False, float_format="{:.4g}".format))
    sys.exit(not table["met"].all())
