"""The load generator's connections, seen from a server on loopback."""

import collections
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tuner._measure.servers.client import Client
from tuner._measure.servers.requests_file import Body

pytestmark = pytest.mark.quick


@pytest.fixture
def served():
    """A client, and the port that each request came from. The request with the number in `drops` gets no reply."""
    ports, drops = [], []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            ports.append(self.client_address[1])
            self.close_connection = len(ports) in drops
            if not self.close_connection:
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield Client(f"http://127.0.0.1:{server.server_port}/", [Body()], {}, lambda: None), ports, drops
        server.shutdown()


def test_load_goes_over_kept_connections_that_are_renewed(served):
    client, ports, _ = served
    window = client.open_loop([index / 200 for index in range(100)], 30, 30)
    assert all(reply.is_good for reply in window.replies) and 1 < max(collections.Counter(ports).values()) <= 32


def test_a_get_that_was_dropped_is_late_though_a_second_try_gets_through(served):
    client, _, drops = served
    drops.append(3)
    replies = client.open_loop([index / 50 for index in range(6)], 30, 30).replies
    assert sum(not reply.is_good for reply in replies) == 1
