"""Shared storage, on a real PostgreSQL on loopback."""

import os
import shutil
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import psycopg
import pytest

from tests.helpers import (
    free_port,
    knob_study,
    lines_of,
    needs_two_cpus,
    refuses_a_second_controller,
    start,
    tune,
    wait_until,
    write,
)
from tests.protection.systems import SYSTEMS, needs_namespaces, on_both, python

PASSWORD = "s3cret-Word"


class Server:
    def __init__(self, programs, folder):
        self.programs, self.folder, self.port = programs, folder, free_port()
        self.url = f"postgresql://tune:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        # PostgreSQL refuses to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(folder, self.user)
        write(folder / "password", PASSWORD)
        self.run("initdb", "--username=tune", "--pwfile=password", "--auth=scram-sha-256", "--no-sync")

    def run(self, program, *arguments):
        subprocess.run(
            [self.programs / program, "-D", "data", *arguments],
            cwd=self.folder,
            user=self.user,
            check=True,
            capture_output=True,
        )

    def start(self):
        self.run("pg_ctl", "start", "-l", "log", "-o", f"-p {self.port} -h 127.0.0.1 -k ''")

    def stop(self):
        self.run("pg_ctl", "stop", "-m", "fast")


@pytest.fixture(scope="module")
def server():
    found = shutil.which("initdb") or next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
    if not found:
        pytest.skip("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(found).parent, Path(folder))
        server.start()
        yield server
        server.stop()


def test_a_study_outlives_an_outage_and_its_password_shows_nowhere(server):
    storage = ["--storage", server.url]
    script = (
        "[ $1 = 5 ] && [ ! -e go ] && "
        '{ echo > waiting; until [ -e go ]; do sleep 0.05; done; }; echo "cost: $((10 - $1))"'
    )
    controller = start(*storage, *knob_study(script, in_place=True))
    wait_until(lambda: lines_of("waiting"))
    server.stop()
    write("go", "")
    complaint = next(line for line in controller.stderr if "does not answer" in line)
    server.start()
    shown = [complaint, *controller.communicate()]
    assert controller.returncode == 0 and "Faster: 1.80x" in shown[1], shown

    shown += [
        tune(*command, *storage).stdout for command in (["export"], ["report"], ["report", "-o", "studies/t.csv"])
    ]
    dashboard = start("dashboard", "--port", 0, *storage)
    try:
        shown.append(dashboard.stdout.readline())
        shown.append(urllib.request.urlopen(shown[-1].split(" at ")[1].split()[0] + "api/studies/1").read().decode())
    finally:
        dashboard.terminate()
        shown += dashboard.communicate()
    shown += [path.read_text() for path in Path("studies").rglob("*") if path.is_file()]
    assert "TUNE_ARG_knob=5" in "".join(shown) and PASSWORD not in "".join(shown)


def test_a_wrong_password_is_not_repeated(server):
    refused = tune("export", "--storage", server.url.replace(PASSWORD, "wrong-guess"), code=1).stderr
    assert "authentication failed" in refused and "wrong-guess" not in refused


@needs_namespaces
@on_both
def test_a_trial_takes_nothing_from_a_queue_through_libpq(server, system):
    with psycopg.connect(server.url, autocommit=True) as database:
        database.execute("DROP TABLE IF EXISTS queue; CREATE TABLE queue AS SELECT generate_series(1, 9) AS item")
        drains = python(
            "import psycopg, sys; psycopg.connect(sys.argv[1], autocommit=True).execute('DELETE FROM queue')"
        )
        told = tune("--", *drains, server.url, code=2, prefix=SYSTEMS[system]).stderr
        assert f"tried to reach 127.0.0.1:{server.port}" in told and PASSWORD not in told
        assert database.execute("SELECT count(*) FROM queue").fetchone() == (9,)


@pytest.mark.slow
@needs_two_cpus
def test_a_second_controller_is_refused(server):
    refuses_a_second_controller(server.url)
