"""Predictions against steps that other trainers measured: python -m benchmarks.cost.steps

Each row becomes the nearest plan that we can express. See docs/prediction.md.
"""

import json
import re
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd

from autotune.cost.figures import predict_layout
from autotune.cost.gpu import arithmetic
from autotune.cost.hardware import HardwareOptions, PlannedCluster
from autotune.cost.model import Prediction
from autotune.cost.ranges import ranges_of
from benchmarks.report import MODELS, Figures, report
from tests.public import DATA
from trainer import Plan
from trainer.layout.ranges import partition
from trainer.layout.resolving import resolve
from trainer.models.finding import find_model
from trainer.models.source import ModelSource
from trainer.plan import Lora

NANO = "nemotron-3-nano-30b-a3b"
LATENT = {"n_routed_experts": 512, "num_experts_per_tok": 22}


def _nemotron(runs: list[int], hidden: int, expert: int) -> dict[str, Any]:
    """Each run of Mamba layers but the last ends in attention, and experts follow every mixer."""
    pattern = "*E".join("ME" * (count - 1) + "M" for count in runs) + "E"
    sizes = {"hidden_size": hidden, "mamba_num_heads": hidden // 32, "num_attention_heads": hidden // 128}
    sizes |= {"moe_intermediate_size": expert, "moe_shared_expert_intermediate_size": 2 * expert}
    return (
        LATENT
        | sizes
        | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern), "moe_latent_size": hidden // 4}
    )


# Each model is a config that is at hand, and what differs from that.
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama3 70B, 12 layers": ("llama-70b", {"num_hidden_layers": 12}),
    "Llama3 70B": ("llama-70b", {}),
    "Llama3 8B": ("llama-8b", {}),
    "Qwen2.5 7B": ("qwen2.5-7b", {}),
    "Qwen2.5 32B": (
        "qwen2.5-7b",
        {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64}
        | {"num_attention_heads": 40, "num_key_value_heads": 8},
    ),
    "Qwen3 MoE 30B": ("qwen3-30b-a3b", {}),
    "Qwen3 235B": ("qwen3-235b-a22b", {}),
    "DeepSeek V3": ("deepseek-v3", {}),
    "Kimi K2": (
        "deepseek-v3",
        {"n_routed_experts": 384, "first_k_dense_replace": 1, "vocab_size": 163840, "n_group": 1, "topk_group": 1}
        | {"num_attention_heads": 64, "num_key_value_heads": 64},
    ),
    "GPT-OSS 20B": ("gpt-oss-20b", {}),
    "GPT-OSS 120B": ("gpt-oss-20b", {"num_hidden_layers": 36, "num_local_experts": 128, "layer_types": None}),
    "Nemotron V3 Nano": (NANO, {}),
    "Nemotron V3 Super": (NANO, _nemotron([4, 4, 4, 5, 5, 5, 5, 4, 4], 4096, 2688)),
    "Nemotron V3 Ultra": (NANO, _nemotron([4, 3, 4, 4, 3, 4, 4, 3, 4, 4, 3, 4, 4], 8192, 5120)),
}

# Automodel's recipes recompute every layer, except for these models on so many GPUs.
KEEPING = {("Llama3 8B", 1), ("Qwen2.5 7B", 1), ("GPT-OSS 20B", 8), ("GPT-OSS 120B", 64), ("DeepSeek V3", 1024)}


class Row(NamedTuple):
    table: str
    name: str
    model: str
    gpu: str
    plan: dict[str, Any]
    measured_s: float
    measured_gib: float = np.nan


@cache
def source_of(model: str, lora: bool) -> ModelSource:
    name, changes = CONFIGS[model]
    path = next(path for path in (DATA / f"configs/{name}.json", MODELS / f"{name}.json") if path.exists())
    # Our auxiliary loss is of the whole batch, which costs one more forward. The others take it by micro-batch.
    config = json.loads(path.read_text()) | changes | {"router_aux_loss_coef": 0.0}
    with tempfile.TemporaryDirectory() as scratch:
        kept = {key: value for key, value in config.items() if key not in ("auto_map", "quantization_config")}
        (path := Path(scratch, "config.json")).write_text(json.dumps(kept))
        return find_model(path, weights=False, lora=Lora(rank=16) if lora else None)


