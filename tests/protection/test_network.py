"""A trial reaches what it has started, and nothing else. Every server here is the test's own, on loopback."""

import contextlib
import ctypes
import os
import socket
import subprocess
import sys

import pytest

from tests.helpers import knob_study, tune, tune_json, write
from tests.measuring import applied, measure, program
from tests.protection.systems import VIEW, launched, needs_namespaces, on_both, python

pytestmark = needs_namespaces

EVERY_WAY = """
import ctypes, socket, sys
tcp, udp, abstract = int(sys.argv[1]), int(sys.argv[2]), "\\0" + sys.argv[3]
datagram = lambda: socket.socket(type=socket.SOCK_DGRAM)

def unix(name, kind=socket.SOCK_STREAM):
    client = socket.socket(socket.AF_UNIX, kind)
    client.connect(name) if kind == socket.SOCK_STREAM else client.sendto(b".", name)

def after_failing_to_bind(name):
    try:
        socket.socket(socket.AF_UNIX).bind(name)
    except OSError:
        unix(name)

def connected():
    client = datagram()
    client.connect(("127.0.0.1", udp))
    client.send(b".")

ways = [
    lambda: socket.create_connection(("localhost", tcp)),
    lambda: socket.create_connection(("0.0.0.0", tcp)),
    lambda: socket.socket(socket.AF_INET6).connect(("::ffff:127.0.0.1", tcp)),
    lambda: datagram().sendto(b".", ("127.0.0.1", udp)),
    lambda: datagram().sendmsg([b"."], [], 0, ("127.0.0.1", udp)),
    connected,
    lambda: unix("stream"),
    lambda: unix("link"),
    lambda: unix("datagrams", socket.SOCK_DGRAM),
    lambda: unix(abstract),
    lambda: after_failing_to_bind("stream"),
    lambda: after_failing_to_bind(abstract),
]
for way in ways:
    try:
        way()
        print("reached", end=" ")
    except ConnectionRefusedError:
        print("refused", end=" ")
"""


@pytest.fixture
def servers():
    """The arguments that name them, and a function that counts what has arrived."""
    abstract = f"test-{os.urandom(8).hex()}"
    kinds = [
        (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        (socket.AF_UNIX, socket.SOCK_STREAM, "stream"),
        (socket.AF_UNIX, socket.SOCK_DGRAM, "datagrams"),
        (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{abstract}"),
    ]
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket(family, kind)) for family, kind, _ in kinds]
        for each, (_, kind, address) in zip(sockets, kinds, strict=True):
            each.bind(address)
            each.setblocking(False)
            if kind == socket.SOCK_STREAM:
                each.listen(1000)
        os.symlink("stream", "link")

        def arrived():
            count = 0
            for each in sockets:
                with contextlib.suppress(BlockingIOError):
                    while each.accept() if each.type == socket.SOCK_STREAM else each.recv(1):
                        count += 1
            return count

        yield [sockets[0].getsockname()[1], sockets[1].getsockname()[1], abstract], arrived


@on_both
def test_no_kind_of_socket_reaches_another_program_unless_that_is_allowed(servers, system):
    arguments, arrived = servers
    told = launched(system, python(EVERY_WAY, *arguments))
    assert told.startswith("refused " * 12) and arrived() == 0
    assert f"tried to reach 127.0.0.1:{arguments[0]}" in told and f"127.0.0.1:{arguments[1]}" in told
    assert launched(system, python(EVERY_WAY, *arguments), allow_network=True) == "reached " * 12
    assert arrived() == 12


def test_the_network_stays_blocked_in_place(servers):
    assert launched(VIEW, python(EVERY_WAY, *servers[0]), in_place=True).startswith("refused " * 12)


OWN = """
import os, socket, subprocess, sys
for address in (("", 0), ("127.0.0.1", 0), "own", ""):
    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
    server = socket.socket(family)
    server.bind(address)
    server.listen()
    name = server.getsockname()
    if name == "own":
        os.rename("own", name := "renamed")
    child = f"import socket; s = socket.socket({family.value}); s.connect({name!r}); s.sendmsg([b'stream '])"
    subprocess.run([sys.executable, "-c", child], check=True)
    print(server.accept()[0].recv(9).decode(), end="")
server, client = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 0))
client.sendto(b"datagram", server.getsockname())
server.sendto(*server.recvfrom(9))
print(client.recv(9).decode())
"""


