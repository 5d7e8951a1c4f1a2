"""Models with no table: the shrunken copy, the inferred table, whole layers, and the proof that chooses."""

import random
import subprocess

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import every_model
from tests.tiny import config_fields, random_batch, reloaded
from tests.todays import plan_for
from tests.trainer.api.test_own_loop import descend, one_process
from tests.trainer.reference import adamw, assert_close, assert_trains_like_one_process, sgd
from trainer import InputError, Plan, Trainer, register_family
from trainer.families import FAMILIES
from trainer.layout.resolving import resolve
from trainer.models.configs import on_meta, read_model
from trainer.models.describe import describe
from trainer.verify.infer import candidates
from trainer.verify.proof import prove
from trainer.verify.shrink import noisy_model, shrunken
from trainer.verify.trace import Trace


class PlantedConfig(LlamaConfig):
    model_type = "planted"
    trap: str = ""


class Planted(LlamaForCausalLM):
    """Llama, with something that no look at its modules would show."""

    config_class = PlantedConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            if config.trap == "a norm across heads":
                layer.self_attn.o_proj.register_forward_pre_hook(across_heads)
            if config.trap == "noise on an MLP's input":
                layer.mlp.register_forward_pre_hook(lambda mlp, args: nn.functional.dropout(args[0], 0.1, mlp.training))
            if config.trap == "a mean over the batch":
                layer.register_forward_hook(lambda _, __, output: output - output.mean(0))
            if config.trap == "values from the first layer":
                layer.self_attn.v_proj.register_forward_hook(self._with_first_values)
            if config.trap == "queries cached for a layer's call":
                layer.register_forward_pre_hook(lambda own, _: setattr(own.self_attn.q_proj, "cached", None))
                layer.self_attn.q_proj.register_forward_hook(cached_queries)
            if config.trap == "a step counter":
                layer.register_buffer("seen", torch.zeros(1))
                layer.register_forward_hook(lambda own, _, output: output + 0 * own.seen.add_(own.training))

    def _with_first_values(self, projection, _, values):
        if projection is self.model.layers[0].self_attn.v_proj:
            self.first_values = values.detach()
        return values + self.first_values


def cached_queries(projection, _, queries):
    if projection.cached is None:
        projection.cached = queries.detach()
    return queries - queries.detach() + projection.cached


def across_heads(_, args):
    return nn.functional.rms_norm(args[0], args[0].shape[-1:])


def planted(trap):
    return PlantedConfig(**{key: value for key, value in config_fields().items() if key != "model_type"}, trap=trap)


def trains_right(worker, model_class, config, table):
    register_family(config.model_type, table)
    rng, model = random.Random(0), reloaded(noisy_model(model_class, config))
    for stages in (1, 1, 2 if table.found.pipelines else 1):
        plan = plan_for(rng, worker.world_size, describe(model), stages)
        batches = [random_batch(rng, rng.randint(1, 5), 9, padded) for padded in (False, True)]
        assert_trains_like_one_process(worker, model, plan, batches, adamw)


@pytest.mark.parametrize(
    ("trap", "whole", "failures"),
    [("", False, []), ("a norm across heads", True, ["first differs in the output of model.layers.0.self_attn"])],
)
def test_a_trap_that_inference_misses_falls_to_the_next_tier(supervisor, on_ranks, tmp_path, trap, whole, failures):
    proof = prove(Planted, config := planted(trap), supervisor, tmp_path / "log")
    assert proof.table.found.whole == whole and proof.table.found.pipelines and not proof.table.found.own_ends
    assert proof.table.found.chunks
    assert all(words in failure for words, failure in zip(failures, proof.failures, strict=True))
    on_ranks(4, trains_right, Planted, config, proof.table)


def test_a_layer_that_needs_an_earlier_ones_values_stays_whole(supervisor, on_ranks, tmp_path):
    proof = prove(Planted, config := planted("values from the first layer"), supervisor, tmp_path / "log")
    assert proof.table.found.whole and not proof.table.found.pipelines and not proof.failures
    on_ranks(4, trains_right, Planted, config, proof.table)


def test_a_mixer_that_cannot_run_on_some_sequences_gets_no_chunks(supervisor, tmp_path):
    proof = prove(Planted, config := planted("queries cached for a layer's call"), supervisor, tmp_path / "log")
    shape = describe(on_meta(Planted, config), proof.table)
    assert "inferred" in shape.tier_words and shape.tier_words.endswith("chunks in the layers.")
    layout = resolve(Plan(world_size=2, default={"tp": 2, "chunks": 2}), shape)
    assert layout.having("chunks") == {"embed": 2, "head": 2}


def test_noise_that_ranks_would_not_share_keeps_layers_whole(supervisor, tmp_path):
    proof = prove(Planted, planted("noise on an MLP's input"), supervisor, tmp_path / "log")
    assert proof.table.found.whole and "draws random numbers for its input" in proof.failures[0]


