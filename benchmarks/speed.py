"""Tuned plans against other trainers: python -m benchmarks.speed [PATTERN...]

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
from unittest.mock import patch

import numpy as np
import pandas as pd
from autotune.tuner.confirm import judge
from scipy import stats

from autotune import tune
from autotune.planner.space import Space
from autotune.study.record import Study, TrialRecord
from benchmarks import peer_settings, race, splits
from benchmarks.link import CACHING, CAP_BYTES_PER_S, LINKS, over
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
# Those in which blocks can take other splits, each with its batch and its ranks.
SPLIT_JOBS = {"small-moe": ((8, 256), 2), "small-hybrid": ((8, 256), 2), "long-llama": ((1, 4096), 4)}
HOPELESS, CONTENDING = 2.0, 1.25  # Times the best peer's step: to be timed at all, and to be in the race.
RACED_PEERS, RACED_PEERS_WITH_EXPERTS = 3, 2  # More copies do not fit in 24 GiB.
GAIN = "{:.2f} ({:.2f} to {:.2f})"
OURS = ("tuned", "uniform", "floor")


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


def run_case(model: str, size: tuple[int, int], ranks: int, limited: bool, mixing: bool) -> dict[str, Any]:
    source, (_, device_type) = find_model(model), local_world(ranks)
    os.environ.update(CACHING if mixing else {}, DS_ACCELERATOR=device_type)
    # The race compares the losses. A search's own check would add minutes to each case.
    unchecked = patch("autotune.tuner.tune._verified", lambda _, __, found, *___: found)
    with tempfile.TemporaryDirectory() as scratch, Supervisor() as supervisor, unchecked:
        supervisor.preload = [source.module, "benchmarks.race"]
        out, result = Path(scratch) / "search", {}

        def launch(function: Any, *args: Any) -> list[Any]:
            log = Path("runs/speed/ranks.log")
            found = supervisor.call(function, source, size, *args, world_size=ranks, device_type=device_type, log=log)
            supervisor.dismiss()  # A peer leaves its process groups and its own state in the ranks.
            return found

        limit = None
        if limited:
            peaks = [max(launch(race.peak_bytes, Plan(world_size=ranks, default={"tp": tp}))) for tp in (1, ranks)]
            result |= {"uniform_peaks_bytes": peaks, "limit_bytes": (limit := sum(peaks) // 2)}
        plan = tune(model, nproc=ranks, global_batch=size[0], seq_len=size[1], memory_limit=limit, out=out)
        study = Study(out)
        trials, confirmation = study.trials(), study.get("confirmation")
        uniform = judge([t for t in trials if t.state == "complete"], confirmation["step_times_s"]).uniform
        winner = trials[plan.measured.trial]
        contenders = {"tuned": plan}
        ours = {"uniform": _plan_of(uniform, source, ranks, size[0])} if uniform != winner else {}
        if mixing:  # They have a race of their own, since all would not fit in memory at once.
            result |= _against_rivals(
                launch, source, plan, ours | splits.rivals(launch, source, out, ours.get("uniform", plan))
            )
        else:
            contenders |= ours | {"floor": race.Floor()}
        if limited:
            result["peak_bytes"] = max(launch(race.peak_bytes, plan))

        settings = peer_settings.settings(limited, source, size[0], ranks)
        if not (uniform.uniform and (screened := _screen(launch, settings, limit))):
            raise RuntimeError("No uniform plan or no peer ran, so there is nothing to compare with.")
        fastest = sorted(screened, key=lambda name: screened[name]["step_time_s"])
        for name in fastest[: RACED_PEERS_WITH_EXPERTS if source.shape.routed else RACED_PEERS]:
            if screened[name]["step_time_s"] <= CONTENDING * screened[fastest[0]]["step_time_s"]:
                build = settings[name][screened[name]["setting"]]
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
        "layers_differ": len({(k.rpartition(".")[2], v.model_dump_json()) for k, v in plan.blocks.items()}) > 4,
        "screened": screened,
        "times_s": {name: timing.times_s[race.WARM_UP :] for name, timing in timings.items()},
        "sent_bytes": {name: timing.sent_bytes for name, timing in timings.items()},
    }


def _against_rivals(launch: Any, source: ModelSource, plan: Plan, rivals: dict[str, Plan]) -> dict[str, Any]:
    """Rivals that are one plan are timed once. Any of them may turn out to be the best uniform plan."""
    strategies = {name: splits.strategy(each, source) for name, each in ({"tuned": plan} | rivals).items()}
    words = {name: strategy.words for name, strategy in strategies.items()}
    contenders: dict[str, race.Contender] = {words[name]: each for name, each in (rivals | {"tuned": plan}).items()}
    if plan.global_batch >= plan.world_size:
        contenders[words.setdefault("floor", "no communication")] = race.Floor()
    timings = launch(race.race, contenders, 6)[0]
    by_words_s = {own: timing.times_s[race.WARM_UP :] for own, timing in timings.items()}
    if uniform := [strategy.words for strategy in strategies.values() if strategy.uniform]:
        words["uniform"] = min(uniform, key=lambda own: geometric_mean(by_words_s[own]))
    times_s = {name: by_words_s[own] for name, own in words.items()}
    sent = {} if source.shape.routed else {"attention_bytes": splits.attention_bytes(launch, plan.world_size)}
    return {"rival_plans": words, "rival_times_s": times_s, **sent}


def _plan_of(trial: TrialRecord, source: ModelSource, ranks: int, rows: int) -> Plan:
    space = Space(source.shape, ranks, rows)
    return as_plan(space.layout(trial.strategy))


def _screen(launch: Any, every: dict[str, dict[str, Any]], limit_bytes: int | None) -> dict[str, dict[str, Any]]:
    """Each peer's fastest setting, from short runs alone. Under a limit, each takes the fewest passes that fit."""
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
    """The tuned plan's speed over another's, paired by round, with its 95% interval."""
    logs = np.log(np.divide(times_s.get(over_name, times_s["tuned"]), times_s["tuned"]))
    margin = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return tuple(math.exp(logs.mean() + side * margin) for side in (0, -1, 1))


