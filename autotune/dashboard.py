"""optuna-dashboard, read-only. Our figures and notes go into its answers, so the study stores none of them."""

import csv
import io
import ipaddress
import json
import socket
import warnings
from collections.abc import Iterable
from pathlib import Path
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import optuna_dashboard

from autotune.history import as_cell
from autotune.report.findings import Findings
from autotune.report.notes import study_note, trial_note
from autotune.report.search_figures import search_figures
from autotune.storage import Database
from autotune.study import Study
from trainer.errors import InputError


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True
    url = ""


class _Server6(_Server):
    address_family = socket.AF_INET6


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Dashboard:
    def __init__(self, folder: Path, study: Study) -> None:
        self._folder, self._study, self._stock = folder, study, optuna_dashboard.wsgi(study.storage)

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
            start_response("405 Method Not Allowed", [("Content-Type", "application/json"), ("Allow", "GET, HEAD")])
            return [b'{"reason": "This dashboard is read-only."}']
        path = environ["PATH_INFO"].rstrip("/")
        if path != f"/api/studies/{self._study.id}" and not path.startswith("/csv/"):
            return self._stock(environ, start_response)
        started: list[Any] = []
        body = b"".join(self._stock(environ, lambda *response: started.extend(response)))
        status, headers = started[0], [(name, value) for name, value in started[1] if name != "Content-Length"]
        if body and status.startswith("200"):
            body = (_as_cells if path.startswith("/csv/") else self._with_ours)(body.decode()).encode()
        start_response(status, headers)
        return [body]

    def _with_ours(self, answer: str) -> str:
        detail, found = json.loads(answer), Findings(self._folder, self._study)

        def attach(to: dict[str, Any], note: str) -> None:
            to["note"]["body"] = f"{note}\n\n{to['note']['body']}"

        attach(detail, study_note(found))
        for trial in (*detail["trials"], *detail["best_trials"]):
            attach(trial, trial_note(found, found.trials[trial["number"]]))
        for figure in search_figures(found):
            spec = figure.spec
            title = {"text": figure.title, "x": 0.01, "y": 0.98, "yanchor": "top"}
            spec["layout"] |= {"title": title, "margin": {"l": 8, "r": 12, "t": 90, "b": 8}}
            detail["plotly_graph_objects"].append({"id": figure.key, "graph_object": json.dumps(spec)})
        return json.dumps(detail)


def _as_cells(table: str) -> str:
    csv.writer(safe := io.StringIO()).writerows(map(as_cell, row) for row in csv.reader(io.StringIO(table, newline="")))
    return safe.getvalue()


def open_dashboard(folder: Path, port: int, storage: str | None = None, host: str = "127.0.0.1") -> _Server:
    study = Study(folder, given=Database(storage) if storage else None)
    try:
        server = (_Server6 if ":" in host else _Server)((host, port), _QuietHandler)
    except (OSError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on port {port} of {host}: {cause}. Choose another --port or --host."
        ) from error
    server.set_app(_Dashboard(folder, study))
    address = ipaddress.ip_address(str(server.server_address[0]))
    if not address.is_loopback:
        warnings.warn(
            f"The dashboard listens on {address}, with no password. Whoever reaches it can read every study in its "
            "storage, with the paths and logs in them. An ssh tunnel to the default --host is safer.",
            stacklevel=2,
        )
    name = socket.gethostname() if address.is_unspecified else f"[{address}]" if address.version == 6 else address
    server.url = f"http://{name}:{server.server_port}/dashboard/studies/{study.id}"
    return server
