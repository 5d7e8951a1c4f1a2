"""The dashboard: whom it answers, and how its page follows a job without losing the reader's place."""

import json
import shutil
import signal
import socket
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

from autotune.dashboard.hosts import OwnNames
from autotune.report.display import Display
from benchmarks.faults.chaos import read_lines
from tests.autotune import pages
from tests.autotune.pages import add_trial, new_study, rows, serving
from tests.autotune.tuner.test_interruptions import autotune, until
from tests.tiny import write_config
from trainer.files import claim_folder

expect = pytest.importorskip("playwright.sync_api").expect
visiting = partial(pages.visiting, hurried=True)
FIXTURES = Path(__file__).parents[2] / "fixtures/v1"
ROUTES = ["/", "/dashboard/studies/1", "/stamp", "/plotly.js", "/api/studies", "/api/studies/1", "/csv/1", "/api/meta"]
SELECT = """(root, word) => {
  const texts = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  while (!texts.nextNode().data.includes(word));
  const start = texts.currentNode.data.indexOf(word);
  getSelection().setBaseAndExtent(texts.currentNode, start, texts.currentNode, start + word.length);
}"""
PLACE = """plot => ({
  top: plot.getBoundingClientRect().top,
  zoom: [...plot.layout.xaxis.range, ...plot.layout.yaxis.range],
  hidden: plot.data.filter((trace) => trace.visible === "legendonly").map((trace) => trace.name),
  selected: String(getSelection()),
  loaded: performance.timeOrigin,
})"""


def ask(url, path, *hosts, method="GET"):
    """Whatever its Host says, the request goes to our own server."""
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.putrequest(method, path, skip_host=True)
        for host in hosts:
            connection.putheader("Host", host)
        connection.endheaders()
        return (answer := connection.getresponse()).status, answer.read().decode()


def shows(page, selector, words):
    expect(page.locator(selector).first).to_contain_text(words, timeout=120_000)


def take_a_place(page, figure, series, text, word):
    """Scrolls to a figure, hides a series and zooms with the mouse, and selects a word. Returns a check of all that."""
    plot = page.locator(f"[data-figure={figure}]")
    plot.evaluate("e => scrollBy(0, e.getBoundingClientRect().top - 100)")
    entry = plot.locator(".traces", has_text=series).bounding_box()
    page.mouse.click(entry["x"] + entry["width"] / 2, entry["y"] + entry["height"] / 2)
    until(lambda: plot.evaluate(PLACE)["hidden"])
    area = plot.locator(".nsewdrag").first.bounding_box()
    for share, press in ((0.2, page.mouse.down), (0.7, page.mouse.up)):
        page.mouse.move(area["x"] + share * area["width"], area["y"] + share * area["height"], steps=3)
        press()
    until(lambda: plot.evaluate("e => e.layout.xaxis.autorange === false"))
    page.locator(text).evaluate(SELECT, word)
    before = plot.evaluate(PLACE)
    assert (before["hidden"], before["selected"]) == ([series], word) and page.evaluate("scrollY") > 0

    def assert_kept(x_scale=1):
        zoom = [end * x_scale for end in before["zoom"][:2]] + before["zoom"][2:]
        near = {"top": pytest.approx(before["top"], abs=1.5), "zoom": pytest.approx(zoom)}
        assert plot.evaluate(PLACE) == before | near

    return assert_kept


def test_every_route_answers_only_to_the_dashboards_own_names(tmp_path):
    add_trial(new_study(tmp_path), "complete", step_time_s=1)
    strangers = ["other.invalid", "localhost.other.invalid:8080", "127.0.0.1.other.invalid", "a@localhost", "192.0.2.7"]
    with serving(tmp_path) as url:
        for path in ROUTES:
            assert ask(url, path, "localhost:9999")[0] == 200, "an ssh tunnel has a port of its own"
            for hosts in (*zip(strangers), (), ("",), ("[localhost]",), ("localhost", "other.invalid")):
                status, body = ask(url, path, *hosts)
                assert status == 403 and "--allow-host" in body and "tiny" not in body, (path, hosts)
        assert [ask(url, "/", "other.invalid", method=method)[0] for method in ("HEAD", "POST")] == [403, 403]
        assert [ask(url, "/stamp", host)[0] for host in ("127.0.0.1", "[::1]:80", "LocalHost.")] == [200] * 3
    with serving(tmp_path, allowed_hosts=["Proxy.invalid"]) as url:
        assert [ask(url, "/csv/1", host)[0] for host in ("proxy.invalid:443", "other.invalid")] == [200, 403]


