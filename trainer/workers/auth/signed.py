"""A connection that decodes only what its peer has signed, in the order in which that was sent. It hides nothing."""

import hmac
import pickle
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

SIGNATURE_BYTES = 32


def sign(key: bytes, *parts: bytes) -> bytes:
    """Returns the HMAC of the parts. Each use begins with a label of its own, so that none can stand in for another."""
    return hmac.digest(key, b"".join(parts), "sha256")


class SignedConnection(Connection):
    """Each direction has its own key and count, so a message cannot be sent back, repeated or left out."""

    def __init__(self, descriptor: int, session: bytes, is_lead: bool) -> None:
        super().__init__(descriptor)
        down, up = sign(session, b"from the lead"), sign(session, b"to the lead")
        self._sending_key, self._receiving_key = (down, up) if is_lead else (up, down)
        self._pad, self._sent, self._received = sign(session, b"pad"), 0, 0

    def mask(self, key: bytes) -> bytes:
        """Encrypts a key for the peer, or decrypts the peer's. It is a one-time pad, and so serves only one key."""
        return bytes(a ^ b for a, b in zip(key, self._pad, strict=True))

    def send_bytes(self, message: bytes) -> None:  # type: ignore[override]
        super().send_bytes(sign(self._sending_key, self._sent.to_bytes(8), message) + message)
        self._sent += 1

    def recv_bytes(self) -> bytes:  # type: ignore[override]
        try:
            arrived = super().recv_bytes()
        except (MemoryError, OverflowError):  # The length that comes first is not signed.
            arrived = b""
        signature, message = arrived[:SIGNATURE_BYTES], arrived[SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, sign(self._receiving_key, self._received.to_bytes(8), message)):
            raise ConnectionAbortedError("a message was not signed with the job's key")
        self._received += 1
        return message

    def send(self, value: Any) -> None:
        self.send_bytes(bytes(ForkingPickler.dumps(value)))

    def recv(self) -> Any:
        return pickle.loads(self.recv_bytes())
