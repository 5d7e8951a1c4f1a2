"""Second copies, uneven widths, and the checks that compare copies."""

import random
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from tests.tiny import make_model, random_batch, random_pipeline, random_plan
from tests.trainer.reference import adamw, assert_trains_like_one_process, sgd
from trainer import Plan, Trainer
from trainer.batch import read_batch
from trainer.engine.engine import Engine
from trainer.engine.start import ModelObject
from trainer.layout.placement import partners
from trainer.layout.ranges import pieces
from trainer.layout.resolving import as_plan, resolve
from trainer.layout.splits.base import shard_width
from trainer.models.describe import describe
from trainer.run.config.settings import Settings
from trainer.run.worker import integrity
from trainer.run.worker.adamw import equal_tails, make_optimizer, sample_update
from trainer.run.worker.elastic import state_parts
from trainer.run.worker.integrity import compare_copies, find_suspects, turned_rows

SHAPES = [describe(make_model(family, tie_word_embeddings=family == "llama")) for family in ("llama", "mixtral")]
SEEDS = st.integers(0, 10**6)


def any_plan(rng, world_size, tied):
    staged = world_size > 1 and rng.random() < 0.3
    plan = random_pipeline(rng, world_size, 2, 2) if staged else random_plan(rng, world_size, tied=tied)
    return plan.model_copy(update={"widths": [rng.choice([0.01, 1, 1, 2, 3.5]) for _ in range(world_size)]})


