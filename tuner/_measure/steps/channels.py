"""A socket for each instance of a launch, to which any of that instance's processes may connect."""

import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterable
from functools import partial

from tuner._measure.process.launch import Launch
from tuner._runtime.base.messages import Message, decode
from tuner._worker.protocol import CHANNEL

# A socket's path may be 107 bytes at most, so a longer TMPDIR is passed over.
_LONGEST_FOLDER = 70


class Channels:
    def __init__(self, count: int, on_message: Callable[[int, int, Message | None], None]) -> None:
        """`on_message` gets the numbers of the instance and the connection, and the message or, at its end, None."""
        self.folder = tempfile.mkdtemp("", "tune-", "/tmp" if len(tempfile.gettempdir()) > _LONGEST_FOLDER else None)
        self.variables = [{CHANNEL: os.path.join(self.folder, str(index))} for index in range(count)]
        self._on_message = on_message
        self._listeners = [socket.socket(socket.AF_UNIX) for _ in range(count)]
        self._connections: list[socket.socket] = []
        self._buffers: list[bytes] = []
        for listener, variables in zip(self._listeners, self.variables, strict=True):
            listener.bind(variables[CHANNEL])
            listener.listen()

    def listen(self, launch: Launch) -> None:
        """Messages then arrive whenever the launch is waited for."""
        for instance, listener in enumerate(self._listeners):
            launch.watch(listener.fileno(), partial(self._accept, launch, instance))

    def send(self, order: Message, numbers: Iterable[int]) -> None:
        line = order.encode()
        for number in numbers:
            # Its exit tells why.
            with contextlib.suppress(ConnectionError):
                self._connections[number].sendall(line)

    def close(self) -> None:
        for each in (*self._listeners, *self._connections):
            each.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _accept(self, launch: Launch, instance: int, descriptor: int) -> None:
        connection = self._listeners[instance].accept()[0]
        launch.watch(connection.fileno(), partial(self._receive, launch, instance, len(self._connections)))
        self._connections.append(connection)
        self._buffers.append(b"")

    def _receive(self, launch: Launch, instance: int, index: int, descriptor: int) -> None:
        try:
            data = self._connections[index].recv(1 << 20)
        except ConnectionError:
            data = b""
        if not data:
            launch.unwatch(descriptor)
            self._on_message(instance, index, None)
        *lines, self._buffers[index] = (self._buffers[index] + data).split(b"\n")
        for line in lines:
            self._on_message(instance, index, decode(line))
