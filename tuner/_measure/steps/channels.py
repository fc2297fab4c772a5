"""One socket to each instance of a launch, and the messages that have come in on them."""

import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from tuner._core.messages import Message, decode
from tuner._measure.process.launch import Launch
from tuner._worker.protocol import CHANNEL

# A socket's path may be 107 bytes at most, so a longer TMPDIR is passed over.
_LONGEST_FOLDER = 70


class Channels:
    def __init__(self, count: int, is_reply: Callable[[Message], bool]) -> None:
        """`is_reply` sees each message as it arrives, and tells whether it belongs in the inbox."""
        self.inboxes: list[list[Any]] = [[] for _ in range(count)]
        self._is_reply = is_reply
        self._buffers = [b""] * count
        self._folder = tempfile.mkdtemp("", "tune-", "/tmp" if len(tempfile.gettempdir()) > _LONGEST_FOLDER else None)
        self._sockets = [socket.socket(socket.AF_UNIX) for _ in range(count)]
        self.variables = [{CHANNEL: os.path.join(self._folder, str(index))} for index in range(count)]
        for listener, variables in zip(self._sockets, self.variables, strict=True):
            listener.bind(variables[CHANNEL])
            listener.listen(1)

    def listen(self, launch: Launch) -> None:
        """Messages then arrive whenever the launch is waited for."""
        for index, listener in enumerate(self._sockets):
            launch.watch(listener.fileno(), partial(self._accept, launch, index))

    def send(self, order: Message) -> None:
        line = order.encode()
        for channel in self._sockets:
            # Its exit tells why.
            with contextlib.suppress(ConnectionError):
                channel.sendall(line)

    def close(self) -> None:
        for channel in self._sockets:
            channel.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _accept(self, launch: Launch, index: int, descriptor: int) -> None:
        launch.unwatch(descriptor)
        with self._sockets[index] as listener:
            self._sockets[index] = listener.accept()[0]
        launch.watch(self._sockets[index].fileno(), partial(self._receive, launch, index))

    def _receive(self, launch: Launch, index: int, descriptor: int) -> None:
        try:
            data = self._sockets[index].recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            launch.unwatch(descriptor)
        *lines, self._buffers[index] = (self._buffers[index] + data).split(b"\n")
        self.inboxes[index] += filter(self._is_reply, map(decode, lines))
