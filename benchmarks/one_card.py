"""Our trainer against a stock transformers loop on one device, with and without torch.compile.

python -m benchmarks.one_card. The weights are random, so nothing is downloaded.
"""

from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import peers, race
from benchmarks.report import MODELS, Figures, report
from trainer import Plan
from trainer.models.source import find_model
from trainer.workers.launcher import Launcher, local_world

JOBS = {"cuda": ("llama-400m.json", (8, 1024)), "cpu": ("small-llama.json", (4, 256))}


def one_card(out: Path) -> Figures:
    _, device_type = local_world(1)
    model, size = JOBS[device_type]
    contenders = {
        "stock": peers.stock,
        "ours": Plan(world_size=1),
        "stock, compiled": partial(peers.compiled, peers.stock),
        "ours, compiled": Plan(world_size=1, compile=True),
    }
    with Launcher() as launcher:
        where = {"world_size": 1, "device_type": device_type, "log": Path("runs/one-card.log")}
        (timings,) = launcher.run(race.race, find_model(MODELS / model), size, contenders, 10, **where)
    step_s = {name: median(timing.times_s[race.WARM_UP :]) for name, timing in timings.items()}
    for name, timing in timings.items():
        yield f"{name}: tokens/s on {device_type}", size[0] * size[1] / step_s[name], "", True
        if name != "stock":
            error = abs(timing.losses[-1] / timings["stock"].losses[-1] - 1)
            yield f"{name}: last loss against stock's, relative", error, "under 0.01", error < 0.01
    for kind in ("", ", compiled"):
        gain = step_s[f"stock{kind}"] / step_s[f"ours{kind}"]
        yield f"gain over stock{kind}", gain, "0.95 or more", gain >= 0.95


if __name__ == "__main__":
    report({"one-card": one_card})
