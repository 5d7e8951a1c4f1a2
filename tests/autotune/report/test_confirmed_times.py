"""The headline, the tables and the terminal give one step time for each finalist, and name the rival."""

import csv
import io
import json
import re
from collections import namedtuple
from itertools import product

import pytest

from autotune.report.display import Display
from autotune.report.write import report
from autotune.study.record import Study
from autotune.study.standings import Standings, Turn, compare
from tests.autotune.pages import add_trial, new_study, rows, visiting
from trainer.files import write_record
from trainer.plan import Measured, Plan, load_plan

Decided = namedtuple("Decided", "folder winner rival speedup kinds")
BLOCKS = ["embed", *(f"layers.{n}.{kind}" for n in range(2) for kind in ("attn", "mlp")), "head"]
PIPELINE, MIXED, WHOLE = 0, 1, 2  # The last is at tp 1 too, and had the fastest trial of all.


def add_trials(folder):
    add_trial(folder, "complete", step_time_s=1.2, stages=[1, 1], micro_batches=2, tokens_per_s=64 / 1.2)
    add_trial(folder, "complete", step_time_s=1.3, tp={"head": 2}, tokens_per_s=64 / 1.3)
    add_trial(folder, "complete", step_time_s=1.1, tokens_per_s=64 / 1.1)


def write_plan(folder, trial, time_s, uniform_s, speedup, interval, **others):
    measured = Measured(
        trial=trial,
        step_time_s=time_s,
        tokens_per_s=64 / time_s,
        best_uniform_tp=1,
        best_uniform_step_time_s=uniform_s,
        mixed_speedup=speedup,
        mixed_speedup_interval=list(interval),
        **others,
    )
    fields = {"blocks": {name: {"tp": 2 if (trial, name) == (MIXED, "head") else 1} for name in BLOCKS}}
    if trial == PIPELINE:
        fields |= {"micro_batches": 2, "stages": [{"ranks": [rank], "layers": 1} for rank in range(2)]}
    plan = Plan.model_validate({"world_size": 2, "seq_len": 16, "global_batch": 4, **fields})
    write_record(folder / "plan.json", plan.model_copy(update={"measured": measured}))


def searched_with(folder, mixed_s):
    """This is an earlier release's study. The machine slows down, and the third plan is only in the first rounds."""
    add_trials(new_study(folder))
    true_s, study = {PIPELINE: 1.5, MIXED: mixed_s, WHOLE: 1.7}, Study(folder, writable=True)
    rounds = [
        {str(n): time_s * 1.004 ** (3 * index + n) for n, time_s in true_s.items() if n != WHOLE or index < 3}
        for index in range(12)
    ]
    rounds += [{str(PIPELINE if mixed_s > 1.5 else MIXED): min(mixed_s, 1.5) * 1.16}] * 4
    study.set("confirmation", {"trials": [0, 1, 2], "step_times_s": rounds})
    return decide(folder, Standings([Turn(int(n), [s]) for each in rounds for n, s in each.items()]), False)


def searched_in_turns(folder, mixed_s):
    add_trials(new_study(folder))
    true_s = {PIPELINE: 1.5, MIXED: mixed_s, WHOLE: 1.7}
    turns = [Turn(n, [true_s[n] * 1.004**at] * 3) for at, n in enumerate([0, 1, 2, 2, 0, 1, 0, 1])]
    stored = [{"trial": turn.plan, "times_s": turn.times_s, "first": at < 3} for at, turn in enumerate(turns)]
    Study(folder, writable=True).set("turns", stored)
    return decide(folder, Standings(turns), True)


def decide(folder, standings, naming, times_s=None):
    """`naming` says whether the plan names its best standard recipe, as an earlier release's does not."""
    times_s = times_s or {n: standings.time_s(n) for n in (PIPELINE, MIXED)}
    winner, (low, speedup, high) = min(times_s, key=times_s.get), compare(standings, MIXED, PIPELINE)
    named = {"best_standard_trial": PIPELINE, "best_standard_step_time_s": times_s[PIPELINE]}
    named |= {"best_custom_trial": MIXED, "custom_speedup": speedup, "custom_speedup_interval": [low, high]}
    write_plan(folder, winner, times_s[winner], times_s[PIPELINE], speedup, (low, high), **named if naming else {})
    kinds = ("standard recipe", "custom plan") if naming else ("uniform plan", "mixed plan")
    return Decided(folder, winner, 1 - winner, speedup, kinds)


