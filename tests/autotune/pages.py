"""A browser that keeps a page's errors and its requests to other places, and a dashboard to point it at."""

import threading
from contextlib import contextmanager
from shutil import which

from autotune.commands.dashboard.command import open_dashboard

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright  # A GPU machine has none, and still collects these tests.

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=which("chromium"), args=FLAGS)


@contextmanager
def visiting(browser, url, width=1280):
    """An outside request is stopped, and fails the visit, as does any error or warning in the console."""
    page, faults = browser.new_page(viewport={"width": width, "height": 800}), []
    home = "/".join(url.split("/")[:3]) + "/" if url.startswith("http") else url
    page.route(lambda to: not to.startswith(home), lambda route: (faults.append(route.request.url), route.abort()))
    page.on("console", lambda message: message.type in ("error", "trace") and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.goto(url)
    page.wait_for_selector("body.drawn")
    yield page
    page.close()
    assert not faults


@contextmanager
def serving(folder):
    with open_dashboard(folder, 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            assert server.server_address[0] == "127.0.0.1"
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
