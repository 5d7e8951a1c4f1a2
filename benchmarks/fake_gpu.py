"""Full-size steps on the fake GPU: python -m benchmarks.fake_gpu [CASE...]. Every figure is a prediction."""

from pathlib import Path

from benchmarks.report import MODELS, Figures, report
from tests.fake_cuda import in_fake_process
from tests.test_fake_gpu import GIB, counts_of_a_step, kept_bytes, measured_blocks, metas_405b_layout
from trainer import Plan


def layer(out: Path) -> Figures:
    kept = kept_bytes(in_fake_process(measured_blocks, MODELS / "llama-8b.json", 4, 4096))
    for recompute, most in ((False, None), ("light", 26), (True, 8)):
        found, target = kept[4, recompute], f"{most} at most" * bool(most)
        yield f"recompute {recompute}: bytes for an own token and hidden unit", found, target, found <= (most or found)


def step(out: Path) -> Figures:
    ways = {"fused": {}, "unfused": {"compile": False}, "light, ZeRO-1": {"zero": 1}}
    for name, fields in ways.items():
        own = {"recompute": "light"} if "light" in name else {}
        plan = Plan(world_size=8, default={"tp": 4, **own}, blocks={"*.attn": {"tp": 2, **own}}, **fields)
        moved_bytes, peak_bytes, _ = in_fake_process(counts_of_a_step, MODELS / "llama-8b.json", plan, 8, 8192)
        target = "438 at most" * (name == "fused")
        yield f"{name}: element-wise GB", moved_bytes / 1e9, target, not target or moved_bytes <= 438e9
        yield f"{name}: peak GiB", peak_bytes / GIB, "", True


def largest(out: Path) -> Figures:
    """Meta's layout of Llama 3 405B. The second stage has the most layers in flight, and the others the vocabulary."""
    plan = Plan.model_validate(metas_405b_layout())
    for stage in (0, 1, 15):
        _, peak_bytes, _ = in_fake_process(counts_of_a_step, plan.model, plan, 2048, 8192, 512 * stage)
        yield f"stage {stage + 1}: peak GiB", peak_bytes / GIB, "72 at most", peak_bytes <= 72 * GIB


if __name__ == "__main__":
    report({case.__name__: case for case in (layer, step, largest)})
