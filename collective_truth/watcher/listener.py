"""The watcher's two ports. It listens on loopback alone, until the job turns out to have ranks on other hosts."""

import secrets
import selectors
import socket

from collective_truth.watcher.wire import Address

_BACKLOG = 4096
_KEEPALIVE_SECONDS = 30


class Listener:
    def __init__(self, selector: selectors.BaseSelector) -> None:
        self._selector = selector
        self._local, self._remote = socket.socket(), socket.socket()
        self._local.bind(("127.0.0.1", 0))
        # This only reserves the port: nothing can connect to it before `listen`.
        self._remote.bind(("", 0))
        local_port, remote_port = self._local.getsockname()[1], self._remote.getsockname()[1]
        self.address = Address([socket.gethostname()], local_port, remote_port, secrets.token_hex(16))
        self.admits_other_hosts = False
        self._listen(self._local)

    def _listen(self, port: socket.socket) -> None:
        port.listen(_BACKLOG)
        port.setblocking(False)
        self._selector.register(port, selectors.EVENT_READ)

    def admit_other_hosts(self) -> None:
        if not self.admits_other_hosts:
            self.admits_other_hosts = True
            self._listen(self._remote)


def keep_alive(connection: socket.socket) -> None:
    """Has the kernel end a connection whose other host has gone."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
