"""Whole runs that tune as they train, on the capped link: python -m benchmarks.tuner.tuning [CASE...]"""

import json
import subprocess
import time
from pathlib import Path
from statistics import fmean, median

from benchmarks.faults.goodput import events, loss_error, steps
from benchmarks.faults.long_run import wait_for
from benchmarks.link import LINKS, over
from benchmarks.report import AUTOTUNE, MODELS, Figures, report
from benchmarks.tables import JOBS
from trainer.run.records.ledger import load_account

MODEL = ["--model", str(MODELS / "small-llama.json")]
JOB, STEPS = [*MODEL, "--global-batch", "8", "--seq-len", "256"], 300
CAPPED_STEPS, CAP = 300, "tc qdisc add dev lo root tbf rate 200mbit burst 256kb latency 100ms"


def timed_s(*words: object) -> float:
    start = time.perf_counter()
    subprocess.run([*LINKS["1gbit"], *AUTOTUNE, *map(str, words)], check=True)
    return time.perf_counter() - start


def whole_run(out: Path) -> Figures:
    """The best plan is the one that the first run ends with."""
    tuned, planned, length = out / "tuned", out / "planned", ["--steps", STEPS]
    tuned_s = timed_s("train", *JOB, *length, "--out", tuned)
    planned_s = timed_s("train", "--plan", tuned / "plan.json", *length, "--out", planned)
    yield "with no plan, s", tuned_s, "", True
    yield "under the best plan, s", planned_s, "", True
    yield "their ratio", tuned_s / planned_s, "1.08 or less", tuned_s <= 1.08 * planned_s
    yield "the ledger's tuning, s", load_account(tuned).seconds["tuning"], "", True
    # The machine drifts between the runs, so the second is also put at the speed that the same plan had in the first.
    own_s = [line["step_time_s"] for line in steps(tuned) if line["trial"] == steps(tuned)[-1]["trial"]]
    level_s = planned_s + STEPS * (fmean(own_s) - fmean(line["step_time_s"] for line in steps(planned)))
    yield "their ratio, with the best plan's steps alike", tuned_s / level_s, "1.08 or less", tuned_s <= 1.08 * level_s
    search_s = timed_s("run", *JOB, "--out", out / "search")
    yield "autotune run, s", search_s, "", True
    yield "over that and the best plan's run", (x := tuned_s / (search_s + planned_s)), "under 1", x < 1
    timed_s("train", *JOB, *length, "--nproc", 1, "--no-tune", "--out", out / "one")
    yield "largest relative error of a loss", (x := loss_error(tuned, out / "one")), "under 1e-4", x < 1e-4


def _cap_halfway(out: Path) -> int:
    changes, rows, seq_len = JOBS["second"]
    (model := out / "small.json").write_text(json.dumps(json.loads(Path(MODEL[1]).read_text()) | changes))
    job = f"--global-batch {rows} --seq-len {seq_len} --steps {CAPPED_STEPS}".split()
    subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)
    with subprocess.Popen([*AUTOTUNE, "train", "--model", model, *job, "--out", out]) as run:
        wait_for(run, lambda: len(steps(out)) >= CAPPED_STEPS // 2, 0.05)
        subprocess.run(CAP.split(), check=True)
        return len(steps(out))


def capped(out: Path) -> Figures:
    """The model of the second table, on a loopback that falls to 200 Mbit/s."""
    capped_at = over("1gbit", "benchmarks.tuner.tuning._cap_halfway", out)
    (reopened,), lines, settled = events(out, "tuning"), steps(out), events(out, "tuned")[-1]
    yield "steps until the search reopens", reopened["step"] - capped_at, "", True
    yield "steps until it settles", settled["step"] - capped_at, "", True
    old_s, new_s = (
        median(line["step_time_s"] for line in part) for part in (lines[capped_at + 1 : reopened["step"]], lines[-20:])
    )
    yield "speed at the end, over the old plan's on the slow link", old_s / new_s, "over 1", old_s > new_s
    report_text = (out / "report.html").read_text(encoding="utf-8")
    told = all(f"After step {event['step']}: {event['message']}" in report_text for event in (reopened, settled))
    yield "the report says when and why", told, "1", told


if __name__ == "__main__":
    report({"whole-run": whole_run, "capped": capped})
