"""The report and the dashboard, in a real browser."""

import csv
import io
import json
import os
import re
import shlex
import shutil
from itertools import cycle, dropwhile, groupby
from pathlib import Path

import pytest

from autotune.dashboard.server import open_dashboard
from autotune.report.findings import Findings
from autotune.report.run_figures import run_figures
from autotune.report.run_log import RunLog
from autotune.study.record import Study
from tests.autotune.pages import add_trial, assert_fits, at_widths, new_study, rows, serving, visiting
from trainer.units import format_seconds

expect = pytest.importorskip("playwright.sync_api").expect
FIXTURES = Path(__file__).parents[2] / "fixtures/v1"
HOSTILE = (
    '=HYPERLINK("http://a.invalid");+1 </script><img src="http://a.invalid/x" onerror="alert(1)">\n```\n'
    '![x](http://a.invalid/y) <a href="http://a.invalid">link</a> {{ 7 * 7 }} $(id)'
)
SEARCH_FIGURES = ["map", "history", "breakdown", "prediction", "memory", "bandwidth"]
PHONE = 375


@pytest.fixture
def hostile(searched, tmp_path):
    """The real search, with such text in its path, its model's name, an eighth trial's error and that trial's log."""
    folder = shutil.copytree(searched.folder, tmp_path / '<b>it\'s $(id) &amp; "x"')
    study = Study(folder, writable=True)
    study.set("job", study.get("job") | {"model": HOSTILE})
    (folder / "logs/trial-7.log").write_bytes(b"first line\n" + b"\xff" * 9000 + HOSTILE.encode())
    add_trial(folder, "failed", reason=HOSTILE, log="logs/trial-7.log")
    return folder


def drawn(page):
    return page.eval_on_selector_all("[data-figure]:has(.trace, .hm)", "all => all.map(e => e.dataset.figure)")


def block_rows(page):
    return list(dropwhile(lambda row: row[0] != "embed", rows(page, "differences")))


def test_the_report_of_a_real_search(browser, cli, searched, hostile):
    assert "Trial history" in (searched.folder / "report.html").read_text(), "the search wrote one"
    assert cli("report", hostile).status == 0
    trials, measured = Study(hostile).trials(), searched.plan.measured
    with visiting(browser, (hostile / "report.html").as_uri()) as page:
        assert drawn(page) == SEARCH_FIGURES and page.locator("h1").text_content() == HOSTILE
        verdict = page.locator("#verdict")
        assert verdict.bounding_box()["y"] + verdict.bounding_box()["height"] < 800
        if interval := measured.custom_speedup_interval:
            expect(verdict).to_contain_text(f"95% interval of {interval[0]:.2f} to {interval[1]:.2f}")
        assert "standard recipe" in verdict.inner_text()
        command = shlex.split(page.locator("#command").text_content())
        assert command == ["autotune", "train", "--plan", str(hostile / "plan.json"), "--steps", "100"]
        assert rows(page, "trials")[measured.trial][1] == "complete, winner"

        by_time = [str(trial.number) for trial in sorted(trials[:7], key=lambda trial: trial.step_time_s)]
        for order in (by_time, by_time[::-1]):
            page.get_by_role("button", name="step time").click()
            assert [row[0] for row in rows(page, "trials")] == [*order, "7"]
        assert page.locator(".reason").text_content() == HOSTILE
        page.get_by_text("logs/trial-7.log").click()
        log = page.locator("details pre").inner_text()
        assert log.endswith(HOSTILE) and "first line" not in log

        page.evaluate("Plotly.Fx.hover(document.querySelector('[data-figure=history]'), {xval: 7, yval: 0.04}, 'xy2')")
        expect(page.locator(".hovertext")).to_contain_text("</script><img")
        assert page.locator("img, .hovertext a").count() == 0

        uniform = next(trial for trial in trials if trial.uniform and trial.strategy.tp["embed"] == 2)
        page.get_by_label("First trial").select_option(str(uniform.number))
        page.get_by_label("Second trial").select_option("7")
        assert [(name, ours[:4], theirs) for name, ours, theirs in block_rows(page)[:4]] == [
            (name, "tp 2", "tp 1") for name in ("embed", "attn of layers 0 to 1", "mlp of layers 0 to 1", "head")
        ]


