"""Ranks that will send to each other first do so while they are in step, and not after work that may take long."""

from functools import partial
from unittest.mock import patch

import torch.distributed as dist

from tests.tiny import write_config
from trainer import Plan, Trainer
from trainer.engine.engine import Engine
from trainer.models.finding import find_model
from trainer.run.config.settings import Settings
from trainer.run.worker.adamw import make_optimizer


def routes(exchanges):
    return {(op.op.__name__, op.peer, op.group) for call in exchanges for op in call.args[0]}


def fills_its_copies(worker, source):
    plan = Plan(world_size=3, zero=1).placed([0, 0, 0], copies=2)
    optimizer = partial(make_optimizer, settings=Settings(weight_decay=0.0))
    with (
        patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as exchange,
        Engine(source, plan, optimizer, transport=worker.transport, load=False) as engine,
    ):
        connected = routes(exchange.call_args_list)
        engine.load_start_weights()
        exchange.reset_mock()
        engine.fill_replica()
        assert routes(exchange.call_args_list) == connected != set()


def test_a_second_copys_routes_connect_before_the_weights_are_read(on_ranks, tmp_path):
    on_ranks(3, fills_its_copies, find_model(write_config(tmp_path / "tiny.json")))


def collects(worker, source):
    plan = Plan(world_size=3, stages=[{"ranks": [rank], "layers": 1} for rank in range(3)])
    with (
        Trainer(source, plan) as trainer,
        patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as exchange,
    ):
        trainer.full_state_dict()
        first, *later = exchange.call_args_list
        assert routes([first]) == routes(later) and all(op.tensor.numel() == 1 for op in first.args[0])


def test_every_stage_connects_to_rank_0_before_the_model_is_collected(on_ranks, tmp_path):
    on_ranks(3, collects, find_model(write_config(tmp_path / "tiny.json", num_hidden_layers=3)))