def test_on_another_address_it_answers_to_the_machines_names(monkeypatch, refused):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu1")
    monkeypatch.setattr(socket, "getfqdn", lambda: "gpu1.cluster.invalid")
    (names := OwnNames("0.0.0.0", [])).add_this_machine()
    own = ["gpu1:8080", "GPU1.cluster.invalid", "192.0.2.1:8080", "0.0.0.0:8080", "localhost:1"]
    hosts = [*own, "gpu2", "gpu1.other.invalid", "192.0.2.2"]
    assert [host for host in hosts if names.include(host, "::ffff:192.0.2.1")] == own
    assert OwnNames("alias.invalid", []).include("alias.invalid:80", "192.0.2.1")
    assert OwnNames("::", []).include("[2001:DB8:0::1]:80", "2001:db8::1")
    assert "Give a host's name" in refused("dashboard", ".", "--allow-host", "http://proxy.invalid/")


def test_it_waits_for_a_job_and_makes_no_file(browser, refused, tmp_path):
    with serving(folder := tmp_path / "out") as url, visiting(browser, url) as page:
        shows(page, "#verdict", "does not exist yet")
        assert not folder.exists()
        with claim_folder(folder):
            shows(page, "#verdict", "A job is starting")
            with serving(folder) as late:
                assert "A job is starting" in ask(late, "/dashboard/studies/1", "localhost")[1]
            new_study(folder)
            shows(page, "#verdict", "are being profiled")
    assert "is a file" in refused("dashboard", folder / "study.db")


@pytest.mark.parametrize("width", [1280, 375])
def test_a_search_goes_on_under_an_open_log_a_sorted_table_and_a_chosen_trial(browser, tmp_path, width):
    (new_study(tmp_path) / "logs").mkdir()
    (tmp_path / "logs/a.log").write_text("a traceback")
    add_trial(tmp_path, "failed", reason="crashed", log="logs/a.log")
    for step_time_s in range(2, 16):
        add_trial(tmp_path, "complete", step_time_s=step_time_s, tp={"head": 2})
    with serving(tmp_path) as url, visiting(browser, url, width) as page:
        page.get_by_text("logs/a.log").click()
        page.get_by_role("button", name="step time").click()
        page.get_by_label("Second trial").select_option("5")
        assert_kept = take_a_place(page, "history", "custom plan", "#search-header", "tokens")
        scrolled = page.locator("#trial-list .scroll")
        scrolled.evaluate("e => e.scrollTop = 200")
        row = page.locator("#trials tr", has_text="7.000 s")
        top = row.bounding_box()["y"] - scrolled.bounding_box()["y"]
        add_trial(tmp_path, "complete", step_time_s=1)  # It brings a new series, before the hidden one.
        shows(page, "#verdict", "Trial 15 is the fastest")
        assert_kept()
        assert [cells[0] for cells in rows(page, "trials")[:2]] == ["15", "1"] and page.locator("details[open]").count()
        assert page.get_by_label("Second trial").input_value() == "5"
        assert row.bounding_box()["y"] - scrolled.bounding_box()["y"] == pytest.approx(top, abs=1.5)