def test_a_deep_model_on_a_phone_and_a_search_with_no_finished_trial(browser, cli, tmp_path):
    folder = new_study(tmp_path / "deep")
    assert cli("report", folder).status == 0 and "No trial has completed." in (folder / "report.html").read_text()
    add_trial(folder, "oom", 126, reason="out of memory", predicted_peak_memory_bytes=2**30, stages=[100, 26])
    add_trial(folder, "running", 126, tp={f"layers.{n}.mlp": 4 for n in range(30)}, recompute=["layers.125.attn"])
    assert cli("report", folder).status == 0
    with visiting(browser, (folder / "report.html").as_uri(), width=390) as page:
        assert "No trial has completed.\n\nTrial 0: out of memory" in page.locator("#verdict").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") == 390 and not page.locator("#command").count()
        assert block_rows(page)[1:7] == [
            ["attn of layers 0 to 99", "tp 1, stage 1", "tp 1"],
            ["attn of layers 100 to 124", "tp 1, stage 2", "tp 1"],
            ["attn of layer 125", "tp 1, stage 2", "tp 1, recomputed"],
            ["mlp of layers 0 to 29", "tp 1, stage 1", "tp 4"],
            ["mlp of layers 30 to 99", "tp 1, stage 1", "tp 1"],
            ["mlp of layers 100 to 125", "tp 1, stage 2", "tp 1"],
        ]


def test_the_dashboard_of_a_real_search(browser, searched, hostile):
    stored, measured = (hostile / "study.db").read_bytes(), searched.plan.measured
    with serving(hostile) as url, visiting(browser, f"{url}/dashboard/studies/1") as page:
        assert drawn(page) == SEARCH_FIGURES and page.locator(".reason").text_content() == HOSTILE
        assert_fits(page)
        assert not page.get_by_text(re.compile("rename|delete|importance", re.IGNORECASE)).count()
        detail = page.request.get(f"{url}/api/studies/1").json()
        assert HOSTILE in detail["note"]["body"] and "the winner" in detail["trials"][measured.trial]["note"]["body"]
        (ranked,) = page.request.get(f"{url}/api/studies/1/param_importances").json()["param_importances"]
        params = [trial.params for trial in Study(hostile).trials()[:7]]
        assert {each["name"] for each in ranked} == {key for key in params[0] if len({p[key] for p in params}) > 1}
        table = page.request.get(f"{url}/csv/1").text()
    assert list(csv.DictReader(io.StringIO(table)))[7]["UserAttribute reason"] == "'" + HOSTILE.replace(";+", ";'+")
    assert (hostile / "study.db").read_bytes() == stored


def test_the_winner_comes_first_when_the_fastest_trial_lost(browser, searched, copied):
    add_trial(copied, "complete", step_time_s=1e-4)
    study, measured = Study(copied, writable=True), searched.plan.measured
    slow_s = [100 * measured.step_time_s] * 3
    study.set("turns", [*study.turns(), *[{"trial": 7, "times_s": slow_s}] * 2])
    with serving(copied) as url, visiting(browser, f"{url}/dashboard/studies/1", 390) as page:
        confirmed, degrees = format_seconds(measured.step_time_s), study.trials()[measured.trial].strategy.words
        first = f"Trial {measured.trial} wins, at a confirmed {confirmed} a step: {degrees}."
        again = rows(page, "trials")[7][2]
        expect(page.locator("#verdict")).to_contain_text(f"fastest single trial, at 0.1 ms, but it took {again}")
        assert Findings(copied, study).confirmed_s[7] > 3 * measured.step_time_s
        for _ in at_widths(page, 390, 1280):
            assert page.locator("#verdict p").first.inner_text() == first
            assert_fits(page)
        for query in ("", "?after=8"):
            best = page.request.get(f"{url}/api/studies/1{query}").json()["best_trials"]
            assert [trial["number"] for trial in best] == [measured.trial]