@given(st.lists(st.integers(0, 4), min_size=2, max_size=20).filter(lambda hosts: len(set(hosts)) > 1))
def test_a_partner_is_on_another_host_and_the_burden_is_even(hosts):
    found, largest = partners(tuple(hosts)), max(Counter(hosts).values())
    assert all(hosts[partner] != host for partner, host in zip(found, hosts, strict=True))
    assert max(Counter(found).values()) == -(-largest // (len(hosts) - largest))


@given(st.integers(2, 5), SEEDS)
def test_with_two_copies_any_host_may_be_lost(world_size, seed):
    rng = random.Random(seed)
    shape, hosts = rng.choice(SHAPES), [rng.randrange(seed % 3 + 1) for _ in range(world_size)]
    plain = any_plan(rng, world_size, shape.tied)
    layout = resolve(plain.placed(hosts, copies=2), shape)
    places = hosts if len(set(hosts)) > 1 else range(world_size)
    assert all(layout.fewest_replicas([r for r in range(world_size) if places[r] != lost]) for lost in set(places))
    assert resolve(as_plan(layout), shape) == layout and as_plan(layout).hosts == tuple(hosts)
    more_bytes = 0
    for name, (_, param) in layout.params.items():
        held, placement = layout.holdings(name), layout.placement(name)
        assert held == [layout.held(name, rank) for rank in range(world_size)]
        assert layout.zero_of(name) or placement.owners == held
        exposed = [span for span, holders in pieces(placement.owners) if len({places[r] for r in holders}) == 1]
        assert sorted(i for spans in placement.replicas for span in spans for i in span) == [
            i for s in exposed for i in s
        ]
        more_bytes += 12 * param.elements(*exposed)
    assert sum(layout.state_bytes()) == sum(resolve(plain, shape).state_bytes()) + more_bytes


@given(st.integers(0, 5000), st.lists(st.sampled_from([1e-6, 0.3, 0.5, 1, 1, 7, 1e9]), min_size=2, max_size=9))
def test_uneven_widths_cover_the_units_and_end_as_soon_as_any_cut_could(more, speeds):
    units = len(speeds) + more
    for aligned in (True, False):
        cut = shard_width(units, tuple(speeds), aligned)
        assert [unit for part in cut for unit in part] == list(range(units)) and all(cut)
    time = max(len(part) / speed for part, speed in zip(cut, speeds, strict=True))
    sooner = [int(time * speed * (1 - 1e-9)) for speed in speeds]
    assert not all(sooner) or sum(sooner) < units


def uneven_widths(worker, families):
    for case, family in enumerate(families):
        rng = random.Random(f"{family} {worker.world_size}")
        model, size = make_model(family, case), worker.world_size
        plans = [any_plan(rng, size, model.config.tie_word_embeddings)]
        splits = [
            {"tp": size},
            *([{"ep": size, "exchange": way} for way in ("gather", "all_to_all")] * ("mix" in family)),
        ]
        splits += [{"cp": size}] * (family == "llama")
        plans += [Plan(world_size=size, default=split, widths=[3, 0.1, 1][:size]) for split in splits]
        for plan in plans:
            print(family, plan.model_dump_json(exclude_none=True), flush=True)
            batches = [random_batch(rng, 5, 9, padded) for padded in (False, True)]
            assert_trains_like_one_process(worker, model, plan, batches, rng.choice([sgd, adamw]))


@pytest.mark.parametrize(
    ("world_size", "families"), [(2, ("llama", "olmo2", "gpt2", "qwen3_moe")), (3, ("qwen3", "phi3", "mixtral"))]
)
def test_uneven_widths_train_the_same_model(on_ranks, world_size, families):
    on_ranks(world_size, uneven_widths, families)


def test_an_update_does_not_depend_on_an_elements_place():
    generator = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(30, 203, generator=generator)
    spans = [slice(0, 192), slice(3, 34), slice(5, 20), slice(100, 191)]
    tensors = [torch.nn.Parameter(start[span].clone()[None]) for span in spans]
    optimizer = make_optimizer(tensors, Settings(weight_decay=0.1))
    for grad in grads:
        for tensor, span in zip(tensors, spans, strict=True):
            tensor.grad = grad[span].clone()[None]
        with equal_tails(optimizer):
            optimizer.step()
    whole, *parts = (
        [tensor, optimizer.state[tensor]["exp_avg"], optimizer.state[tensor]["exp_avg_sq"]] for tensor in tensors
    )
    for part, span in zip(parts, spans[1:], strict=True):
        assert torch.equal(torch.cat(part), torch.cat(whole)[:, span])


def stepped(worker, model, plan, rng, precision="fp32"):
    optimizer = partial(make_optimizer, settings=Settings(weight_decay=0.1))
    engine = Engine(ModelObject(model), plan, optimizer, 0.1, precision=precision, transport=worker.transport)
    engine.fill_replica()
    for _ in range(3):
        result = engine.forward_backward(read_batch(random_batch(rng, 5, 9), engine.layout.shape)).result
        with equal_tails(engine.optimizer):
            engine.apply(result)
    return engine


def flipped_bits(worker):
    """Every copy is equal in every bit, and any one bit that is not is found."""
    ranks = range(worker.world_size)
    for case in range(6):
        rng, model = (
            random.Random(case),
            make_model(("llama", "mixtral", "qwen2")[case % 3], hidden_size=9 * (3 + case)),
        )
        model.get_input_embeddings().requires_grad_(case != 2)
        plan = any_plan(rng, len(ranks), model.config.tie_word_embeddings).placed([0, 0, case % 2], copies=2)
        with stepped(worker, model, plan, rng, "bf16" if case == 4 else "fp32") as engine:
            compare = partial(
                compare_copies, state_parts(engine), engine.layout, ranks, worker.transport, worker.device
            )
            assert compare() is None
            for _ in range(12):
                guilty, bit, chosen = rng.choice(ranks), rng.randrange(32), [None]
                own = random.Random(rng.random())
                tensors = [(k.param.name, t) for k, _ in state_parts(engine) for t in k.slots.values() if t.numel()]
                name, tensor = own.choice(tensors)
                place, mask = own.randrange(tensor.numel()), (1 << bit) - (2**32 if bit == 31 else 0)
                dist.broadcast_object_list(chosen := [name], guilty)
                tensor.view(-1).view(torch.int32)[place] ^= mask * (worker.rank == guilty)
                finding = compare()
                assert chosen[0] in finding.what and guilty in finding.suspects and len(finding.suspects) <= 2
                tensor.view(-1).view(torch.int32)[place] ^= mask * (worker.rank == guilty)
        worker.report()
    with stepped(worker, make_model(), Plan(world_size=3), rng) as engine:
        compare = partial(compare_copies, state_parts(engine), engine.layout, ranks, worker.transport, worker.device)
        integrity.sample_update = lambda device: sample_update(device) + (worker.rank == 2)
        assert compare().suspects == (2,)
        integrity._kind = lambda _: str(worker.rank == 2)
        assert compare() == integrity.UNALIKE


def test_copies_are_equal_and_any_flipped_bit_is_found(on_ranks):
    on_ranks(3, flipped_bits)


def test_a_majority_names_the_rank_and_so_do_two_pairs():
    a, b = ("a", range(1)), ("b", range(1))
    assert find_suspects([{a: 1}, {a: 2}, {a: 1}]) == (1,)
    assert find_suspects([{a: 1}, {a: 2}, {b: 1}]) == (0, 1)
    assert find_suspects([{a: 1}, {a: 2, b: 2}, {b: 1}]) == (1,)
    assert find_suspects([{a: 1}, {a: 1}, {a: 2}, {a: 2}]) == (0, 1, 2, 3)


def test_an_audit_gives_each_row_to_another_replica():
    layout = resolve(Plan(world_size=4, default={"tp": 2}, micro_batches=2), SHAPES[0])
    assert turned_rows(layout, 8) == (2, 3, 0, 1, 6, 7, 4, 5)


def learned_by_heart(worker):
    """Returns whether any step would have failed on the tolerance alone."""
    plan, failed = Plan(world_size=3, default={"groups": [[0, 1], [2]]}), False
    with Engine(
        ModelObject(make_model()), plan, partial(torch.optim.Adam, lr=0.01, betas=(0.5, 0.5)), precision="fp32"
    ) as engine:
        batch = read_batch({"input_ids": torch.arange(4, 28).view(6, 4)}, engine.layout.shape)
        for _ in range(45):
            engine.forward_backward(batch.rows(turned_rows(engine.layout, 6)))
            before, result = integrity.sketch_gradient(engine), engine.forward_backward(batch).result
            assert integrity.compare_gradients(engine, before, result.loss) is None
            failed |= bool(integrity.compare_gradients(engine, before, 1.0))
            engine.apply(result)
    return failed


def test_a_model_that_has_learned_its_data_by_heart_passes_its_audits(on_ranks):
    assert all(on_ranks(3, learned_by_heart))


def own_script(worker):
    with pytest.warns(UserWarning, match="keeps no replica"):
        trainer = Trainer(make_model(), Plan(world_size=2, default={"tp": 2}, copies=2))
    assert sum(len(group["params"]) for group in trainer.optimizer.param_groups) == len(trainer._engine.trained)


def test_a_script_is_told_that_it_has_no_second_copy(on_ranks):
    on_ranks(2, own_script)
