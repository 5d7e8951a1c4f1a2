"""Routers that start from random weights get the config's auxiliary loss, under any plan."""

import json
import random
from pathlib import Path

import pytest
import torch

from tests.tiny import random_batch, write_config
from tests.todays import make_todays, plan_for, with_splits, write_todays
from tests.trainer.reference import TOLERANCE, adamw, assert_shards_match, sgd
from trainer import InputError, Plan, Trainer
from trainer.comm.world import gathered
from trainer.families import FAMILIES
from trainer.models.finding import find_model
from trainer.models.parts import text_config

PUBLISHED = {"output_router_logits": False, "router_aux_loss_coef": 2.0, "initializer_range": 0.2}
BALANCED = ["mixtral", "qwen3_moe", "qwen3.5-moe", "qwen3_5_moe", "qwen3-next", "gpt-oss"]


def config_of(folder, case, **changes):
    write = write_config if case in ("mixtral", "qwen3_moe") else write_todays
    return write(folder / f"{case}.json", case, **PUBLISHED | changes)


def test_the_cases_cover_every_family_with_an_auxiliary_loss(tmp_path):
    tested = {json.loads(config_of(tmp_path, case).read_text())["model_type"] for case in BALANCED}
    assert tested == {name for name, table in FAMILIES.items() if table.experts and table.experts.balanced}


def stock_with_its_loss(config, weights, device):
    source = find_model(config)
    text_config(source.config).output_router_logits = True
    reference = source.model_class._from_config(source.config, experts_implementation="eager")
    reference.load_state_dict(weights)
    return reference.to(device).train()


def from_random_weights(worker, configs):
    for number, config in enumerate(configs):
        rng, shape, size = random.Random(config.stem), find_model(config).shape, worker.world_size
        flat, staged = (with_splits(rng, plan_for(rng, size, shape, stages), shape) for stages in (1, 2))
        plans = flat.model_copy(update={"micro_batches": 1 + number % 3}), staged
        for plan, optimizer in zip(plans, (sgd, adamw) if number % 2 else (adamw, sgd), strict=True):
            print(f"{config.stem}: {plan.model_dump_json(exclude_none=True)}", flush=True)
            with Trainer(config, plan, optimizer, None, precision="fp32") as trainer:
                reference = stock_with_its_loss(config, gathered(trainer.full_state_dict())[0], worker.device)
                stock_optimizer = optimizer(list(reference.parameters()))
                for lengths in ([9] * 5, [9, 2, 6, 4, 7]):
                    batch, mask = random_batch(rng, 5, 9), torch.arange(9) < torch.tensor(lengths)[:, None]
                    batch |= {"attention_mask": mask.long(), "labels": batch["labels"].masked_fill(~mask, -100)}
                    stock_optimizer.zero_grad()
                    output = reference(**{key: each.to(worker.device) for key, each in batch.items()}, use_cache=False)
                    output.loss.backward()
                    stock_optimizer.step()
                    language_loss = output.loss - PUBLISHED["router_aux_loss_coef"] * output.aux_loss
                    assert trainer.evaluate(batch) == pytest.approx(language_loss.item(), rel=TOLERANCE)
                    assert trainer.step(batch).loss == pytest.approx(output.loss.item(), rel=TOLERANCE)
                    assert_shards_match(trainer, reference, worker.rank)
            worker.report()


def test_routers_from_random_weights_train_as_the_stock_model_does_with_its_loss(on_ranks, tmp_path):
    on_ranks(3, from_random_weights, [config_of(tmp_path, case) for case in BALANCED])


def test_pretrained_routers_frozen_ones_and_a_coefficient_of_zero_get_no_auxiliary_loss(tmp_path):
    make_todays("gpt-oss", **PUBLISHED).save_pretrained(tmp_path / "stored")
    assert find_model(config := config_of(tmp_path, "gpt-oss")).shape.balanced_experts == 5
    assert not find_model(tmp_path / "stored").shape.balanced_experts
    assert not find_model(config, lora=Plan(world_size=1, lora={"rank": 2}).lora).shape.balanced_experts
    assert not find_model(config_of(tmp_path, "gpt-oss", router_aux_loss_coef=0.0)).shape.balanced_experts


def train(cli, config, out, steps=1):
    options = f"--steps {steps} --nproc 1 --no-tune --seq-len 8 --global-batch 2"
    ended = cli("train", "--model", config, "--out", out, *options.split())
    assert ended.status == 0, ended.err
    return ended.err, json.loads(Path(out, "metrics.jsonl").read_text().splitlines()[0])["loss"]


def test_a_run_applies_the_coefficient_says_so_and_saves_the_config_as_it_was(cli, tmp_path):
    said, losses = zip(
        *(train(cli, config_of(tmp_path, "mixtral", router_aux_loss_coef=c), f"run{c}") for c in (0.0, 2.0)),
        strict=True,
    )
    assert "are not balanced" in said[0] and "includes 2 × the auxiliary loss" in said[1]
    assert losses[1] - losses[0] > 2 * 2.9  # With perfect balance, the auxiliary loss is the 3 experts of a token.
    assert json.loads(Path("run2.0/model/config.json").read_text())["output_router_logits"] is False


@pytest.mark.parametrize(("case", "name"), [("deepseek-v2", "aux_loss_alpha"), ("glm4-moe", "router_aux_loss_coef")])
def test_a_loss_that_the_family_lacks_is_refused(refused, tmp_path, case, name):
    config = write_todays(tmp_path / "tiny.json", case, **{name: 0.001})
    assert f"Set {name} to 0" in refused("train", "--model", config, "--steps", 1, "--nproc", 1, "--no-tune")


def test_a_stored_run_is_not_refused_for_it_and_a_routing_bias_is_named(cli, monkeypatch, tmp_path):
    config = write_todays(tmp_path / "tiny.json", "deepseek-v3", aux_loss_alpha=0.001)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("trainer.models.balancing.COEFFICIENTS", ())
        earlier_release.setattr("autotune.training.recipe.can_move_bias", lambda _: False)
        train(cli, config, "run")
    said, _ = train(cli, config, "run", steps=2)
    assert "Resuming" in said and "routing bias stays as it is" in said


def refused_in_a_script(worker, config):
    with Trainer(config, Plan(world_size=1)) as trainer, pytest.raises(InputError, match="Set aux_loss_alpha to 0"):
        trainer.step(random_batch(random.Random(0), 2, 8))


def test_it_is_refused_in_a_script_too(on_ranks, tmp_path):
    on_ranks(1, refused_in_a_script, write_todays(tmp_path / "tiny.json", "deepseek-v2", aux_loss_alpha=0.001))


@pytest.mark.slow
def test_a_model_with_no_table_gets_the_loss_once_that_is_proved(tmp_path):
    config = write_todays(
        tmp_path / "tiny.json", "olmoe", **PUBLISHED, num_experts=5, num_experts_per_tok=2, head_dim=None
    )
    assert find_model(config).shape.balanced_experts == 5
