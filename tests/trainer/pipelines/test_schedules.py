"""Every schedule keeps one order of launches, and trains the same model as one process."""

import random
from collections import Counter
from functools import partial
from itertools import groupby, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from tests.tiny import make_model, random_batch
from tests.todays import make_todays, scheduled_plan, with_splits
from tests.trainer.api.test_own_loop import descend, dpo, one_process, stock_log_probs
from tests.trainer.documents.alone import assert_trains_like_each_alone, random_documents
from tests.trainer.reference import adamw, assert_close, assert_trains_like_one_process, sgd
from trainer import InputError, Plan, Trainer
from trainer.files import parse_record
from trainer.layout import order
from trainer.layout.actions import step_actions
from trainer.layout.documents import dealing
from trainer.layout.resolving import as_plan, resolve
from trainer.layout.schedule import Compute, Schedule, Swap
from trainer.models.describe import describe
from trainer.resilience.fallback import shrunk
from trainer.verify.cases import plan_cases

SCHEDULES = "1f1b", "interleaved", "zero-bubble"
SHAPE = describe(make_model(num_hidden_layers=6, tie_word_embeddings=True))


@st.composite
def schedules(draw):
    """The stages come in order at first, and then in rounds or in any order."""
    first = range(draw(st.integers(1, 7)))
    later = draw(st.lists(st.sampled_from(first), max_size=12) | st.integers(0, 3).map(lambda n: [*first] * n))
    return Schedule(tuple(owner for owner, _ in groupby([*first, *later])), draw(st.booleans()))


def acted_out(programs):
    """Each launch blocks until its peer makes the same one, which is the most that NCCL may demand."""
    stacks, done = [program[::-1] for program in programs], []
    while any(stacks):
        for stage, stack in enumerate(stacks):
            ends = stack[-1].ends if stack and isinstance(stack[-1], Swap) else (stage,)
            if stack and all(stacks[end][-1:] == stack[-1:] for end in ends):
                done.append(stack[-1])
                for end in ends:
                    stacks[end].pop()
                break
        else:
            return None
    return done


@given(schedules(), st.integers(1, 20), st.booleans())
def test_no_schedule_can_deadlock_on_the_order_of_launches(schedule, parts, backward):
    done = acted_out([schedule.program(stage, parts, backward) for stage in range(schedule.stages)])
    virtual = range(len(schedule.owners))
    for part in range(parts):
        path = [Compute("forward", part, v) for v in virtual] + [Compute("backward", part, v) for v in virtual][
            ::-1
        ] * backward
        own = [each for each in done if isinstance(each, Compute) and each.part == part]
        assert [each for each in own if each.work != "weights"] == path
        late = [each for each in own if each.work == "weights"]
        assert len(late) == len(virtual) * (backward and schedule.zero_bubble)
        assert all(own.index(each) > own.index(each._replace(work="backward")) for each in late)
        sent = {each: at for at, swap in enumerate(done) if isinstance(swap, Swap) for each in swap.carried}
        for before, after in pairwise(path):
            assert before.virtual == after.virtual or done.index(before) < sent[before] < done.index(after)


def test_the_acting_finds_a_deadlock():
    there, back = (Swap((0, 1), (Compute(work, 0, 0),)) for work in ("forward", "backward"))
    assert acted_out([[there, back], [back, there]]) is None


@given(schedules(), st.integers(1, 60))
def test_what_a_stage_holds_is_counted_from_a_shorter_schedule(schedule, parts):
    rounds = schedule.rounds
    schedule = schedule._replace(owners=tuple(range(schedule.stages)) * (rounds if schedule.stages > 1 else 1))
    change = {"forward": 1, "weights" if schedule.zero_bubble else "backward": -1}
    for stage, held in enumerate(schedule.held(parts)):
        passes = (each for each in schedule.program(stage, parts) if isinstance(each, Compute))
        assert np.cumsum([change.get(each.work, 0) for each in passes]).max() == held.sum((1, 2)).max()


@pytest.mark.parametrize(("stages", "parts"), [(2, 4), (4, 9), (5, 20)])
def test_zero_bubble_holds_no_more_than_the_first_stage_of_1f1b(stages, parts):
    plain, split = (Schedule(tuple(range(stages)), zero_bubble).held(parts) for zero_bubble in (False, True))
    assert [own.sum((1, 2)).max() for own in plain] == list(range(stages, 0, -1))
    assert {own.sum((1, 2)).max() for own in split} == {stages}


