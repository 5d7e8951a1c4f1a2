"""Frozen matrices in 4 bits, against peft on the same quantized model."""

import json
import random
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.tiny import make_model, random_batch, random_pipeline, random_plan
from tests.todays import make_todays
from tests.trainer.cards.plans import with_offload
from tests.trainer.reference import TOLERANCE, assert_close, from_first_rank, sgd
from trainer import InputError, Plan, Trainer
from trainer.models.finding import find_model
from trainer.models.lora.projections import new_adapters
from trainer.plan import Lora

# Three ranks cannot end their shards of these on the edges of blocks.
SIZES = {"hidden_size": 128, "intermediate_size": 320, "num_attention_heads": 8, "num_key_value_heads": 4}
LORA = Lora(rank=3, alpha=5.0)


def in_4_bits(folder, **options):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32} | options
    config = BitsAndBytesConfig(load_in_4bit=True, **options)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


def peft_steps(load, source, batches):
    """Returns each step of peft from the trainer's own start of the adapters."""
    config = LoraConfig(r=LORA.rank, lora_alpha=LORA.alpha, target_modules=source.lora.targets)
    reference = get_peft_model(load(), config).train()
    for name, values in new_adapters(source.shape, 0):
        reference.get_parameter(f"base_model.model.{name}.default.weight").data.copy_(values)
    trained = {name: param for name, param in reference.named_parameters() if param.requires_grad}
    optimizer, steps = sgd(list(trained.values())), []
    for batch in batches:
        loss = reference(**batch, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        steps.append((loss.item(), norm.item(), {name: each.grad.clone() for name, each in trained.items()}))
    return steps, {name: each.detach() for name, each in trained.items()}


def like_peft(worker, folder, quantize, load):
    rng, size = random.Random(f"{folder.name} {worker.world_size}"), worker.world_size
    source, batches = find_model(folder, lora=LORA, quantize=quantize), [random_batch(rng, 6, 11) for _ in range(3)]
    steps, weights = from_first_rank(worker, partial(peft_steps, load, source, batches))
    plans = [random_plan(rng, size), with_offload(rng, random_plan(rng, size)), Plan(world_size=size, zero=3)]
    plans += [Plan(world_size=size, default={"tp": size}), random_pipeline(rng, size, 2, 2)]
    plans += [Plan(world_size=size, default={"ep": size}, micro_batches=2)] * source.shape.routed
    for plan in plans:
        print(plan.model_dump_json(exclude_none=True), flush=True)
        plan = plan.model_copy(update={"lora": LORA, "quantize": quantize})
        with Trainer(folder, plan, sgd, precision="fp32") as trainer:
            state = trainer._engine.state
            assert source.shape.quantized
            assert all(state.masters[param.name].dtype == torch.uint8 for param in source.shape.quantized)
            for batch, (loss, norm, grads) in zip(batches, steps, strict=True):
                result = trainer.step(batch)
                assert (result.loss, result.grad_norm) == pytest.approx((loss, norm), rel=TOLERANCE)
                for name, grad in state.collect({n: m.grad for n, m in trainer._engine.trained.items()}).items():
                    if not worker.rank:
                        assert_close(grad, grads[f"base_model.model.{name}.default.weight"], name, 1e-3 * norm)
            found = trainer.full_state_dict()
        for name, weight in weights.items() if not worker.rank else ():
            assert_close(found[name], weight, name)


@pytest.mark.parametrize("device_type", ["cpu"])  # The reference is quantized on the CPU.
@pytest.mark.parametrize(("world_size", "family"), [(3, "llama"), (2, "gpt2")])
def test_quantizing_matches_peft_with_bitsandbytes(on_ranks, tmp_path, world_size, family):
    sizes = SIZES | {"n_inner": SIZES["intermediate_size"]} if family == "gpt2" else SIZES
    make_model(family, **sizes, tie_word_embeddings=False).save_pretrained(folder := tmp_path / family)
    on_ranks(world_size, like_peft, folder, "nf4", partial(in_4_bits, folder))


@pytest.mark.parametrize(
    "options",
    [
        {"bnb_4bit_use_double_quant": True},
        {"bnb_4bit_quant_type": "fp4", "llm_int8_skip_modules": ["lm_head", "up_proj"]},
    ],
)
def test_a_checkpoint_of_bitsandbytes_stays_quantized(on_ranks, tmp_path, options):
    make_model("qwen2", **SIZES, tie_word_embeddings=False).save_pretrained(tmp_path / "plain")
    in_4_bits(tmp_path / "plain", **options).save_pretrained(folder := tmp_path / "quantized")
    announced, found = (find_model(folder, weights, lora=LORA).shape.quantized for weights in (False, True))
    assert announced == found and len(found) == (12 if "llm_int8_skip_modules" in options else 14)
    on_ranks(3, like_peft, folder, None, partial(AutoModelForCausalLM.from_pretrained, folder, device_map="cpu"))


def write_mxfp4(tmp_path):
    """Returns a gpt-oss as it is published, and the same model with transformers' own dequantized weights."""
    model = make_todays("gpt_oss", hidden_size=64, intermediate_size=96, tie_word_embeddings=False)
    model.save_pretrained(quantized := tmp_path / "mxfp4")
    tensors, draws = load_file(quantized / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=draws)
        scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8, generator=draws)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, quantized / "model.safetensors", {"format": "pt"})
    config = json.loads((quantized / "config.json").read_text())
    (quantized / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    model.save_pretrained(tmp_path / "plain")
    return quantized, tmp_path / "plain"


def test_mxfp4_stays_quantized(on_ranks, tmp_path):
    quantized, plain = write_mxfp4(tmp_path)
    assert find_model(quantized, False, lora=LORA).shape == find_model(quantized, lora=LORA).shape
    with pytest.raises(InputError, match="comes in mxfp4, and stays so"):
        find_model(quantized, lora=LORA, quantize="nf4")
    load = partial(AutoModelForCausalLM.from_pretrained, plain, experts_implementation="eager")
    on_ranks(2, like_peft, quantized, None, load)


def model_object(worker, folder):
    plan, batch = Plan(world_size=2, default={"ep": 2}, quantize="nf4"), random_batch(random.Random(0), 2, 9)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), LoraConfig(target_modules=["q_proj"]))
    with Trainer(adapted, plan, precision="fp32") as trainer:
        loss, held = trainer.evaluate(batch), trainer.full_state_dict()
    if not worker.rank:
        name = "base_model.model.model.layers.0.mlp.experts.down_proj"
        error = (held[name] - adapted.get_parameter(name)).norm() / held[name].norm()
        assert 0.05 < error < 0.12 and len(held[name][0, 0, :64].unique()) <= 16
        adapted.load_state_dict(held)
        assert loss == pytest.approx(adapted(**batch, output_router_logits=False).loss.item(), rel=TOLERANCE)


def test_a_model_object_and_its_experts_are_quantized(on_ranks, tmp_path):
    make_model("mixtral", **SIZES).save_pretrained(tmp_path / "model")
    on_ranks(2, model_object, tmp_path / "model")


def test_what_cannot_be_quantized_is_refused(tmp_path):
    make_model("llama", hidden_size=36, intermediate_size=80).save_pretrained(tmp_path / "narrow")
    with pytest.raises(InputError, match="only under LoRA"):
        find_model(tmp_path / "narrow", quantize="nf4")
    with pytest.raises(InputError, match="multiple of 64 inputs"):
        find_model(tmp_path / "narrow", lora=LORA, quantize="nf4")
    make_model("llama", **SIZES).save_pretrained(tmp_path / "wide")
    with pytest.raises(InputError, match="loaded quantized"):
        Trainer(get_peft_model(in_4_bits(tmp_path / "wide"), LoraConfig(target_modules=["q_proj"])), Plan(world_size=1))
