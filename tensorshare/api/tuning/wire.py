"""The connection between a trial's job and the process that has the study.

It is a Unix socket with an abstract name, so it needs no file and vanishes with its process. Messages are
pickles, so each end first checks that the other is the same user.
"""

import os
import secrets
import socket
import struct
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tensorshare.core.pickling import unpacked
from tensorshare.hook._tensorshare_call import pickled

_CREDENTIALS = struct.Struct("iII")  # These are the peer's process, user and group.


class Request(NamedTuple):
    """A job's request for an attribute of its trial, or with `arguments` for a call of that attribute.

    Attributes:
        path: The names that lead to the attribute, such as `("study", "best_value")`.
    """

    path: tuple[str, ...]
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None


class Reply(NamedTuple):
    """The answer to a request. `stays` is True for a method or a study, which the job may only refer to."""

    value: Any = None
    error: Exception | None = None
    stays: bool = False


class Listener:
    """The socket to which the jobs of one search connect."""

    def __init__(self, address: str | None = None) -> None:
        self.address = address or f"\0tensorshare-{secrets.token_hex(12)}"
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.bind(self.address)
        self.socket.listen(socket.SOMAXCONN)

    def accept(self) -> "Connection | None":
        """Return the connection that is waiting, or None if it is another user's."""
        try:
            return _checked(self.socket.accept()[0])
        except PermissionError:
            return None


def connect(address: str) -> Connection:
    """Connect to a listener. Raise `OSError` if it is gone, or is another user's."""
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(address)
        return _checked(client)


def send(connection: Connection, message: object) -> None:
    """Send any message that can be pickled. Tensors go as copies on the CPU."""
    connection.send_bytes(pickled(message))


def receive(connection: Connection) -> Any:
    """Wait for a message. Raise `EOFError` or `OSError` if the other end has gone."""
    return unpacked(connection.recv_bytes())


def _checked(peer: socket.socket) -> Connection:
    with peer:
        _, user, _ = _CREDENTIALS.unpack(
            peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        )
        if user != os.geteuid():
            raise PermissionError("The other end of the connection is another user's.")
        peer.setblocking(True)  # A library may have set a default timeout.
        return Connection(peer.detach())
