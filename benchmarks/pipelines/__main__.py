"""Pipeline schedules: python -m benchmarks.pipelines [CASE...]. The case of 4 ranks needs root."""

from functools import partial

from benchmarks.pipelines.cases import errors, schedules
from benchmarks.report import report

if __name__ == "__main__":
    report({"two": partial(schedules, 2), "four": partial(schedules, 4), "errors": errors})
