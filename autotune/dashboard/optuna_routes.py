"""Serves optuna-dashboard's JSON and CSV routes, with the winner and the failures that the confirmation found."""

import csv
import io
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import optuna_dashboard

from autotune.dashboard.notes import study_note, trial_note
from autotune.report.display import as_cell
from autotune.report.findings import Findings
from autotune.study.record import Study

Response = tuple[str, list[tuple[str, str]], bytes]


class OptunaRoutes:
    def __init__(self, folder: Path, study: Study) -> None:
        self._folder, self.study, self._stock = folder, study, optuna_dashboard.wsgi(study.storage)

    def answer(self, path: str, environ: dict[str, Any]) -> Response:
        started: list[Any] = []
        body = b"".join(self._stock(environ, lambda *response: started.extend(response)))
        own = f"/api/studies/{self.study.id}"
        mends: dict[str, Callable[[str], str]] = {own: self._with_ours, f"{own}/param_importances": self._varied}
        mend = partial(self._as_cells, path == f"/csv/{self.study.id}") if path.startswith("/csv/") else mends.get(path)
        if mend and body and started[0].startswith("200"):
            body = mend(body.decode()).encode()
        return started[0], [(name, value) for name, value in started[1] if name != "Content-Length"], body

    def _with_ours(self, answer: str) -> str:
        """Makes the confirmation's winner the best trial, marks those that failed there, and adds our notes."""
        detail, found = json.loads(answer), Findings(self._folder, self.study)

        def attach(to: dict[str, Any], note: str) -> None:
            to["note"]["body"] = f"{note}\n\n{to['note']['body']}"

        best = found.leader and found.leader.number
        if [trial["number"] for trial in detail["best_trials"]] != [best]:
            get = {"REQUEST_METHOD": "GET", "PATH_INFO": f"/api/studies/{self.study.id}", "wsgi.errors": io.StringIO()}
            every = json.loads(b"".join(self._stock(get, lambda *_: None)))["trials"]
            detail["best_trials"] = [trial for trial in every if trial["number"] == best]
        attach(detail, study_note(found))
        for trial in (*detail["trials"], *detail["best_trials"]):
            attach(trial, trial_note(found, record := found.trials[trial["number"]]))
            trial["state"] = "Fail" if record.unconfirmed else trial["state"]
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
