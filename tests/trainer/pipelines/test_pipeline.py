"""A pipeline trains the same model as one process."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.tiny import SPECIAL, make_model, random_batch, random_pipeline
from tests.trainer.reference import adamw, assert_close, assert_trains_like_one_process, sgd
from trainer import InputError, Plan, Trainer
from trainer.layout import order
from trainer.layout.actions import RunPass, StateAction, block_tally, step_actions
from trainer.layout.resolving import as_plan, resolve
from trainer.models.describe import describe
from trainer.resilience.fallback import shrunk

SHAPE = describe(make_model(num_hidden_layers=4, tie_word_embeddings=True))
TWO = [{"ranks": [0, 1], "layers": 3}, {"ranks": [2], "layers": 1}]


def flattened(actions):
    for action in actions:
        if isinstance(action, RunPass):
            for name, (before, after) in action.blocks.items():
                yield from (*before, StateAction(action.compute.work, name), *after)
        elif isinstance(action, StateAction):
            yield action


def test_the_actions_of_a_step_gather_one_block_ahead():
    """The runtime and the order of collectives both follow the list, so comparing those two cannot test it."""
    shape = describe(make_model(num_hidden_layers=1, tie_word_embeddings=True))
    layout = resolve(Plan(world_size=2, zero=3, blocks={"*.attn": {"zero": 1}}), shape)
    listed = (f"{verb} {block.rpartition('.')[2]}".strip() for verb, block, _ in flattened(step_actions(layout, 0, 1)))
    assert ", ".join(listed) == (
        "drain, gather embed, fetch embed, gather attn, forward embed, free embed, "
        "fetch attn, gather mlp, forward attn, fetch mlp, gather embed, forward mlp, free mlp, "
        "fetch embed, gather mlp, forward head, free embed, backward head, reduce head, "
        "fetch mlp, backward mlp, free mlp, reduce mlp, scatter mlp, "
        "backward attn, reduce attn, scatter attn, backward embed, reduce embed, scatter embed"
    )


@pytest.mark.parametrize("zero", [0, 1, 3])
@pytest.mark.parametrize("parts", [1, 2, 5])
def test_the_cost_models_tally_counts_the_actions_of_a_step(zero, parts):
    shape = replace(describe(make_model("mixtral")), balanced_experts=4)
    actions = list(flattened(step_actions(resolve(Plan(world_size=2, zero=zero), shape), 0, parts)))
    for block in shape.blocks:
        counts, tally = (
            Counter(a.verb for a in actions if a.block == block.name),
            block_tally(block.kind, zero, True, parts),
        )
        assert (tally["forward", "run"], tally["backward", "scatter"]) == (counts["forward"], counts["scatter"])
        assert tally["forward", "fetch"] + tally["backward", "fetch"] == counts["gather"]


def random_cases(worker, families):
    order.BUCKET_ELEMENTS = 2000
    for case, family in enumerate(families):
        rng = random.Random(f"{family} {worker.world_size}")
        plan = random_pipeline(rng, worker.world_size, min(2 + case % 2, worker.world_size), layers=4)
        print(f"{family}: {plan.model_dump_json(exclude_none=True)}", flush=True)
        model = make_model(family, case, tie_word_embeddings=case % 3 > 0, num_hidden_layers=4)
        batches = [random_batch(rng, rng.randint(3, 7), rng.randint(5, 13), padded) for padded in (False, True)]
        native = worker.device.type == "cuda" or case % 2 == 1
        assert_trains_like_one_process(worker, model, plan, batches, (sgd, adamw)[case % 2], 0.5, native)


@pytest.mark.parametrize(
    ("world_size", "families"),
    [(2, ["gpt2", "mixtral", "llama"]), (4, list(SPECIAL)), (6, ["olmo2", "qwen3_moe", "granite", "gpt2"])],
)
def test_random_pipelines(on_ranks, world_size, families):
    on_ranks(world_size, random_cases, families)


def moves(worker, folder):
    model = make_model("mistral", tie_word_embeddings=True, num_hidden_layers=4)
    batches = [random_batch(random.Random(step), 5, 9) for step in range(3)]
    staged, flat = Plan(world_size=3, stages=TWO, micro_batches=3, zero=1), Plan(world_size=3, default={"tp": 3})
    with Trainer(model, flat, adamw, precision="fp32") as trainer:
        expected = [(trainer.evaluate(batch), trainer.step(batch).loss) for batch in batches]
        weights = trainer.full_state_dict()
    for plan, batch, losses in zip((staged, flat, staged), batches, expected, strict=True):
        with Trainer(model, plan, adamw, precision="fp32") as trainer:
            trainer.load_checkpoint(folder)
            assert (trainer.evaluate(batch), trainer.step(batch).loss) == pytest.approx(losses, rel=1e-5)
            trainer.save_checkpoint(folder)
            moved = trainer.full_state_dict()
    for name, weight in weights.items():
        assert_close(moved[name], weight, name)


def test_a_checkpoint_moves_between_a_pipeline_and_a_flat_plan(on_ranks, tmp_path):
    on_ranks(3, moves, tmp_path / "checkpoints")


@given(st.integers(3, 7), st.integers(2, 3), st.integers(0, 10**6))
def test_a_pipeline_shrinks_to_any_size(world_size, stages, seed):
    rng = random.Random(seed)
    layout, left = resolve(random_pipeline(rng, world_size, stages, 4), SHAPE), rng.randrange(1, world_size)
    for after in shrunk(layout, sorted(rng.sample(range(world_size), left)), 6):
        assert resolve(as_plan(after), SHAPE) == after
        assert (after.world_size, len(after.stages)) == (left, stages if left >= stages else 1)


def test_one_entry_can_list_the_groups_of_every_stage():
    layout = resolve(Plan(world_size=3, stages=TWO, default={"groups": [[0, 1], [2]]}), SHAPE)
    assert (layout.groups["layers.2.mlp"], layout.groups["head"]) == ((range(2),), (range(2, 3),))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"default": {"tp": 2}}, "layers.3.attn has tp 2, which does not divide the 1 rank of its stage"),
        ({"blocks": {"embed": {"groups": [[0], [1, 2]]}}}, "embed has the groups .* the ranks 0 to 1"),
        ({"blocks": {"head": {"groups": [[0]]}}}, "head has the groups .* the ranks 2 to 2"),
        ({"stages": [{"ranks": [0, 1, 2], "layers": 3}]}, "3 layers in all, but the model has 4"),
    ],
)
def test_a_plan_that_does_not_suit_its_stages_is_refused(fields, cause):
    with pytest.raises(InputError, match=cause):
        resolve(Plan(**{"world_size": 3, "stages": TWO, **fields}), SHAPE)