def test_a_run_with_no_study_is_followed_past_a_change_of_unit(browser, tmp_path):
    folder = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    account = json.loads((folder / "goodput.json").read_text())

    def add_step(step):
        with (folder / "metrics.jsonl").open("a") as metrics:
            metrics.write(json.dumps({"step": step, "loss": 1.5, "tokens_per_s": 9, "world_size": 4}) + "\n")

    with claim_folder(folder), serving(folder) as url, visiting(browser, url) as page:
        assert_kept = take_a_place(page, "goodput", "recovery", "#account", "running")
        account["wall_s"], account["seconds"]["productive"] = account["wall_s"] + 600, 600
        (folder / "goodput.json").write_text(json.dumps(account))
        add_step(1000)
        shows(page, ".verdict", "at step 1,000")
        shows(page, "[data-figure=goodput] .xtitle", "wall time, min")
        assert_kept(x_scale=1 / 60)
        page.mouse.dblclick(640, 350)
        until(lambda: page.locator("[data-figure=goodput]").evaluate("e => e.layout.xaxis.range[1] > 10"))

        page.locator("#account").evaluate(SELECT, "1,000")
        add_step(1001)
        shows(page, "#account", "Step 1,001, loss")
        shows(page, "#live", "selected is stale")
        assert page.evaluate("String(getSelection())") == "1,000"
        page.evaluate("getSelection().removeAllRanges()")
        shows(page, ".verdict", "at step 1,001")
        shows(page, "#live", "Live")


def test_a_stale_page_says_so_at_the_top_and_recovers(browser, tmp_path):
    add_trial(new_study(tmp_path), "complete", step_time_s=2)
    add_trial(tmp_path, "complete", step_time_s=3)
    status = "#live"
    with (
        ExitStack() as first,
        visiting(browser, url := first.enter_context(serving(tmp_path)), 1280, ["Failed to load"]) as page,
    ):
        page.evaluate("scrollTo(0, 600)")
        first.close()
        shows(page, status, "Its server does not answer")
        assert page.locator(status).bounding_box()["y"] == 0 and "is stale" in page.locator(status).inner_text()
        with serving(tmp_path, int(url.rpartition(":")[2])):
            shows(page, status, "Live")
            (tmp_path / "study.json").write_text("{")
            (tmp_path / "study.db").rename(tmp_path / "aside")
            shows(page, status, "study.json")
            assert len(rows(page, "trials")) == 2 and page.evaluate("scrollY") == 600


def test_the_page_follows_a_real_search(browser, cli, searched, monkeypatch, tmp_path):
    checks = []

    def look(_, trial):
        expect(page.locator("#trials td.complete")).to_have_count(trial.number + 1, timeout=120_000)
        if trial.number == 1:
            checks.append(take_a_place(page, "history", "fastest so far", "#search-header", "Trials"))
        for assert_kept in checks:
            assert_kept()

    monkeypatch.setattr(Display, "trial", look)
    monkeypatch.setattr("autotune.tuner.sampler.MOST_TURNS", 6)
    with serving(tmp_path / "out") as url, visiting(browser, url) as page:
        shows(page, "#verdict", "Waiting for a search")
        assert cli("run", *searched.profiled, "--trials", 4, "--out", "out").status == 0
        shows(page, "#verdict", "wins, at a confirmed")
        checks[0]()


@pytest.mark.alone
def test_the_page_follows_a_real_run_after_its_tuning_has_settled(browser, tmp_path):
    def events(kind):
        return [event for event in read_lines(out / "events.jsonl") if event["event"] == kind]

    def step():
        return page.locator("[data-figure=loss]").evaluate("e => Math.max(...e.data.map(trace => trace.x.at(-1)))")

    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(131, size=4000))
    job = ["--model", write_config(tmp_path / "tiny.json"), "--data", tmp_path / "ids.npy", "--nproc", 2]
    job += ["--seq-len", 8, "--global-batch", 6, "--eval-fraction", 0.1, "--eval-every", 20, "--checkpoint-every", 50]
    with (
        serving(out := tmp_path / "out") as url,
        visiting(browser, url) as page,
        autotune("train", *job, "--steps", 20_000, "--out", out) as run,
    ):
        shows(page, "#account", "Held-out loss")
        shows(page, "#account", "The run settles")
        assert_kept = take_a_place(page, "loss", "held out", "#account", "Held-out")
        for _ in range(2):
            written = read_lines(out / "metrics.jsonl")[-1]["step"]
            until(lambda written=written: step() > written)
            assert_kept()
        run.children()[0].children()[-1].kill()
        shows(page, "#account", "It lost a rank once")
        until(lambda: events("regrouped"))
        run.send_signal(signal.SIGTERM)
        shows(page, ".verdict", "The run was stopped")
        assert_kept()
