"""Real servers under real load."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import urllib.request
from dataclasses import replace
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.browser import check_report
from tests.helpers import REPOSITORY, TUNE, environment, free_port, needs_two_cpus, tune, tune_json, wait_until, write
from tests.measuring import applied, measure
from tuner._api.work import read_work
from tuner._core.errors import InputError
from tuner._core.failures import Cause
from tuner._measure.interface import Request
from tuner._measure.job import Job
from tuner._measure.local import LocalMeasurer
from tuner._measure.scenarios import scenario_of
from tuner._measure.servers.requests_file import read_bodies
from tuner._measure.work_options import WorkOptions
from tuner._space.plan import LaunchPlan

pytestmark = pytest.mark.thorough

URL = "http://127.0.0.1:{port}/"
SERVER = (sys.executable, str(REPOSITORY / "tests/fixtures/queue_server.py"), "{port}")
SECRET = ["--header", "Authorization: Bearer hunter2-secret"]
BIN = Path(sys.executable).parent


def bodies():
    return write("bodies.jsonl", "".join(f'{{"x": {number}}}\n' for number in range(1, 9)))


def job_of(*command, url=URL):
    return read_work(WorkOptions(command, serve=url, requests=Path(bodies())))[0]


def test_a_study_holds_a_rate_and_stores_no_header():
    """No time is asserted: the rate only cannot exceed what the server's waits allow."""
    study = ["--serve", URL, "--requests", bodies(), "--max-p99", "1s", "--trials", 1, *SECRET]
    result = tune_json(*study, "--set", "openmp=gnu", "--", *SERVER, 2)
    assert result["throughput"]["unit"] == "requests/s" and 0 < result["throughput"]["baseline"] < 500
    assert result["late"]["of"] >= 473 and result["latency"]["baseline"]["p99"] < 1
    assert "differ from one another in pid" in str(result["warnings"])
    check_report()
    assert "Latency against the rate" in Path("checked.html").read_text()
    assert not [path for path in Path("studies").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert "header Authorization" in tune("verify", result["env_file"], code=2).stderr
    manifest = yaml.safe_load(tune("export", "--format", "k8s").stdout)
    kubernetes_validate.validate(manifest, "1.33", strict=True)
    assert manifest["kind"] == "Deployment" and "8000" in manifest["spec"]["template"]["spec"]["containers"][0]["args"]


def test_a_limit_that_nothing_meets_is_said_with_the_best_latency():
    result = tune_json("--serve", URL, "--max-p99", "1ms", "--trials", 1, "--one-at-a-time", "--", *SERVER, 5)
    assert "No settings meet the limit at any rate. The best p99 seen was" in result["reason"]
    assert (result["verdict"], result["throughput"]["recommended"]) == ("no_gain", 0)


def test_a_fast_and_wrong_server_fails():
    failure = measure(job_of(*SERVER, "1", "{fault}"), "fault=none,wrong", late_after=1).failure
    assert (failure.cause, failure.in_reference) == (Cause.ACCURACY, False) and "y moved" in failure.detail


def test_replies_are_held_to_the_baselines_even_where_it_is_not_the_reference():
    job, (right, wrong) = (
        job_of(*SERVER, "1", "{fault}"),
        (LaunchPlan(placeholders={"fault": f}) for f in ("", "wrong")),
    )
    with contextlib.closing(LocalMeasurer(job, scenario_of(job).survey())) as measurer:
        assert "y moved" in measurer.measure(Request(wrong, wrong, holds=100, baseline=right)).failure.detail


@pytest.mark.parametrize(
    ("fault", "message", "logged"),
    [
        ("deaf", "was not listening on port", "still loading"),
        ("dies", "under load, it exited with code 3", "out of luck"),
        ("refuses", "refused the request on line 1, with status 403", "no entry for ***"),
    ],
)
def test_a_broken_server_gets_an_error_with_its_log(fault, message, logged):
    study = ["--serve", URL, "--requests", bodies(), "--trial-timeout", "3s", *SECRET]
    shown = tune(*study, "--", *SERVER, 1, fault, code=1).stderr
    assert message in shown and f"| {logged}" in shown and "hunter2" not in shown


def test_a_request_that_the_server_refuses_is_named():
    write("bodies.jsonl", '{"x": 1}\n\n{"x": -1}\n')
    assert "on line 3" in tune("--serve", URL, "--requests", "bodies.jsonl", "--", *SERVER, 1, code=1).stderr


def test_a_port_that_is_taken_gets_no_request():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        shown = tune("--serve", f"http://127.0.0.1:{port}/", "--", *SERVER[:2], port, 1, code=2).stderr
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    assert f"port {port} is already taken" in shown


@needs_two_cpus
def test_the_hook_changes_the_model_in_every_instance_of_a_fastapi_server():
    job = job_of(
        str(BIN / "uvicorn"),
        "--app-dir",
        str(REPOSITORY / "tests/fixtures"),
        "model_server:app",
        "--port",
        "{port}",
        url=f"{URL}embed",
    )
    job = replace(job, requests=str(REPOSITORY / "examples/bodies.jsonl"))
    measured = measure(job, "backend=packed", "instances_per_socket=1,2", late_after=0.001)
    assert applied(measured)["backend"] == "packed" and len(measured.sample.instance_cpus) > 1
    assert 0 <= measured.sample.error < 1e-3


LISTENS = "import socket, sys; socket.create_server(('127.0.0.1', int(sys.argv[1])))"


@needs_two_cpus
def test_a_deployment_does_not_join_a_program_that_would_share_its_port():
    write("two.env", "TUNE_INSTANCES_IN_ALL=2\nTUNE_SHARE_PORT=true\nTUNE_HOOK=anywhere")
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        done = tune("run", "two.env", "--", sys.executable, "-c", LISTENS, other.getsockname()[1], code=1)
    assert "Address already in use" in done.stderr


@needs_two_cpus
def test_a_server_with_a_second_fixed_port_runs_as_one_instance_only():
    code = f"""
import http.server, socket, sys
metrics = socket.create_server(("127.0.0.1", {free_port()}))
http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), http.server.SimpleHTTPRequestHandler).serve_forever()
"""
    command = (sys.executable, write("two_ports.py", code), "{port}")
    job = Job("serve", sys.executable, os.getcwd(), command=command, serve="http://127.0.0.1:{port}/two_ports.py")
    measured = measure(replace(job, one_at_a_time=True), "instances_per_socket=1,2", reference_first=False)
    assert "so it can run as one instance only" in measured.failure.detail


@needs_two_cpus
@pytest.mark.parametrize("server", ["uvicorn", "gunicorn"])
def test_under_tune_run_every_instance_answers_on_the_one_port(server):
    write("two.env", "TUNE_INSTANCES_IN_ALL=2\nTUNE_SHARE_PORT=true\nTUNE_HOOK=anywhere")
    write(
        "app.py",
        "import os\ndef app(env, start):\n    start('200 OK', [])\n    return [os.environ['TUNE_INSTANCE'].encode()]",
    )
    port, seen = free_port(), set()
    options = ["--interface", "wsgi", "--port", str(port)] if server == "uvicorn" else ["--bind", f"127.0.0.1:{port}"]

    def both_answered():
        with contextlib.suppress(OSError):
            seen.add(
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/").read()
            )
        return seen == {b"0", b"1"}

    with subprocess.Popen([*TUNE, "run", "two.env", "--", BIN / server, "app:app", *options], env=environment()) as run:
        try:
            wait_until(both_answered, 30)
            second = tune("run", "two.env", "--", sys.executable, "-c", LISTENS, port, code=1)
            assert "Address already in use" in second.stderr
        finally:
            run.terminate()


@pytest.mark.quick
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_requests_file_is_read_as_people_save_it(encoding):
    Path("saved.jsonl").write_bytes('\r\n{"text": "naïve\u2028"} \r\n\r\n[2]'.encode(encoding))
    read = read_bodies("saved.jsonl")
    assert [(json.loads(body.content), body.line) for body in read] == [({"text": "naïve\u2028"}, 2), ([2], 4)]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{}\n{'x': 1}", "line 2 is not JSON"),
        (b'[\n{"x": 1}\n]', "one JSON value over several lines"),
        (b'{"x": NaN}', "no NaN"),
        (b'{}\n"caf\xe9"', "line 2 is not UTF-8"),
        (b"[" * 100_000, "line 1 is not JSON"),
        (b"\n", "it is empty"),
    ],
    ids=range(6),
)
def test_a_bad_requests_file_names_the_line_and_the_cause(content, message):
    Path("bad.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_bodies("bad.jsonl")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"serve": "http://tune.invalid:{port}/"}, "only a server that it has started"),
        ({"serve": "127.0.0.1:{port}"}, "needs a plain http URL"),
        ({"serve": "http://127.0.0.1:8000/"}, "the command has {port} and --serve does not"),
        ({"serve": URL, "header": ("hunter2",)}, "^--header number 1 is not"),
        ({"requests": Path("bodies.jsonl")}, "needs --serve"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_starts(options, message):
    with pytest.raises(InputError, match=message):
        read_work(WorkOptions(SERVER, **options))
