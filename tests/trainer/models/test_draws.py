"""The values of a GPU's random start weights, computed here on the CPU. tests/cuda/ checks that a GPU uses them."""

import pytest
import torch
from scipy import stats

from trainer.models import draws
from trainer.models.draws import SameOnEveryCard, splitmix64


def test_the_hash_is_splitmix64():
    def one_by_one(state, count):
        for _ in range(count):
            state = (state + 0x9E3779B97F4A7C15) % 2**64
            mixed = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
            yield mixed ^ mixed >> 31

    for seed in (0, 1234567, 2**64 - 1):
        found = splitmix64(seed, 100, torch.device("cpu")).tolist()
        assert [value % 2**64 for value in found] == list(one_by_one(seed, 100))


@pytest.mark.parametrize(
    ("fill", "law"),
    [
        (lambda tensor: tensor.normal_(), stats.norm()),
        (lambda tensor: torch.nn.init.normal_(tensor, 3.0, 0.02), stats.norm(3, 0.02)),
        (lambda tensor: tensor.uniform_(), stats.uniform()),
        (lambda tensor: tensor.T.uniform_(-2, 3), stats.uniform(-2, 5)),
        (lambda tensor: torch.nn.init.trunc_normal_(tensor, a=-1, b=2), stats.truncnorm(-1, 2)),
        (lambda tensor: tensor.copy_(torch.randn_like(tensor)), stats.norm()),
        (lambda tensor: tensor.exponential_(), stats.expon()),
    ],
)
def test_each_distribution_is_right_and_follows_the_seed(monkeypatch, fill, law):
    def drawn(seed):
        torch.manual_seed(seed)
        with SameOnEveryCard(seed):
            fill(tensor := torch.full((301, 333), torch.nan))
        return tensor.flatten()

    monkeypatch.setattr(draws, "PIECE_ELEMENTS", 2**14)
    values = drawn(0)
    assert stats.kstest(values, law.cdf).pvalue > 1e-3
    assert torch.equal(values, drawn(0))
    # Neither a neighbour, nor the other half of a piece, nor the next piece, nor another seed predicts a value.
    others = [*(values.roll(lag) for lag in (1, 2**13, 2**14)), drawn(1)]
    assert torch.corrcoef(torch.stack([values, *others]))[0, 1:].abs().max() < 4 / len(values) ** 0.5
