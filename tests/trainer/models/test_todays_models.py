"""Recurrent mixers, latent attention, sinks, shared experts and multimodal models, against one process."""

import json
import random
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests.tiny import random_batch
from tests.todays import CASES, MULTIMODAL, TODAY, make_todays, plan_for, write_todays
from tests.trainer.api.test_own_loop import descend, one_process
from tests.trainer.parallel.test_attention import Squares, batches_of_each_kind
from tests.trainer.reference import OLD_TRANSFORMERS, adamw, assert_close, assert_trains_like_one_process, sgd
from trainer import InputError, Plan, Trainer
from trainer.batch import read_batch
from trainer.blocks.attention import visibility
from trainer.families import FAMILIES
from trainer.layout import order
from trainer.layout.splits import base
from trainer.models import kernels
from trainer.models.describe import describe
from trainer.models.files.unplaced import read_unplaced
from trainer.models.finding import find_model
from trainer.models.identity import config_values


def random_cases(worker, cases, count):
    order.BUCKET_ELEMENTS, base.OVERLAP_ROWS = 2000, 4
    for case in cases:
        for draw in range(count):
            rng = random.Random(f"{case} {worker.world_size} {draw}")
            model = make_todays(case, draw, tie_word_embeddings=rng.random() < 0.5)
            shape = describe(model)
            assert shape.built_in and min(block.units for block in shape.blocks) >= 4
            plan = plan_for(rng, worker.world_size, shape, 2 if draw == 1 and shape.pipelines else 1)
            print(f"{case}: {plan.model_dump_json(exclude_none=True)}", flush=True)
            # One padded row may have a single label, and the queries' gradient is then nothing but rounding.
            batches = [random_batch(rng, max(rng.randint(1, 6), 1 + pads), rng.randint(5, 13), pads) for pads in (0, 1)]
            optimizer, clip = rng.choice([sgd, adamw]), rng.choice([None, 0.01, 1.0])
            assert_trains_like_one_process(worker, model, plan, batches, optimizer, clip)


@pytest.mark.parametrize(
    ("world_size", "cases", "count"),
    [
        (3, CASES[::2], 2),
        (3, CASES[1::2], 2),
        *(pytest.param(n, list(TODAY), 3, marks=pytest.mark.slow) for n in (2, 4)),
    ],
)
def test_random_plans(on_ranks, world_size, cases, count):
    on_ranks(world_size, random_cases, cases, count)


def stages_of_one_block(worker):
    """Two of the stages have no mixer."""
    plan = Plan(world_size=4, micro_batches=2, stages=[{"ranks": [rank], "layers": 1} for rank in range(4)])
    assert_trains_like_one_process(worker, make_todays("nemotron-h"), plan, [random_batch(random.Random(0), 3, 7)])


def test_a_stage_needs_no_mixer(on_ranks):
    on_ranks(4, stages_of_one_block)


def every_kind_of_row(worker):
    visibility.TILE[worker.device.type] = 6
    for case in ("gpt-oss", "deepseek-v3", "gemma4-sharing", "ministral3"):
        model, plan = make_todays(case), Plan(world_size=2, default={"tp": 2, "recompute": "light"})
        for batch in batches_of_each_kind(20).values():  # From the same weights, or Gemma 4's rounding would grow.
            assert_trains_like_one_process(worker, model, plan, [batch])
        with Trainer(model, plan) as trainer, Squares() as squares:
            trainer.step(batches_of_each_kind(600)["long documents"])
        assert not squares.count, case


def test_sinks_and_latent_attention_take_packed_rows_with_no_square_mask(on_ranks):
    on_ranks(2, every_kind_of_row)


def in_bf16(worker):
    for case in TODAY:
        model, results = make_todays(case), []
        for precision in ("fp32", "bf16"):
            with Trainer(model, Plan(world_size=2, default={"tp": 2}), precision=precision) as trainer:
                results.append(trainer.step(random_batch(random.Random(0), 6, 16, padded=True)))
        assert results[1].loss == pytest.approx(results[0].loss, rel=0.01), case
        assert results[1].grad_norm == pytest.approx(results[0].grad_norm, rel=0.15), case
        worker.report()


def test_bf16_follows_fp32(on_ranks):
    on_ranks(2, in_bf16)


