"""Each example trains as it does alone in the stock model, whatever its padding and its neighbours."""

import random
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy, pad

from tests.tiny import SPECIAL, make_model, random_pipeline
from tests.todays import CASES, MROPE, make_todays, plan_for, with_splits
from tests.trainer.api.test_own_loop import one_process
from tests.trainer.reference import TOLERANCE, adamw, assert_shards_match, from_first_rank, sgd, stock_step
from trainer import Plan, Trainer
from trainer.batch import read_batch
from trainer.families import FAMILIES
from trainer.models.describe import describe
from trainer.models.parts import text_config
from trainer.tables import Traits

LIMIT = 12  # The ropes below change their frequencies past this length.
LENGTHS = [[5, 14], [LIMIT, 3, 4], [LIMIT + 1], [17, 2], [7]]  # By packed row.
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": LIMIT, "factor": 4.0}


def longrope(pairs):
    return LONGROPE | {"short_factor": [1.0] * pairs, "long_factor": [3.0] * pairs}


def dynamic(**more):
    return {"rope_parameters": DYNAMIC | more, "max_position_embeddings": LIMIT}


# They return a pair of tables, a complex one, one for each type of layer, and one for several axes.
ROPES = {
    "longrope": lambda: make_model("phi3"),
    "dynamic": lambda: make_model("mistral", **dynamic()),
    "complex": lambda: make_todays("deepseek-v2", rope_parameters=longrope(2)),
    "by layer type": lambda: make_model(
        "gemma3_text",
        rope_parameters={"full_attention": DYNAMIC, "sliding_attention": longrope(4)},
        max_position_embeddings=LIMIT,
    ),
    "multimodal": lambda: make_todays("qwen3_vl", **dynamic(mrope_section=MROPE["rope_parameters"]["mrope_section"])),
}


def draw_rows():
    draws = torch.Generator().manual_seed(0)
    return [[torch.randint(3, 70, (length,), generator=draws) for length in row] for row in LENGTHS]


def stacked(rows, width, left=False):
    def filled(parts):
        row = torch.cat(parts)
        return pad(row, (width - len(row), 0) if left else (0, width - len(row)))

    makers = {"input_ids": torch.clone, "attention_mask": torch.ones_like}
    makers["position_ids"] = lambda ids: torch.arange(len(ids))
    return {key: torch.stack([filled(list(map(make, row))) for row in rows]) for key, make in makers.items()}


def as_a_run_reads(batch, shape):
    """A run gives no attention mask, and marks its padding."""
    padding = batch.pop("attention_mask") == 0
    labels = batch["input_ids"].masked_fill(padding | (batch.get("position_ids", 1) == 0), -100)
    return replace(read_batch(batch | {"labels": labels}, shape), padding=padding)


def arrangements(rows, model, shape):
    def apart(width, left=False):
        batch = stacked([[ids] for row in rows for ids in row], width, left)
        return {key: batch[key] for key in ("input_ids", "attention_mask")}

    yield "padded on the right", apart(20)
    if model.config.model_type in ("phi3", "mistral"):  # In others, a position may count for more than a rotation.
        left = apart(23, left=True)
        predicted = pad(left["attention_mask"][:, :-1], (1, 0)) == 1
        yield "padded on the left", left | {"labels": left["input_ids"].masked_fill(~predicted, -100)}
    yield "a run's padded rows", as_a_run_reads(apart(32), shape)
    if shape.packs:
        yield "a run's packed rows", as_a_run_reads(stacked(rows, 26), shape)


def each_alone(reference, examples):
    total, remembers = 0, "dynamic" in str(getattr(text_config(reference.config), "rope_parameters", None))
    for ids in (ids.to(reference.device) for ids in examples):
        if remembers:
            with torch.no_grad():
                reference(ids[None, :2], use_cache=False)  # Dynamic NTK then forgets the example before.
        total += cross_entropy(reference(ids[None], use_cache=False).logits[0, :-1], ids[1:], reduction="sum")
    return total / sum(len(ids) - 1 for ids in examples)


def assert_trains_each_alone(worker, model, *plans, optimizer=sgd):
    rows = draw_rows()
    batches = dict(arrangements(rows, model, describe(model)))

    def train_reference():
        reference, examples = one_process(model, worker.device), [ids for row in rows for ids in row]
        stock_optimizer = optimizer(list(reference.parameters()))
        return [stock_step(reference, stock_optimizer, each_alone(reference, examples), None) for _ in batches]

    steps = from_first_rank(worker, train_reference)
    for plan in plans:
        with Trainer(model, plan, optimizer, None, precision="fp32") as trainer:
            for (kind, batch), expected in zip(batches.items(), steps, strict=True):
                print(f"{model.config.model_type}, {kind}: {plan.model_dump_json(exclude_none=True)}", flush=True)
                assert trainer.evaluate(batch) == pytest.approx(expected.loss, rel=TOLERANCE)
                assert trainer.step(batch).loss == pytest.approx(expected.loss, rel=TOLERANCE)
                assert_shards_match(trainer, expected, worker.rank)
        worker.report()


def one_rank(worker, rope):
    assert_trains_each_alone(worker, ROPES[rope](), Plan(world_size=1))


@pytest.mark.parametrize("rope", ROPES)
def test_a_rope_takes_its_frequencies_from_each_examples_own_length(on_ranks, rope):
    on_ranks(1, one_rank, rope)


def under_plans(worker):
    for rope, optimizer in (("longrope", adamw), ("dynamic", sgd)):
        rng, shape = random.Random(rope), describe(model := ROPES[rope]())
        by_sequence = Plan(world_size=3, micro_batches=2, blocks={"*.attn": {"cp": 3, "recompute": True}})
        plans = by_sequence, random_pipeline(rng, 3, 2, 2), with_splits(rng, plan_for(rng, 3, shape), shape)
        assert_trains_each_alone(worker, model, *plans, optimizer=optimizer)


def test_under_cp_pipelines_and_random_plans(on_ranks):
    on_ranks(3, under_plans)


def whole_layers(worker):
    FAMILIES["mistral"] = replace(FAMILIES["mistral"], attn=None, mlp=None, found=Traits(whole=True))
    plan = Plan(world_size=2, micro_batches=2, blocks={"*.attn": {"recompute": True}})
    assert_trains_each_alone(worker, ROPES["dynamic"](), plan)


def test_in_a_model_whose_layers_stay_whole(on_ranks):
    on_ranks(2, whole_layers)


def every_family(worker, cases):
    for case in cases:
        model = make_model(case) if case in SPECIAL else make_todays(case)
        text_config(model.config).output_router_logits = False  # That loss is by its nature one of the whole batch.
        assert_trains_each_alone(worker, model, Plan(world_size=1))


@pytest.mark.parametrize("cases", [SPECIAL, CASES], ids=["plain", "today's"])
def test_in_every_built_in_family(on_ranks, cases):
    on_ranks(1, every_family, list(cases))