@pytest.mark.parametrize("standard", [True, False])
def test_a_finalist_that_failed_in_the_confirmation_shows_so_everywhere(browser, searched, copied, standard):
    study, plan = Study(copied, writable=True), json.loads((copied / "plan.json").read_text())
    add_trial(copied, "complete", step_time_s=1e-4, tp={"embed": 1 if standard else 2})
    study.set("dropped", {"7": "failed in the confirmation: rank 1 was killed by signal 9"})
    plan["measured"].pop("best_standard_step_time_s" if standard else "custom_speedup_interval", None)
    (copied / "plan.json").write_text(json.dumps(plan))
    with serving(copied) as url, visiting(browser, f"{url}/dashboard") as page:
        verdict = page.locator("#verdict").inner_text()
        assert ("No standard recipe was timed" in verdict) == standard and "as fast" not in verdict
        assert re.search(r"Trial 7 \(.*\) failed in the confirmation", verdict)
        assert "rank 1 was killed" in verdict and rows(page, "trials")[7][1] == "failed"
        assert page.request.get(f"{url}/api/studies/1").json()["trials"][7]["state"] == "Fail"
        assert list(csv.DictReader(io.StringIO(page.request.get(f"{url}/csv/1").text())))[7]["State"] == "FAIL"


def test_the_dashboard_follows_a_search_that_is_deleted_and_begun_again(browser, searched, copied):
    """A request that is under way as the study goes may be answered with 503."""
    with serving(copied) as url, visiting(browser, f"{url}/dashboard/studies/1", 1280, ["503"], hurried=True) as page:
        for path in copied.glob("*.*"):
            path.unlink()
        assert page.request.get(f"{url}/api/studies/1").status == 404
        expect(page.locator("#verdict")).to_contain_text("Waiting for a search", timeout=60_000)
        assert os.listdir(copied) == ["logs"]
        Study.create(copied, Study(searched.folder).get("job"))
        add_trial(copied, "complete", step_time_s=0.25)
        expect(page.locator("#verdict")).to_contain_text("Trial 0 is the fastest, at 250.0 ms", timeout=60_000)
        assert len(rows(page, "trials")) == len(page.request.get(f"{url}/api/studies/1").json()["trials"]) == 1


def test_a_comparison_outlives_back_and_reload(browser, cli, tmp_path):
    folder = new_study(tmp_path / "three")
    for options in ({}, {"micro_batches": 2}, {"compile": True}):
        add_trial(folder, "complete", step_time_s=1, **options)
    assert cli("report", folder).status == 0
    with visiting(browser, (folder / "report.html").as_uri()) as page:
        assert page.locator(".differs td:first-child").all_inner_texts() == ["micro-batches"]
        page.get_by_label("Second trial").select_option("2")
        for leave_and_return in (lambda: (page.goto("about:blank"), page.go_back()), page.reload):
            leave_and_return()
            page.wait_for_selector("body.drawn")
            assert page.get_by_label("Second trial").input_value() == "2"
            assert page.locator(".differs td:first-child").all_inner_texts() == ["torch.compile"]


@pytest.mark.parametrize(("fraction", "words"), [(0.004, "ntp is best, at a predicted goodput of"), (0, "tie")])
def test_the_goodput_page_opens_with_the_best_policy(browser, cli, tmp_path, fraction, words):
    assert cli("goodput", "--gpus", 4096, "--tp", 32, "--failed-fraction", fraction, "--out", "g.html").status == 0
    with visiting(browser, (tmp_path / "g.html").as_uri(), width=390) as page:
        assert words in page.locator("main p").first.inner_text()
        expect(page.locator("main")).to_contain_text("nonuniform tensor parallelism")
        terms = page.locator("dl div").all_inner_texts()
        legend = page.locator("[data-figure=losses] .legendtext").all_text_contents()
        for name in ("spares held", "spares needed", "throughput loss", *legend):
            assert any(term.startswith(name) and len(term.split()) > 4 for term in terms), name
        assert not fraction or {"lost capacity", "spares"} <= set(legend)
        assert_fits(page)


def test_a_formula_stays_text_in_the_csv(cli, hostile):
    reasons = [row["reason"] for row in csv.DictReader(io.StringIO(cli("trials", hostile, "--format", "csv").out))]
    assert reasons == [""] * 7 + ["'" + HOSTILE.replace(";+", ";'+")]
    Study(hostile, writable=True).set("dropped", {"3": "-1"})
    row = list(csv.DictReader(io.StringIO(cli("trials", hostile, "--format", "csv").out)))[3]
    assert (row["state"], row["reason"], row["log"]) == ("failed", "'-1", "logs/confirm-3.log")


def test_another_address_is_warned_of(copied, monkeypatch):
    monkeypatch.setattr(
        "autotune.dashboard.server._Server.server_bind", lambda self: setattr(self, "server_port", 8080)
    )
    monkeypatch.setattr("autotune.dashboard.server._Server.server_activate", lambda self: None)  # So nothing listens.
    with pytest.warns(UserWarning, match="with no password"), open_dashboard(copied, 8080, host="192.0.2.1") as server:
        assert server.url.startswith("http://192.0.2.1:8080/")


