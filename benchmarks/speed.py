"""Tuned plans against other trainers: python -m benchmarks.speed [PATTERN...]

A pattern picks cases by name, as in '*1gbit*'. Each case's figures are kept in runs/speed/.
"""

import json
import math
import os
import sys
import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any
from unittest.mock import patch

import pandas as pd

from autotune import tune
from autotune.planner.space import Space
from autotune.study.record import Study, TrialRecord
from autotune.study.standings import Standings, Turn
from benchmarks import race
from benchmarks.link import CACHING, CAP_BYTES_PER_S, LINKS, over
from benchmarks.peers import settings as peer_settings
from benchmarks.report import MODELS, SMOLLM, Figures, paired_interval, print_figures
from trainer import Plan
from trainer.layout.resolving import as_plan
from trainer.models.finding import find_model
from trainer.workers.devices import local_world
from trainer.workers.supervisor import Supervisor

KEPT = Path("runs/speed")
# Each model has a small and a large batch, as sequences × tokens.
JOBS = {
    "small-llama": (str(MODELS / "small-llama.json"), (2, 128), (8, 256)),
    "smollm2": (SMOLLM, (2, 64), (2, 256)),
    "large-vocabulary": (str(MODELS / "large-vocabulary.json"), (2, 128), (4, 256)),
}
# In these, blocks can take other splits than tp. Each has its batch and its ranks.
SPLIT_JOBS = {"small-moe": ((8, 256), 2), "small-hybrid": ((8, 256), 2), "long-llama": ((1, 4096), 4)}
# A peer is timed no further if its step is so many times the best peer's, and is raced only within the second factor.
HOPELESS, CONTENDING = 2.0, 1.25
RACED_PEERS, RACED_PEERS_WITH_EXPERTS = 3, 2  # More of them do not fit in 24 GiB.
GAIN = "{:.2f} ({:.2f} to {:.2f})"
BASELINE = "compute only"
OURS = ("tuned", "uniform", BASELINE)


@dataclass(frozen=True)
class Case:
    model: str
    large: bool
    link: str
    limited: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return JOBS[self.model][1 + self.large] if self.model in JOBS else SPLIT_JOBS[self.model][0]

    @property
    def ranks(self) -> int:
        return 2 if self.model in JOBS else SPLIT_JOBS[self.model][1]

    @property
    def source(self) -> str:
        return JOBS[self.model][0] if self.model in JOBS else str(MODELS / f"{self.model}.json")

    @property
    def name(self) -> str:
        return f"{self.link}-{self.model}-{self.size[0]}x{self.size[1]}" + "-limited" * self.limited


CASES = [Case(model, large, link) for link in LINKS for model in JOBS for large in (False, True)]
CASES.append(Case("small-llama", True, "1gbit", limited=True))
CASES += [Case(model, True, link) for link in reversed(LINKS) for model in SPLIT_JOBS]


def unverified() -> AbstractContextManager[Any]:
    """Spares a search its check against one process, which would add minutes. A race compares the losses instead."""
    return patch("autotune.tuner.tune._verified", lambda _, __, found, *___: found)


