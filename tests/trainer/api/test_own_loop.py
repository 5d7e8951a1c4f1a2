"""Each rank's own rows, log-probabilities, and a user's loss, against one process."""

import random
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy, logsigmoid, pad

from tests.tiny import make_model, random_batch, random_pipeline, random_plan
from tests.trainer.reference import TOLERANCE, adamw, assert_close, assert_shards_match, sgd, stock_copy
from trainer import InputError, Plan, Trainer
from trainer.blocks.attention.rotary import rotating_each_example

PAGE = Path(__file__).parents[3] / "docs/reference/python.md"


def stock_log_probs(model, batch):
    """With the router's auxiliary loss."""
    given, batch = batch, {key: value.to(model.device) for key, value in batch.items()}
    with rotating_each_example(model, given):
        output = model(**batch, use_cache=False)
    found = -cross_entropy(output.logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none")
    auxiliary = getattr(output, "aux_loss", None)
    return found, 0 if auxiliary is None else model.config.router_aux_loss_coef * auxiliary


def one_process(model, device):
    reference = stock_copy(model, device).train()
    reference.config._experts_implementation = "eager"
    return reference


def descend(reference, optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
    optimizer.step()
    return pytest.approx((loss.item(), norm.item()), rel=TOLERANCE)


def dpo(reference, log_probs):
    gains = (log_probs - reference).sum(1)
    return -logsigmoid(0.1 * (gains[0::2] - gains[1::2])).mean()


def plans(rng, world_size, tied):
    flat = random_plan(rng, world_size, tied=tied)
    yield flat.model_copy(update={"micro_batches": 1})
    yield flat.model_copy(update={"micro_batches": 4})  # It parts a pair.
    if world_size > 1:
        yield random_pipeline(rng, world_size, 2, 2)


def preferences(worker, families):
    for case, family in enumerate(families):
        rng, tied = random.Random(f"{family} {worker.world_size}"), case % 2 == 0
        model = make_model(family, case, tie_word_embeddings=tied)
        for plan in plans(rng, worker.world_size, tied):
            print(f"{family}: {plan.model_dump_json(exclude_none=True)}", flush=True)
            reference, batch = one_process(model, worker.device), random_batch(rng, 6, 11, padded=True)
            optimizer = sgd(list(reference.parameters()))
            with Trainer(model, plan, sgd, precision="fp32") as trainer:
                before = trainer.log_probs(batch)
                assert_close(before.cpu(), stock_log_probs(reference, batch)[0], "the log-probabilities")
                assert torch.equal(before.cpu() == 0, batch["labels"][:, 1:] == -100)
                for _ in range(2):
                    found, auxiliary = stock_log_probs(reference, batch)
                    result = trainer.step(batch, loss=partial(dpo, before))
                    assert (result.loss, result.grad_norm) == descend(
                        reference, optimizer, dpo(before, found) + auxiliary
                    )
                    assert_shards_match(trainer, reference, worker.rank)
            worker.report()


@pytest.mark.parametrize(("world_size", "families"), [(1, ["llama"]), (3, ["gemma2", "mixtral", "granite"])])
def test_dpo_under_random_plans(on_ranks, world_size, families):
    on_ranks(world_size, preferences, families)


def documented(worker):
    (script,) = (block for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL) if "dpo" in block)
    stages = [{"ranks": [0, 1, 2], "layers": 1}, {"ranks": [3], "layers": 1}]
    plan = Plan(world_size=4, stages=stages, micro_batches=3, default={"groups": [[0, 1], [2], [3]]})
    model, batches = make_model("mistral"), [random_batch(random.Random(step), 4, 9) for step in range(3)]
    exec(script, names := {"model": model, "plan": plan, "batches": batches})
    reference = one_process(model, "cpu")
    optimizer = torch.optim.AdamW(reference.parameters(), 1e-4, weight_decay=0)
    for batch in batches:
        before = stock_log_probs(model, batch)[0].detach()
        descend(reference, optimizer, dpo(before, stock_log_probs(reference, batch)[0]))
    for name, weight in names["weights"].items():
        moved = reference.state_dict()[name] - model.state_dict()[name]
        assert (weight - reference.state_dict()[name]).norm() < 0.01 * moved.norm(), name
    return len(names["weights"])


def test_the_dpo_example_in_the_docs(supervisor, tmp_path):
    assert supervisor.call(documented, world_size=4, device_type="cpu", log=tmp_path / "log", silence_s=120)[0] == 21


def own_rows(worker):
    rng, sizes = random.Random(0), [(3, 7), (1, 12), (2, 9)]
    for family in ("phi3", "mixtral"):  # One depends on each row's length, and one on the whole batch's routing.
        model = make_model(family)
        for plan, padded in zip(plans(rng, 3, False), (False, True, False), strict=True):
            reference = one_process(model, worker.device)
            optimizer = adamw(list(reference.parameters()))
            with Trainer(model, plan, adamw, precision="fp32") as trainer:
                for absent in (None, 0):
                    parts = [random_batch(rng, *size, padded) for size in sizes]
                    parts = [
                        {k: v[: 0 if rank == absent else None] for k, v in p.items()} for rank, p in enumerate(parts)
                    ]
                    masked = [{"attention_mask": torch.ones_like(part["labels"])} | part for part in parts]
                    whole = {
                        key: torch.cat([pad(p[key], (0, 12 - p[key].shape[1]), value=fill) for p in masked])
                        for key, fill in (("input_ids", 5), ("labels", -100), ("attention_mask", 0))
                    }
                    found, auxiliary = stock_log_probs(reference, whole)
                    loss = -found.sum() / (whole["labels"][:, 1:] != -100).sum()
                    assert_close(trainer.log_probs(parts[worker.rank], local=True).cpu(), found, "log-probabilities")
                    assert trainer.evaluate(parts[worker.rank], local=True) == pytest.approx(loss.item(), rel=TOLERANCE)
                    result = trainer.step(parts[worker.rank], local=True)
                    assert (result.loss, result.grad_norm) == descend(reference, optimizer, loss + auxiliary)
                    assert_shards_match(trainer, reference, worker.rank)
            worker.report()


def test_each_rank_passes_its_own_rows(on_ranks):
    on_ranks(3, own_rows)


def with_dropout(worker):
    model = make_model("gpt2", attn_pdrop=0.3, resid_pdrop=0.3, embd_pdrop=0.3)
    batch = random_batch(rng := random.Random(0), 6, 9)
    labels = (batch["labels"][:, 1:] != -100).sum().item()
    for plan in plans(rng, 2, True):
        results = []
        for loss in (None, lambda log_probs: -log_probs.sum() / labels):
            with Trainer(model, plan, precision="fp32") as trainer:
                without, result = trainer.evaluate(batch), trainer.step(batch, loss=loss)
                assert abs(without - result.loss) > 1e-3
                results.append((result.loss, result.grad_norm))
        assert results[1] == pytest.approx(results[0], rel=1e-5)


def test_a_loss_sees_the_dropout_that_its_backward_has(on_ranks):
    on_ranks(2, with_dropout)


def refusals(worker):
    batch, rank = random_batch(random.Random(0), 4, 9), worker.rank
    ids = batch["input_ids"]
    for plan in plans(random.Random(1), 2, False):
        with Trainer(make_model(), plan, precision="fp32") as trainer:
            before = trainer.log_probs(batch)
            for given, options, cause in [
                (batch, {"loss": "dpo"}, "loss is a str"),
                (batch, {"loss": lambda found: found.sum(1)}, r"a tensor of shape \(4,\)"),
                (batch, {"loss": lambda found: found.sum().item()}, "returned a float"),
                (batch, {"loss": lambda found: found.detach().sum()}, "no gradient"),
                (batch, {"loss": lambda found: found[rank::2].sum()}, "different gradients"),
                ({"input_ids": ids + 1000 * rank}, {"local": True}, "On rank 1: input_ids holds the token id"),
                ({"input_ids": ids[:0]}, {"local": True}, "No rank has any rows"),
                ({"input_ids": ids, "attention_mask": ids if rank else None}, {"local": True}, "the same keys"),
            ]:
                with pytest.raises(InputError, match=cause):
                    trainer.step(given, **options)
            with pytest.raises(InputError, match="different batches"):
                trainer.log_probs({"input_ids": ids[rank::2]})
            assert trainer.steps == 0 and torch.equal(trainer.log_probs(batch), before)
            with pytest.warns(UserWarning, match="all passed the same"):
                trainer.step(batch, local=True)
            trainer.step(batch, loss=lambda found: (found.mul_(2) * torch.rand_like(found)).sum())
            assert trainer.steps == 2


def test_what_would_train_another_model_is_refused_on_every_rank(on_ranks):
    on_ranks(2, refusals)


def evaluated_in_inference_mode(worker):
    batch, found = random_batch(random.Random(0), 3, 9), []
    for mode in (torch.no_grad, torch.inference_mode):
        plan = Plan(world_size=3, zero=3, blocks={"*.attn": {"tp": 3, "chunks": 2}})
        with Trainer(make_model(), plan, sgd, precision="fp32") as trainer:
            with mode():
                before = trainer.evaluate(batch), trainer.log_probs(batch).sum().item()
            found.append((*before, trainer.step(batch).grad_norm, trainer.evaluate(batch)))
    assert found[1] == pytest.approx(found[0], rel=1e-6)


def test_an_evaluation_in_inference_mode_leaves_the_next_step_as_it_was(on_ranks):
    on_ranks(3, evaluated_in_inference_mode)
