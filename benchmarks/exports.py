"""Gives exports to the targets' own packages, which must accept them and read back the same plan and model.

python -m benchmarks.exports --python PYTHON CONFIG... See docs/reference/export.md for that Python's environment.
"""

import argparse
from pathlib import Path

from benchmarks.report import print_figures
from tests.exports.accept import PACKAGES
from tests.exports.cases import cases, failures, judged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, type=Path, help="The interpreter that has the three targets.")
    parser.add_argument("configs", nargs="+", type=Path, help="transformers config files, or models' folders.")
    args = parser.parse_args()
    found, rows = judged(args.python, list(cases(args.configs))), []
    print(*failures(found), sep="\n")
    for target, package in PACKAGES.items():
        for control, figure in ((False, "exports accepted and read back"), (True, "controls rejected for their fault")):
            own = [case for case in found if (case["target"], case["control"]) == (target, control)]
            name, met = f"{package} {own[0]['version']}" if own else package, len(own) - len(failures(own))
            rows.append((name, figure, met, f"all {len(own)}", 0 < met == len(own)))
    print_figures(rows)


if __name__ == "__main__":
    main()