@pytest.mark.parametrize(
    "edit", [{}, {"zero": 3}, {"seq_len": 32}, {"global_batch": 64}, {"compile": True}, {"shares": [1, 9]}], ids=str
)
def test_nothing_is_claimed_of_an_edited_plan_and_only_logs_are_read(cli, copied, tmp_path, edit):
    (secret := tmp_path / "secret").write_text("key")
    add_trial(copied, "failed", reason="crashed", log=str(secret))
    plan = json.loads((copied / "plan.json").read_text())
    if not edit:
        plan["blocks"]["layers.0.mlp"]["tp"] = 3 - plan["blocks"]["layers.0.mlp"]["tp"]
    (copied / "plan.json").write_text(json.dumps(plan | edit))
    assert "Neither measured nor predicted" in cli("export", "--plan", copied / "plan.json", "--to", "megatron").out
    found = Findings(copied, Study(copied))
    assert found.sentences[0][0] == "No plan is confirmed." and "is not the plan" in found.sentences[-1][0]
    assert found.command is None and found.log_end(found.trials[-1]) == ""


def test_what_is_not_a_report_is_kept(refused, copied, tmp_path):
    (copied / "report.html").write_text("mine")
    assert "is not a report" in refused("report", copied) and (copied / "report.html").read_text() == "mine"
    assert "holds no study.db and no metrics.jsonl" in refused("report", tmp_path)


def test_the_report_of_a_run_that_lost_ranks(browser, cli, tmp_path):
    """The fixture is a real run of 4 ranks. It lost rank 2, and later ranks 1 and 3, which cost it steps."""
    folder = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    with (folder / "events.jsonl").open("a") as events, (folder / "metrics.jsonl").open("a") as metrics:
        events.write(json.dumps({"at_s": 1, "step": 1, "event": "error", "message": HOSTILE}) + "\n")
        metrics.write('{"step": 99, "lo')
    log = RunLog(folder)
    figures = {figure.key: {trace.get("name"): trace for trace in figure.data} for figure in run_figures(log)}
    assert "1 of its lines are no JSON objects, from line 41" in log.problems[0]
    shares = figures["goodput"]
    for cause, seconds in log.account.seconds.items():  # Each cause's area is its time in the ledger.
        x, y = (shares.get(cause.replace("_", " "), {}).get(axis, []) for axis in "xy")
        area_s = sum((end - start) * share / 100 for start, end, share in zip(x[::2], x[1::2], y[::2], strict=True))
        assert area_s == pytest.approx(seconds, abs=0.01), cause
    by_rank = figures["ranks"][None]["z"]
    missing = [[rank for rank in range(4) if not column[rank]] for column in zip(*by_rank, strict=True) if column[0]]
    assert [ranks for ranks, _ in groupby(missing)] == [[], [2], [], [1, 3], []]
    assert cli("report", folder).status == 0
    with visiting(browser, (folder / "report.html").as_uri()) as page:
        assert drawn(page) == ["loss", "throughput", "goodput", "ranks", "waits"]
        expect(page.locator("#account")).to_contain_text(f"Goodput {log.account.goodput:.1%}")
        expect(page.locator("#account")).to_contain_text(re.compile(r"It lost a rank 3 times, .* That cost [\d.]+ s: "))
        expect(page.locator("#account")).to_contain_text("“Lost capacity” is the missing ranks' share")
        explained = page.locator("#figure-goodput dt").all_inner_texts()
        assert set(explained) == {cause.replace("_", " ") for cause, time_s in log.account.seconds.items() if time_s}
        assert page.locator("#events .text").last.text_content() == HOSTILE


