"""Schedules against transformers' own, the weights of a mix, and the forms of a pair."""

import pytest
import torch
from transformers import get_linear_schedule_with_warmup, get_wsd_schedule

from tests.corpora import turns
from trainer import InputError
from trainer.data.chat.pairs import is_pair, pair_of
from trainer.data.reading.weights import weighted_names
from trainer.run.config.settings import Settings


@pytest.mark.parametrize("name", ["linear", "wsd"])
def test_a_decay_is_transformers_own(name):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    if name == "linear":
        scheduler = get_linear_schedule_with_warmup(optimizer, 4, 40)
    else:
        scheduler = get_wsd_schedule(optimizer, 4, 10, 40, decay_type="linear")
    settings = Settings(steps=40, lr=0.5, schedule=name, warmup_ratio=0.1, decay_ratio=0.25 if name == "wsd" else None)
    theirs = [0.5 * scheduler.lr_lambdas[0](done) for done in range(40)]
    ours = [settings.lr_at(step) for step in range(1, 41)]
    assert ours[4:] == pytest.approx(theirs[4:]) and ours[:4] == [0.125, 0.25, 0.375, 0.5]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"warmup_steps": 2, "warmup_ratio": 0.1}, "both give the warm-up"),
        ({"warmup_ratio": 10}, "Use 0 to 1"),
        ({"decay_ratio": 0.2}, "needs --schedule wsd"),
        ({"schedule": "linear", "decay_steps": 5}, "The rate is 0 after step 5"),
        ({"schedule": "linear", "warmup_steps": 10}, "after the warm-up's 10"),
    ],
)
def test_a_schedule_that_makes_no_sense_is_refused(fields, cause):
    with pytest.raises(InputError, match=cause):
        Settings(steps=10, **fields)


def test_weights_are_shares_however_they_are_typed():
    for names in (["a:0.75", "b:.25"], ["a:3", "b:1", "c:0"], ["a:75%", "b: 25%"]):
        assert weighted_names(names) == {"a": 0.75, "b": 0.25}
    assert weighted_names(["owner/set:train:1", "b:1"]) == {"owner/set:train": 0.5, "b": 0.5}
    assert weighted_names(["a", "b"]) is weighted_names(["owner/set:2024"]) is None
    for names, cause in [(["a:1", "b"], "b has no weight"), (["a:1", "a:2"], "twice"), (["a:-1", "b:2"], "0 or more")]:
        with pytest.raises(InputError, match=cause):
            weighted_names(names)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "Yes", "rejected": "No"},
        {"prompt": turns("Q"), "chosen": turns("Q", "Yes")[1:], "rejected": turns("Q", "No")[1:]},
        {"chosen": turns("Q", "Yes"), "rejected": turns("Q", "No")},
        {"prompt": "Q", "chosen": turns("Q", "Yes"), "rejected": turns("Q", "No"), "messages": turns("Q", "Yes")},
        {"instruction": "Q", "input": "", "Chosen": "Yes", "Rejected": "No", "score_chosen": 8.0},
        {"question": "Q", "system": "", "chosen": "Yes", "rejected": "No"},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
    ],
)
def test_the_usual_forms_of_a_pair_are_read_alike(row):
    pair = pair_of(row)
    assert is_pair(row) and not pair.lost and pair.chosen.scored == pair.rejected.scored == [1]
    assert (pair.chosen.messages, pair.rejected.messages) == (turns("Q", "Yes"), turns("Q", "No"))


def test_a_flag_that_is_called_rejected_makes_no_pair():
    assert not is_pair({"messages": turns("Q", "A"), "chosen": True, "rejected": False})
