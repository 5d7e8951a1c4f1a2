"""optuna-dashboard on loopback, and read-only."""

from collections.abc import Iterable
from pathlib import Path
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import optuna_dashboard

from autotune.storage import Database
from autotune.study import Study
from trainer.errors import InputError


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True
    url = ""


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


def open_dashboard(folder: Path, port: int, storage: str | None = None) -> _Server:
    study = Study(folder, given=Database(storage) if storage else None)
    dashboard = optuna_dashboard.wsgi(study.storage)

    def read_only(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ["REQUEST_METHOD"] in ("GET", "HEAD"):
            return dashboard(environ, start_response)
        start_response("405 Method Not Allowed", [("Content-Type", "application/json"), ("Allow", "GET, HEAD")])
        return [b'{"reason": "This dashboard is read-only."}']

    try:
        server = make_server("127.0.0.1", port, read_only, _Server, _QuietHandler)
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from error
    server.url = f"http://127.0.0.1:{server.server_port}/dashboard/studies/{study.id}"
    return server
