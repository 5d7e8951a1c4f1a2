"""A browser that keeps a page's errors and its requests to other places, and a dashboard to point it at."""

import threading
from contextlib import contextmanager
from shutil import which

from optuna.samplers import RandomSampler

from autotune.dashboard.server import open_dashboard
from autotune.study.record import Study

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# A live page waits 2 s or more between its looks at the folder. Under this clock, it waits a tenth of that.
HURRY = "const wait = setTimeout; setTimeout = (f, ms, ...rest) => wait(f, f.name === 'follow' ? ms / 10 : ms, ...rest)"


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright  # A GPU machine has none, and still collects these tests.

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=which("chromium"), args=FLAGS)


@contextmanager
def visiting(browser, url, width=1280, allowed=(), hurried=False):
    """An outside request is stopped, and fails the visit, as does any error in the console that is not `allowed`."""
    page, faults = browser.new_page(), []
    page.set_viewport_size({"width": width, "height": 800})
    home = "/".join(url.split("/")[:3]) + "/" if url.startswith("http") else url
    page.route(lambda to: not to.startswith(home), lambda route: (faults.append(route.request.url), route.abort()))
    page.on("console", lambda message: message.type in ("error", "trace") and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    if hurried:
        page.add_init_script(HURRY)
    with page:
        page.goto(url)
        page.wait_for_selector("body.drawn")
        yield page
    assert not [fault for fault in faults if not any(words in str(fault) for words in allowed)]


def at_widths(page, *widths):
    """Yields each width once the page is drawn at it. A resize costs far less than a visit."""
    for width in widths:
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate("drawAll().then(() => {})")
        yield width


@contextmanager
def serving(folder, port=0, **options):
    with open_dashboard(folder, port, **options) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            assert server.server_address[0] == "127.0.0.1"
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def add_trial(folder, state, layers=2, step_time_s=None, tp=None, **attrs):
    study = Study(folder, writable=True)
    names = ["embed", *(f"layers.{n}.{kind}" for n in range(layers) for kind in ("attn", "mlp")), "head"]
    study.ask(RandomSampler(), {}, tp=dict.fromkeys(names, 1) | (tp or {}), predicted_step_time_s=0.5, **attrs)
    if state != "running":
        study.tell(len(study.trials()) - 1, state, step_time_s)


def new_study(folder, **job):
    folder.mkdir(exist_ok=True)
    size = {"nproc": 2, "seq_len": 16, "global_batch": 4}
    Study.create(folder, {"model": "tiny", "hardware": "2 CPU ranks", "precision": "fp32", **size, **job})
    return folder


def rows(page, table):
    return page.eval_on_selector_all(f"#{table} tbody tr", "all => all.map(r => [...r.cells].map(c => c.innerText))")


def assert_fits(page):
    overflowing = "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.innerText.slice(0, 50))"
    assert page.eval_on_selector_all("html, .scroll", overflowing) == []
    assert page.viewport_size["width"] > 760 or not page.locator(".modebar-btn").count()
