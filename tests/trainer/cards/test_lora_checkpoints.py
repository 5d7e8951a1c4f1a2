"""A checkpoint under LoRA has the adapters alone, and its base is proved or stored once."""

import random
import shutil

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.tiny import make_model, random_batch
from tests.trainer.cards.test_four_bits import LORA, SIZES
from tests.trainer.reference import adamw, assert_same_state
from trainer import InputError, Plan, Trainer

BATCHES = [random_batch(random.Random(step), 4, 9) for step in range(3)]


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def resumed(worker, folder, first, later, quantize=None):
    """Saves two steps of the model `first`, and goes on from them with `later` under another plan."""
    job = {"world_size": 2, "lora": LORA, "quantize": quantize}
    with Trainer(first, Plan(**job, default={"tp": 2}), adamw, precision="fp32") as trainer:
        for batch in BATCHES[:2]:
            trainer.step(batch)
            trainer.save_checkpoint(folder)
        loss, expected = trainer.step(BATCHES[2]).loss, trainer.full_state_dict()
    with Trainer(later, Plan(**job, offload=["weights"]), adamw, precision="fp32", seed=1) as trainer:
        trainer.load_checkpoint(folder)
        assert trainer.step(BATCHES[2]).loss == pytest.approx(loss, rel=1e-5)
        trainer.save_checkpoint(folder)
        assert_same_state(trainer.full_state_dict(), expected)
        return 4 * trainer._engine.layout.shape.trained_elements


def refusal(worker, folder, model, quantize):
    with Trainer(model, Plan(world_size=1, lora=LORA, quantize=quantize), adamw) as trainer:
        with pytest.raises(InputError) as error:
            trainer.load_checkpoint(folder)
        return str(error.value)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_base_that_can_be_read_again_is_proved_by_its_digests(on_ranks, tmp_path, quantize):
    make_model("llama", **SIZES).save_pretrained(model := tmp_path / "model")
    moved, out = shutil.copytree(model, tmp_path / "moved"), tmp_path / "out"
    adapter_bytes, _ = on_ranks(2, resumed, out, model, moved, quantize)
    assert [path.name[:5] for path in out.iterdir()] == ["step-"] * 3
    assert 3 * adapter_bytes < size_of(out / "step-00000003") < 4 * adapter_bytes

    other = make_model("llama", **SIZES)
    other.model.layers[1].mlp.up_proj.weight.data[5, 7] += 0.01
    other.save_pretrained(tmp_path / "other")
    (words,) = on_ranks(1, refusal, out, tmp_path / "other", quantize)
    assert "tensors differ, model.layers.1.mlp.up_proj.weight among them" in words
    (words,) = on_ranks(1, refusal, out, model, None if quantize else "nf4")
    assert "in nf4" in words and "unquantized" in words


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_random_weights_are_stored_once(on_ranks, tmp_path, quantize):
    make_model("llama", **SIZES).config.to_json_file(config := tmp_path / "config.json")
    adapter_bytes, _ = on_ranks(2, resumed, out := tmp_path / "out", config, config, quantize)
    (base,) = out.glob("base-*")
    assert max(map(size_of, out.glob("step-*"))) < 4 * adapter_bytes < size_of(base)
    (base / "rank-1.safetensors").write_bytes(b"")
    assert "is damaged: rank-1.safetensors does not match" in on_ranks(1, refusal, out, config, quantize)[0]


def objects(worker, folder, model, named):
    config = LoraConfig(r=LORA.rank, lora_alpha=LORA.alpha, target_modules="all-linear")
    first = model if named else get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    resumed(worker, folder, first, get_peft_model(make_model("llama", 1, **SIZES), config))


@pytest.mark.parametrize("named", [False, True])
def test_a_model_object_gets_the_checkpoints_base(on_ranks, tmp_path, named):
    make_model("llama", **SIZES).save_pretrained(tmp_path / "model")
    on_ranks(2, objects, tmp_path / "out", tmp_path / "model", named)
    assert len(list((tmp_path / "out").glob("base-*"))) == (not named)
