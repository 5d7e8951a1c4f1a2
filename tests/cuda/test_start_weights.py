"""Random start weights on a GPU depend on neither the card nor the process, and the card makes them."""

import time
from pathlib import Path

import pytest
import torch

from tests.null_gpu.device import recording
from tests.tiny import SPECIAL, write_config
from tests.todays import TODAY, write_todays
from trainer.models.finding import find_model

GPU = torch.device("cuda", 0)
RANDOM = "distribution_elementwise"  # torch's kernel for every distribution. Its values depend on the number of SMs.


@pytest.mark.parametrize("case", [*SPECIAL, *TODAY])
def test_no_family_draws_from_the_cards_generator(tmp_path, case):
    source = find_model((write_config if case in SPECIAL else write_todays)(tmp_path / "tiny.json", case))
    with recording() as calls:
        torch.empty(8, device=GPU).normal_()
        assert calls.launched(RANDOM) == 1
        assert all(weight.is_cuda for _, weight in source.start(0, GPU)[1])
    assert calls.launched(RANDOM) == 1


def test_what_a_family_draws_on_the_host_follows_the_seed_alone(tmp_path, monkeypatch):
    def first_draw(seed, process_seed):
        torch.manual_seed(process_seed)
        weights, drawn = source.start(seed, GPU)[1], []
        with monkeypatch.context() as patch:
            patch.setattr(source.model_class, "_init_weights", lambda *_: drawn.append(torch.rand(()).item()))
            next(weights)
        return drawn[0]

    source = find_model(write_config(tmp_path / "tiny.json"))
    assert first_draw(0, process_seed=1) == first_draw(0, process_seed=2) != first_draw(1, process_seed=1)


def test_an_8b_model_takes_few_launches_and_little_of_the_hosts_time():
    source, start_s = find_model(Path(__file__).parents[2] / "benchmarks/models/llama-8b.json"), time.process_time()
    with recording() as calls:
        elements = sum(weight.numel() for _, weight in source.start(0, GPU)[1])
    assert elements > 8e9 and len(calls) < 20_000 and time.process_time() - start_s < 10
