"""Messages between our own processes: JSON, so that nothing received is ever unpickled."""

import json
import socket
from multiprocessing.connection import Connection
from typing import Any

Message = dict[str, Any]


def send(connection: Connection, message: Message) -> bool:
    """False if the other end has gone."""
    try:
        connection.send_bytes(json.dumps(message).encode())
    except OSError:
        return False
    return True


def receive(connection: Connection, limit: int | None = None) -> Message | None:
    """None if the other end has gone."""
    try:
        message = json.loads(connection.recv_bytes(limit))
    except (EOFError, OSError, ValueError):
        return None
    return message if isinstance(message, dict) else None


def over_tcp(sock: socket.socket, patience: float) -> Connection:
    """A connection that the kernel breaks once the peer has been unreachable for `patience` seconds."""
    sock.setblocking(True)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 2, "TCP_USER_TIMEOUT": int(patience * 1000)}
    for name, value in options.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), min(value, 2**31 - 1))
    return Connection(sock.detach())
