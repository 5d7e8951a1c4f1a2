"""Whether the tests can fail: python -m benchmarks.mutations [AREA...]

Each fault is planted alone in a copy of the source. Its test must pass without it, and fail with it.
Two areas run at a time.
"""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import Figures, report

ROOT = Path(__file__).parents[1]


class Mutation(NamedTuple):
    fault: str
    file: str
    right: str
    wrong: str
    tests: str  # This file is under tests/.
    keyword: str  # pytest's -k gets this.


MUTATIONS = {
    "layout": [
        Mutation(
            "a shard lacks the KV head that it shares with the next",
            "trainer/layout/shape.py",
            "(units.stop * self.slots + rounding) // total_units)",
            "units.stop * self.slots // total_units)",
            "trainer/parallel/test_layout.py",
            "kv_head",
        ),
        Mutation(
            "the listed order of collectives lacks a recomputation's gather",
            "trainer/layout/splits/tensor.py",
            "[*first, *gathers(shared_out(0, later, chunks)), *norms, *norms, *last]",
            "[*first, *norms, *norms, *last]",
            "trainer/parallel/test_parity.py",
            "random_plans",
        ),
    ],
    "gradients": [
        Mutation(
            "each holder of a piece counts all of it in the gradient norm",
            "trainer/state/gradients.py",
            "counted.append(flat[local.share])",
            "counted.append(flat)",
            "trainer/parallel/test_parity.py",
            "summed_once",
        ),
        Mutation(
            "padding counts in the mean of the loss",
            "trainer/engine/pipeline.py",
            "1 / max(whole.labels, 1)",
            "1 / whole.ids[:, 1:].numel()",
            "trainer/parallel/test_parity.py",
            "unequal_label_counts",
        ),
    ],
    "splits": [
        Mutation(
            "an all-to-all sends a token to a rank once for each of its experts there",
            "trainer/blocks/dispatch.py",
            "places_NK.masked_fill(repeated_NK, nowhere)",
            "places_NK",
            "trainer/parallel/test_splits.py",
            "no_token_for",
        ),
        Mutation(
            "under cp, every rank takes the first heads' sinks",
            "trainer/blocks/attention/context.py",
            "sinks_A[heads.start : heads.stop]",
            "sinks_A[: len(heads)]",
            "trainer/parallel/test_splits.py",
            "every_kind_of_row",
        ),
    ],
    "checkpoints": [
        Mutation(
            "the optimizer's step count is not loaded",
            "trainer/checkpoint/state.py",
            "torch.tensor(value) for key, value in stored.scalars",
            "torch.tensor(0.0) for key, value in stored.scalars",
            "trainer/api/test_checkpoint.py",
            "reshards",
        ),
        Mutation(
            "a save writes the live tensors, and not a copy",
            "trainer/checkpoint/save.py",
            "values if in_place else copy(part)",
            "part.contiguous()",
            "trainer/api/test_checkpoint.py",
            "during_a_save",
        ),
    ],
    "recovery": [
        Mutation(
            "survivors hand over the weights without the optimizer's moments",
            "trainer/run/worker/elastic.py",
            "source, owners = mine[name].slots[slot] if mine else target,",
            'source, owners = mine[name].slots[slot] * (slot == "weight") if mine else target,',
            "autotune/faults/test_recovery.py",
            "four_ranks",
        ),
        Mutation(
            "one rank reads the first step's rows at every step",
            "trainer/run/worker/loop.py",
            "self._batches.read(engine.steps,",
            "self._batches.read(engine.steps * (self._rank > 0),",
            "autotune/faults/test_recovery.py",
            "four_ranks",
        ),
    ],
    "cost": [
        Mutation(
            "the backward's exchanges cost nothing",
            "autotune/cost/blocks.py",
            "(forwards * tp_forward_s + tp_backward_s)",
            "forwards * tp_forward_s",
            "autotune/planner/test_solver.py",
            "charges_for_the_bytes",
        ),
        Mutation(
            "micro-batches that wait in a pipeline take no memory",
            "autotune/cost/model.py",
            'return np.asarray(np.einsum("wv,wvmr->mr", fullest, sizes))',
            "return np.zeros(())",
            "autotune/planner/test_pipelines.py",
            "in_flight",
        ),
    ],
    "solver": [
        Mutation(
            "the solver leaves the passing buffers out of the peak",
            "autotune/planner/solver.py",
            "(counts, -held[moment]), (largest, -1))",
            "(counts, -held[moment]))",
            "autotune/planner/test_solver.py",
            "brute_force",
        ),
    ],
    "planner": [
        Mutation(
            "a plan that saves memory needlessly is taken for any gain",
            "autotune/planner/planner.py",
            ', needless, needless and 3 in strategy.having("zero").values()]',
            "]",
            "autotune/tuner/test_sampler.py",
            "memory_to_spare",
        ),
    ],
    "tuner": [
        Mutation(
            "a search's winner is timed only once",
            "autotune/tuner/sampler.py",
            "(winner, *near) if counts[plan] < 2",
            "(winner, *near) if counts[plan] < 1",
            "autotune/tuner/test_verdict.py",
            "clear_contest",
        ),
        Mutation(
            "only one of the best standard and the best custom plan is tried compiled",
            "autotune/tuner/sampler.py",
            "len(switched := self._switched()) > stakes.new_plans:",
            "len(switched := self._switched()) > math.inf:",
            "autotune/tuner/test_sampler.py",
            "compiled_or_neither",
        ),
    ],
}


def _test(copy: Path, mutation: Mutation) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "pytest", "-qx", f"tests/{mutation.tests}", "-k", mutation.keyword]
    return subprocess.run(command, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)}, capture_output=True, text=True)


def plant(mutations: list[Mutation], copy: Path) -> Figures:
    for folder in ("autotune", "benchmarks", "profiles", "tests", "trainer"):
        shutil.copytree(ROOT / folder, copy / folder)
    shutil.copy(ROOT / "pyproject.toml", copy)
    sound = set()
    for mutation in mutations:
        source, test = (path := copy / mutation.file).read_text(), (mutation.tests, mutation.keyword)
        if source.count(mutation.right) != 1:
            yield mutation.fault, False, "its text is in the source once", False
            continue
        if test not in sound and (clean := _test(copy, mutation)).returncode:
            print(clean.stdout)
            yield mutation.fault, False, "its test passes with no fault planted", False
            continue
        sound.add(test)
        path.write_text(source.replace(mutation.right, mutation.wrong))
        planted = _test(copy, mutation)
        path.write_text(source)
        print(*(line[:200] for line in planted.stdout.splitlines() if line.startswith("FAILED")))
        caught = planted.returncode == 1  # Any other status is pytest's own failure.
        yield mutation.fault, caught, "a test fails", caught


if __name__ == "__main__":
    report({area: partial(plant, mutations) for area, mutations in MUTATIONS.items()}, at_once=2)