@pytest.mark.parametrize(
    ("how", "message", "verdict"),
    [("finished", "", "The run finished, at step 40."), ("diverged", "Step 41 has the loss nan.", "The run diverged")],
)
def test_a_run_that_tuned_itself_opens_with_its_end(browser, cli, tmp_path, how, message, verdict):
    folder = shutil.copytree(FIXTURES / "run", shutil.copytree(FIXTURES / "tuned", tmp_path / "a"), dirs_exist_ok=True)
    account = json.loads((folder / "goodput.json").read_text())
    (folder / "goodput.json").write_text(
        json.dumps(account | {"ending": {"how": how, "steps": 50, "message": message}})
    )
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    steps[19]["eval_loss"], steps[29]["eval_loss"] = 1.25, 2.5
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, steps)))
    assert cli("report", folder).status == 0
    with visiting(browser, (folder / "report.html").as_uri(), PHONE) as page:
        for _ in at_widths(page, PHONE, 1280):
            on_screen = "all => all.filter(e => e.getBoundingClientRect().bottom < innerHeight).map(e => e.innerText)"
            first_screen = page.eval_on_selector_all("main p", on_screen)
            losses = f"loss {steps[-1]['loss']:.4f}", "Held-out loss 2.5000 at step 30, and 1.2500 at its lowest"
            wanted = (message, *losses, "It lost a rank 3 times", "After step 6: rank 2 was killed")
            assert first_screen[0].startswith(verdict)
            assert [words for words in wanted if words not in " ".join(first_screen)] == []
            expect(page.locator("#verdict")).to_contain_text("Trial 1 wins with all ranks and links")
            assert_fits(page)


@pytest.mark.parametrize(
    ("layers", "ways"),
    [
        (2, [("tp", 2), ("cp", 2), ("ep", 2), ("tp", 2), ("ep_all_to_all", 2), ("tp", 1)]),
        (6, [("tp", 4), ("tp", 3), ("ep", 4), ("cp", 4), ("ep_all_to_all", 3), ("ep", 3), ("tp", 128), ("tp", 256)]),
    ],
)
def test_the_map_tells_splits_apart_and_labels_every_block(browser, cli, tmp_path, layers, ways):
    names = ["embed", *(f"layers.{n}.{kind}" for n in range(layers) for kind in ("attn", "mlp")), "head"]
    chosen = dict(zip(names, cycle(ways)))
    tp, split = {name: way[1] for name, way in chosen.items()}, {name: way[0] for name, way in chosen.items()}
    add_trial(new_study(tmp_path), "complete", layers, 1, tp, split=split, zero=dict.fromkeys(names, 3), light=names)
    assert cli("report", tmp_path).status == 0
    with visiting(browser, (tmp_path / "report.html").as_uri(), PHONE) as page:
        for _ in at_widths(page, PHONE, 1280):
            plot = page.locator("[data-figure=map]")
            assert len(set(plot.evaluate("e => e.data.map(trace => trace.marker.color)"))) == len(set(ways))
            sizes = plot.locator(".bartext").evaluate_all("all => all.map(e => e.getBoundingClientRect().width)")
            assert len(sizes) == len(names) and min(sizes) > 8
            key = page.locator("#verdict .key li").all_inner_texts()
            assert len(key) == len(set(ways)) and all(
                name in " ".join(key) for name in ("embed", "head", "by all-to-all")
            )
            assert f"tp {tp['embed']}, lightly recomputed, ZeRO-3: embed" in " ".join(key)


def test_a_long_and_wide_run_keeps_its_spike_and_its_slow_rank(tmp_path):
    shutil.copy(FIXTURES / "goodput.json", tmp_path)
    assert [figure.key for figure in run_figures(RunLog(tmp_path))] == ["goodput"], "a run with no timeline"
    steps = ({"step": n, "loss": 9 if n == 4321 else 2, "tokens_per_s": 5, "world_size": 1000} for n in range(1, 6001))
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, steps)))
    times = {"work_s": [3.0 if rank == 805 else 1.0 for rank in range(1000)], "wait_s": [0.0] * 1000}
    samples = (
        {"step": 1, "seconds": {"productive": at_s}, **times} for at_s in (1e5, 3e5, 2e5)
    )  # Killed, and resumed.
    (tmp_path / "timeline.jsonl").write_text("\n".join(map(json.dumps, [{"step": "damaged"}, *samples])))
    (tmp_path / "goodput.json").write_text("{")
    log = RunLog(tmp_path)
    figures = {figure.key: figure.data[0] for figure in run_figures(log)}
    assert len(log.problems) == 2
    assert (len(figures["loss"]["y"]), max(figures["loss"]["y"]), list(log.ledger.index)) == (1500, 9, [0, 1e5, 2e5])
    assert [rank for rank, ms in zip(figures["waits"]["y"], figures["waits"]["x"], strict=True) if ms > 1001] == [800]
