"""A plan's time comes from typical steps, and its memory from the heaviest batch, whatever step its turn meets."""

import math
from pathlib import Path

import numpy as np
import pytest

from autotune.study.record import Study
from autotune.tuner.sampler import Choice, PlanSampler
from benchmarks.faults.chaos import read_lines
from tests.autotune.tuner.test_own_data import sample_of, save_model
from tests.autotune.tuner.test_tuning import cut, whole
from tests.corpora import turns, write_lines
from tests.tiny import write_config
from trainer.data.order import Order
from trainer.models.finding import find_model
from trainer.resilience.stragglers import Stragglers

BATCH = 4


@pytest.fixture
def tuned(cli, shared_profiles, monkeypatch):
    """Gives two plans a turn each, and returns the study."""
    monkeypatch.setattr("trainer.resilience.congestion.SLOW", math.inf)  # A test beside it may make a link look slow.
    choose = PlanSampler.choose

    def run(out, *options, first=whole, then=cut):
        waiting = [first, then]

        def scripted(sampler, stakes, *others):
            if waiting:
                return Choice(waiting.pop(0)(sampler.planner.space), 3)
            return choose(sampler, stakes._replace(steps_left=0), *others)

        monkeypatch.setattr(PlanSampler, "choose", scripted)
        ended = cli("train", "--nproc", 2, "--global-batch", BATCH, "--out", out, *options)
        assert ended.status == 0, ended.err
        return Study(Path(out))

    return run


def plain_text(rows):
    write_config(Path("tiny.json"), "mistral")
    np.save("ids.npy", np.random.default_rng(0).integers(131, size=32 * rows))
    return "--model", "tiny.json", "--data", "ids.npy", "--seq-len", 32


def chats(light_step, light):
    """They fill a row of 64 each, but for those of that step of the first epoch. Steps count from 0."""
    save_model("base", "mistral")
    order = Order(12 * BATCH * 64, 64, BATCH, 0, True)
    rows = {order.row(light_step, index) for index in range(BATCH)}
    said = [light if row in rows else ("q", "a" * 52) for row in range(order.rows)]
    write_lines(Path("chats.jsonl"), [{"messages": turns(*each)} for each in said])
    return "--model", "base", "--data", "chats.jsonl", "--seq-len", 64


def test_a_plan_whose_first_step_is_an_epochs_short_last_one(tuned, cli):
    job = *plain_text(4 * BATCH + 1), "--epochs", 3
    study, lines = tuned("out", *job), read_lines(Path("out/metrics.jsonl"))
    assert [line["trial"] for line in lines[3:5]] == [0, 1]
    as_first = tuned("other", *job, "--profile", "out/profile.json", first=cut, then=whole).trials()[0]
    assert study.trials()[1].peak_memory_bytes == pytest.approx(as_first.peak_memory_bytes, rel=0.02)
    assert cli("train", *job, "--global-batch", BATCH, "--nproc", 1, "--no-tune", "--out", "one").status == 0
    losses = [line["loss"] for line in read_lines(Path("one/metrics.jsonl"))]
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-4)


def test_an_epochs_short_last_step_times_neither_a_plan_nor_a_rank(tuned, monkeypatch):
    watched, lost_s = [], Stragglers.lost_s
    monkeypatch.setattr(Stragglers, "lost_s", lambda *args: watched.append(args) or lost_s(*args))
    study = tuned("out", *plain_text(2 * BATCH + 3), "--epochs", 4)
    assert [turn["tokens"] for turn in study.get("turns")] == [[BATCH * 32] * 3] * 2
    assert 0 < len(watched) <= 8, "only 8 of the 12 steps are full"


def test_a_step_with_nearly_no_labels_gives_neither_memory_nor_time(tuned):
    job = *chats(0, ("q" * 52, "a")), "--steps", 8
    study = tuned("out", *job, first=cut, then=whole)
    chats(2, ("q" * 52, "a"))
    other = tuned("other", *job, first=cut, then=whole)
    assert read_lines(Path("other/metrics.jsonl"))[2]["scored_tokens"] == 2 * BATCH
    assert other.get("turns")[0]["step"] == 5, "its third step is not timed"
    assert study.trials()[0].peak_memory_bytes == other.trials()[0].peak_memory_bytes


@pytest.mark.parametrize("packs", [True, False])
def test_a_searchs_trials_pass_over_a_step_that_is_nearly_empty(monkeypatch, tmp_path, packs):
    monkeypatch.chdir(tmp_path)
    chats(1, ("q" * 52, "a") if packs else ("q", "a"))
    monkeypatch.setattr("trainer.layout.shape.ModelShape.packs", packs)
    source = find_model("base")
    timed = sample_of(source, "chats.jsonl", (BATCH, 64)).timed_batches(source.shape)
    assert [batch.labels for batch in timed] == [53 * BATCH] * 3
