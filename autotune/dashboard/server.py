"""Serves the dashboard. It answers only to its own names, changes nothing, and makes no file."""

import ipaddress
import socket
import warnings
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from autotune.dashboard.hosts import OwnNames
from autotune.dashboard.routes import Dashboard
from autotune.study.storage import Database
from trainer.errors import InputError


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True
    names: OwnNames
    url = ""
    waiting: str | None = None  # This says why it had nothing to show when it started.


class _Server6(_Server):
    address_family = socket.AF_INET6


class _Handler(WSGIRequestHandler):
    server: _Server
    error_content_type = "text/plain; charset=utf-8"
    error_message_format = "%(explain)s\n"

    def parse_request(self) -> bool:
        """Checks the Host before any route is chosen."""
        if not super().parse_request():
            return False
        hosts = self.headers.get_all("Host", [])
        if len(hosts) == 1 and self.server.names.include(hosts[0].strip(), self.connection.getsockname()[0]):
            return True
        remedy = "Open the address that it printed, or start it with --allow-host NAME."
        self.send_error(HTTPStatus.FORBIDDEN, explain=f"This dashboard answers only to its own names. {remedy}")
        return False

    def log_message(self, format: str, *args: Any) -> None:
        pass


def open_dashboard(
    folder: Path, port: int, storage: str | None = None, host: str = "127.0.0.1", allowed_hosts: Sequence[str] = ()
) -> _Server:
    names, dashboard = OwnNames(host, allowed_hosts), Dashboard(folder, Database(storage) if storage else None)
    try:
        server = (_Server6 if ":" in host else _Server)((host, port), _Handler)
    except (OSError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on port {port} of {host}: {cause}. Choose another --port or --host."
        ) from error
    server.set_app(dashboard)
    address = ipaddress.ip_address(str(server.server_address[0]))
    if not address.is_loopback:
        names.add_this_machine()
        warnings.warn(
            f"The dashboard listens on {address}, with no password. Whoever reaches it can read every study in its "
            "storage, with the paths and logs in them. An ssh tunnel to the default --host is safer.",
            stacklevel=2,
        )
    name = socket.gethostname() if address.is_unspecified else f"[{address}]" if address.version == 6 else address
    server.names, server.waiting = names, dashboard.why_waiting()
    server.url = f"http://{name}:{server.server_port}{dashboard.home}"
    return server
