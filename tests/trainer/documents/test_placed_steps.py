"""Wherever a step's documents are placed, it trains the same model as each document alone in one process."""

import random
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.tiny import SPECIAL, make_model
from tests.todays import TODAY, make_todays, plan_for, with_splits
from tests.trainer.documents.alone import (
    assert_trains_like_each_alone,
    log_probs_alone,
    loss_alone,
    packed,
    padded,
    random_documents,
)
from tests.trainer.reference import assert_close, assert_trains_like_one_process, sgd, stock_copy, stock_step
from trainer import InputError, Plan, Trainer
from trainer.layout import order
from trainer.layout.documents import dealing, step
from trainer.models.describe import describe

HYBRIDS = "qwen3.5", "qwen3-next", "nemotron-h"
FORMS = packed, padded, partial(padded, side="left")


def model_of(case, seed=0, **changes):
    """The routers' auxiliary loss is of a whole batch, so documents alone are no reference for it."""
    unbalanced = (
        {"output_router_logits": False} if "output_router_logits" in SPECIAL.get(case, TODAY.get(case, "  ")[1]) else {}
    )
    return (make_model if case in SPECIAL else make_todays)(case, seed, **unbalanced, **changes)


def uneven(rng):
    """One document is longer than any rank's share."""
    return random_documents(rng, rng.sample([rng.randint(40, 60), *(rng.randint(2, 14) for _ in range(4))], 5))


def random_cases(worker, case, count):
    dealing.LEAST_PART, order.BUCKET_ELEMENTS, splits = 4, 2000, 0
    for seed in range(count):
        # With a bias, the stock mixer reads the padding on its left. The next test has that case.
        unbiased = {"use_bias": False} if case.startswith("nemotron-h") and seed % 3 == 2 else {}
        rng, model = random.Random(f"{case} {worker.world_size} {seed}"), model_of(case, seed, **unbiased)
        shape = describe(model)
        plan = with_splits(rng, plan_for(rng, worker.world_size, shape, 1 + (seed % 3 == 2 and shape.pipelines)), shape)
        plan = plan.model_copy(update={"batch_tokens": 100})
        if seed % 2:
            plan = plan.model_copy(update={"shares": [rng.randint(1, 3) for _ in range(worker.world_size)]})
        print(plan.model_dump_json(exclude_none=True), flush=True)
        steps = [uneven(rng), random_documents(rng, [rng.choice([5, 33])])]
        seen = assert_trains_like_each_alone(worker, model, plan, steps, FORMS[seed % 3])
        splits += any(batch.pieces and not batch.pieces.whole.all() for batch in seen)
    return splits


@pytest.mark.parametrize(("case", "world_size"), [(case, 3 + n % 3) for n, case in enumerate([*SPECIAL, *TODAY])])
def test_random_lengths_under_random_plans(on_ranks, case, world_size):
    assert any(on_ranks(world_size, random_cases, case, 3))


def reading_its_padding(worker):
    model, documents = model_of("nemotron-h"), uneven(random.Random(0))
    batch, model.config._experts_implementation = padded(documents, side="left"), "eager"
    assert model(**batch).loss.item() != pytest.approx(loss_alone(model, documents).item(), rel=1e-4)
    assert_trains_like_one_process(worker, model, Plan(world_size=3, micro_batches=2), [batch])


def test_a_mixer_that_reads_its_padding_trains_as_the_stock_one_does_on_the_same_rows(on_ranks):
    on_ranks(3, reading_its_padding)


def idle_ranks(worker):
    dealing.LEAST_PART = 16
    for case in ("llama", "mixtral", *HYBRIDS):
        plan = Plan(world_size=5, zero=3, default={"ep": 5} if case == "mixtral" else {"tp": 1, "recompute": True})
        (batch,) = assert_trains_like_each_alone(
            worker, model_of(case), plan, [random_documents(random.Random(0), [40, 3])]
        )
        assert 0 in batch.pieces.shards.counts(range(5)) and not batch.pieces.whole.all()


def test_ranks_with_no_document_beside_one_that_is_split(on_ranks):
    on_ranks(5, idle_ranks)


def past_the_heads(worker):
    dealing.LEAST_PART = 4
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    for model in (make_model(num_attention_heads=2, num_key_value_heads=1), make_todays("qwen3.5", **linear)):
        steps = [random_documents(random.Random(0), [63])]
        (batch,) = assert_trains_like_each_alone(worker, model, Plan(world_size=5), steps)
        assert set(batch.pieces.shards.counts(range(5))) == {12, 13}


def test_a_document_spans_more_ranks_than_there_are_heads(on_ranks):
    on_ranks(5, past_the_heads)


