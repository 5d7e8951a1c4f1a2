"""Every causal LM type of transformers, shrunken, on 3 CPU ranks: python -m benchmarks.every_model [TYPE...]

A type gets its table as any model does. It then trains under other, random plans beside the stock model, to 1e-4. The
results are kept in runs/, and docs/reference/models.md is written once every type has one.
"""

import json
import random
import re
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.report import print_figures
from tests.tiny import SIZES
from tests.todays import plan_for
from tests.trainer.reference import assert_trains_like_one_process
from trainer import InputError, RunError, register_family
from trainer.families import FAMILIES
from trainer.layout.shape import ModelShape
from trainer.models.configs import on_meta, read_model
from trainer.models.describe import describe
from trainer.verify.proof import prove
from trainer.verify.shrink import noisy_model, shrunken
from trainer.workers.supervisor import Supervisor
from trainer.workers.worker import Worker

PAGE = Path(__file__).parents[1] / "docs/reference/models.md"
KEPT = Path("runs/every_model.json")
RANKS = 3
MISSING = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "is_decoder": True}
TIERS = "a built-in table", "an inferred table", "whole layers", "whole layers, and its own embedding and head"
REFUSED, NOT_STOCK, WRONG = "refused", "is not built by stock transformers", "WRONG"
NOISE = re.compile(r"drop|jitter|noise")


class Outcome(NamedTuple):
    verdict: str
    note: str


def without_noise(fields: Any) -> Any:
    return {
        key: without_noise(value)
        if isinstance(value, dict)
        else 0.0
        if NOISE.search(str(key)) and type(value) is float
        else value
        for key, value in fields.items()
    }


def small_model(model_type: str) -> tuple[Any, Any] | Outcome:
    """From its default config. Some of those lack values, and then it gets some."""
    failures = []
    for given in ({}, MISSING, SIZES | {"hidden_size": 48}):
        try:
            model, config, _ = read_model(model_type, "", {"model_type": model_type, **given}, False)
            config = type(config).from_dict(without_noise(config.to_dict()))
        except InputError as error:
            failures.append(Outcome(NOT_STOCK, str(error)))
            continue
        if hasattr(config, "is_decoder"):
            config.is_decoder = True
        try:
            return type(model), shrunken(type(model), config)
        except InputError as error:  # That may be our fault, so it counts against us.
            failures.insert(0, Outcome(REFUSED, str(error)))
    return failures[0]


def train_beside_stock(worker: Worker, model_class: Any, config: Any, shape: ModelShape) -> None:
    register_family(config.model_type, shape.table)
    rng, model = random.Random(config.model_type), noisy_model(model_class, config)
    for stages in (1, 2 if shape.pipelines and len(shape.layers) > 1 else 1):
        ids = torch.randint(3, shape.vocabulary, (rng.randint(2, 7), 11), generator=torch.manual_seed(stages))
        mask = (torch.arange(11) < torch.randint(2, 12, (len(ids), 1))).long()
        batches = [
            {"input_ids": ids, "labels": ids},
            {"input_ids": ids, "labels": ids.where(mask > 0, -100), "attention_mask": mask},
        ]
        print(plan := plan_for(rng, RANKS, shape, stages), flush=True)
        assert_trains_like_one_process(worker, model, plan, batches, lambda params: torch.optim.SGD(params, 0.1))


def outcome(model_type: str, supervisor: Supervisor, log: Path) -> Outcome:
    if isinstance(found := small_model(model_type), Outcome):
        return found
    model_class, config = found
    if not (table := FAMILIES.get(config.model_type)):
        proof = prove(model_class, config, supervisor, log)
        print(*(f"    {failure:.300}\n" for failure in proof.failures), sep="", end="")
        if not (table := proof.table):
            return Outcome(REFUSED, proof.failures[-1])
    try:
        shape = describe(on_meta(model_class, config), table)
        supervisor.call(
            train_beside_stock, model_class, config, shape, world_size=RANKS, device_type="cpu", log=log, silence_s=120
        )
    except InputError as error:
        return Outcome(REFUSED, str(error))
    except RunError as error:
        return Outcome(WRONG, str(error))
    tier = 1 + table.found.whole + table.found.own_ends if table.found else 0
    return Outcome(TIERS[tier], shape.tier_words.partition("Ruled out: ")[2].rstrip("."))


def page(outcomes: dict[str, Outcome]) -> str:
    counts = Counter(each.verdict for each in outcomes.values())
    trained, stock = sum(counts[tier] for tier in TIERS), len(outcomes) - counts[NOT_STOCK]
    lines = [
        "# Models\n",
        f"`python -m benchmarks.every_model` wrote this page, with transformers {transformers.__version__}. "
        "It shrinks "
        "each causal LM type's default config, gives it [a tier](families.md#the-three-tiers), and trains it on 3 CPU "
        "ranks under random plans. Every gradient and update must match the stock model's to 1e-4. Your config gets a "
        "proof of its own, so its tier may differ.\n",
        f"Of the {stock} types that stock transformers can build, {trained} train right, "
        f"{counts[REFUSED]} are refused, and {counts[WRONG]} are wrong or crash.\n",
        "| tier | ruled out | `model_type` |\n|---|---|---|",
    ]
    rows: dict[Outcome, list[str]] = {}
    for name, each in outcomes.items():
        rows.setdefault(each, []).append(f"`{name}`")
    for tier in TIERS:
        lines += [f"| {tier} | {o.note} | {', '.join(rows[o])} |" for o in sorted(rows) if o.verdict == tier]
    lines.append("\n## Refused\n\n| `model_type` | reason |\n|---|---|")
    lines += [f"| {', '.join(names)} | {o.note:.240} |" for o, names in rows.items() if o.verdict in (REFUSED, WRONG)]
    untried = ", ".join(f"`{name}`" for name, each in outcomes.items() if each.verdict == NOT_STOCK)
    lines.append(f"\n## Not tried\n\nStock transformers cannot build these from their default configs: {untried}.")
    return "\n".join(lines) + "\n"


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    kept = json.loads(KEPT.read_text()) if sys.argv[1:] and KEPT.exists() else {}
    outcomes = {name: Outcome(*each) for name, each in kept.items()}
    KEPT.parent.mkdir(exist_ok=True)
    with Supervisor() as supervisor, tempfile.TemporaryDirectory() as scratch:
        supervisor.preload = ["benchmarks.every_model"]
        for name in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            start, outcomes[name] = time.monotonic(), outcome(name, supervisor, Path(scratch, f"{name}.log"))
            print(
                f"{name}: {outcomes[name].verdict}; {outcomes[name].note:.300} ({time.monotonic() - start:.0f} s)",
                flush=True,
            )
            KEPT.write_text(json.dumps(outcomes))
    if outcomes.keys() == MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        PAGE.write_text(page(dict(sorted(outcomes.items()))), encoding="utf-8")
    counts = Counter(each.verdict for each in outcomes.values())
    share = sum(counts[tier] for tier in TIERS) / (len(outcomes) - counts[NOT_STOCK])
    print_figures(
        [
            ("sweep", "share that trains right", share, "0.8 or more", share >= 0.8),
            ("sweep", "wrong or crashed", counts[WRONG], "0", not counts[WRONG]),
        ]
    )


if __name__ == "__main__":
    from benchmarks import every_model  # Workers cannot import the running script.

    every_model.main()