def pipeline(gpus: int, pp: int, rounds: int, layers: int) -> dict[str, Any]:
    """The others count the embedding and the head as layers, so the first and last stage have fewer."""
    if pp == 1:
        return {}
    counts = [layers // (pp * rounds)] * (pp * rounds)
    for place in [*range(1, len(counts) - 1), 0][: layers % len(counts)]:
        counts[place] += 1
    ranks = partition(range(gpus), pp) * rounds
    return {"stages": [{"ranks": list(own), "layers": n} for own, n in zip(ranks, counts, strict=True)]}


def _degree(words: str, key: str, default: int = 1) -> int:
    return int(found[1]) if (found := re.search(rf"(?<![a-z]){key}=?(\d+)", words)) else default


def _dense(tp: int, cp: int) -> dict[str, Any]:
    """A block of ours has one split, so an attention with both has cp over all of those ranks."""
    return {"default": {"tp": tp}, "blocks": {"*.attn": {"cp": tp * cp}} if cp > 1 else {}}


def megatron_rows() -> Iterator[Row]:
    for case, ms, gib, *_ in pd.read_csv(DATA / "gpu-steps/megatron_b200.csv").values:
        tp, cp, pp, dp, parts = (_degree(case, key) for key in ("tp", "cp", "pp", "dp", "mbc"))
        plan = {"world_size": 8, "seq_len": _degree(case, "seq", 4096), "global_batch": dp * parts, "zero": 1}
        plan |= {"micro_batches": parts, **_dense(tp, cp), **pipeline(8, pp, 1, 12)}
        yield Row("megatron_b200", case[11:-4], "Llama3 70B, 12 layers", "b200", plan, ms / 1e3, gib)


def automodel_rows() -> Iterator[Row]:
    for row in pd.read_csv(DATA / "gpu-steps/automodel_h100.csv").replace("-", 1).to_dict("records"):
        gpus, batch, rows, tp, pp, cp, ep, rounds = (int(row[k]) for k in "#GPUs GBS MBS TP PP CP EP VP".split())  # noqa: SIM905
        model = next(name for name in CONFIGS if row["Model"].startswith(name))
        shape = source_of(model, lora := "LoRA" in row["section"]).shape
        plan = {"world_size": gpus, "seq_len": row["Seq Length"], "global_batch": batch, "zero": 3, **_dense(tp, cp)}
        plan |= {"micro_batches": batch // (gpus // tp // pp // cp * rows), "lora": {"rank": 16} if lora else None}
        # Two rows name DeepEP but no degree. In their recipes it spans all the GPUs.
        plan["blocks"] |= {block.name: {"ep": ep if ep > 1 else gpus} for block in shape.blocks if block.experts}
        for entry in (plan["default"], *plan["blocks"].values()):
            entry["recompute"] = (model, gpus) not in KEEPING
        plan |= pipeline(gpus, pp, rounds, len(shape.layers))
        name = f"{row['Model']} on {gpus}{', LoRA' * lora}"
        yield Row("automodel_h100", name, model, "h100-sxm", plan, row["Time per Global Step (s)"])


def qwen_rows() -> Iterator[Row]:
    """Rows with a capacity are left out, since we neither drop tokens nor pad the experts' batches."""
    table = pd.read_csv(DATA / "gpu-steps/qwen3_235b_h800.csv").query("not config.str.contains('capacity')")
    for words, seq_len, batch, gpus, step_s, _ in table.values:
        tp, ep, pp, rounds, rows = (_degree(words, key) for key in ("tp", "ep", "pp", "vpp", "mbs"))
        again = {"recompute": "full" in words or ("select" in words and "light")}
        experts = {"ep": ep, **({"recompute": True} if "=moe" in words else again)}
        plan = {"world_size": gpus, "seq_len": seq_len, "global_batch": batch, "zero": 1, "blocks": {"*.mlp": experts}}
        plan |= {"micro_batches": batch // (gpus // tp // pp * rows), "default": {"tp": tp, **again}}
        yield Row("qwen3_235b_h800", words, "Qwen3 235B", "h800-sxm", plan | pipeline(gpus, pp, rounds, 94), step_s)


def predicted(row: Row) -> Prediction:
    plan, cluster = Plan.model_validate(row.plan), PlannedCluster(HardwareOptions(row.gpu))
    source = source_of(row.model, bool(plan.lora))
    topology, layout = cluster.topology(source, plan.seq_len, plan.world_size), resolve(plan, source.shape)
    spread = 0 if row.table == "automodel_h100" else arithmetic.LOAD_SPREAD  # Its source says that routing was even.
    with patch.object(arithmetic, "LOAD_SPREAD", spread):
        return predict_layout(layout, topology, plan.global_batch, plan.seq_len)


def compared() -> pd.DataFrame:
    found = []
    for row in (*megatron_rows(), *automodel_rows(), *qwen_rows()):
        own, plan, routed = predicted(row), row.plan, source_of(row.model, False).shape.routed
        low, high = ranges_of(False, routed).time
        found.append(
            {
                **{"table": row.table, "row": row.name, "routed": routed, "measured_s": row.measured_s},
                "job": (row.model, plan["world_size"], plan["seq_len"], plan["global_batch"], bool(plan.get("lora"))),
                "ratio": (ratio := row.measured_s / own.step_time_s),
                "error": own.step_time_s / row.measured_s - 1,
                "in_range": low <= ratio <= high,
                "memory_ratio": row.measured_gib * 2**30 / own.peak_memory_bytes,
            }
        )
    return pd.DataFrame(found)


def steps(out: Path) -> Figures:
    rows = compared()
    print(rows.drop(columns="job").to_string(float_format="{:.3f}".format))
    for table, errors in rows["error"].abs().groupby(rows["table"]):
        most, worst = (0.08, 0.2) if table == "megatron_b200" else (0.15, np.inf)
        yield f"{table}: median error", errors.median(), f"{most} at most", errors.median() <= most
        yield f"{table}: worst error", errors.max(), f"{worst} at most" * (worst < 1), errors.max() <= worst
    yield "share of rows in the printed range", (share := rows["in_range"].mean()), "0.9 or more", share >= 0.9
    for job, own in rows.groupby("job"):
        if len(own) > 1:
            behind = own["measured_s"][(own["measured_s"] / own["ratio"]).idxmin()] / own["measured_s"].min()
            yield f"{job[0]}, {job[3]} × {job[2]}: our first over the best", behind, "1.05 at most", behind <= 1.05


if __name__ == "__main__":
    report({"steps": steps})