def in_pools(worker):
    dealing.LEAST_PART, step.POOL_RANKS = 4, 2
    steps = [random_documents(random.Random(0), [50, 47, 3, 4])]
    (batch,) = assert_trains_like_each_alone(
        worker, make_model(), Plan(world_size=4, blocks={"*.mlp": {"tp": 4}}), steps
    )
    for pool in (range(2), range(2, 4)):
        (pieces,) = batch.pieces.split_in(span := batch.pieces.shards.span(pool)).values()
        assert all(piece.flat.start in span for piece in pieces)


def test_a_document_stays_in_its_pool(on_ranks):
    on_ranks(4, in_pools)


def hybrids_in_rows(worker, case):
    rng, blocks = random.Random(case), {"*.0.attn": {"cp": 3, "recompute": "light"}}
    for plan in (Plan(world_size=3, default={"tp": 3, "chunks": 2}), Plan(world_size=3, blocks=blocks)):
        steps = [random_documents(rng, [7, 13, 2, 18]), random_documents(rng, [20, 20])]
        in_rows = plan.model_copy(update={"placement": "rows"})
        seen = assert_trains_like_each_alone(worker, model_of(case), in_rows, steps, partial(packed, rows=2))
        assert not any(batch.pieces for batch in seen)
    model = model_of(case)
    mixer = next(module for module in model.modules() if hasattr(module, "conv1d"))
    mixer.forward = partial(type(mixer).forward, mixer)  # It now has a forward of its own, which is run on rows.
    (batch,) = assert_trains_like_each_alone(worker, model, Plan(world_size=3), steps[:1], partial(packed, rows=2))
    assert not batch.pieces


@pytest.mark.parametrize("case", HYBRIDS)
def test_a_hybrid_keeps_packed_documents_apart_in_their_rows_too(on_ranks, case):
    on_ranks(3, hybrids_in_rows, case)


def planned_for_rows(worker):
    dealing.LEAST_PART = 4
    steps = [random_documents(random.Random(0), lengths) for lengths in ([30, 20, 14], [60, 4])]
    for tokens, expected in ((None, [True, False]), (64, [True, True])):
        plan = Plan(world_size=4, default={"cp": 4}, batch_tokens=tokens)
        assert [
            bool(batch.pieces) for batch in assert_trains_like_each_alone(worker, make_model(), plan, steps)
        ] == expected


def test_under_cp_a_plan_for_rows_never_fetches_the_keys_of_a_whole_row(on_ranks):
    on_ranks(4, planned_for_rows)


def in_the_callers_order(worker):
    dealing.LEAST_PART = 4
    documents, stages = (
        random_documents(random.Random(0), [5, 60, 2, 9]),
        [{"ranks": r, "layers": 1} for r in ([0], [1, 2])],
    )
    weights = torch.linspace(-1, 2, 4 * 59, device=worker.device).view(4, 59)
    for plan in (Plan(world_size=3), Plan(world_size=3, micro_batches=2, stages=stages)):
        torch.manual_seed(0)
        model = get_peft_model(
            make_model("qwen3"), LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")
        )
        reference = stock_copy(model, worker.device)
        alone = torch.nn.utils.rnn.pad_sequence([log_probs_alone(reference, *each) for each in documents], True)
        stock_step(reference, sgd([p for p in reference.parameters() if p.requires_grad]), (alone * weights).sum())
        with Trainer(model, plan, sgd, precision="fp32") as trainer:
            assert_close(trainer.log_probs(padded(documents)).cpu(), alone.detach(), "log_probs")
            trainer.step(padded(documents), loss=lambda found: (found * weights).sum())
            for name, weight in trainer.full_state_dict().items():
                assert_close(weight, reference.state_dict()[name], name)


def test_log_probs_and_a_users_loss_have_the_callers_order_under_lora(on_ranks):
    on_ranks(3, in_the_callers_order)


def other_documents(worker):
    dealing.LEAST_PART = 4
    with Trainer(make_todays("qwen3.5"), Plan(world_size=3, micro_batches=2), sgd, precision="fp32") as trainer:
        for odd in range(3):
            documents = random_documents(random.Random(0), [10] * 6 if worker.rank == odd else [50, 4, 6])
            with pytest.raises(InputError, match="different batches"):
                trainer.step(packed(documents))
        assert trainer.steps == 0


def test_ranks_that_were_given_other_documents_are_told_so_and_do_not_hang(on_ranks):
    on_ranks(3, other_documents)


def hooked_on_one_rank(worker):
    dealing.LEAST_PART = 4
    for case in ("llama", "deepseek-v3", "qwen3.5"):
        model = model_of(case)
        for name, module in model.named_modules() if worker.rank else ():
            if name.endswith(("o_proj", "out_proj")):
                module.register_forward_hook(lambda *_: None)
        plan = Plan(world_size=2, default={"recompute": "light"})
        assert_trains_like_each_alone(worker, model, plan, [uneven(random.Random(0))])


def test_ranks_with_other_hooks_repeat_the_same_exchanges(on_ranks):
    on_ranks(2, hooked_on_one_rank)