def like_peft(worker):
    attention_only = ["q_proj", "k_proj", "v_proj", "o_proj"]
    for case, targets in {
        "qwen3.5": "all-linear",
        "qwen3_5_moe": [*attention_only, "in_proj_qkv", "in_proj_a", "out_proj"],
        "deepseek-v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"],
        "gpt-oss": attention_only,
        "nemotron-h": [*attention_only, "in_proj"],
        "mistral3": [*attention_only, "down_proj"],
    }.items():
        rng, base = random.Random(case), make_todays(case)
        plan = plan_for(rng, worker.world_size, describe(base))
        model = get_peft_model(base, LoraConfig(r=3, target_modules=targets, init_lora_weights=False))
        reference, batch = one_process(model, worker.device), random_batch(rng, 5, 9)
        optimizer = sgd([param for param in reference.parameters() if param.requires_grad])
        with Trainer(model, plan, sgd, precision="fp32") as trainer:
            loss = reference(**{key: value.to(worker.device) for key, value in batch.items()}, use_cache=False).loss
            result = trainer.step(batch)
            assert (result.loss, result.grad_norm) == descend(reference, optimizer, loss), case
            for name, weight in trainer.full_state_dict().items():
                assert_close(weight, reference.state_dict()[name], name)


def test_lora_trains_as_peft_does(on_ranks):
    on_ranks(3, like_peft)


def resumed_from_files(worker, folder):
    """It starts from the stored model, and goes on in a trainer that had random weights and no routing bias."""
    found = {}
    for case in CASES:
        rng, source = random.Random(case), find_model(folder / case)
        assert source.stored, f"{case} is read by slices"
        start = source.model_class.from_pretrained(folder / case)
        batches, reference = [random_batch(rng, 3, 7) for _ in range(2)], one_process(start, worker.device)
        optimizer = adamw([param for param in reference.parameters() if param.requires_grad])
        for step, model in enumerate((source, find_model(folder / case / "config.json"))):
            with Trainer(model, plan_for(rng, worker.world_size, source.shape), adamw, precision="fp32") as trainer:
                trainer.load_checkpoint(folder / f"{case}.checkpoints")
                inputs = {key: value.to(worker.device) for key, value in batches[step].items()}
                balanced = {"output_router_logits": True} if trainer._engine.layout.shape.balanced_experts else {}
                loss = reference(**inputs, **balanced).loss  # A config file turns the experts' balancing on.
                result = trainer.step(batches[step])
                assert (result.loss, result.grad_norm) == descend(reference, optimizer, loss), case
                trainer.save_checkpoint(folder / f"{case}.checkpoints").result()
        found[case] = {name: tensor.cpu().numpy() for name, tensor in reference.state_dict().items()}
        worker.report()
    return found


def test_a_checkpoint_reshards_and_is_exported_as_the_original_class(on_ranks, cli, tmp_path):
    starts = {case: make_todays(case) for case in CASES}
    for case, start in starts.items():
        start.save_pretrained(tmp_path / case)
        (tmp_path / case / "preprocessor_config.json").write_text("{}")
    for case, expected in on_ranks(2, resumed_from_files, tmp_path)[0].items():
        ended = cli(
            "export", "--checkpoint", f"{case}.checkpoints", "--to", "hf", "--model", case, "--out", f"{case}.hf"
        )
        assert ended.status == 0, (case, ended.err)
        before, after = (load_file(tmp_path / name / "model.safetensors") for name in (case, f"{case}.hf"))
        assert before.keys() == after.keys(), case
        assert (tmp_path / f"{case}.hf/preprocessor_config.json").exists()
        model, problems = type(starts[case]).from_pretrained(f"{case}.hf", output_loading_info=True)
        assert not any(problems.values()) and type(model).__name__.endswith("Generation") == (case in MULTIMODAL)
        for name, tensor in model.state_dict().items():
            if not torch.equal(tensor, torch.from_numpy(expected[name])):
                assert not any(word in name for word in ("vis", "projector", "correction_bias", "layer_scalar"))
                assert_close(tensor, torch.from_numpy(expected[name]), name)
    words = "--checkpoint deepseek-v3.checkpoints --to hf --model deepseek-v3 --dtype bfloat16 --out narrow"
    assert cli("export", *words.split()).status == 0
    exact = [name for name, tensor in load_file("narrow/model.safetensors").items() if tensor.dtype == torch.float32]
    kept = ["e_score_correction_bias"] if OLD_TRANSFORMERS else ["e_score_correction_bias", "weight"]
    assert sorted(exact) == [f"model.layers.1.mlp.gate.{name}" for name in kept]


def packed_rows(worker):
    packed = {"input_ids": torch.arange(8)[None], "position_ids": torch.arange(8)[None] % 5}
    shape = describe(make_todays("qwen3.5"), replace(FAMILIES["qwen3_5_text"], text_types=("its own",)))
    with pytest.raises(InputError, match="packed"):  # Only a built-in recurrence is run on each document alone.
        read_batch(packed, shape)
    staged = Plan(world_size=2, stages=[{"ranks": [0], "layers": 2}, {"ranks": [1], "layers": 2}])
    with pytest.raises(InputError, match="cannot be split between its layers"):
        Trainer(make_todays("gemma4-sharing"), staged)


def test_what_a_model_rules_out_is_refused(on_ranks):
    on_ranks(1, packed_rows)