def run_case(model: str, size: tuple[int, int], ranks: int, limited: bool, mixing: bool) -> dict[str, Any]:
    """A job that is `mixing` splits races only the peers. benchmarks.recipes races it against our other plans."""
    source, (_, device_type) = find_model(model), local_world(ranks)
    os.environ.update(CACHING if mixing else {}, DS_ACCELERATOR=device_type)
    with tempfile.TemporaryDirectory() as scratch, Supervisor() as supervisor, unverified():
        supervisor.preload = [source.module, "benchmarks.race"]
        out, result = Path(scratch) / "search", {}

        def launch(function: Any, *args: Any) -> list[Any]:
            log = KEPT / "ranks.log"
            found = supervisor.call(function, source, size, *args, world_size=ranks, device_type=device_type, log=log)
            supervisor.dismiss()  # A peer leaves its process groups and its own state in the ranks.
            return found

        limit = None
        if limited:
            peaks = [max(launch(race.peak_bytes, Plan(world_size=ranks, default={"tp": tp}))) for tp in (1, ranks)]
            result |= {"uniform_peaks_bytes": peaks, "limit_bytes": (limit := sum(peaks) // 2)}
        plan = tune(model, nproc=ranks, global_batch=size[0], seq_len=size[1], memory_limit=limit, out=out)
        trials = (study := Study(out)).outcomes()
        winner = trials[plan.measured.trial]
        uniform = winner if winner.uniform else _best_uniform(study)
        contenders: dict[str, race.Contender] = {"tuned": plan}
        if not mixing:
            if uniform is not winner:
                contenders["uniform"] = as_plan(Space(source.shape, ranks, size[0]).layout(uniform.strategy))
            contenders[BASELINE] = race.ComputeOnly()
        if limited:
            result["peak_bytes"] = max(launch(race.peak_bytes, plan))

        settings = peer_settings.settings(limited, source, size[0], ranks)
        if not (screened := _screen(launch, settings, limit)):
            raise RuntimeError("No peer ran, so there is nothing to compare with.")
        fastest = sorted(screened, key=lambda name: screened[name]["step_time_s"])
        for name in fastest[: RACED_PEERS_WITH_EXPERTS if source.shape.routed else RACED_PEERS]:
            if screened[name]["step_time_s"] <= CONTENDING * screened[fastest[0]]["step_time_s"]:
                build = settings[name][screened[name]["setting"]]
                contenders[name] = partial(build, passes=screened[name]["passes"])
        timings = launch(race.race, contenders, 5 if plan.measured.step_time_s > 1 else 12)[0]
    race.require_same_losses({name: timing for name, timing in timings.items() if name != BASELINE})
    return result | {
        "plan": winner.strategy.words,
        "uniform_plan": uniform.strategy.words,
        "trials": len(trials),
        "breakdown_s": winner.breakdown_s,
        "uniform_breakdown_s": uniform.breakdown_s,
        "layers_differ": len({(k.rpartition(".")[2], v.model_dump_json()) for k, v in plan.blocks.items()}) > 4,
        "screened": screened,
        "times_s": {name: timing.times_s[race.WARM_UP :] for name, timing in timings.items()},
        "sent_bytes": {name: timing.sent_bytes for name, timing in timings.items()},
    }


def _best_uniform(study: Study) -> TrialRecord:
    if not (uniform := [trial for trial in study.outcomes() if trial.state == "complete" and trial.uniform]):
        raise RuntimeError("No uniform plan ran, so there is nothing to compare with.")
    standings = Standings([Turn.stored(turn["trial"], turn) for turn in study.turns()])
    return min(uniform, key=lambda trial: standings.time_s(trial.number))


def _screen(launch: Any, every: dict[str, dict[str, Any]], limit_bytes: int | None) -> dict[str, dict[str, Any]]:
    """Finds each peer's fastest setting by short runs alone. Under a limit, each takes the fewest passes that fit."""
    best: dict[str, dict[str, Any]] = {}

    def fits(contender: race.Contender) -> bool:
        return not limit_bytes or max(launch(race.peak_bytes, contender)) <= limit_bytes

    for name, settings in every.items():
        for setting, build in settings.items():
            if not (passes := next((count for count in (1, 2, 4) if fits(partial(build, passes=count))), None)):
                print(f"{name}, {setting}: over the limit", flush=True)
                continue
            hopeless_s = HOPELESS * min((found["step_time_s"] for found in best.values()), default=math.inf)
            timing = launch(race.race, {name: partial(build, passes=passes)}, 1, hopeless_s)[0][name]
            print(f"{name}, {setting}, {passes} passes: {(time_s := min(timing.times_s[1:])):.3f} s", flush=True)
            if name not in best or time_s < best[name]["step_time_s"]:
                best[name] = {"setting": setting, "passes": passes, "step_time_s": time_s}
            if time_s > hopeless_s and name == "DDP" and not limit_bytes:  # Its other bucket size sends the same bytes.
                break
    return best


def gain(times_s: dict[str, list[float]], over_name: str) -> tuple[float, float, float]:
    """Returns the tuned plan's speed over another's, paired by round, with its 95% interval."""
    return paired_interval(times_s.get(over_name, times_s["tuned"]), times_s["tuned"])


def best_peer(result: dict[str, Any]) -> str:
    return min(result["times_s"].keys() - set(OURS), key=lambda name: geometric_mean(result["times_s"][name]))


def over_baseline(result: dict[str, Any]) -> float | None:
    """Returns the tuned plan's time over the compute-only baseline's, if that was raced."""
    return 1 / gain(result["times_s"], BASELINE)[0] if BASELINE in result["times_s"] else None


def waiting(breakdown_s: dict[str, dict[str, float]]) -> float:
    """Returns the share of a trial's step that is spent waiting for other ranks."""
    by_cause_s = pd.DataFrame(breakdown_s).sum(axis=1)
    return float(1 - by_cause_s[["compute", "optimizer"]].sum() / by_cause_s.sum())


def table(results: dict[Case, dict[str, Any]]) -> str:
    """Lists the median seconds a step. A peer in brackets was too slow to be raced, and has its screening time.

    A dash means that it cannot run, does not fit or is not raced. The transfer is the time that the capped link needs
    for the tuned plan's bytes, which no overlap can shorten.
    """
    rows = []
    for case, result in results.items():
        times_s, row = result["times_s"], {"case": case.name}
        row |= {name: f"({found['step_time_s']:.2f})" for name, found in result["screened"].items()}
        row |= {name: f"{median(own_s):.2f}" for name, own_s in times_s.items()}
        row["over best peer"] = GAIN.format(*gain(times_s, best_peer(result)))
        if case.model in JOBS:  # If no uniform plan was raced, the tuned plan is one.
            row.setdefault("uniform", row["tuned"])
            row["over uniform"] = GAIN.format(*gain(times_s, "uniform"))
            row[f"over {BASELINE}"] = f"{over_baseline(result):.2f}"
        if case.link == "1gbit":
            row["transfer"] = f"{result['sent_bytes']['tuned'] / CAP_BYTES_PER_S:.2f}"
        rows.append(row | {"plan": result["plan"], "uniform plan": result["uniform_plan"]})
    ratios = "over best peer", "over uniform", f"over {BASELINE}"
    columns = ["case", *peer_settings.settings(False), "transfer", *OURS[::-1], *ratios, "plan", "uniform plan"]
    return pd.DataFrame(rows, columns=columns, dtype=object).fillna("-").to_string(index=False)


def targets(results: dict[Case, dict[str, Any]]) -> Figures:
    if result := results.get(case := Case("small-moe", True, "1gbit")):
        x = gain(result["times_s"], best_peer(result))[0]
        yield f"{case.name}: gain over the best peer", x, "1.4 or more", x >= 1.4
    slower = {case: ratio for case, result in results.items() if (ratio := over_baseline(result))}
    if on_cap := [ratio for case, ratio in slower.items() if case.link == "1gbit"]:
        yield f"1gbit: mean time over {BASELINE}", (x := geometric_mean(on_cap)), "1.05 or less", x <= 1.05
    for case in (case for case in slower if case.large and case.link == "loopback"):
        yield f"{case.name}: time over {BASELINE}", slower[case], "1.03 or less", slower[case] <= 1.03
    if result := results.get(case := Case("small-llama", True, "1gbit")):
        for name, key, most in (("tuned", "breakdown_s", 0.03), ("uniform", "uniform_breakdown_s", 0.08)):
            yield f"{case.name}: {name}'s share of waiting", (x := waiting(result[key])), f"{most} or less", x <= most
    results = {case: result for case, result in results.items() if case.model in JOBS}
    over_peer = {case: gain(result["times_s"], best_peer(result)) for case, result in results.items()}

    def over_ours(name: str, case: Case) -> float:
        return gain(results[case]["times_s"], name)[0]

    if capped := [case for case in results if case.link == "1gbit"]:
        mean = geometric_mean(over_peer[case][0] for case in capped)
        yield "1gbit: mean gain over the best peer", mean, "1.42 or more", mean >= 1.42
        most = max(over_ours("uniform", case) for case in capped)
        yield "1gbit: largest gain over the best uniform plan", most, "1.2 or more", most >= 1.2
    if free := [case for case in results if case.link == "loopback"]:
        least = min(over_peer[case][2] for case in free)
        yield "loopback: lowest top of an interval over the best peer", least, "1 or more", least >= 1
        mean = geometric_mean(over_peer[case][0] for case in free)
        yield "loopback: mean gain over the best peer", mean, "1.15 or more", mean >= 1.15
    for case, result in results.items():
        if case.limited:
            share = result["peak_bytes"] / result["limit_bytes"]
            yield f"{case.name}: peak over the limit", share, "1 or less", share <= 1
            alike = f"1.1 or more (layers of one kind {'differ' if result['layers_differ'] else 'are alike'})"
            yield f"{case.name}: gain over the best uniform plan", (x := over_ours("uniform", case)), alike, x >= 1.1


def measure(case: Case) -> dict[str, Any]:
    source = find_model(case.source)  # The capped link reaches no model hub.
    job = str(source.folder or case.source), case.size, case.ranks, case.limited, case.model in SPLIT_JOBS
    KEPT.mkdir(parents=True, exist_ok=True)
    result = over(case.link, "benchmarks.speed.run_case", *job)
    (KEPT / f"{case.name}.json").write_text(json.dumps(result, indent=1))
    print(table({case: result}), flush=True)
    return result


def main() -> None:
    chosen = [case for case in CASES if any(fnmatch(case.name, pattern) for pattern in sys.argv[1:] or ["*"])]
    if not chosen:
        sys.exit(f"No case matches. The cases are {', '.join(case.name for case in CASES)}.")
    print(peer_settings.installed_words(), flush=True)
    results = {case: measure(case) for case in chosen}
    print(table(results))
    print_figures([("speed", *figure) for figure in targets(results)])


if __name__ == "__main__":
    main()
