"""Compares a trainer, step by step, with the stock model in one process."""

import copy
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from packaging.version import Version

from trainer import Trainer
from trainer.batch import read_batch
from trainer.engine.micro_batches import ByRows
from trainer.layout.order import Collective, step_order
from trainer.models.kernels import drop_hub_kernels
from trainer.verify.compare import stock_loss

TOLERANCE = 1e-4
OLD_TRANSFORMERS = Version(transformers.__version__) < Version("5.27")  # Only `make gpu` meets one, on a GPU's image.


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(params):
    # With the default eps, Adam turns the rounding noise of a gradient that should be zero into a full-size step.
    return torch.optim.AdamW(params, lr=1e-2, eps=1e-4, weight_decay=0.1, fused=True)


def assert_close(actual, expected, what, floor=0.0):
    if torch.equal(actual, expected.cpu()):  # A encoder's bounds are infinite.
        return
    error, size = (actual - expected.cpu()).norm().item(), max(expected.norm().item(), floor)
    assert error <= TOLERANCE * size, f"{what}: error {error:.3g} against a norm of {size:.3g}"


def stock_copy(model, device):
    """Returns a copy that stays on transformers' own code. On a GPU, train() would otherwise fetch hub kernels."""
    drop_hub_kernels(copied := copy.deepcopy(model))
    return copied.to(device)


def record_launches(comm):
    """Makes `comm` note each collective that it launches."""
    launches = []

    def spy(method, op):
        launch = getattr(comm, method)

        def spied(tensor, ranks, *counts, **options):
            elements = sum(counts[0]) * math.prod(tensor.shape[1:]) if counts else tensor.numel()
            launches.append(Collective(op, tuple(ranks), elements))
            return launch(tensor, ranks, *counts, **options)

        setattr(comm, method, spied)

    spy("start_gather", "all_gather")
    spy("start_scatter", "reduce_scatter")
    spy("scatter_gradients", "reduce_scatter")
    spy("all_reduce", "all_reduce")
    swap, deal, among = comm.start_swap, comm.start_all_to_all, comm.start_among

    def with_peers(rows, ranks, sends, receives):
        launches.extend(
            Collective("send_recv", tuple(sorted((comm.rank, peer))), 1) for peer in sorted({*sends, *receives})
        )
        return among(rows, ranks, sends, receives)

    comm.start_among = with_peers
    comm.start_all_to_all = lambda rows, ranks, *sizes: (
        launches.append(Collective("all_to_all", tuple(ranks), 0)),
        deal(rows, ranks, *sizes),
    )[1]
    comm.start_swap = lambda ranks, *both: (launches.append(Collective("send_recv", ranks, 0)), swap(ranks, *both))[1]
    return launches


def assert_one_order(launches):
    """NCCL needs one order of all collectives that every rank's launches keep. This acts them out, each blocking."""
    dist.all_gather_object(stacks := [None] * dist.get_world_size(), launches[::-1])
    while any(stacks):
        due = (stack[-1] for stack in stacks if stack)
        ready = next((each for each in due if all(stacks[rank][-1:] == [each] for rank in each.ranks)), None)
        assert ready, f"The ranks wait for each other: {[stack[-1:] for stack in stacks]}"
        for rank in ready.ranks:
            stacks[rank].pop()


class StockStep(NamedTuple):
    """The stock model after a step. It holds arrays, which are quicker to send than tensors."""

    loss: float
    grad_norm: float
    weights: dict
    grads: dict


def snapshot(reference, loss=math.nan, grad_norm=math.nan):
    def array(tensor):
        return tensor.detach().cpu().numpy().copy()

    params = dict(reference.named_parameters())
    grads = {name: array(param.grad) for name, param in params.items() if param.grad is not None}
    return StockStep(loss, grad_norm, {name: array(param) for name, param in params.items()}, grads)


def stock_step(reference, optimizer, loss, max_grad_norm=1.0):
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), max_grad_norm or float("inf"))
    optimizer.step()
    return snapshot(reference, loss.item(), norm.item())


def from_first_rank(worker, compute):
    """Returns compute() on every rank. CPU ranks share their cores, so there the first computes it for all."""
    if worker.device.type != "cpu" or dist.get_world_size() == 1:
        return compute()
    dist.broadcast_object_list(result := [None if worker.rank else compute()])
    return result[0]


def assert_trains_like_one_process(worker, model, plan, batches, optimizer=sgd, max_grad_norm=1.0, native=None):
    """Checks the loss, the norm, every gradient, every weight, every copy of one, and the order of the collectives."""
    if OLD_TRANSFORMERS and model.config.model_type == "gpt_oss":
        # That stock model lets packed documents see each other, so it is no reference.
        batches = [batch for batch in batches if "position_ids" not in batch]
    # The copy comes first, so that it is of the model as the trainer got it.
    reference = None if worker.rank and worker.device.type == "cpu" else stock_copy(model, worker.device).train()

    def train_reference(table):
        reference.config._experts_implementation = "eager"  # The default refuses widths such as 53.
        stock_optimizer = optimizer([param for param in reference.parameters() if param.requires_grad])
        losses = (stock_loss(reference, batch, table, worker.device) for batch in batches)
        return [stock_step(reference, stock_optimizer, loss, max_grad_norm) for loss in losses]

    with Trainer(model, plan, optimizer, max_grad_norm, precision="fp32") as trainer:
        engine = trainer._engine
        if native is not None:
            engine.comm.native = native
        launches = record_launches(engine.comm)
        steps = from_first_rank(worker, lambda: train_reference(engine.layout.shape.table))
        for batch, expected in zip(batches, steps, strict=True):
            launches.clear()
            result = trainer.step(batch)
            assert result.loss == pytest.approx(expected.loss, rel=TOLERANCE)
            assert result.grad_norm == pytest.approx(expected.grad_norm, rel=TOLERANCE)
            if isinstance(engine.divide(read_batch(batch, engine.layout.shape)), ByRows):
                order = step_order(engine.layout, *batch["input_ids"].shape)
                order = (
                    replace(each, elements=0) if each.op in ("send_recv", "all_to_all") else each for each in order
                )
                assert launches == [collective for collective in order if worker.rank in collective.ranks]
            else:
                assert_one_order(launches)
            assert_shards_match(engine, expected, worker.rank)
        assert_same_state(trainer.full_state_dict(), {} if worker.rank else reference.state_dict())
    worker.report()


def assert_same_state(actual, expected):
    assert list(actual) == list(expected)
    for name, weight in actual.items():
        assert_close(weight, expected[name], name)


def assert_shards_match(trainer, reference, rank):
    """`reference` is the stock model, or a StockStep of it."""
    engine = trainer._engine if isinstance(trainer, Trainer) else trainer
    expected = reference if isinstance(reference, StockStep) else snapshot(reference)
    # A gradient that is zero but for rounding, such as a key bias's, is judged against the others' size.
    floor = 1e-3 * math.hypot(*map(np.linalg.norm, expected.grads.values()))
    encoders = {encoder.name for encoder in engine.layout.shape.encoders}
    for name, whole in expected.weights.items():
        if name in encoders:
            assert name not in expected.grads
            continue
        shard, dim = engine.state.masters[name], engine.layout.params[name][1].dim
        owned = np.array([index for span in engine.layout.owners(name)[rank] for index in span], dtype=int)
        assert_close(shard.detach().cpu(), torch.from_numpy(whole.take(owned, dim)), name)
        if name in expected.grads:
            grad = torch.from_numpy(expected.grads[name].take(owned, dim))
            assert_close(shard.grad.cpu(), grad, f"gradient of {name}", floor)
