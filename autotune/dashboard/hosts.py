"""Decides which host names the dashboard answers to.

Any web page can point a name of its own at 127.0.0.1, and then read what is served there: DNS rebinding. Its requests
carry that name as their Host. The port in a Host is not checked, since an ssh tunnel may have any.
"""

import ipaddress
import re
import socket
from collections.abc import Sequence
from contextlib import suppress

from trainer.errors import InputError

HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d{0,5})?", re.ASCII | re.IGNORECASE)


def _name_in(host: str) -> str | None:
    """Returns the one spelling of a Host's name or address, or None if it is malformed."""
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return str(getattr(address, "ipv4_mapped", None) or address)
    if not (parts := HOST.fullmatch(host)):
        return None
    if parts["address"]:
        return _name_in(parts["address"]) if ":" in parts["address"] else None
    return parts["name"].lower().removesuffix(".")


class OwnNames:
    def __init__(self, host: str, allowed: Sequence[str]) -> None:
        """`host` is where the server listens, as the user typed it."""
        for name in allowed:
            if not _name_in(name):
                raise InputError(f"--allow-host is {name!r}. Give a host's name or address, such as gpu1.example.org.")
        self._names = set(filter(None, map(_name_in, ["localhost", host, *allowed])))

    def add_this_machine(self) -> None:
        machine = socket.gethostname()
        self._names |= set(filter(None, map(_name_in, [machine, machine.partition(".")[0], socket.getfqdn()])))

    def include(self, host: str, reached_at: str) -> bool:
        """`reached_at` is the address of ours that the request came to."""
        if not (name := _name_in(host)):
            return False
        with suppress(ValueError):
            if ipaddress.ip_address(name).is_loopback:
                return True
        return name in self._names or name == _name_in(reached_at)
