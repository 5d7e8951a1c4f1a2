"""The report, live, beside optuna-dashboard's JSON and CSV routes. It changes nothing, and makes no file."""

import csv
import hashlib
import io
import ipaddress
import json
import re
import socket
import threading
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import optuna_dashboard
from plotly.offline import get_plotlyjs

from autotune.commands.dashboard.notes import study_note, trial_note
from autotune.report.display import as_cell
from autotune.report.findings import Findings
from autotune.report.page import render_page
from autotune.report.search_figures import search_figures
from autotune.report.write import render_report
from autotune.study.record import Study
from autotune.study.storage import Database, storage_errors
from trainer.errors import InputError, RunError
from trainer.files import is_claimed

TEXT, HTML, JSON = "text/plain; charset=utf-8", "text/html; charset=utf-8", "application/json"
Response = tuple[str, list[tuple[str, str]], bytes]


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True
    url = ""


class _Server6(_Server):
    address_family = socket.AF_INET6


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


def _answer(kind: str, text: str, status: str = "200 OK", cache: str = "no-store") -> Response:
    headers = [("Content-Type", kind), ("Cache-Control", cache), ("X-Content-Type-Options", "nosniff")]
    return status, headers, text.encode(errors="replace")


class _Dashboard:
    def __init__(self, folder: Path, database: Database | None) -> None:
        self._folder, self._database, self._opening = folder, database, threading.Lock()
        self._ids: set[int] = set()  # Of the studies that the folder has had.
        self._open()

    def _open(self) -> None:
        self.study = Study(self._folder, given=self._database)
        self._stock = optuna_dashboard.wsgi(self.study.storage)
        self._ids.add(self.study.id)

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
            start_response("405 Method Not Allowed", [("Content-Type", JSON), ("Allow", "GET, HEAD")])
            return [b'{"reason": "This dashboard is read-only."}']
        path = environ["PATH_INFO"].rstrip("/")
        is_page = bool(re.fullmatch(r"(/dashboard(/.*)?)?", path))
        try:
            with storage_errors(self._folder, self._database):
                status, headers, body = self._route(path, is_page, environ)
        except (InputError, RunError) as error:
            if is_page:
                page = render_page("absent.html", self._folder.name, [], live="absent", cause=str(error))
                status, headers, body = _answer(HTML, page)
            elif path == "/stamp":
                status, headers, body = _answer(TEXT, "absent")
            else:
                status, headers, body = _answer(JSON, json.dumps({"reason": str(error)}), "404 Not Found")
        start_response(status, headers)
        return [body]

    def _route(self, path: str, is_page: bool, environ: dict[str, Any]) -> Response:
        if path == "/plotly.js":
            return _answer("text/javascript; charset=utf-8", get_plotlyjs(), cache="max-age=3600")
        with self._opening:
            if not self.study.in_place:
                self._open()
        if path == "/stamp":
            return _answer(TEXT, self._stamp())
        if (named := re.match(r"/dashboard/studies/(\d{1,18})", path)) and int(named[1]) not in self._ids:
            return _answer(TEXT, "That is another folder's study. This one is at /.", "404 Not Found")
        if is_page:
            return _answer(HTML, render_report(self._folder, self.study, ended=False, live=self._stamp()))
        started: list[Any] = []
        body = b"".join(self._stock(environ, lambda *response: started.extend(response)))
        own = f"/api/studies/{self.study.id}"
        mends: dict[str, Callable[[str], str]] = {own: self._with_ours, f"{own}/param_importances": self._varied}
        mend = partial(self._as_cells, path == f"/csv/{self.study.id}") if path.startswith("/csv/") else mends.get(path)
        if mend and body and started[0].startswith("200"):
            body = mend(body.decode()).encode()
        return started[0], [(name, value) for name, value in started[1] if name != "Content-Length"], body

    def _stamp(self) -> str:
        """It changes when the page would."""
        study, files = self.study, [self._folder / name for name in ("plan.json", "profile.json")]
        times = [path.stat().st_mtime_ns for path in files if path.exists()]
        states = [trial.state for trial in study.outcomes()]
        seen = study.key, states, study.get("confirmation"), times, is_claimed(self._folder)
        return hashlib.sha256(repr(seen).encode()).hexdigest()[:16]

    def _with_ours(self, answer: str) -> str:
        """The best trial is the confirmation's winner, and one that failed there has failed."""
        detail, found = json.loads(answer), Findings(self._folder, self.study)

        def attach(to: dict[str, Any], note: str) -> None:
            to["note"]["body"] = f"{note}\n\n{to['note']['body']}"

        best = found.leader and found.leader.number
        if [trial["number"] for trial in detail["best_trials"]] != [best]:
            every = json.loads(b"".join(self._stock(_get(f"/api/studies/{self.study.id}"), lambda *_: None)))["trials"]
            detail["best_trials"] = [trial for trial in every if trial["number"] == best]
        attach(detail, study_note(found))
        for trial in (*detail["trials"], *detail["best_trials"]):
            attach(trial, trial_note(found, record := found.trials[trial["number"]]))
            trial["state"] = "Fail" if record.unconfirmed else trial["state"]
        for figure in search_figures(found):
            spec = figure.spec
            title = {"text": figure.title, "x": 0.01, "y": 0.98, "yanchor": "top"}
            spec["layout"] |= {"title": title, "margin": {"l": 8, "r": 12, "t": 90, "b": 8}}
            detail["plotly_graph_objects"].append({"id": figure.key, "graph_object": json.dumps(spec)})
        return json.dumps(detail)

    def _varied(self, answer: str) -> str:
        found, params = json.loads(answer), [t.params for t in self.study.trials() if t.state == "complete"]
        found["param_importances"] = [
            [entry for entry in entries if len({each.get(entry["name"]) for each in params}) > 1]
            for entries in found["param_importances"]
        ]
        return json.dumps(found)

    def _as_cells(self, own: bool, table: str) -> str:
        header, *rows = csv.reader(io.StringIO(table, newline=""))
        failed = {str(trial.number) for trial in self.study.outcomes() if trial.unconfirmed and own}
        for row in (row for row in rows if row[header.index("Number")] in failed):
            row[header.index("State")] = "FAIL"
        csv.writer(safe := io.StringIO()).writerows(map(as_cell, row) for row in (header, *rows))
        return safe.getvalue()


def _get(path: str) -> dict[str, Any]:
    return {"REQUEST_METHOD": "GET", "PATH_INFO": path, "wsgi.errors": io.StringIO()}


def open_dashboard(folder: Path, port: int, storage: str | None = None, host: str = "127.0.0.1") -> _Server:
    dashboard = _Dashboard(folder, Database(storage) if storage else None)
    try:
        server = (_Server6 if ":" in host else _Server)((host, port), _QuietHandler)
    except (OSError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on port {port} of {host}: {cause}. Choose another --port or --host."
        ) from error
    server.set_app(dashboard)
    address = ipaddress.ip_address(str(server.server_address[0]))
    if not address.is_loopback:
        warnings.warn(
            f"The dashboard listens on {address}, with no password. Whoever reaches it can read every study in its "
            "storage, with the paths and logs in them. An ssh tunnel to the default --host is safer.",
            stacklevel=2,
        )
    name = socket.gethostname() if address.is_unspecified else f"[{address}]" if address.version == 6 else address
    server.url = f"http://{name}:{server.server_port}/dashboard/studies/{dashboard.study.id}"
    return server
