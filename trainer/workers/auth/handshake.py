"""How the two ends of a TCP connection prove to each other that they have a key, which neither of them sends.

1. The lead sends a random challenge.
2. Its peer sends a greeting, which has a challenge of its own, and signs the challenge and the greeting.
3. The lead signs the same bytes under another label, or sends zeros to turn the peer away.

All three have fixed sizes, so nothing is decoded before the proof. multiprocessing's own challenge would not do. It
signs whatever it is sent, the same way in both directions, it blocks on a silent peer, and it protects nothing that
follows: whoever passed it on between two of our processes could then send a pickle to either.
"""

import hmac
import secrets
import selectors
import socket
import struct
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from trainer.workers.auth.signed import SIGNATURE_BYTES, SignedConnection, sign

HOST_TIMEOUT_S = 15  # A host whose kernel has not answered for this long is lost.
MAGIC = b"tp-autotune/1"
NONCE_BYTES = 32
GREETING = struct.Struct(f"!{len(MAGIC)}s{NONCE_BYTES}sI1024s")  # The last two are a number and a padded note.
DENIAL = bytes(SIGNATURE_BYTES)
STRANGERS = 128  # The connections that may wait unproven, besides those that are expected. The oldest gives way.


class Denied(ConnectionError):
    """The other end speaks this protocol, but does not have the same key."""


@dataclass(frozen=True)
class Arrival:
    """A peer that has greeted the lead. If it had no key, it has no pipe, and its number is only a claim."""

    number: int
    pipe: SignedConnection | None = None
    note: bytes = b""


def _connection(plain: socket.socket, key: bytes, transcript: bytes, is_lead: bool) -> SignedConnection:
    plain.settimeout(None)
    return SignedConnection(plain.detach(), sign(key, b"session", transcript), is_lead)


def _keep_alive(plain: socket.socket) -> None:
    """The kernel watches the peer, so that a process that is only busy does not look lost."""
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 2, socket.TCP_KEEPINTVL: 1}
    for option, value in (options | {socket.TCP_USER_TIMEOUT: 1000 * HOST_TIMEOUT_S}).items():
        plain.setsockopt(socket.IPPROTO_TCP, option, value)


def _read(plain: socket.socket, size: int) -> bytes:
    arrived = b""
    while len(arrived) < size:
        if not (more := plain.recv(size - len(arrived))):
            raise ConnectionResetError("the connection was closed")
        arrived += more
    return arrived


def connect(
    address: str, port: int, key: bytes, number: int, note: bytes = b"", wait_s: float | None = None
) -> SignedConnection:
    """Returns a connection to a lead that has proved `key`. With no `wait_s`, it waits while the lead's host lives."""
    with socket.create_connection((address, port), HOST_TIMEOUT_S) as plain:
        _keep_alive(plain)
        plain.settimeout(wait_s)
        if not (challenge := _read(plain, len(MAGIC) + NONCE_BYTES)).startswith(MAGIC):
            raise ConnectionError("another program, or another release of this one, listens there")
        greeting = GREETING.pack(MAGIC, secrets.token_bytes(NONCE_BYTES), number, note)
        plain.sendall(greeting + sign(key, b"agent", transcript := challenge + greeting))
        if not hmac.compare_digest(_read(plain, SIGNATURE_BYTES), sign(key, b"lead", transcript)):
            raise Denied("it does not have the same key")
        return _connection(plain, key, transcript, is_lead=False)


class Entrance(AbstractContextManager["Entrance"]):
    """The lead's end of the handshakes on one listener. It waits for no peer, so a silent one holds up no other."""

    def __init__(self, listener: socket.socket, keys: list[bytes], expected: int = 1) -> None:
        self._listener, self._keys, self._room = listener, keys, expected + STRANGERS
        self._unproven: dict[socket.socket, bytes] = {}  # This has each one's transcript, oldest first.
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def watch(self, pipe: Connection) -> None:
        """From now on, wait() raises EOFError if anything happens on `pipe`."""
        self._selector.register(pipe, selectors.EVENT_READ)

    def wait(self, deadline: float) -> Arrival | None:
        """Returns the next peer that greets, or None at the deadline. Others, such as port scans, are passed over."""
        while (left_s := deadline - time.monotonic()) > 0:
            for ready, _ in self._selector.select(left_s):
                if ready.fileobj is self._listener:
                    self._challenge()
                elif not isinstance(plain := ready.fileobj, socket.socket):
                    raise EOFError
                elif plain in self._unproven and (arrival := self._hear(plain)):
                    return arrival
        return None

    def _challenge(self) -> None:
        if len(self._unproven) >= self._room:
            self._release(next(iter(self._unproven))).close()
        with suppress(OSError), ExitStack() as on_error:
            plain = on_error.enter_context(self._listener.accept()[0])
            _keep_alive(plain)
            plain.setblocking(False)
            plain.sendall(challenge := MAGIC + secrets.token_bytes(NONCE_BYTES))
            self._selector.register(plain, selectors.EVENT_READ)
            self._unproven[plain] = challenge
            on_error.pop_all()

    def _hear(self, plain: socket.socket) -> Arrival | None:
        said, whole = self._unproven[plain], len(MAGIC) + NONCE_BYTES + GREETING.size + SIGNATURE_BYTES
        try:
            more = plain.recv(whole - len(said))
        except OSError:
            more = b""
        self._unproven[plain] = said = said + more
        if more and len(said) < whole:
            return None
        with suppress(OSError), self._release(plain):
            return self._answer(plain, said[:-SIGNATURE_BYTES], said[-SIGNATURE_BYTES:]) if more else None
        return None

    def _answer(self, plain: socket.socket, transcript: bytes, proof: bytes) -> Arrival | None:
        magic, _, number, note = GREETING.unpack(transcript[-GREETING.size :])
        if magic != MAGIC:
            return None
        for key in self._keys:
            if hmac.compare_digest(proof, sign(key, b"agent", transcript)):
                plain.sendall(sign(key, b"lead", transcript))
                return Arrival(number, _connection(plain, key, transcript, is_lead=True), note.rstrip(b"\0"))
        plain.sendall(DENIAL)
        return Arrival(number)

    def _release(self, plain: socket.socket) -> socket.socket:
        del self._unproven[plain]
        self._selector.unregister(plain)
        return plain

    def __exit__(self, *error: object) -> None:
        for plain in self._unproven:
            plain.close()
        self._selector.close()
