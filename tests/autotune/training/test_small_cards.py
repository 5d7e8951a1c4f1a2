"""The commands under limits of each rank, with offloading, and in 4 bits."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM

from benchmarks.faults.chaos import Fault, read_lines
from tests.tiny import make_model, write_config
from tests.trainer.cards.test_four_bits import SIZES, in_4_bits, write_mxfp4
from tests.trainer.cards.test_lora_checkpoints import size_of
from trainer import load_plan
from trainer.models.finding import find_model

pytestmark = pytest.mark.usefixtures("brief_profiles")
DEEP = {"num_hidden_layers": 12, "hidden_size": 64, "intermediate_size": 256}
SMALL_STEP = ["--nproc", 2, "--seq-len", 8, "--global-batch", 2]
IDS = torch.arange(20)[None]


def deep_model():
    """Returns its options, and the bytes of its state."""
    return ["--model", write_config(Path("deep.json"), "mistral", **DEEP)], 16 * find_model("deep.json").shape.elements


def test_unequal_limits_fit_a_model_that_no_even_plan_does(cli):
    model, state = deep_model()
    small, job = int(0.42 * state), [*model, *SMALL_STEP, "--trials", 3]
    even = cli("run", *job, "--memory-limit", small, "--out", "even")
    assert (
        even.status == 1 and "Its state alone needs" in even.err and "--quantize nf4 it is predicted to fit" in even.err
    )
    result = cli(
        "run", *job, "--memory-limit", f"{small},{2 * small}", "--profile", "even/profile.json", "--out", "out"
    )
    assert result.status == 0, result.err
    plan = load_plan("out/plan.json")
    assert plan.tuned_on.memory_limit_bytes_by_rank == [small, 2 * small]
    assert small < plan.measured.peak_memory_bytes <= 2 * small and (plan.state_shares or plan.stages)


def test_a_run_that_tunes_offloads_what_does_not_fit_and_resumes_with_its_limits(cli):
    model, state = deep_model()
    limits = f"{int(0.3 * state)},{int(0.35 * state)}"
    job = [*model, *SMALL_STEP, "--lr", 0.01]
    result = cli("train", *job, "--memory-limit", limits, "--host-memory", 2 * state, "--steps", 3, "--out", "out")
    assert result.status == 0 and "offloaded" in result.err, result.err
    result = cli("train", "--steps", 5, "--out", "out")
    assert result.status == 0 and "--host-memory" in result.err and "changes" not in result.err, result.err
    assert cli("train", *job, "--no-tune", "--steps", 5, "--out", "plain").status == 0
    ours, theirs = ([line["loss"] for line in read_lines(Path(out, "metrics.jsonl"))] for out in ("out", "plain"))
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_offloaded_state_outlasts_a_lost_rank(train):
    plan = {"world_size": 3, "copies": 2, "micro_batches": 2, "offload": ["optimizer", "activations"]}
    plan |= {"blocks": {"*.mlp": {"tp": 3, "offload": ["weights"]}}, "state_shares": [1, 2, 3]}
    result = train(plan, 6, "--checkpoint-every", 2, "--compare-every", 1, faults=[Fault(4, "backward", 1)])
    assert result.status == 0, result.err
    train.assert_undisturbed()


def test_a_four_bit_run_gives_an_adapter_and_a_merged_model_that_load(cli):
    make_model("llama", **SIZES).save_pretrained("base")
    np.save("ids.npy", np.random.default_rng(0).integers(131, size=400))
    job = ["--model", "base", "--data", "ids.npy", *SMALL_STEP, "--lora-rank", 4, "--quantize", "nf4", "--lr", 0.01]
    result = cli("train", *job, "--steps", 2, "--out", "out")
    assert result.status == 0, result.err
    Path("plan.json").write_text('{"world_size": 3, "default": {"tp": 3}}')
    assert cli("train", "--plan", "plan.json", "--steps", 4, "--out", "out").status == 0
    assert (
        size_of(Path("out/checkpoints/step-00000004"))
        < 4 * Path("out/adapter/adapter_model.safetensors").stat().st_size
    )
    assert (
        "--quantize is nf4 there and unset here"
        in cli("train", "--steps", 5, "--unset", "quantize", "--out", "out").err
    )

    expected = PeftModel.from_pretrained(in_4_bits("base"), "out/adapter").train()(IDS).logits
    assert not torch.allclose(AutoPeftModelForCausalLM.from_pretrained("out/adapter")(IDS).logits, expected, atol=1e-3)
    shutil.move("base", "moved")
    export = "export", "--checkpoint", "out", "--to", "hf", "--out", "merged"
    assert "holds only adapters, and their base cannot be read" in cli(*export).err
    assert cli(*export, "--model", "moved").status == 0
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, expected, atol=1e-4, rtol=1e-4
    )


def test_an_mxfp4_run_exports_its_adapter_merged(cli, tmp_path):
    quantized, plain = write_mxfp4(tmp_path)
    np.save("ids.npy", np.random.default_rng(0).integers(100, size=400))
    result = cli(
        "train",
        "--model",
        quantized,
        "--data",
        "ids.npy",
        *SMALL_STEP,
        "--lora-rank",
        2,
        "--lr",
        0.01,
        "--steps",
        2,
        "--out",
        "out",
    )
    assert result.status == 0 and "dequantized" not in result.err, result.err
    assert cli("export", "--checkpoint", "out", "--to", "hf", "--out", "merged").status == 0
    assert "quantization_config" not in json.loads(Path("merged/config.json").read_text())
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(plain), "out/adapter")(IDS).logits
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, expected, atol=1e-4, rtol=1e-4
    )
