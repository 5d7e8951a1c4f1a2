"""How long planning takes: python -m benchmarks.planning [CASE...]

`first-half` and `second-half` share the configs in the public data, so two processes can take one each.
"""

import io
import subprocess
import sys
import time
import traceback
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from autotune.cli import app, tune_collector
from autotune.cost.hardware import HardwareOptions, PlannedCluster
from autotune.planner.planner import Planner
from autotune.study.history import History
from autotune.tuner.sampler import PlanSampler
from autotune.tuner.search import stakes_of
from benchmarks.report import AUTOTUNE, MODELS, Figures, report
from tests.public import DATA
from trainer.errors import InputError
from trainer.models.finding import find_model

HARDWARE, WORLD_SIZES, PLAN_S = "h100-sxm", (24, 1000), 20
PROPOSED, RANKS, SEQ_LEN, PROPOSAL_S = ("llama-8b", "llama-70b", "llama-405b"), 16_384, 4096, 10


def _command(config: Path, ranks: int, out: Path) -> list[str]:
    plan = out / f"{config.stem}-{ranks}.json"
    return ["plan", "--model", str(config), "--hardware", HARDWARE, "--world-size", str(ranks), "--out", str(plan)]


def _in_this_process(words: list[str]) -> tuple[float, str]:
    """Returns the command's time, and how it ended: planned, refused or crashed."""
    start, outcome = time.perf_counter(), "planned"
    try:
        with redirect_stdout(io.StringIO()):
            app(words, standalone_mode=False)
    except InputError as error:
        print(f"Refused: {error}")
        outcome = "refused"
    except Exception:  # The other configs are still worth timing.
        traceback.print_exc()
        outcome = "crashed"
    return time.perf_counter() - start, outcome


def start_up_s(out: Path) -> float:
    """Returns what a new process takes for a small job, beyond what this one takes once it is warm."""
    words = _command(MODELS / "small-llama.json", 1, out)
    _in_this_process(words)
    warm_s, start = _in_this_process(words)[0], time.perf_counter()
    subprocess.run([*AUTOTUNE, *words], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start - warm_s


def plans(part: slice, out: Path) -> Figures:
    if not (configs := sorted((DATA / "configs").glob("*.json"))):
        sys.exit(f"{DATA / 'configs'} has no configs. Set PUBLIC_DATA to the folder with the published measurements.")
    yield "the command's start-up, s", (starting_s := start_up_s(out)), "", True
    for config in configs[part]:
        for ranks in WORLD_SIZES:
            warm_s, outcome = _in_this_process(_command(config, ranks, out))
            met = (time_s := starting_s + warm_s) < PLAN_S and outcome != "crashed"
            yield f"{config.stem} on {ranks:,}, {outcome}, s", time_s, f"under {PLAN_S}", met


def proposals(_: Path) -> Figures:
    """Times the tuner's first choice, for which nothing is cached yet. A step has one sequence for each rank."""
    cluster = PlannedCluster(HardwareOptions(HARDWARE))
    for name in PROPOSED:
        source, history, start = find_model(MODELS / f"{name}.json", False), History(), time.perf_counter()
        topology = cluster.topology(source, SEQ_LEN, RANKS)
        planner = Planner(topology, source.shape, RANKS, SEQ_LEN, cluster.limits(RANKS).most)
        choice = PlanSampler(planner, history).choose(stakes_of(history, 12, False))
        time_s = time.perf_counter() - start
        print(f"{name}: {choice.strategy.words if choice else 'no plan'}")
        yield f"{name} on {RANKS:,}, s", time_s, f"under {PROPOSAL_S}", bool(choice) and time_s < PROPOSAL_S


if __name__ == "__main__":
    tune_collector()
    halves = {"first-half": slice(0, None, 2), "second-half": slice(1, None, 2)}
    report({name: partial(plans, part) for name, part in halves.items()} | {"proposals": proposals})