@given(st.integers(2, 7), st.sampled_from(SCHEDULES), st.integers(0, 10**6))
def test_any_plan_has_one_order_of_collectives_and_survives_being_shrunk_or_cut_down(world_size, schedule, seed):
    rng = random.Random(seed)
    plan = scheduled_plan(rng, world_size, SHAPE, schedule)
    layout = resolve(plan, SHAPE)
    assert resolve(as_plan(layout), SHAPE) == layout
    summed = [each for each in order.step_order(layout, 7, 5) if each.op == "all_reduce"]
    assert len(summed) == 1 + sum(len(bucket.holders) > 1 for bucket in order.gradient_buckets(layout))
    for after in shrunk(layout, sorted(rng.sample(range(world_size), rng.randrange(1, world_size))), 6):
        assert resolve(as_plan(after), SHAPE) == after
    assert not after.schedule.zero_bubble, "the last resort needs the least memory"
    for case in plan_cases(plan, layout, 0, 2**40):
        assert resolve(case.plan, case.layout.shape).stages == layout.stages


def test_a_zero_bubble_backward_leaves_the_sums_to_the_weights_pass():
    stages = [{"ranks": [0, 1], "layers": 3}, {"ranks": [2, 3], "layers": 3}]
    layout = resolve(Plan(world_size=4, stages=stages, schedule="zero-bubble", zero=3), SHAPE)
    passes = [action for action in step_actions(layout, 1, 3) if hasattr(action, "blocks")]
    verbs = Counter((p.goal, a.verb) for p in passes for _, after in p.blocks.values() for a in after)
    assert (verbs["weights", "scatter"], verbs["backward", "scatter"], verbs["weights", "free"]) == (18, 0, 0)


def deep(case, seed):
    if case == "nemotron-h":
        return make_todays(case, seed, use_bias=False)
    return make_model(case, seed, tie_word_embeddings=seed % 2 == 0, num_hidden_layers=5)


def random_cases(worker, schedule, cases):
    order.BUCKET_ELEMENTS, dealing.LEAST_PART = 2000, 4
    for seed, case in enumerate(cases):
        rng = random.Random(f"{case} {worker.world_size} {schedule}")
        model = deep(case.removesuffix("+lora"), seed)
        if case.endswith("+lora"):
            torch.manual_seed(0)
            model = get_peft_model(model, LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False))
        shape = describe(deep(case.removesuffix("+lora"), seed))
        plan = with_splits(rng, scheduled_plan(rng, worker.world_size, shape, schedule), shape)
        print(f"{case}: {plan.model_dump_json(exclude_none=True)}", flush=True)
        if case.endswith("+lora"):
            with_own_loss(worker, model, plan, rng, lambda before, now: -now.mean())
            continue
        batches = [random_batch(rng, rng.randint(3, 7), rng.randint(5, 13), padded) for padded in (False, True)]
        native = worker.device.type == "cuda" or seed % 2 == 1
        assert_trains_like_one_process(worker, model, plan, batches, (sgd, adamw)[seed % 2], 0.5, native)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("world_size", "cases"),
    [
        (2, ["gpt2", "mixtral", "granite"]),
        (3, ["llama", "qwen3_moe", "llama+lora"]),
        (5, ["nemotron-h", "mixtral", "gemma2"]),
    ],
)
def test_random_plans_under_each_schedule(on_ranks, world_size, cases, schedule):
    on_ranks(world_size, random_cases, schedule, cases)


def with_own_loss(worker, model, plan, rng, loss=dpo):
    batch, reference = random_batch(rng, 6, 9), one_process(model, worker.device)
    optimizer = sgd([param for param in reference.parameters() if param.requires_grad])
    with Trainer(model, plan, sgd, precision="fp32") as trainer:
        before = trainer.log_probs(batch)
        assert_close(before.cpu(), stock_log_probs(reference, batch)[0], "the log-probabilities")
        for _ in range(2):
            (found, auxiliary), result = (
                stock_log_probs(reference, batch),
                trainer.step(batch, loss=partial(loss, before)),
            )
            assert (result.loss, result.grad_norm) == descend(reference, optimizer, loss(before, found) + auxiliary)
        weights = trainer.full_state_dict()
    for name, weight in weights.items():
        assert_close(weight, reference.state_dict()[name], name)
    worker.report()


