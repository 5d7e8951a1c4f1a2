"""What runs beside what, and what a step does not do. These watch operations, and time nothing."""

import functools
import random
import time
import warnings

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama.modeling_llama import LlamaMLP

from autotune.tuner.breakdown import split_by_kind
from tests.tiny import SPECIAL, make_model, random_batch
from tests.todays import TODAY, make_todays
from tests.trainer.reference import assert_trains_like_one_process, record_launches
from trainer import Plan, Trainer
from trainer.blocks.projections import Handover, is_stock
from trainer.comm.clock import Stopwatch
from trainer.layout import order

BATCH = random_batch(random.Random(0), 4, 32)
aten = torch.ops.aten


class Log(TorchDispatchMode):
    def __init__(self, ops):
        super().__init__()
        self.ops, self.events = ops, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in self.ops:
            self.events.append(result[0] if isinstance(result, list) else args[0] if result is None else result)
        return result


def products_beside(worker, plan, method, family="mistral", more=()):
    """For each collective of one method: how many matrix products ran between its start and its wait."""
    log, counts = Log({aten.mm, aten.addmm, aten.addmm_, aten._grouped_mm, *more}), []
    with Trainer((make_todays if family in TODAY else make_model)(family), plan, precision="fp32") as trainer:
        start = getattr(trainer._engine.comm, method)

        def spied(*args, **options):
            finish, before = start(*args, **options), len(log.events)
            return lambda: (counts.append(len(log.events) - before), finish())[1]

        trainer.step(BATCH)
        setattr(trainer._engine.comm, method, spied)
        with log:
            trainer.step(BATCH)
    return counts


def overlaps(worker):
    layers = Plan(world_size=2, blocks={"layers.*": {"tp": 2}})
    assert products_beside(worker, layers, "start_gather") == [3, 2, 3, 2] + [2] * 4
    assert products_beside(worker, layers, "start_scatter") == [1] * 4 + [4, 6, 4, 6]
    # The embedding's weights have nothing to hide behind, and the embedding has no product.
    assert products_beside(worker, Plan(world_size=2, zero=1), "start_gather") == [0, 0, 4, 3, 4, 3]
    assert all(products_beside(worker, Plan(world_size=2, zero=3), "start_gather")[2:])
    order.BUCKET_ELEMENTS = 2000
    *hidden, _first_attention, _embedding, _commit = products_beside(worker, Plan(world_size=2), "all_reduce")
    assert len(hidden) == 4 and all(hidden)


def test_exchanges_gathers_and_sums_run_beside_compute(on_ranks):
    on_ranks(2, overlaps)


def blocks_that_overlap(worker):
    found = {}
    for family in SPECIAL:
        with Trainer(make_model(family), Plan(world_size=1)) as trainer:
            paths = (
                path for path, module in trainer._engine.model.base.named_modules() if isinstance(module, Handover)
            )
            found[family] = len({path.rpartition(".")[0] for path in paths})
    for case in TODAY:
        with Trainer(make_todays(case), Plan(world_size=1)) as trainer:
            base, blocks = trainer._engine.model.base, trainer._engine.layout.shape.layer_blocks
            modules = (
                base.layers[block.layer].get_submodule(block.table.module) for block in blocks if block.projected
            )
            assert is_stock(base) and all(any(isinstance(p, Handover) for p in own.children()) for own in modules), case
    return found


def test_every_built_in_block_but_the_experts_overlaps(on_ranks):
    assert on_ranks(1, blocks_that_overlap) == [dict.fromkeys(SPECIAL, 4) | {"mixtral": 2, "qwen3_moe": 3}]


def touched_elements(worker, fields):
    log = Log({aten.cat, aten.clone, aten.copy_, aten.add_, aten.zero_, aten._foreach_zero_})
    model = make_model("phi3", intermediate_size=4000, tie_word_embeddings=True)
    with Trainer(model, Plan(world_size=4, **fields), precision="fp32") as trainer, log:
        trainer.step({"input_ids": BATCH["input_ids"][:, :2]})
    return max(sum(t.numel() for t in event) if isinstance(event, list) else event.numel() for event in log.events)


def copies(worker):
    return [touched_elements(worker, {"default": {"tp": tp}}) for tp in (1, 2)]


def test_a_matrix_gradient_is_neither_cleared_nor_copied(on_ranks):
    assert max(map(max, on_ranks(4, copies))) < 4000 * 48 / 2


def host_waits(worker):
    plan = Plan(world_size=worker.world_size, micro_batches=2, default={"tp": worker.world_size, "recompute": True})
    with Trainer(make_model(), plan) as trainer:
        trainer.step(BATCH)
        if worker.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                trainer.step(BATCH)
            torch.cuda.set_sync_debug_mode("default")
            return sum("synchronizing" in str(warning.message) for warning in caught) - 1  # The commit's.
        # On the CPU: the operations that would wait on a GPU, from the first forward to the last backward.
        log, calls = Log({aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal}), []

        def watched(run, *args):
            with log:
                return calls.append(run) or run(*args)

        for phase in ("forward", "backward"):
            setattr(trainer._engine.model, phase, functools.partial(watched, getattr(trainer._engine.model, phase)))
        trainer.step(BATCH)
        assert len(calls) == 4
        return len(log.events)


