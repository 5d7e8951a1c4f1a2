"""Routes the dashboard's requests to the live report of a folder, its stamp, and optuna-dashboard's JSON and CSV."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

from autotune.dashboard.optuna_routes import OptunaRoutes, Response
from autotune.report.page import render_page
from autotune.report.run_log import holds_a_run
from autotune.report.write import render_report
from autotune.study.record import Study, holds_a_study
from autotune.study.storage import Database, storage_errors
from trainer.errors import InputError, RunError
from trainer.files import is_claimed
from trainer.run.records.ledger import EVENTS, FILE, TIMELINE

TEXT, HTML, JSON = "text/plain; charset=utf-8", "text/html; charset=utf-8", "application/json"
SHOWN_FILES = ("plan.json", "profile.json", "metrics.jsonl", FILE, EVENTS, TIMELINE)


def _answer(kind: str, text: str, status: str = "200 OK", cache: str = "no-store") -> Response:
    headers = [("Content-Type", kind), ("Cache-Control", cache), ("X-Content-Type-Options", "nosniff")]
    return status, headers, text.encode(errors="replace")


class Dashboard:
    """This is a WSGI application. Its folder may hold a study, a training run, both, or nothing yet."""

    def __init__(self, folder: Path, database: Database | None) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file. Give the --out folder of a search or of a training run.")
        self._folder, self._database, self._opening = folder, database, threading.Lock()
        self._optuna: OptunaRoutes | None = None
        self._ids: set[int] = set()  # These are of all the studies that the folder has had.
        self.home = f"/dashboard/studies/{optuna.study.id}" if (optuna := self._current()) else "/"

    def _current(self) -> OptunaRoutes | None:
        """Returns the routes of the study that the folder holds now."""
        with self._opening:
            if not holds_a_study(self._folder):
                self._optuna = None
            elif not (self._optuna and self._optuna.study.in_place):
                self._optuna = OptunaRoutes(self._folder, Study(self._folder, given=self._database))
                self._ids.add(self._optuna.study.id)
            return self._optuna

    def why_waiting(self) -> str | None:
        folder = self._folder
        if holds_a_study(folder) or holds_a_run(folder):
            return None
        if is_claimed(folder):
            return f"A job is starting in {folder}. It reads its data and starts its ranks first."
        state = "holds no search and no training run" if folder.exists() else "does not exist"
        return f"{folder} {state} yet. Start `autotune run` or `autotune train` with it as --out."

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
            start_response("405 Method Not Allowed", [("Content-Type", JSON), ("Allow", "GET, HEAD")])
            return [b'{"reason": "This dashboard is read-only."}']
        path = environ["PATH_INFO"].rstrip("/")
        is_page = bool(re.fullmatch(r"(/dashboard(/.*)?)?", path))
        try:
            with storage_errors(self._folder, self._database):
                status, headers, body = self._route(path, is_page, environ)
        except (InputError, RunError, OSError) as error:
            if is_page:
                status, headers, body = self._notice("The folder cannot be read.", str(error), "unread")
            elif path == "/stamp":  # An open page keeps what it has, and says why that is stale.
                status, headers, body = _answer(TEXT, str(error), "503 Service Unavailable")
            else:
                status, headers, body = _answer(JSON, json.dumps({"reason": str(error)}), "404 Not Found")
        start_response(status, headers)
        return [body]

    def _route(self, path: str, is_page: bool, environ: dict[str, Any]) -> Response:
        if path == "/plotly.js":
            return _answer("text/javascript; charset=utf-8", get_plotlyjs(), cache="max-age=3600")
        optuna = self._current()
        study = optuna.study if optuna else None
        if path == "/stamp":
            return _answer(TEXT, self._stamp(study))
        if not is_page:
            if not optuna:
                raise InputError(f"{self._folder} holds no study.")
            return optuna.answer(path, environ)
        if study and (named := re.match(r"/dashboard/studies/(\d{1,18})", path)) and int(named[1]) not in self._ids:
            return _answer(TEXT, "That is another folder's study. This one is at /.", "404 Not Found")
        stamp = self._stamp(study)  # Before the page is read, so that a change meanwhile brings another update.
        if why := self.why_waiting():
            return self._notice("Waiting for a search or a training run.", why, stamp)
        return _answer(HTML, render_report(self._folder, study, ended=False, live=stamp))

    def _notice(self, headline: str, cause: str, stamp: str) -> Response:
        title = self._folder.resolve().name
        return _answer(HTML, render_page("absent.html", title, [], live=stamp, headline=headline, cause=cause))

    def _stamp(self, study: Study | None) -> str:
        """Returns a text that changes whenever the page would."""
        seen: list[object] = [self._folder.exists(), is_claimed(self._folder)]
        if study:
            seen += [study.key, [trial.state for trial in study.outcomes()], len(study.turns())]
        for name in SHOWN_FILES:
            # Opening a file makes an NFS client ask its server, where a stat may be answered from its cache.
            with suppress(FileNotFoundError), (self._folder / name).open("rb") as file:
                seen.append((name, (status := os.fstat(file.fileno())).st_mtime_ns, status.st_size))
        return hashlib.sha256(repr(seen).encode()).hexdigest()[:16]