def other_ways(worker, schedule):
    dealing.LEAST_PART, rng, model = 4, random.Random(schedule), deep("llama", 0)
    plans = [scheduled_plan(rng, 4, describe(model), schedule) for _ in range(3)]
    with_own_loss(worker, model, plans[0], rng)
    documents = [random_documents(rng, [45, 3, 9, 12, 7, 5])]
    assert_trains_like_each_alone(worker, model, plans[1].model_copy(update={"batch_tokens": 100}), documents)
    offloaded = plans[2].model_copy(update={"offload": ["optimizer", "activations"]})
    assert_trains_like_one_process(worker, model, offloaded, [random_batch(rng, 5, 12) for _ in range(2)])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_own_loss_placed_documents_and_offloading(on_ranks, schedule):
    on_ranks(4, other_ways, schedule)


def looped(layers, **fields):
    return {"world_size": 2, "stages": [{"ranks": [n % 2], "layers": own} for n, own in enumerate(layers)], **fields}


def with_an_end_alone(worker):
    model = make_model("opt", ffn_dim=48, dropout=0.0, word_embed_proj_dim=36, head_dim=None, num_key_value_heads=None)
    for layers in ((2, 0), (0, 2)):
        stages = [{"ranks": ranks, "layers": own} for ranks, own in zip(([0, 1], [2, 3]), layers, strict=True)]
        plan = Plan(world_size=4, micro_batches=3, stages=stages)
        assert_trains_like_one_process(worker, model, plan, [random_batch(random.Random(0), 5, 9)])


def test_whole_layers_get_whole_sequences_in_a_stage_with_no_layer(on_ranks):
    on_ranks(4, with_an_end_alone)


def dropping(worker):
    model, masks = make_model("gpt2", num_hidden_layers=4, resid_pdrop=0.5), []
    with Trainer(model, Plan(**looped([1, 1, 1, 1])), sgd, precision="fp32") as trainer:
        for layer in trainer._engine.model.stock.transformer.h:
            layer.mlp.register_forward_hook(lambda _, __, output: masks.append(output == 0))
        trainer.step({"input_ids": torch.arange(8)[None]})
    assert len(masks) == 2 and masks[0].any() and not masks[0].equal(masks[1])


def test_a_ranks_virtual_stages_draw_other_dropout_masks(on_ranks):
    on_ranks(2, dropping)


def between_schedules(worker, folder):
    model, batches = deep("mistral", 0), [random_batch(random.Random(step), 5, 9) for step in range(3)]
    plans = looped([0, 2, 3, 0], schedule="zero-bubble"), looped([2, 3]), looped([1, 2, 2])
    with Trainer(model, Plan(world_size=2), adamw, precision="fp32") as trainer:
        expected = [trainer.step(batch).loss for batch in batches]
    for plan, batch, loss in zip(plans, batches, expected, strict=True):
        with Trainer(model, Plan(**plan, micro_batches=3), adamw, precision="fp32") as trainer:
            trainer.load_checkpoint(folder)
            assert trainer.step(batch).loss == pytest.approx(loss, rel=1e-5)
            trainer.save_checkpoint(folder)


def test_a_checkpoint_moves_between_schedules(on_ranks, tmp_path):
    on_ranks(2, between_schedules, tmp_path / "checkpoints")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (looped([1, 1, 1, 1], schedule="1f1b"), 'Use "interleaved"'),
        (looped([1, 1], schedule="interleaved"), "no stage repeats"),
        (looped([1, 0, 1]), "Only the first and the last may have none"),
        ({"world_size": 2, "schedule": "zero-bubble"}, "but no pipeline"),
        (
            {"world_size": 2, "stages": [{"ranks": [0, 1], "layers": 1}, {"ranks": [0], "layers": 1}]},
            "repeat all the ranks",
        ),
        (looped([1, 1], schedule="zb"), "zero-bubble"),
    ],
)
def test_a_schedule_that_cannot_run_is_refused(fields, cause):
    with pytest.raises(InputError, match=cause):
        parse_record(Plan, fields, "plan.json")