@pytest.mark.parametrize(
    ("trap", "cause"), [("a mean over the batch", "is off by"), ("a step counter", "changes model.layers.0.seen")]
)
def test_what_no_tier_trains_rightly_is_refused(supervisor, tmp_path, trap, cause):
    proof = prove(Planted, planted(trap), supervisor, tmp_path / "log")
    assert proof.table is None and cause in proof.failures[-1]


@pytest.mark.parametrize(
    ("model_type", "tier", "ruled_out"),
    [
        ("cohere", 1, ""),  # A factor on its logits.
        ("phi", 1, ""),  # A bias in its head.
        ("qwen2_moe", 1, ""),
        ("bamba", 1, "tensor parallelism in mamba, packing"),
        ("opt", 2, "tensor parallelism in the layers"),
        ("bart", 2, "tensor parallelism in the layers, packing"),  # It does not shift its labels.
        pytest.param("gemma3n_text", 2, "tensor parallelism in the layers, pipelines", marks=pytest.mark.slow),
        ("xlnet", 3, "tensor parallelism, pipelines, packing"),
    ],
)
def test_types_of_transformers(supervisor, tmp_path, model_type, tier, ruled_out):
    assert every_model.outcome(model_type, supervisor, tmp_path / "log") == (every_model.TIERS[tier], ruled_out)


def test_a_shrunken_copy_has_every_kind_of_layer():
    fields = {"model_type": "qwen3_moe", "num_hidden_layers": 40, "mlp_only_layers": [6], "norm_topk_prob": True}
    model, config, _ = read_model("", "", fields, False)
    small = on_meta(type(model), shrunken(type(model), config))
    assert [hasattr(layer.mlp, "gate") for layer in small.model.layers] == [True] * 6 + [False]
    assert small.config.norm_topk_prob and small.num_parameters() < 1e6 < 1e9 < model.num_parameters()


def straight_to_the_trainer(worker):
    torch.manual_seed(0)
    model = reloaded(Planted(planted("a norm across heads")))
    plan = Plan(world_size=2, default={"tp": 2}, zero=3)
    assert_trains_like_one_process(worker, model, plan, [random_batch(random.Random(0), 3, 9)])


def test_a_model_that_comes_straight_to_the_trainer_is_proved_once(on_ranks, monkeypatch, capsys):
    on_ranks(2, straight_to_the_trainer)
    assert capsys.readouterr().out.count("Proving one on a shrunken copy") == 1
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("it was proved again"))
    shape = describe(Planted(planted("a norm across heads")))
    assert (
        "layers stay whole" in shape.tier_words and "Ruled out: tensor parallelism in the layers." in shape.tier_words
    )
    with pytest.raises(InputError, match=r"layers.0.attn has a group of 2 ranks, but it cannot be sharded"):
        resolve(Plan(world_size=2, blocks={"*.attn": {"tp": 2}}), shape)
    with pytest.raises(pytest.fail.Exception, match="proved again"):
        describe(Planted(planted("another config")))


def in_other_tiers(worker, config, tables, folder):
    """Each step is in a trainer of its own."""
    rng, _ = random.Random(0), torch.manual_seed(0)
    model = get_peft_model(Planted(config), LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    reference = one_process(model, worker.device)
    optimizer = sgd([param for param in reference.parameters() if param.requires_grad])
    for table in tables:
        register_family(config.model_type, table)
        with Trainer(model, Plan(world_size=2, default={"tp": 2}, zero=3), sgd, precision="fp32") as trainer:
            trainer.load_checkpoint(folder)
            batch = random_batch(rng, 3, 9)
            loss = reference(**{key: value.to(worker.device) for key, value in batch.items()}).loss
            result = trainer.step(batch)
            assert (result.loss, result.grad_norm) == descend(reference, optimizer, loss)
            trainer.save_checkpoint(folder).result()
            for name, weight in trainer.full_state_dict().items():
                assert_close(weight, reference.state_dict()[name], name)


def test_lora_and_a_checkpoint_work_in_every_tier(on_ranks, tmp_path):
    config = planted("")
    tables = list(candidates(Trace(noisy_model(Planted, config))))
    assert [(table.found.whole, table.found.own_ends) for table in tables] == [
        (False, False),
        (True, False),
        (True, True),
    ]
    on_ranks(2, in_other_tiers, config, tables, tmp_path / "checkpoints")


def test_the_page_of_models_has_every_built_in_family():
    row = "".join(line for line in every_model.PAGE.read_text().splitlines() if line.startswith("| a built-in"))
    assert [name for name in FAMILIES if f"`{name}`" not in row] == ["mistral3", "qwen3_vl"], (
        "they are no causal LM types"
    )
