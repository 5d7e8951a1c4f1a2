"""The report and the dashboard at size, in Chromium: python -m benchmarks.pages [CASE...]."""

import json
import random
import subprocess
import time
import urllib.request
from dataclasses import asdict
from pathlib import Path

import optuna

from autotune.study.record import Study
from benchmarks.report import AUTOTUNE, Figures, report
from tests.autotune.pages import chromium, serving, visiting

TRIALS, LAYERS = 1000, 126
SEARCH = [*AUTOTUNE, "run", "--model", "demo", "--nproc", "2", "--trials", "6", "--out"]


def _grow(real: Study, folder: Path) -> None:
    """Random plans of a deep model, with a real search's figures. One in ten fails, and has a long log."""
    rng, study, timed = random.Random(0), Study.create(folder, real.get("job")), [t for t in real.trials() if t.timed_s]
    counts = {
        f"{kind}.layers_at_tp{d}": optuna.distributions.IntDistribution(0, LAYERS)
        for kind in ("attn", "mlp")
        for d in (2, 4)
    }
    (folder / "logs").mkdir()
    for number in range(TRIALS):
        params, fields = {name: rng.randrange(LAYERS) for name in counts}, asdict(rng.choice(timed))
        tp = {
            f"layers.{n}.{kind}": max(d if n < params.get(f"{kind}.layers_at_tp{d}", LAYERS) else 1 for d in (1, 2, 4))
            for n in range(LAYERS)
            for kind in ("attn", "mlp")
        }
        kept = {key: fields[key] for key in ("predicted_step_time_s", "peak_memory_bytes", "breakdown_s")}
        recompute, log = list(tp)[: rng.randrange(len(tp))], f"logs/trial-{number}.log"
        study.start_trial(params, counts, tp={"embed": 2, **tp, "head": 2}, recompute=recompute, log=log, **kept)
        if number % 10:
            study.end_trial(number, "complete", rng.uniform(1, 2) * kept["predicted_step_time_s"])
        else:
            (folder / log).write_text("a line of a traceback\n" * 5000)
            study.end_trial(number, "failed", reason="rank 1 exited with status 1")


def size(out: Path) -> Figures:
    subprocess.run([*SEARCH, out / "real"], check=True, capture_output=True)
    (folder := out / "large").mkdir()
    _grow(Study(out / "real"), folder)
    (out / "real/profile.json").rename(folder / "profile.json")
    with chromium() as browser:
        start = time.monotonic()
        subprocess.run([*AUTOTUNE, "report", folder], check=True, capture_output=True)
        written_s = time.monotonic() - start
        with visiting(browser, (folder / "report.html").as_uri()):
            taken_s = time.monotonic() - start
        yield "the report is written, s", written_s, "", True
        yield "written and drawn, s", taken_s, "under 10", taken_s < 10
        yield "its size, MB", (folder / "report.html").stat().st_size / 1e6, "", True
        start = time.monotonic()
        with serving(folder) as url, visiting(browser, f"{url}/dashboard/studies/1"):
            taken_s = time.monotonic() - start
        yield "the dashboard is started and drawn, s", taken_s, "under 10", taken_s < 10


def polling(out: Path) -> Figures:
    """With no pause between requests, from the first trial to the search's end."""
    direct, polls = urllib.request.build_opener(urllib.request.ProxyHandler({})), 0
    with subprocess.Popen([*SEARCH, out], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as search:
        while search.poll() is None and not (out / "study.db").exists():
            time.sleep(0.1)
        with serving(out) as url:
            while search.poll() is None:
                polls += bool(json.load(direct.open(f"{url}/api/studies/1"))["note"]["body"])
        ran = search.communicate()[1].count("\n  trial ")
    kept = sum(bool(trial.timed_s) for trial in Study(out).trials())
    yield "answers", polls, "", True
    yield f"timed trials in the study, of {ran}", kept, "all", search.returncode == 0 and 0 < kept == ran


if __name__ == "__main__":
    report({"size": size, "polling": polling})