def best_peer(result: dict[str, Any]) -> str:
    return min(result["times_s"].keys() - set(OURS), key=lambda name: geometric_mean(result["times_s"][name]))


def over_floor(result: dict[str, Any]) -> float | None:
    """The tuned plan's time over the floor's. With fewer sequences than ranks there is none."""
    times_s = result.get("rival_times_s", result["times_s"])
    return 1 / gain(times_s, "floor")[0] if "floor" in times_s else None


def waiting(breakdown_s: dict[str, dict[str, float]]) -> float:
    """The share of a trial's step that is spent waiting for other ranks."""
    by_cause_s = pd.DataFrame(breakdown_s).sum(axis=1)
    return float(1 - by_cause_s[["compute", "optimizer"]].sum() / by_cause_s.sum())


def table(results: dict[Case, dict[str, Any]]) -> str:
    """Median seconds a step. A peer in brackets was too slow to be raced, and has its screening time.

    The wire is the time that the capped link needs for the tuned plan's bytes, which no overlap can shorten.
    """
    rows = []
    for case, result in results.items():
        times_s, row = result["times_s"], {"case": case.name}
        row |= {name: f"({found['step_time_s']:.2f})" for name, found in result["screened"].items()}
        row |= {name: f"{median(times_s.get(name, times_s['tuned'])):.2f}" for name in times_s}
        rivals_s = result.get("rival_times_s", times_s)
        row["uniform"] = f"{median(rivals_s.get('uniform', rivals_s['tuned'])):.2f}"
        row["over best peer"] = GAIN.format(*gain(times_s, best_peer(result)))
        row["over uniform"] = GAIN.format(*gain(rivals_s, "uniform"))
        row |= {"over floor": f"{x:.2f}"} if (x := over_floor(result)) else {}
        row |= {"wire": f"{result['sent_bytes']['tuned'] / CAP_BYTES_PER_S:.2f}"} if case.link == "1gbit" else {}
        uniform = result.get("rival_plans", {}).get("uniform", result["uniform_plan"])
        rows.append(row | {"plan": result["plan"], "uniform plan": uniform})
    ratios = "over best peer", "over uniform", "over floor"
    columns = ["case", *peer_settings.settings(False), "wire", *OURS[::-1], *ratios, "plan", "uniform plan"]
    lines = [
        pd.DataFrame(rows, columns=columns, dtype=object).fillna("-").to_string(index=False)
    ]  # A dash cannot run, or does not fit.
    for case, result in results.items():
        for name, times_s in result.get("rival_times_s", {}).items():
            figures = f"{median(times_s):.2f} s, {GAIN.format(*gain(result['rival_times_s'], name))}"
            lines.append(f"{case.name}, {name}: {figures}: {result['rival_plans'][name]}")
    return "\n".join(lines)


def split_targets(results: dict[Case, dict[str, Any]]) -> Figures:
    for case, result in results.items():
        rivals_s = result["rival_times_s"]
        if (case.model, case.link) == ("small-moe", "1gbit"):
            yield f"{case.name}: gain over no ep", (x := gain(rivals_s, "no ep")[0]), "1.2 or more", x >= 1.2
            x = gain(result["times_s"], best_peer(result))[0]
            yield f"{case.name}: gain over the best peer", x, "1.4 or more", x >= 1.4
        if sent := result.get("attention_bytes"):
            yield f"{case.name}: attention's bytes, cp over tp", (x := sent["cp"] / sent["tp"]), "under 0.5", x < 0.5
            x = min(gain(rivals_s, f"attention {key}")[2] for key in sent)
            yield f"{case.name}: top of its interval over the faster of those", x, "1 or more", x >= 1
    if results:
        most = max(gain(result["rival_times_s"], "uniform")[0] for result in results.values())
        yield "splits: largest gain over the best uniform plan", most, "1.25 or more", most >= 1.25


def targets(results: dict[Case, dict[str, Any]]) -> Figures:
    yield from split_targets({case: result for case, result in results.items() if case.model in SPLIT_JOBS})
    floors = {case: x for case, result in results.items() if (x := over_floor(result))}
    if on_cap := [x for case, x in floors.items() if case.link == "1gbit"]:
        yield "1gbit: mean time over the floor", (x := geometric_mean(on_cap)), "1.05 or less", x <= 1.05
    for case in (case for case in floors if case.large and case.link == "loopback"):
        yield f"{case.name}: time over the floor", floors[case], "1.03 or less", floors[case] <= 1.03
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


def main() -> None:
    chosen = [case for case in CASES if any(fnmatch(case.name, pattern) for pattern in sys.argv[1:] or ["*"])]
    if not chosen:
        sys.exit(f"No case matches. The cases are {', '.join(case.name for case in CASES)}.")
    (folder := Path("runs/speed")).mkdir(parents=True, exist_ok=True)
    results = {}
    for case in chosen:
        source = find_model(case.source)  # The capped link reaches no model hub.
        job = str(source.folder or case.source), case.size, case.ranks, case.limited, case.model in SPLIT_JOBS
        results[case] = over(case.link, "benchmarks.speed.run_case", *job)
        (folder / f"{case.name}.json").write_text(json.dumps(results[case], indent=1))
        print(table({case: results[case]}), flush=True)
    print(table(results))
    print_figures([("speed", *figure) for figure in targets(results)])


if __name__ == "__main__":
    main()
