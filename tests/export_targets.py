"""Gives the exports of every family to the real Megatron-LM, Megatron Bridge and torchtitan.

`make test-exports` installs the targets and runs this file. Its name keeps it out of every other run of pytest.
"""

import json
import re
from pathlib import Path

import pytest

from autotune.export import megatron, nemo, torchtitan
from tests.exports.accept import PACKAGES
from tests.exports.cases import CONTROLS, cases, failures, judged, plans

ROOT = Path(__file__).parents[1]
PYTHON = ROOT / "build/targets/bin/python"
FAMILIES = {"megatron": megatron.FAMILIES, "nemo": nemo.FAMILIES, "torchtitan": torchtitan.FAMILIES}
# The widths divide by the 24 ranks, because torch 2.14 cannot shard torchtitan's fused matrices unevenly.
SIZES = {"hidden_size": 192, "intermediate_size": 96, "num_attention_heads": 16, "num_key_value_heads": 8}
SIZES |= {"num_hidden_layers": 4, "vocab_size": 128, "max_position_embeddings": 2**14, "rms_norm_eps": 0.01}
SCALED = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED |= {"original_max_position_embeddings": 8192}
OTHER_BANDS = {"low_freq_factor": 2.0, "high_freq_factor": 8.0, "original_max_position_embeddings": 256}
ROUTED = {"model_type": "qwen3_moe", "head_dim": 8, "num_experts": 8, "num_experts_per_tok": 2}
ROUTED |= {"moe_intermediate_size": 48, "router_aux_loss_coef": 0.25}
# Each model's config, and the targets that take it.
MODELS = {
    "llama": ({"model_type": "llama"}, PACKAGES),
    "llama-3.2": ({"model_type": "llama", "rope_parameters": SCALED, "tie_word_embeddings": True}, PACKAGES),
    "llama-bands": ({"model_type": "llama", "rope_parameters": SCALED | OTHER_BANDS}, ["megatron", "torchtitan"]),
    "mistral": ({"model_type": "mistral", "sliding_window": None}, PACKAGES),
    "mistral-window": ({"model_type": "mistral", "sliding_window": 64}, ["megatron", "nemo"]),
    "mixtral": ({"model_type": "mixtral", "num_local_experts": 8}, ["megatron"]),
    "qwen2": ({"model_type": "qwen2"}, ["megatron", "nemo"]),
    "qwen3": ({"model_type": "qwen3", "head_dim": 8, "tie_word_embeddings": True}, PACKAGES),
    "qwen3-moe": (ROUTED | {"norm_topk_prob": True, "output_router_logits": True}, PACKAGES),
    "qwen3-moe-plain": (ROUTED | {"norm_topk_prob": False}, PACKAGES),
    "granite": ({"model_type": "granite"}, ["megatron"]),
}
# Edits that torchtitan accepts, but that make another model.
OTHER_MODELS = [
    ("llama", "theta=", "theta=2 * "),
    ("llama-3.2", " factor=32.0", " factor=8.0"),
    ("llama-bands", "low_freq_factor=2.0", "low_freq_factor=1.0"),
    ("qwen3", "norm.eps = 0.01", "norm.eps = 1e-6"),
    ("qwen3-moe", "theta=", "theta=2 * "),
]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """Every case goes to one process, since the targets take long to import."""
    assert PYTHON.exists(), "the targets are not installed: run `make test-exports`"
    folder = tmp_path_factory.mktemp("models")
    configs = {name: folder / f"{name}.json" for name in MODELS} | {"qwen3": folder / "qwen3/config.json"}
    for name, path in configs.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(SIZES | MODELS[name][0]))
    given = list(cases(list((configs | {"qwen3": folder / "qwen3"}).values())))  # A folder brings its own tokenizer.
    run = {case["model"]: case for case in given if case["target"] == "torchtitan" and case["forward"]}
    for model, old, new in OTHER_MODELS:
        edit = {"text": run[model]["text"].replace(old, new), "plan": new, "control": True, "cause": "logits differ"}
        given.append(run[model] | edit)
    return judged(PYTHON, given)


@pytest.mark.parametrize(("model", "target"), [(model, target) for model in MODELS for target in MODELS[model][1]])
def test_the_target_reads_back_every_plan(found, model, target):
    own = [case for case in found if (case["model"], case["target"], case["control"]) == (model, target, False)]
    assert [case["plan"] for case in own] == list(plans(4, "moe" in model or model == "mixtral"))
    assert failures(own) == []
    assert any(case["forward"] for case in own)


@pytest.mark.parametrize("target", PACKAGES)
def test_the_target_rejects_an_export_with_a_fault(found, target):
    own = [case for case in found if case["target"] == target and case["control"]]
    causes = {cause for (name, _), edits in CONTROLS.items() if name == target for *_, cause in edits}
    assert causes <= {case["cause"] for case in own}
    assert failures(own) == []


@pytest.mark.parametrize("target", PACKAGES)
def test_every_family_and_every_kind_of_plan_is_tried(found, target):
    assert {fields["model_type"] for fields, targets in MODELS.values() if target in targets} >= {*FAMILIES[target]}
    chosen = [case["expected"] for case in found if case["target"] == target]
    for degree in ("tp", "cp", "ep", "micro_batches", "zero", "recomputed"):
        assert any(plan[degree] > 1 for plan in chosen), degree
    assert any(len(set(plan["stages"])) > 1 for plan in chosen)
    assert any(len(plan["stages"]) > plan["pp"] and 0 in plan["stages"] for plan in chosen)
    assert any(plan["zero_bubble"] for plan in chosen) == (target == "torchtitan")


@pytest.mark.parametrize("target", PACKAGES)
def test_the_manual_names_the_release_that_was_checked(found, target):
    (version,) = {case["version"] for case in found if case["target"] == target}
    manual = (ROOT / "docs/reference/export.md").read_text(encoding="utf-8")
    assert set(re.findall(rf"{PACKAGES[target]} (\d+\.\d+\.\d+)", manual)) == {version}