@on_both
def test_a_trials_own_processes_talk_to_each_other(system):
    assert launched(system, python(OWN)) == "stream " * 4 + "datagram"


def test_a_trial_does_not_join_another_servers_port():
    joins = "import socket, sys; socket.create_server(('127.0.0.1', int(sys.argv[1])), reuse_port=True)"
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        assert "Address already in use" in launched("as it is", python(joins, other.getsockname()[1]))


@pytest.mark.skipif(ctypes.CDLL(None).syscall(444, None, 0, 1) < 6, reason="needs the Landlock of Linux 6.12")
def test_a_trial_signals_only_its_own_processes():
    with subprocess.Popen(["sleep", "60"]) as other:
        told = launched("as it is", f"sleep 60 & kill $! || exit 0; kill {other.pid}")
        is_alive = other.poll() is None
        other.kill()
    assert is_alive and "not permitted" in told


def test_a_name_is_reported_and_no_query_or_packet_leaves():
    """In a network of the test's own, where the name server and the remote host are on its loopback device."""
    write("resolv.conf", "nameserver 127.0.0.1\n")
    write(
        "host.py",
        "import socket, subprocess, sys\n"
        "server = socket.socket(type=socket.SOCK_DGRAM)\n"
        "server.bind(('127.0.0.1', 53)), server.setblocking(False)\n"
        "subprocess.run(sys.argv[1:], check=True)\n"
        "try: print(server.recv(99))\n"
        "except BlockingIOError: print('no query')",
    )
    up = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))"
    setup = f'mount --bind resolv.conf /etc/resolv.conf; "$0" -c "{up}"; exec "$0" host.py "$@"'
    system = ("unshare", "-Urnm", "sh", "-ec", setup, sys.executable)
    lookup = python("import socket; socket.getaddrinfo('queue.test', 5432)")
    told = launched(system, lookup, python("import socket; socket.create_connection(('192.0.2.7', 5432))"))
    assert "tried to reach queue.test," in told and "tried to reach 192.0.2.7:5432," in told
    assert told.endswith("no query")


def connects(port, then=""):
    return f"{sys.executable} -Sc 'import socket; socket.create_connection((\"127.0.0.1\", {port}))' {then}"


def test_a_study_stops_with_the_address_and_both_ways_on(servers):
    (port, *_), arrived = servers
    study = ["--trials", 1, *knob_study(f"set -e; {connects(port)}; echo cost: 1")]
    told = tune(*study, code=2).stderr
    assert f"127.0.0.1:{port}" in told and "Run it once yourself" in told and "--allow-network" in told
    assert arrived() == 0
    first_line = tune("--allow-network", *study).stderr.splitlines()[0]
    assert "about 20 times" in first_line and "stopped midway" in first_line and arrived() > 0
    assert "--allow-network" in tune("verify", "studies/knob/best.env", code=2).stderr and arrived() == 0


def test_a_program_that_runs_all_the_same_has_the_address_in_its_result(servers):
    (port, *_), arrived = servers
    result = tune_json("--trials", 1, *knob_study(f"{connects(port, '2>&1')}; echo cost: 1"))
    assert sum(f"tried to reach 127.0.0.1:{port}" in each for each in result["warnings"]) == 1 and arrived() == 0


def test_a_program_that_retries_for_ever_is_stopped(servers):
    (port, *_), _ = servers
    code = f"import socket, time\nwhile socket.socket().connect_ex(('127.0.0.1', {port})): time.sleep(1)"
    told = launched(VIEW, python(code))
    assert "wait and try again" in told and f"127.0.0.1:{port}" in told


def test_a_model_that_is_not_in_the_cache_names_the_hub(tmp_path):
    code = "import huggingface_hub; huggingface_hub.hf_hub_download('nobody/nothing', 'config.json')"
    told = tune("--", *python(code), code=2, env={"HF_HOME": str(tmp_path)}).stderr
    assert "huggingface.co" in told and "Run it once yourself" in told


def test_loader_workers_hand_their_batches_over():
    code = """
data = torch.utils.data.TensorDataset(torch.randn(4000, 8))
model = nn.Linear(8, 8)
while True:
    for (x,) in torch.utils.data.DataLoader(data, 4, num_workers=2):
        model(x)
"""
    measurement = measure(program(code))
    assert applied(measurement) and not measurement.warnings
