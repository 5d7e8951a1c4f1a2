"""The quick estimates that spare the planner most pipelines must not cost it the best ones."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.cost.hardware import HardwareOptions, PlannedCluster
from autotune.planner.estimates import Estimates, held_counts
from autotune.planner.planner import Planner, _Shortlist
from autotune.planner.space import is_standard, is_uniform
from trainer.layout.schedule import Schedule
from trainer.models.finding import find_model

LLAMA = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
MOE = {
    **{"model_type": "qwen3_moe", "hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2},
    **{"num_experts": 32, "moe_intermediate_size": 768, "mlp_only_layers": [0]},
}


@given(st.integers(2, 6), st.integers(1, 4), st.booleans(), st.integers(1, 40))
def test_a_stage_holds_no_less_than_is_estimated(stages, rounds, zero_bubble, parts):
    schedule = Schedule(tuple(range(stages)) * (rounds if parts >= stages else 1), zero_bubble)
    for estimated, exact in zip(held_counts(schedule, parts, parts - 1), schedule.held(parts), strict=True):
        for sizes in ([1, 0], [1, 0.3], [1, 1], [1, 3], [0, 1]):
            fullest = ((exact.mean(2) - [1, 0]) @ sizes).max()
            assert (estimated[:, 2:] @ sizes).max() <= fullest + 1e-9


@pytest.mark.parametrize(
    ("config", "cards", "rows", "gib", "host_bytes"),
    [
        (LLAMA | {"num_hidden_layers": 8, "vocab_size": 128_000}, "4xrtx4090", 8, 7, 0),
        (LLAMA | {"num_hidden_layers": 7, "vocab_size": 8000}, "3xrtx4090", 6, 4, 0),
        (LLAMA | {"num_hidden_layers": 8, "vocab_size": 32_000}, "2xrtx4090+2xa100-pcie-40gb", 8, 9, 0),
        (LLAMA | {"num_hidden_layers": 5, "vocab_size": 32_000}, "2xrtx4090+2xa100-sxm", 32, 3, None),
        (MOE | {"num_hidden_layers": 6, "vocab_size": 32_000}, "4xrtx4090", 8, 4, 0),
    ],
)
def test_the_best_pipelines_are_those_of_a_search_that_passes_nothing_over(
    tmp_path, monkeypatch, config, cards, rows, gib, host_bytes
):
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    source, cluster = find_model(path), PlannedCluster(HardwareOptions(cards))
    ranks = len(cluster.cards)
    limits = cluster.limits(ranks, None, host_bytes)
    limits = limits.scaled(gib * 2**30 / limits.most)
    goals = [lambda f, among=among: f.stages > 1 and among(f) for among in (is_standard, is_uniform, bool)]

    def best_s():
        topology = cluster.topology(source, 2048, ranks).within(limits)
        found = Planner(topology, source.shape, rows, 2048, limits.most).candidates(0, goals)
        return [min(each.time_s for each in found if among(each.family)) for among in goals]

    quick_s = best_s()
    monkeypatch.setattr(_Shortlist, "to_beat_s", lambda _, family: np.inf if family.stages > 1 else 0)
    monkeypatch.setattr(Estimates, "most_layers", lambda *_: np.full(_[2].stages, config["num_hidden_layers"]))
    monkeypatch.setattr(Estimates, "room", np.inf)
    assert quick_s == pytest.approx(best_s(), rel=0.01)
