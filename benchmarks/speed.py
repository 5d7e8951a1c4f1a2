"""Tuned plans against other trainers, on 2 ranks: python -m benchmarks.speed [PATTERN...]

A pattern picks cases by name, as in '*1gbit*'. Each case's figures are kept in runs/speed/.
"""

import json
import math
import os
import sys
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from autotune import tune
from autotune.commands.run.confirm import leaders
from autotune.search.space import Space
from autotune.study.record import Study, TrialRecord
from benchmarks import peers, race
from benchmarks.link import LINKS, over
from benchmarks.report import MODELS, SMOLLM, Figures, print_figures
from trainer import Plan
from trainer.layout.shards import as_plan
from trainer.models.source import ModelSource, find_model
from trainer.workers.devices import local_world
from trainer.workers.supervisor import Supervisor

# Each model's small and large batch, as sequences × tokens.
JOBS = {
    "small-llama": (str(MODELS / "small-llama.json"), (2, 128), (8, 256)),
    "smollm2": (SMOLLM, (2, 64), (2, 256)),
    "large-vocabulary": (str(MODELS / "large-vocabulary.json"), (2, 128), (4, 256)),
}
RANKS = 2
HOPELESS, CONTENDING = 2.0, 1.25  # Times the best peer's step: to be timed at all, and to be in the race.
RACED_PEERS = 3  # More copies of SmolLM2 do not fit in 24 GiB.
OURS = ("tuned", "uniform", "floor")


@dataclass(frozen=True)
class Case:
    model: str
    large: bool
    link: str
    limited: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return JOBS[self.model][1 + self.large]

    @property
    def name(self) -> str:
        return f"{self.link}-{self.model}-{self.size[0]}x{self.size[1]}" + "-limited" * self.limited


CASES = [Case(model, large, link) for link in LINKS for model in JOBS for large in (False, True)]
CASES.append(Case("small-llama", True, "1gbit", limited=True))


