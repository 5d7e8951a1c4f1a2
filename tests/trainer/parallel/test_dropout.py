"""Dropout and a router's jitter: independent between ranks, outside the sum, and the same when computed again."""

import random

import pytest
import torch

from tests.tiny import make_model, random_batch
from tests.trainer.reference import assert_close, sgd
from trainer import Plan, Trainer

BATCH = random_batch(random.Random(0), 4, 16)
NOISY = {
    "gpt2": {"attn_pdrop": 0.5, "resid_pdrop": 0.5, "embd_pdrop": 0.5},
    "mixtral": {"attention_dropout": 0.5, "router_jitter_noise": 0.5},
}


def plan(recompute=False):
    return Plan(world_size=2, micro_batches=2, default={"tp": 2, "recompute": recompute})


def attention_masks(worker):
    model = make_model("gpt2", attn_pdrop=0.5)
    model.set_attn_implementation("eager")
    masks, dropout = [], torch.nn.functional.dropout

    def spy(weights, p=0.5, *args, **kwargs):
        dropped = dropout(weights, p, *args, **kwargs)
        if p:
            masks.append((dropped == 0)[weights > 0].tolist())
        return dropped

    with pytest.MonkeyPatch.context() as patch, Trainer(model, plan(), precision="fp32") as trainer:
        patch.setattr(torch.nn.functional, "dropout", spy)
        trainer.step(BATCH)
        trainer.step(BATCH)
    return masks


def test_no_two_ranks_layers_passes_or_steps_share_a_mask(on_ranks):
    masks = torch.tensor([mask for of_rank in on_ranks(2, attention_masks) for mask in of_rank]).float()
    assert len(masks) == 16 and masks.mean() == pytest.approx(0.5, abs=0.02)
    assert (torch.corrcoef(masks) - torch.eye(16)).abs().max() < 0.2


def block_outputs(worker):
    outputs = {0.0: [], 0.5: []}
    for rate, seen in outputs.items():
        with Trainer(make_model("gpt2", resid_pdrop=rate), plan(), precision="fp32") as trainer:
            layer = trainer._engine.model.base.h[0]
            layer.attn.register_forward_hook(lambda _, args, output, seen=seen: seen.append(output[0].detach()))
            layer.mlp.register_forward_hook(lambda _, args, output, seen=seen: seen.append(output.detach()))
            trainer.step(BATCH)
    # A mask on each partial sum would zero only a quarter, or none with the bias added later.
    assert all((output == 0).float().mean().item() == pytest.approx(0.5, abs=0.07) for output in outputs[0.5])
    plain, dropped = outputs[0.0][0], outputs[0.5][0]
    assert_close(dropped.cpu(), 2 * plain * (dropped != 0), "the kept values")


def test_output_dropout_acts_on_the_sum_with_its_bias(on_ranks):
    on_ranks(2, block_outputs)


def train(model, plan, seed=0):
    with Trainer(model, plan, sgd, precision="fp32", seed=seed) as trainer:
        return [trainer.step(BATCH).loss for _ in range(2)], trainer.full_state_dict()


def repeats(worker, family):
    model = make_model(family, **NOISY[family])
    state = torch.get_rng_state()
    (losses, weights), (recomputed_losses, recomputed) = train(model, plan()), train(model, plan(recompute=True))
    assert recomputed_losses == pytest.approx(losses, rel=1e-6)
    for name, weight in weights.items():
        assert_close(recomputed[name], weight, name)
    assert train(model, plan(), seed=1)[0] != pytest.approx(losses, rel=1e-4)
    assert torch.equal(torch.get_rng_state(), state), "the caller's random numbers are left alone"


@pytest.mark.parametrize("family", NOISY)
def test_recomputation_repeats_the_noise(on_ranks, family):
    on_ranks(2, repeats, family)


def routing(worker):
    found = []
    for jitter in (0.5, 0.0):
        with Trainer(make_model("mixtral", router_jitter_noise=jitter), plan(), precision="fp32") as trainer:
            found.append(chosen := [])
            experts = trainer._engine.model.base.layers[0].mlp.experts
            experts.register_forward_pre_hook(lambda _, args, chosen=chosen: chosen.append(args[1].tolist()))
            trainer.step(BATCH)
    return found


def test_a_group_agrees_on_the_routing_under_jitter(on_ranks):
    (jittered, plain), (other_rank, _) = on_ranks(2, routing)
    counted, _, trained = jittered  # The second micro-batch is counted first, and trained last.
    assert jittered == other_rank != plain and counted == trained
