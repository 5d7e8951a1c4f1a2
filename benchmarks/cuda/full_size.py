"""Full-size steps on the null GPU: .venv-cuda/bin/python -m tests.null_gpu -m benchmarks.cuda.full_size [CASE...]

The memory is that of torch's own allocator. The traffic is a count, and so a prediction.
"""

from pathlib import Path

from benchmarks.report import MODELS, Figures, report
from tests.autotune.planner.test_planner import metas_405b_layout
from tests.cuda.test_memory import GIB, counts_of_a_step, kept_bytes, measured_blocks
from tests.null_gpu.device import leaving_free
from trainer import Plan


def layer(out: Path) -> Figures:
    kept = kept_bytes(measured_blocks(MODELS / "llama-8b.json", 4, 4096))
    for recompute, most in ((False, None), ("light", 26), (True, 8)):
        found, target = kept[4, recompute], f"{most} at most" * bool(most)
        yield f"recompute {recompute}: bytes for an own token and hidden unit", found, target, found <= (most or found)


def step(out: Path) -> Figures:
    ways = {"fused": {}, "unfused": {"compile": False}, "light, ZeRO-1": {"zero": 1}}
    for name, fields in ways.items():
        own = {"recompute": "light"} if "light" in name else {}
        plan = Plan(world_size=8, default={"tp": 4, **own}, blocks={"*.attn": {"tp": 2, **own}}, **fields)
        moved_bytes, peak_bytes = counts_of_a_step(MODELS / "llama-8b.json", plan, 8, 8192)
        target = "438 at most" * (name == "fused")
        yield f"{name}: element-wise GB", moved_bytes / 1e9, target, not target or moved_bytes <= 438e9
        yield f"{name}: peak GiB", peak_bytes / GIB, "", True


def largest(out: Path) -> Figures:
    """Meta's layout of Llama 3 405B. The second stage has the most layers in flight, and the others the vocabulary."""
    plan = Plan.model_validate(metas_405b_layout())
    for stage in (0, 1, 15):
        _, peak_bytes = counts_of_a_step(plan.model, plan, 2048, 8192, 512 * stage)
        yield f"stage {stage + 1}: peak GiB", peak_bytes / GIB, "72 at most", peak_bytes <= 72 * GIB


if __name__ == "__main__":
    with leaving_free(140 * GIB):  # So that a plan which an H100 cannot hold has a figure too.
        report({case.__name__: case for case in (layer, step, largest)})
