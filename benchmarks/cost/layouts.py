"""The cost model against the Ultra-Scale Playbook's measured layouts."""

import json
import tempfile
from functools import cache
from pathlib import Path

import pandas as pd

from autotune.cost.gpu.arithmetic import Arithmetic
from autotune.cost.gpu.roofline import Roofline
from autotune.cost.model import CostModel
from autotune.cost.symmetry import reduce_layout
from autotune.cost.topology import Topology
from autotune.planner.stages import best_cut
from profiles.known import KNOWN
from trainer.layout.resolving import resolve
from trainer.layout.shards import Layout
from trainer.models.finding import find_model
from trainer.models.source import ModelSource
from trainer.plan import BlockPlan, Plan, Stage

SEQ_LEN, GPU = 4096, KNOWN["h100-sxm"]
SIZES = {"1B": (16, 2048, 8192, True), "8B": (32, 4096, 14336, False)}


@cache
def model(name: str) -> ModelSource:
    keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "tie_word_embeddings")
    config = dict(zip(keys, SIZES[name], strict=True))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "config.json"
        path.write_text(json.dumps({"model_type": "llama", "vocab_size": 131072, "num_attention_heads": 32, **config}))
        return find_model(path, weights=False)


@cache
def _layout(name: str, dp: int, tp: int, pp: int, zero: int, passes: int) -> Layout:
    """The table does not give the stages' layers, so they are balanced by arithmetic, the head's included."""
    shape, arithmetic = model(name).shape, Arithmetic(model(name), SEQ_LEN)
    _, attn, mlp, head = (arithmetic.shard(b.name, b.units) for b in (*shape.blocks[:3], shape.blocks[-1]))
    layers, size = SIZES[name][0], dp * tp
    layer = pd.DataFrame(attn.used + attn.scores + mlp.used, range(pp), range(layers)).to_numpy()
    cut = best_cut(layer, 0, head.used, [layers] * pp) or ()
    stages = [Stage(ranks=list(range(n * size, (n + 1) * size)), layers=count) for n, count in enumerate(cut)]
    plan = Plan.model_validate({"world_size": size * pp, "zero": zero, "default": BlockPlan(tp=tp), "stages": stages})
    return resolve(plan, shape).with_micro_batches(passes)


def measured(path: Path, name: str) -> pd.DataFrame:
    return pd.read_csv(path).query("model == @name and status == 'ok'")


def predicted(rows: pd.DataFrame) -> pd.DataFrame:
    costs, found = Roofline(GPU, GPU.network, Arithmetic(model(rows["model"].iloc[0]), SEQ_LEN)), []
    for row in rows.to_dict("records"):
        layout = _layout(row["model"], row["dp"], row["tp"], row["pp"], row["zero"], row["grad_acc"])
        batch, (small, topology) = (
            row["dp"] * row["mbs"] * row["grad_acc"],
            reduce_layout(layout, Topology(costs, (8,) * row["nodes"])),
        )
        prediction = CostModel(topology, layout.shape, batch, SEQ_LEN).predict(small)
        found.append((batch * SEQ_LEN / prediction.step_time_s, prediction.peak_memory_bytes / 2**30))
    return rows.join(pd.DataFrame(found, rows.index, ["predicted_tok_s", "predicted_gib"]))


def by_case(rows: pd.DataFrame) -> pd.DataFrame:
    def figures(case: pd.DataFrame) -> pd.Series:
        first, ratio = case.loc[case["predicted_tok_s"].idxmax()], case["predicted_tok_s"] / case["tok_s"]
        flat = case.query("pp == 1")
        return pd.Series(
            {
                "layouts": len(case),
                "our first": "dp {dp} tp {tp} pp {pp} zero {zero} mbs {mbs}".format(**first),
                "of the best": first["tok_s"] / case["tok_s"].max(),
                "its predicted over measured": first["predicted_tok_s"] / first["tok_s"],
                "rank correlation": case["predicted_tok_s"].corr(case["tok_s"], "spearman"),
                "with no pipeline": flat["predicted_tok_s"].corr(flat["tok_s"], "spearman"),
                "median error": (ratio - 1).abs().median(),
                "memory's median error": (case["predicted_gib"] / case["gpu_mem_gb"] - 1).abs().median(),
            }
        )

    return rows.groupby(["model", "nodes"]).apply(figures)
