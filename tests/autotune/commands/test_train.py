"""`autotune train`, from the command line to the saved model."""

import json

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from autotune.report.run_log import RunLog
from tests.tiny import make_model, step_rows


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_a_run_from_stored_weights_equals_a_plain_loop(cli, tmp_path):
    reference = make_model(tie_word_embeddings=True)
    reference.save_pretrained(tmp_path / "start")
    # Loading accepts a temperature without do_sample, and saving does not.
    (tmp_path / "start/generation_config.json").write_text('{"eos_token_id": 2, "temperature": 0.9}')
    config = tmp_path / "start/config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "dtype": "bfloat16"}))  # The files are fp32.
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(131, size=96))
    plan = {"world_size": 3, "seq_len": 8, "global_batch": 4, "zero": 3, "default": {"groups": [[0, 1], [2]]}}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    np.save(tmp_path / "held-out.npy", held_out := np.random.default_rng(1).integers(131, size=(6, 8)))
    options = (
        "--plan plan.json --model start --data ids.npy --steps 5 --lr 1e-3 --warmup-steps 2 --decay-steps 4 "
        "--weight-decay 5 --max-grad-norm 0.5 --eval-data held-out.npy --eval-every 2 --tensorboard --out out"
    )
    assert cli("train", *options.split()).status == 0

    matrices, vectors = ([p for p in reference.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    optimizer = torch.optim.AdamW([{"params": matrices, "weight_decay": 5}, {"params": vectors, "weight_decay": 0}])
    losses, evaluated, rates = [], {}, [5e-4, 1e-3, 5.5e-4, 1e-4, 1e-4]
    for step, rate in enumerate(rates):
        ids = torch.from_numpy(step_rows(np.load(tmp_path / "ids.npy"), step, 4, 8))
        optimizer.zero_grad()
        losses.append(reference(ids, labels=ids).loss)
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        if step + 1 in (2, 4, 5):
            evaluated[step + 1] = reference(torch.from_numpy(held_out), labels=torch.from_numpy(held_out)).loss.item()
    lines = metrics(tmp_path / "out")
    assert [line["loss"] for line in lines] == pytest.approx([loss.item() for loss in losses], rel=1e-4)
    assert [(line["step"], line["world_size"]) for line in lines] == [(step, 3) for step in range(1, 6)]
    assert [line["tokens_per_s"] * line["step_time_s"] for line in lines] == pytest.approx([32] * 5)
    assert [line["lr"] for line in lines] == pytest.approx(rates)
    assert {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line} == pytest.approx(
        evaluated, rel=1e-5
    )
    log = RunLog(tmp_path / "out")
    assert dict(log.ledger.iloc[-1]) == pytest.approx(log.account.seconds) and (np.nanmin(log.times_s, 0) > 0).all()
    assert f"Step 5, loss {losses[-1].item():.2f}"[:-1] in (tmp_path / "out/report.html").read_text()
    board = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx([line["loss"] for line in lines])
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out/model")
    assert saved.generation_config.temperature == 0.9
    assert saved.lm_head.weight is saved.model.embed_tokens.weight
    torch.testing.assert_close(saved(ids).logits, reference(ids).logits, atol=1e-4, rtol=1e-4)
    assert json.loads((tmp_path / "out/workers.json").read_text()) == []


def test_a_tuned_plan_learns_a_text_and_warns_of_other_hardware(cli, searched, tmp_path):
    (tmp_path / "text.txt").write_text("All work and no play. " * 40)
    options = ["--data", "text.txt", "--tokenizer", "demo", "--steps", 20, "--lr", 0.01]
    ended = cli("train", "--plan", searched.folder / "plan.json", *options, "--out", "out")
    lines = metrics(tmp_path / "out")
    assert ended.status == 0 and "warning" not in ended.err and lines[-1]["loss"] < lines[0]["loss"] / 2
    assert AutoTokenizer.from_pretrained(tmp_path / "out/model")("A", add_special_tokens=False)["input_ids"] == [68]

    moved = searched.plan.model_dump(exclude_none=True)
    moved["tuned_on"] |= {"hardware": "8 × H100", "hardware_fingerprint": "0"}
    (tmp_path / "moved.json").write_text(json.dumps(moved))
    ended = cli("train", "--plan", "moved.json", "--steps", 1)
    assert ended.status == 0 and "warning: The plan was tuned on other hardware: 8 × H100. This is 2 × " in ended.err
