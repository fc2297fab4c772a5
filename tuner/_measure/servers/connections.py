"""A pool of connections that behaves as nginx's does: the one that was used last is used next."""

from dataclasses import dataclass
from types import SimpleNamespace

import aiohttp

# gunicorn closes an idle connection after two seconds, and a request that met that would be lost.
_IDLE_SECONDS = 1.0


@dataclass
class _Connection:
    session: aiohttp.ClientSession
    requests: int = 0


class Connections:
    def __init__(self, headers: dict[str, str], timeout: float, most_requests: int) -> None:
        """A connection is closed after `most_requests`."""
        self._headers, self._timeout, self._most_requests = headers, aiohttp.ClientTimeout(timeout), most_requests
        self._idle: list[_Connection] = []
        self._trace = aiohttp.TraceConfig()
        self._trace.on_request_headers_sent.append(_count_sending)

    async def request(self, url: str, data: bytes | None) -> tuple[int | None, bytes]:
        """The status and the content. A request that was dropped has no status, even if a second try got through."""
        connection, sent = self._idle.pop() if self._idle else self._new(), {"times": 0}
        method = "GET" if data is None else "POST"
        try:
            # A redirect could lead to a server that is not ours.
            asking = connection.session.request(method, url, data=data, allow_redirects=False, trace_request_ctx=sent)
            async with asking as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError, OSError):
            return None, b""
        finally:
            connection.requests += 1
            if connection.requests < self._most_requests:
                self._idle.append(connection)
            else:
                await connection.session.close()
        # aiohttp sends a GET again if its connection is reset.
        return (response.status, content) if sent["times"] <= 1 else (None, b"")

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().session.close()

    def _new(self) -> _Connection:
        connector = aiohttp.TCPConnector(keepalive_timeout=_IDLE_SECONDS)
        session = aiohttp.ClientSession(
            connector=connector, headers=self._headers, timeout=self._timeout, trace_configs=[self._trace]
        )
        return _Connection(session)


async def _count_sending(session: aiohttp.ClientSession, context: SimpleNamespace, details: object) -> None:
    context.trace_request_ctx["times"] += 1
