"""The checks for silent corruption, on CPU ranks: python -m benchmarks.corruption [CASE...]"""

import json
import random
import time
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from autotune.training import start as command
from benchmarks.chaos import Fault, Saboteur
from benchmarks.goodput import events, loss_error, model_for
from benchmarks.report import Figures, report
from trainer import Plan, Trainer
from trainer.batch import read_batch
from trainer.comm.world import DTYPES, Precision
from trainer.data.order import random_batches
from trainer.models.source import DEMO
from trainer.run.records.ledger import load_account
from trainer.run.worker.integrity import AUDIT_TOLERANCES, sketch_gradient, turned_rows
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

# Its shards' sizes are no multiples of a vector's, which is where copies could differ by rounding.
ODD = DEMO | {
    "vocab_size": 1001,
    "hidden_size": 84,
    "intermediate_size": 227,
    "num_attention_heads": 6,
    "num_hidden_layers": 2,
}
PLANS = {
    "replicas": {"world_size": 3, "default": {"groups": [[0, 1], [2]]}},
    "ZeRO-3": {"world_size": 2, "zero": 3, "copies": 2},
}


def _train(out: Path, name: str, fields: dict[str, Any], faults: list[Fault], **settings: Any) -> Path:
    (model := out / "odd.json").write_text(json.dumps(ODD))
    (marks := out / f"{name}-faults").mkdir()
    plan = Plan(**{"model": str(model), "seq_len": 16, "global_batch": 6} | fields)
    settings["rebalance"] = False  # Moved tokens would change the rounding.
    with patch("trainer.run.controller.recovery.work", Saboteur(faults, marks)):
        command.train(command.TrainRequest(plan, settings, [], out / name, False, time.monotonic()))
    return out / name


def flips(out: Path) -> Figures:
    """One a run, at a random step, rank and element. The weights must be those of an undisturbed run, in every bit."""
    rng, late, missed, wrong, harm = random.Random(0), [], [], 0, 0.0
    for plan, fields in PLANS.items():
        clean = _train(out, plan, fields, [], steps=110)
        right = load_file(clean / "model/model.safetensors")
        for slot, bit in ((slot, bit) for slot in ("weight", "exp_avg", "exp_avg_sq") for bit in (0, 11, 22, 30)):
            fault = Fault(rng.randint(3, 60), "forward", rng.randrange(6), f"flip {slot} {bit}")
            folder = _train(out, f"{plan}-{slot}-{bit}", fields, [fault], steps=110)
            ours = load_file(folder / "model/model.safetensors")
            wrong += not all(torch.equal(ours[name], weight) for name, weight in right.items())
            harm = max(harm, loss_error(folder, clean))
            late += [event["step"] - fault.step + 1 for event in events(folder, "corruption")]
            missed += [f"{plan} {slot} {bit}"] * (not events(folder, "corruption"))
    yield "flips that were caught, of 24", len(late), "", True
    yield f"flips that rounding had removed before a check: {', '.join(missed)}", len(missed), "", True
    yield "most steps until one was caught", max(late), "100 at most", max(late) <= 100
    yield "runs whose final weights differ in any bit", wrong, "0", not wrong
    yield "largest relative error of a loss", harm, "under 1e-4", harm < 1e-4


def healthy(out: Path) -> Figures:
    """With uneven groups and widths, ZeRO in some blocks, second copies, and an audit every 200 steps."""
    blocks = {"*.0.mlp": {"tp": 3}, "*.1.attn": {"zero": 1}}
    fields = PLANS["replicas"] | {"blocks": blocks, "widths": [2, 1, 1], "copies": 2}
    folder = _train(out, "healthy", fields, [], steps=5000, lr=1e-3, audit_every=200)
    alarms = len(events(folder, "corruption") + events(folder, "unchecked"))
    yield "alarms in 5,000 steps", alarms, "0", not alarms
    seconds = load_account(folder).seconds
    yield "comparisons and audits, of the productive time", seconds["checks"] / seconds["productive"], "", True


def _audit_error(worker: Worker, model: str, precision: Precision) -> float:
    plan = Plan(world_size=3, default={"groups": [[0, 1], [2]]})
    with Trainer(model, plan, precision=precision) as trainer:
        errors = []
        for _, ids in zip(range(10), random_batches(16384, 8, 32, 0), strict=False):
            batch, sketches = read_batch({"input_ids": ids}, trainer._engine.layout.shape), []
            for rows in (turned_rows(trainer._engine.layout, 8), range(8)):
                result = trainer._engine.forward_backward(batch.rows(rows), list).result
                sketches.append(sketch_gradient(trainer._engine))
            squares = torch.stack([(sketches[0] - sketches[1]).square().sum(), sketches[1].square().sum()])
            errors.append(float(torch.div(*trainer._engine.comm.total(squares)).sqrt()))
            trainer._engine.apply(result)
        return max(errors)


def rounding(out: Path) -> Figures:
    """What an audit finds on healthy groups of 2 + 1, which round in different ways, in 10 steps."""
    from benchmarks import corruption  # Workers cannot import the running script.

    with Supervisor() as supervisor:
        for name, precision in product(("dense", "ep"), DTYPES):
            call = corruption._audit_error, model_for(name, out), precision
            error = supervisor.call(*call, world_size=3, device_type="cpu", log=out / "ranks.log")[0]
            tolerance, kind = AUDIT_TOLERANCES[DTYPES[precision]], "experts" if name == "ep" else name
            yield f"{kind}, {precision}: the largest difference", error, f"under {tolerance}", error < tolerance


def cost(out: Path) -> Figures:
    """`demo` at 12 × 32 tokens, for 400 steps. The ledger has the longest time that any rank took for each check."""
    for name, fields, settings in (
        ("two replicas", {"world_size": 2}, {}),
        ("ZeRO-3 with a second copy", PLANS["ZeRO-3"], {}),
        ("two replicas, and an audit every 200 steps", {"world_size": 2}, {"audit_every": 200}),
    ):
        job = fields | {"model": "demo", "global_batch": 12, "seq_len": 32}
        seconds = load_account(_train(out, name, job, [], steps=400, **settings)).seconds
        share = seconds["checks"] / seconds["productive"]
        yield f"{name}: the checks, of the productive time", share, "under 0.01", share < 0.01


if __name__ == "__main__":
    report({"flips": flips, "healthy": healthy, "rounding": rounding, "cost": cost})