@pytest.mark.parametrize("world_size", [1, 2])
def test_only_the_commit_waits_for_the_device(on_ranks, world_size):
    assert on_ranks(world_size, host_waits) == [0] * world_size


def delayed(worker):
    with Trainer(make_model(), Plan(world_size=2, blocks={"*.mlp": {"tp": 2}})) as trainer:
        trainer.step(BATCH)
        delay_s = 0.5 * (worker.rank == 1)
        trainer._engine.model.base.layers[0].mlp.act_fn.register_forward_hook(lambda *_: time.sleep(delay_s))
        update = trainer.optimizer.step
        trainer.optimizer.step = lambda: (update(), time.sleep(1))
        trainer._engine.comm.watch = watch = Stopwatch(worker.device)
        start = time.perf_counter()
        trainer.step(BATCH)
        watch.mark("work", "")
        return split_by_kind(watch.by_block_s(), trainer._engine.layout), time.perf_counter() - start


@pytest.mark.alone
def test_a_delay_shows_as_compute_on_its_rank_and_as_waiting_on_its_peer(on_ranks):
    for (split, step_s), cause in zip(on_ranks(2, delayed), ("tp_traffic", "compute"), strict=True):
        assert split["mlp"][cause] > 0.4 and sum(causes["optimizer"] for causes in split.values()) > 0.9
        assert sum(sum(causes.values()) for causes in split.values()) == pytest.approx(step_s, rel=0.05)


def hooked(worker):
    batches = [random_batch(random.Random(step), 4, 32) for step in range(2)]
    model = make_model()
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, args, output: 2 * output)
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, args: (3 * args[0],))
    assert_trains_like_one_process(worker, model, Plan(world_size=2, default={"tp": 2}), batches)

    def doubled(module, args, output):
        return (
            2 * output if type(module) is torch.nn.Linear and module.in_features == 36 and args[0].ndim == 3 else None
        )

    model, stock = make_model(tie_word_embeddings=True), LlamaMLP.forward
    head, plan = model.lm_head.out_features, Plan(world_size=2)
    with register_module_forward_hook(
        lambda m, *rest: None if getattr(m, "out_features", 0) == head else doubled(m, *rest)
    ):
        assert_trains_like_one_process(worker, model, plan, batches)
    LlamaMLP.forward = functools.wraps(stock)(lambda self, x: stock(self, 2 * x))
    assert_trains_like_one_process(worker, model, plan, batches)


def side_by_side(layer, hidden, **kwargs):
    normed = layer.input_layernorm(hidden)
    return hidden + layer.self_attn(normed, **kwargs)[0] + layer.mlp(layer.post_attention_layernorm(normed))


def subclassed(worker):
    for layer in (model := make_model()).model.layers:
        layer.__class__ = type("Own", (type(layer),), {"forward": side_by_side})
    assert_trains_like_one_process(worker, model, Plan(world_size=2, default={"tp": 2}), [BATCH])


def test_a_layers_subclass_may_use_its_first_norm_twice(on_ranks):
    on_ranks(2, subclassed)


def interrupted(worker):
    order.BUCKET_ELEMENTS = 2000
    for zero in (0, 1, 3):
        plan = Plan(world_size=2, zero=zero)
        with (
            Trainer(make_model(), plan, precision="fp32") as whole,
            Trainer(make_model(), plan, precision="fp32") as broken,
        ):
            layers = broken._engine.model.base.layers
            late = layers[1].mlp.act_fn.register_full_backward_hook(lambda *_: time.sleep(0.3 * worker.rank))
            with (
                late,
                layers[0].mlp.act_fn.register_full_backward_hook(lambda *_: 1 / 0),
                pytest.raises(ZeroDivisionError),
            ):
                broken.step(BATCH)
            assert broken.step(BATCH).grad_norm == pytest.approx(whole.step(BATCH).grad_norm, rel=1e-6)


def test_sums_that_an_error_left_in_flight_do_not_reach_the_next_step(on_ranks):
    on_ranks(2, interrupted)


def interrupted_while_held(worker):
    order.BUCKET_ELEMENTS = 2000
    plan = Plan(world_size=2, default={"tp": 2}, blocks={"*.attn": {"tp": 1}})
    with (
        Trainer(make_model(), plan, precision="fp32") as whole,
        Trainer(make_model(), plan, precision="fp32") as broken,
    ):
        comm, gather = broken._engine.comm, broken._engine.comm.start_gather
        comm.start_gather = lambda *args: 1 / 0 if comm.on_tokens else gather(*args)
        with pytest.raises(ZeroDivisionError):
            broken.step(BATCH)
        del comm.start_gather
        launches = [record_launches(trainer._engine.comm) for trainer in (broken, whole)]
        assert broken.evaluate(BATCH) == whole.evaluate(BATCH)
        assert broken.step(BATCH).grad_norm == pytest.approx(whole.step(BATCH).grad_norm, rel=1e-6)
        assert launches[0] == launches[1]


def test_a_sum_that_an_error_left_waiting_for_its_turn_is_never_launched(on_ranks):
    on_ranks(2, interrupted_while_held)


def test_hooks_and_patches_still_run(on_ranks):
    on_ranks(2, hooked)
