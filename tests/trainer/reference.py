"""Compares a trainer, step by step, with the stock model in one process."""

import copy
import math
from dataclasses import replace

import pytest
import torch
import transformers
from packaging.version import Version

from trainer import Trainer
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
    swap, deal = comm.swap, comm.start_all_to_all
    comm.start_all_to_all = lambda rows, ranks, *sizes: (
        launches.append(Collective("all_to_all", tuple(ranks), 0)),
        deal(rows, ranks, *sizes),
    )[1]
    comm.swap = lambda ranks, *messages: (launches.append(Collective("send_recv", ranks, 0)), swap(ranks, *messages))
    return launches


def assert_trains_like_one_process(worker, model, plan, batches, optimizer=sgd, max_grad_norm=1.0, native=None):
    """Checks the loss, the norm, every gradient, every weight, every copy of one, and the order of the collectives."""
    reference = stock_copy(model, worker.device).train()
    reference.config._experts_implementation = "eager"  # The default refuses widths such as 53.
    reference_optimizer = optimizer([param for param in reference.parameters() if param.requires_grad])
    with Trainer(model, plan, optimizer, max_grad_norm, precision="fp32") as trainer:
        engine = trainer._engine
        if native is not None:
            engine.comm.native = native
        launches = record_launches(engine.comm)
        for batch in batches:
            if OLD_TRANSFORMERS and model.config.model_type == "gpt_oss" and "position_ids" in batch:
                continue  # That stock model lets packed documents see each other, so it is no reference.
            reference_optimizer.zero_grad()
            (loss := stock_loss(reference, batch, engine.layout.shape.table, worker.device)).backward()
            norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), max_grad_norm or float("inf"))
            reference_optimizer.step()

            launches.clear()
            result = trainer.step(batch)
            assert result.loss == pytest.approx(loss.item(), rel=TOLERANCE)
            assert result.grad_norm == pytest.approx(norm.item(), rel=TOLERANCE)
            order = step_order(engine.layout, *batch["input_ids"].shape)
            order = (replace(each, elements=0) if each.op in ("send_recv", "all_to_all") else each for each in order)
            assert launches == [collective for collective in order if worker.rank in collective.ranks]
            assert_shards_match(engine, reference, worker.rank)

        weights = trainer.full_state_dict()
        assert list(weights) == (list(reference.state_dict()) if worker.rank == 0 else [])
        for name, weight in weights.items():
            assert_close(weight, reference.state_dict()[name], name)
    worker.report()


def assert_shards_match(trainer, reference, rank):
    engine = trainer._engine if isinstance(trainer, Trainer) else trainer
    grads = [param.grad for param in reference.parameters() if param.grad is not None]
    # A gradient that is zero but for rounding, such as a key bias's, is judged against the others' size.
    floor = 1e-3 * torch.nn.utils.get_total_norm(grads).item()
    for name, whole in reference.named_parameters():
        if name in {encoder.name for encoder in engine.layout.shape.encoders}:
            assert whole.grad is None
            continue
        shard, dim = engine.state.masters[name], engine.layout.params[name][1].dim
        owned = [index for span in engine.layout.owners(name)[rank] for index in span]
        indices = torch.tensor(owned, dtype=torch.long, device=whole.device)
        assert_close(shard.detach().cpu(), whole.detach().index_select(dim, indices), name)
        if whole.grad is not None:
            assert_close(shard.grad.cpu(), whole.grad.index_select(dim, indices), f"gradient of {name}", floor)