def test_a_missing_fast_kernel_gets_a_warning_on_a_gpu(monkeypatch):
    def words(case, device_type="cuda"):
        return kernels.slow_kernel_words(type(make_todays(case)), device_type)

    monkeypatch.setattr(kernels, "find_spec", lambda name: name == "causal_conv1d")
    assert words("qwen3.5").endswith("pip install flash-linear-attention")
    assert words("nemotron-h").endswith("pip install mamba-ssm")
    assert not words("qwen3.5", "cpu") and not words("olmo3")


def quantize(folder, method, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(dict(entry for item in tensors.items() for entry in change(*item)), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": method}))


def requantized(folder, method, change):
    quantize(folder, method, change)
    with pytest.warns(UserWarning, match="dequantized"):
        source = find_model(folder)
    assert not hasattr(source.config, "quantization_config") and not source.unplaced
    return dict(source.start(0, torch.device("cpu"))[1])


def test_fp8_weights_are_dequantized(tmp_path):
    def to_fp8(name, weight):
        if not name.endswith("_proj.weight"):
            return [(name, weight)]
        scales = torch.full((len(weight) // 4, weight.shape[1] // 4), 0.25)
        return [(name, (weight * 4).to(torch.float8_e4m3fn)), (f"{name}_scale_inv", scales)]

    (model := make_todays("ministral3", intermediate_size=52)).save_pretrained(tmp_path)
    weights = requantized(tmp_path, {"quant_method": "fp8", "weight_block_size": [4, 4]}, to_fp8)
    for name, weight in model.named_parameters():
        expected = (weight * 4).to(torch.float8_e4m3fn).float() / 4 if name.endswith("_proj.weight") else weight
        assert torch.equal(weights[name], expected), name


def test_an_unused_fp8_weight_is_carried_without_its_scales(tmp_path):
    def with_head(name, weight):
        head = [("mtp.fc.weight", torch.ones(4, 8).to(torch.float8_e4m3fn)), ("mtp.fc.weight_scale_inv", scales)]
        quantized = [(name, weight.to(torch.float8_e4m3fn)), (f"{name}_scale_inv", torch.ones(13, 9))]
        return quantized + head if name.endswith("0.mlp.up_proj.weight") else [(name, weight)]

    scales = torch.tensor([[2.0, 3.0]])
    make_todays("ministral3", intermediate_size=52).save_pretrained(tmp_path)
    quantize(tmp_path, {"quant_method": "fp8", "weight_block_size": [4, 4]}, with_head)
    with pytest.warns(UserWarning, match="dequantized"):
        source = find_model(tmp_path)
    carried = {key: values.tolist() for key, values in read_unplaced(source.unplaced, source.quantization)}
    assert carried == {"mtp.fc.weight": [[2] * 4 + [3] * 4] * 4}


@pytest.mark.parametrize(
    ("method", "cause"),
    [(None, "config.json does not say how"), ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "do not divide")],
)
def test_fp8_weights_that_would_get_wrong_scales_are_refused(tmp_path, method, cause):
    make_todays("olmo3").save_pretrained(tmp_path)
    quantize(tmp_path, method, lambda name, weight: [(name, weight.to(torch.float8_e4m3fn))])
    with pytest.raises(InputError, match=cause):
        find_model(tmp_path)


def test_mxfp4_weights_are_dequantized(tmp_path):
    def to_mxfp4(name, weight):
        """Each byte holds the codes of 1.5 and -0.5, and each scale is 2."""
        if not name.endswith(("gate_up_proj", "down_proj")):
            return [(name, weight)]
        size = len(weight), weight.shape[2], weight.shape[1] // 32
        return [
            (f"{name}_blocks", torch.full((*size, 16), 0x93, dtype=torch.uint8)),
            (f"{name}_scales", torch.full(size, 128, dtype=torch.uint8)),
        ]

    make_todays("gpt-oss", hidden_size=32, intermediate_size=64).save_pretrained(tmp_path)
    down = requantized(tmp_path, {"quant_method": "mxfp4"}, to_mxfp4)["model.layers.1.mlp.experts.down_proj"]
    assert torch.equal(down.narrow(0, 0, 5), torch.tensor([3.0, -1.0]).repeat(32)[:, None].expand(5, 64, 32))


def test_another_quantization_is_refused_by_name_unless_only_the_config_is_needed(tmp_path):
    write_todays(tmp_path / "config.json", "olmo3", quantization_config={"quant_method": "gptq"})
    with pytest.raises(InputError, match="quantized by gptq"):
        find_model(tmp_path)
    assert find_model(tmp_path, weights=False).shape.family == "olmo3"


def test_how_a_text_model_was_loaded_is_no_part_of_its_config(tmp_path):
    (model := make_todays("gemma3")).to(torch.bfloat16).save_pretrained(tmp_path)
    loaded, source = type(model).from_pretrained(tmp_path, dtype=torch.float32), find_model(tmp_path)
    assert config_values(loaded.config, source.shape) == config_values(source.config, source.shape)