def run_case(model: str, size: tuple[int, int], limited: bool) -> dict[str, Any]:
    source, (_, device_type) = find_model(model), local_world(RANKS)
    os.environ["DS_ACCELERATOR"] = device_type
    with tempfile.TemporaryDirectory() as scratch, Supervisor() as supervisor:
        supervisor.preload = [source.module, "benchmarks.race"]
        out, result = Path(scratch) / "search", {}

        def launch(function: Any, *args: Any) -> list[Any]:
            log = Path("runs/speed/ranks.log")
            found = supervisor.call(function, source, size, *args, world_size=RANKS, device_type=device_type, log=log)
            supervisor.dismiss()  # A peer leaves its process groups and its own state in the ranks.
            return found

        limit = None
        if limited:
            peaks = [max(launch(race.peak_bytes, Plan(world_size=RANKS, default={"tp": tp}))) for tp in (1, RANKS)]
            result |= {"uniform_peaks_bytes": peaks, "limit_bytes": (limit := sum(peaks) // 2)}
        plan = tune(model, nproc=RANKS, global_batch=size[0], seq_len=size[1], memory_limit=limit, out=out)
        study = Study(out)
        trials, confirmation = study.trials(), study.get("confirmation")
        uniform = leaders([trials[number] for number in confirmation["trials"]], confirmation["step_times_s"])[0]
        winner = trials[plan.measured.trial]
        contenders = {"tuned": plan, "floor": race.Floor()}
        if uniform != winner:
            contenders["uniform"] = _plan_of(uniform, source, size[0])
        if limited:
            result["peak_bytes"] = max(launch(race.peak_bytes, plan))

        if not (uniform.uniform and (screened := _screen(launch, limit))):
            raise RuntimeError("No uniform plan or no peer ran, so there is nothing to compare with.")
        fastest = sorted(screened, key=lambda name: screened[name]["step_time_s"])[:RACED_PEERS]
        for name in fastest:
            if screened[name]["step_time_s"] <= CONTENDING * screened[fastest[0]]["step_time_s"]:
                build = peers.settings(limited)[name][screened[name]["setting"]]
                contenders[name] = partial(build, passes=screened[name]["passes"])
        timings = launch(race.race, contenders, 5 if plan.measured.step_time_s > 1 else 12)[0]
    for name, timing in timings.items():
        if name != "floor" and not np.allclose(timing.losses[:3], timings["tuned"].losses[:3], rtol=2e-3):
            raise RuntimeError(f"{name} trains another model: {timing.losses} against {timings['tuned'].losses}")
    return result | {
        "plan": winner.strategy.words,
        "uniform_plan": uniform.strategy.words,
        "trials": len(trials),
        "breakdown_s": winner.breakdown_s,
        "uniform_breakdown_s": uniform.breakdown_s,
        "layers_differ": len({(k.rpartition(".")[2], *v.model_dump().values()) for k, v in plan.blocks.items()}) > 4,
        "screened": screened,
        "times_s": {name: timing.times_s[race.WARM_UP :] for name, timing in timings.items()},
        "sent_bytes": {name: timing.sent_bytes for name, timing in timings.items()},
    }


def _plan_of(trial: TrialRecord, source: ModelSource, rows: int) -> Plan:
    space = Space(source.shape, RANKS, rows)
    return as_plan(space.layout(trial.strategy))


def _screen(launch: Any, limit_bytes: int | None) -> dict[str, dict[str, Any]]:
    """Each peer's fastest setting, from short runs alone. Under a limit, each takes the fewest passes that fit."""
    best: dict[str, dict[str, Any]] = {}

    def fits(contender: race.Contender) -> bool:
        return not limit_bytes or max(launch(race.peak_bytes, contender)) <= limit_bytes

    for name, settings in peers.settings(bool(limit_bytes)).items():
        for setting, build in settings.items():
            if not (passes := next((count for count in (1, 2, 4) if fits(partial(build, passes=count))), None)):
                print(f"{name}, {setting}: over the limit", flush=True)
                continue
            hopeless_s = HOPELESS * min((found["step_time_s"] for found in best.values()), default=math.inf)
            timing = launch(race.race, {name: partial(build, passes=passes)}, 1, hopeless_s)[0][name]
            print(f"{name}, {setting}, {passes} passes: {(time_s := min(timing.times_s[1:])):.3f} s", flush=True)
            if name not in best or time_s < best[name]["step_time_s"]:
                best[name] = {"setting": setting, "passes": passes, "step_time_s": time_s}
            if time_s > hopeless_s and not limit_bytes:  # Its other bucket size sends the same bytes.
                break
    return best


def gain(times_s: dict[str, list[float]], over_name: str) -> tuple[float, float, float]:
    """The tuned plan's speed over another's, paired by round, with its 95% interval."""
    logs = np.log(np.divide(times_s.get(over_name, times_s["tuned"]), times_s["tuned"]))
    margin = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return tuple(math.exp(logs.mean() + side * margin) for side in (0, -1, 1))


def best_peer(result: dict[str, Any]) -> str:
    return min(result["times_s"].keys() - set(OURS), key=lambda name: geometric_mean(result["times_s"][name]))


def table(results: dict[Case, dict[str, Any]]) -> str:
    """Median seconds a step. A peer in brackets was too slow to be raced, and has its screening time."""
    rows = []
    for case, result in results.items():
        times_s, row = result["times_s"], {"case": case.name}
        row |= {name: f"({found['step_time_s']:.2f})" for name, found in result["screened"].items()}
        row |= {name: f"{median(times_s.get(name, times_s['tuned'])):.2f}" for name in (*times_s, "uniform")}
        for title, name in (("over best peer", best_peer(result)), ("over uniform", "uniform")):
            row[title] = "{:.2f} ({:.2f} to {:.2f})".format(*gain(times_s, name))
        rows.append(row | {"plan": result["plan"], "uniform plan": result["uniform_plan"]})
    columns = ["case", *peers.settings(False), *OURS[::-1], "over best peer", "over uniform", "plan", "uniform plan"]
    return pd.DataFrame(rows, columns=columns).fillna("over the limit").to_string(index=False)


def targets(results: dict[Case, dict[str, Any]]) -> Figures:
    over_peer = {case: gain(result["times_s"], best_peer(result)) for case, result in results.items()}

    def over_ours(name: str, case: Case) -> float:
        return gain(results[case]["times_s"], name)[0]

    if capped := [case for case in results if case.link == "1gbit"]:
        mean = geometric_mean(over_peer[case][0] for case in capped)
        yield "1gbit: mean gain over the best peer", mean, "1.4 or more", mean >= 1.4
        most = max(over_ours("uniform", case) for case in capped)
        yield "1gbit: largest gain over the best uniform plan", most, "1.2 or more", most >= 1.2
    if free := [case for case in results if case.link == "loopback"]:
        least = min(over_peer[case][2] for case in free)
        yield "loopback: lowest top of an interval over the best peer", least, "1 or more", least >= 1
        mean = geometric_mean(over_peer[case][0] for case in free)
        yield "loopback: mean gain over the best peer", mean, "1.15 or more", mean >= 1.15
    for case, result in results.items():
        if case.large and case.link == "loopback":
            yield f"{case.name}: time over the floor", (x := 1 / over_ours("floor", case)), "1.1 or less", x <= 1.1
        if case.limited:
            share = result["peak_bytes"] / result["limit_bytes"]
            yield f"{case.name}: peak over the limit", share, "1 or less", share <= 1
            alike = f"1.1 or more (layers of one kind {'differ' if result['layers_differ'] else 'are alike'})"
            yield f"{case.name}: gain over the best uniform plan", (x := over_ours("uniform", case)), alike, x >= 1.1


def main() -> None:
    chosen = [case for case in CASES if any(fnmatch(case.name, pattern) for pattern in sys.argv[1:] or ["*"])]
    if not chosen:
        sys.exit(f"No case matches. The cases are {', '.join(case.name for case in CASES)}.")
    (folder := Path("runs/speed")).mkdir(parents=True, exist_ok=True)
    results = {}
    for case in chosen:
        source = find_model(JOBS[case.model][0])  # The capped link reaches no model hub.
        model = str(source.folder or JOBS[case.model][0])
        results[case] = over(case.link, "benchmarks.speed.run_case", model, case.size, case.limited)
        (folder / f"{case.name}.json").write_text(json.dumps(results[case], indent=1))
        print(table({case: results[case]}), flush=True)
    print(table(results))
    print_figures([("speed", *figure) for figure in targets(results)])


if __name__ == "__main__":
    main()