def tuned_with(folder, mixed_s, earlier=False):
    """An earlier release's estimates leaned on its cost model, though its comparison did not."""
    add_trials(new_study(folder, in_training=True))
    true_s, study = {PIPELINE: 1.5, MIXED: mixed_s, WHOLE: 1.7}, Study(folder, writable=True)
    turns = [Turn(n, [time_s] * 3, [64] * 3) for n, time_s in true_s.items()] * 2
    stored = [{"trial": t.plan, "times_s": t.times_s, "tokens": t.tokens, "after_a_break": False} for t in turns]
    estimates_s = {n: (time_s + 1.5) / 2 if earlier else time_s for n, time_s in true_s.items()}
    study.set("turns", stored)
    study.set(*("confirmation", {"step_times_s": [estimates_s]}) if earlier else ("estimates", estimates_s))
    return decide(folder, Standings(turns), not earlier, estimates_s)


def tuned_earlier(folder, mixed_s):
    return tuned_with(folder, mixed_s, earlier=True)


@pytest.fixture(
    scope="module",
    params=list(product((searched_with, searched_in_turns, tuned_earlier, tuned_with), (1.25, 1.95))),
    ids=lambda param: f"{param[0].__name__}-{param[1]}",
)
def decided(request, tmp_path_factory):
    how, mixed_s = request.param
    return how(tmp_path_factory.mktemp("decided") / "out", mixed_s)


@pytest.fixture(scope="module")
def page(browser, decided):
    with visiting(browser, report(decided.folder, None, None).as_uri()) as shown:
        yield shown


def seconds(text):
    return float(text.removesuffix(" s"))


def test_the_headline_has_the_numbers_of_the_table_and_names_its_rival(page, capsys, decided):
    verdict, table = page.locator("#verdict").inner_text(), rows(page, "trials")
    times = [row[2] for row in table]
    assert set(re.findall(r"[\d.]+ s\b", verdict)) <= {cell for row in table for cell in row}
    assert f"{seconds(times[PIPELINE]) / seconds(times[MIXED]):.2f}× as fast" in verdict
    assert f", {table[decided.winner][5]} tokens/s" in verdict
    assert min(times, key=seconds) == times[decided.winner]
    words = "uniform tp 1, stages of 1 + 1 layers" if decided.rival == PIPELINE else "embed 1, attn 1, mlp 1, head 2"
    named = f"trial {decided.rival} at {times[decided.rival]} ({words}"
    Display().result(
        load_plan(decided.folder / "plan.json"), Study(decided.folder).outcomes(), decided.folder, [], None
    )
    assert named in verdict and named in capsys.readouterr().out


def test_the_marks_and_the_default_rival_agree_with_the_verdict(page, decided):
    marked = page.locator("[data-figure=history]").evaluate("e => Object.fromEntries(e.data.map(t => [t.name, t.x]))")
    assert [marked[kind] for kind in decided.kinds] == [[PIPELINE, WHOLE], [MIXED]]
    assert f"The best {decided.kinds[0]}" in page.locator("#verdict").inner_text()
    menu = page.get_by_label("Second trial")
    assert menu.get_attribute("data-default") == str(decided.rival)
    assert f"Trial {decided.rival}, the best {decided.kinds[decided.rival]}: " in menu.text_content()


def test_a_loser_does_not_look_faster_beside_the_winner(page, decided):
    for loser in (decided.rival, WHOLE):
        page.get_by_label("Second trial").select_option(str(loser))
        headings = page.locator("#differences th").all_inner_texts()
        assert headings == ["", f"trial {decided.winner}, the winner", f"trial {loser}"]
        _, won, lost = next(row for row in rows(page, "differences") if row[1].endswith(" s"))
        assert seconds(won) < seconds(lost)
    ring = page.locator("[data-figure=history]").evaluate("e => e.data.find(t => t.name === 'winner').y[0]")
    assert ring == pytest.approx(seconds(won), abs=5e-4)


def test_the_list_of_trials_has_the_confirmed_times_and_the_winner(cli, decided):
    listed = json.loads(cli("trials", decided.folder, "--format", "json").out)
    times_s = [row["confirmed_step_time_s"] for row in listed]
    assert times_s[PIPELINE] / times_s[MIXED] == pytest.approx(decided.speedup)
    assert [row["number"] for row in listed if row["winner"]] == [decided.winner]
    table = list(csv.DictReader(io.StringIO(cli("trials", decided.folder, "--format", "csv").out)))
    assert [float(row["confirmed_step_time_s"]) for row in table] == pytest.approx(times_s)
    assert re.search(f"complete, winner +{times_s[decided.winner]:.3f} s", cli("trials", decided.folder).out)
