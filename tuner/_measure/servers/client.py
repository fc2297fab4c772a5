"""Sends the requests. Under load it keeps its connections alive, as a proxy does."""

import asyncio
import contextlib
import gc
import itertools
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

from tuner._measure.servers.connections import Connections
from tuner._measure.servers.requests_file import Body

# The replies to this many of the first bodies are kept and compared.
COMPARED = 100
# Within the usual limit of 1,024 open files.
_MOST_OPEN = 700
# A window is given up once this share of its requests has been late: it can only fail.
_HOPELESS_SHARE = 0.15
_WATCH_SECONDS = 0.1
# A connection stays with one instance, so a proxy's few may all lie on the same. A window must meet that luck too,
# and so goes through many of them.
_REQUESTS_A_CONNECTION = 32


@dataclass(frozen=True)
class Reply:
    body: int
    # From when it was due.
    latency: float
    # How long after that it was sent.
    lag: float
    status: int | None
    content: bytes = b""

    @property
    def is_good(self) -> bool:
        return self.status is not None and 200 <= self.status < 300


@dataclass(frozen=True)
class Window:
    replies: list[Reply]
    seconds: float
    # Of the generator.
    cpu_seconds: float

    @property
    def served_rate(self) -> float:
        return sum(reply.is_good for reply in self.replies) / self.seconds


_Send = Callable[[int, float], Awaitable[Reply]]


class Client:
    def __init__(self, url: str, bodies: Sequence[Body], headers: dict[str, str], watch: Callable[[], None]) -> None:
        """`watch` is called now and then while requests are under way, and ends them by raising."""
        self._url, self._bodies, self._watch = url, bodies, watch
        has_type = bodies[0].content is None or "content-type" in map(str.lower, headers)
        self._headers = headers if has_type else headers | {"Content-Type": "application/json"}
        self._ended = threading.Event()

    def open_loop(self, due: Sequence[float], timeout: float, late_after: float) -> Window:
        """Each request goes out when it is due, whatever the replies do."""

        async def load(send: _Send) -> list[Reply]:
            tasks, began, ended, late = [], time.monotonic(), 0, 0

            def count(task: "asyncio.Future[Reply]") -> None:
                nonlocal ended, late
                ended, late = ended + 1, late + (not task.result().is_good or task.result().latency > late_after)

            for index, moment in enumerate(due):
                await asyncio.sleep(began + moment - time.monotonic())
                if late > _HOPELESS_SHARE * len(due) or index - ended > _MOST_OPEN or self._ended.is_set():
                    break
                tasks.append(asyncio.ensure_future(send(index % len(self._bodies), began + moment)))
                tasks[-1].add_done_callback(count)
            return await asyncio.gather(*tasks)

        return self._run(load, timeout, _REQUESTS_A_CONNECTION)

    def in_turn(self, bodies: Iterable[int], callers: int, timeout: float) -> Window:
        """Each caller waits for its reply before it sends the next, and gives up after a time-out.

        Each request has a connection of its own, so that the kernel deals them among all the instances.
        """
        shared = itertools.takewhile(lambda _: not self._ended.is_set(), bodies)

        async def call(send: _Send) -> list[Reply]:
            replies = []
            for index in shared:
                replies.append(await send(index % len(self._bodies), time.monotonic()))
                if replies[-1].latency >= timeout:
                    break
            return replies

        async def load(send: _Send) -> list[Reply]:
            return [reply for own in await asyncio.gather(*(call(send) for _ in range(callers))) for reply in own]

        return self._run(load, timeout, 1)

    def _run(self, load: Callable[[_Send], Awaitable[list[Reply]]], timeout: float, most_requests: int) -> Window:
        """In a thread, since the caller's own may have an event loop already."""
        pool, collects = ThreadPoolExecutor(1), gc.isenabled()
        # A full collection would hold requests up for a tenth of a second.
        gc.disable()
        try:
            future = pool.submit(asyncio.run, self._timed(load, Connections(self._headers, timeout, most_requests)))
            while wait([future], _WATCH_SECONDS).not_done:
                self._watch()
            return future.result()
        except BaseException:
            self._ended.set()
            raise
        finally:
            pool.shutdown(wait=False)
            if collects:
                gc.enable()

    async def _timed(self, load: Callable[[_Send], Awaitable[list[Reply]]], connections: Connections) -> Window:
        async def send(index: int, due: float) -> Reply:
            lag = time.monotonic() - due
            status, content = await connections.request(self._url, self._bodies[index].content)
            return Reply(index, time.monotonic() - due, lag, status, content if index < COMPARED else b"")

        async with contextlib.aclosing(connections):
            began, computed = time.monotonic(), time.process_time()
            replies = await load(send)
            return Window(replies, time.monotonic() - began, time.process_time() - computed)
