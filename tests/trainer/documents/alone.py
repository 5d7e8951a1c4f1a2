"""Batches of uneven documents, and the stock model's step on each of them alone."""

import pytest
import torch

from tests.tiny import SIZES
from tests.trainer.reference import (
    TOLERANCE,
    assert_one_order,
    assert_shards_match,
    from_first_rank,
    record_launches,
    sgd,
    stock_copy,
    stock_step,
)
from trainer import Trainer
from trainer.batch import read_batch
from trainer.blocks.attention.rotary import rotating_each_example


def random_documents(rng, lengths):
    """Each has its ids and its labels, of which about a fifth are ignored."""
    generator, documents = torch.Generator().manual_seed(rng.randrange(2**31)), []
    for length in lengths:
        ids = torch.randint(SIZES["vocab_size"], (length,), generator=generator)
        ignored = (torch.rand(length, generator=generator) < 0.2).index_fill(0, torch.tensor(0), True)
        documents.append((ids, ids.masked_fill(ignored, -100)))
    return documents


def packed(documents, rows=1):
    """The documents must fill the rows."""
    ids, labels = map(torch.cat, zip(*documents, strict=True))
    positions = torch.cat([torch.arange(len(own)) for own, _ in documents])
    return {"input_ids": ids.view(rows, -1), "labels": labels.view(rows, -1), "position_ids": positions.view(rows, -1)}


def padded(documents, side="right"):
    def rows(tensors, value=0):
        return torch.nn.utils.rnn.pad_sequence(list(tensors), True, value, side)

    ids, labels = zip(*documents, strict=True)
    batch = {"input_ids": rows(ids), "labels": rows(labels, -100), "attention_mask": rows(map(torch.ones_like, ids))}
    return batch | ({"position_ids": rows(torch.arange(len(own)) for own in ids)} if side == "left" else {})


def log_probs_alone(model, ids, labels):
    with rotating_each_example(model, {"input_ids": ids[None]}):
        logits = model(input_ids=ids[None].to(model.device), use_cache=False).logits[0, :-1]
    return -torch.nn.functional.cross_entropy(logits, labels[1:].to(model.device), reduction="none")


def loss_alone(model, documents):
    labels = sum(int((own[1:] != -100).sum()) for _, own in documents)
    return -sum(log_probs_alone(model, *document).sum() for document in documents) / labels


def assert_trains_like_each_alone(worker, model, plan, steps, form=packed):
    """`steps` has each step's documents. Returns their micro-batches, as this rank saw them."""
    reference, seen = stock_copy(model, worker.device).train(), []
    reference.config._experts_implementation = "eager"

    def train_reference():
        optimizer = sgd([param for param in reference.parameters() if param.requires_grad])
        return [stock_step(reference, optimizer, loss_alone(reference, documents)) for documents in steps]

    with Trainer(model, plan, sgd, precision="fp32") as trainer:
        engine = trainer._engine
        launches = record_launches(engine.comm)
        for documents, expected in zip(steps, from_first_rank(worker, train_reference), strict=True):
            launches.clear()
            result = trainer.step(batch := form(documents))
            assert result.loss == pytest.approx(expected.loss, rel=TOLERANCE)
            assert result.grad_norm == pytest.approx(expected.grad_norm, rel=TOLERANCE)
            assert_one_order(launches)
            assert_shards_match(engine, expected, worker.rank)
            parts = engine.divide(read_batch(batch, engine.layout.shape))
            seen += map(parts.batch, range(len(parts)))
    worker.report()
    return seen
