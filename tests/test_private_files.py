"""A trial changes no real file: in a private view, and where the system allows none."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY, needs, tune, write
from tests.measuring import applied, measure, program

# One launch of a shell command under the supervisor, in a process of its own so that it can lose its rights first.
LAUNCH = """
import os, sys, math
from tuner._core.failures import Failed
from tuner._host.detect import detect
from tuner._host.host import Host
from tuner._host.software import probe
from tuner._measure.job import Job
from tuner._measure.process.launch import Launch
from tuner._measure.process.protocol import Privacy
from tuner._space.plan import LaunchPlan
host = Host("here", detect(), probe(sys.executable, import_torch=False, environment=os.environ))
privacy = Privacy([os.getcwd()], [], os.path.abspath("../kept"), True)
launch = Launch(Job("steps", "", os.getcwd()), host, LaunchPlan(), ["sh", "-ec", sys.argv[1]], (), privacy)
try:
    launch.wait(lambda: bool(launch.exits), lambda: math.inf)
    launch.close()
    print("view" if launch.has_view else "no view", launch.log())
except Failed as failed:
    print(failed.failure.detail)
"""
NO_RIGHTS = 'exec setpriv --bounding-set=-all --inh-caps=-all "$@"'
SYSTEMS = {
    "as it is": (),
    # The mount below the working folder is what a container's volume looks like.
    "a user without rights": (
        *("unshare", "--map-user=1000", "--map-group=1000", "--keep-caps", "--mount", "sh", "-ec"),
        'mount --bind old old; exec setpriv --ambient-caps=-all --inh-caps=-all "$@"',
        "sh",
    ),
    "no namespaces": ("unshare", "-Ur", "sh", "-ec", f"echo 0 > /proc/sys/user/max_user_namespaces; {NO_RIGHTS}", "sh"),
}
CHANGES = {
    "write": "echo new > checkpoint",
    "append": "echo new >> old/best",
    "delete": "rm -r old",
    "rename": "mv checkpoint moved",
    "replace": "echo new > draft; mv draft checkpoint",
    "outside": "echo new > ../outside",
    "through a link": "echo new > link",
    "mode": "chmod 0 checkpoint",
    "second name": "ln checkpoint other; echo new > other",
}
needs_namespaces = pytest.mark.skipif(
    subprocess.run(["sh", "-c", "unshare -Urm true"], capture_output=True).returncode, reason="needs user namespaces"
)


def snapshot():
    paths = [path for path in Path("..").rglob("*") if "kept" not in path.parts]
    return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in paths}


@pytest.fixture
def files(tmp_path, monkeypatch):
    for name in ("a, b:c/checkpoint", "a, b:c/old/best", "outside"):
        write(name, "precious")
    os.symlink(tmp_path / "outside", "a, b:c/link")
    monkeypatch.chdir("a, b:c")
    return snapshot()


def launched(system, script):
    command = [*SYSTEMS[system], sys.executable, "-c", LAUNCH, script]
    return subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}).strip()


@needs_namespaces
@needs("setpriv")
@pytest.mark.parametrize("system", ["as it is", "a user without rights"])
def test_a_view_shows_every_change_and_lets_none_through(files, system):
    script = "; ".join(CHANGES[name] for name in ("write", "append", "replace", "outside", "through a link", "rename"))
    assert launched(system, f"{script}; rm old/best; cat moved ../outside; ls old") == "view new\nnew"
    assert snapshot() == files


@needs_namespaces
@needs("setpriv")
@pytest.mark.parametrize("change", CHANGES)
def test_without_a_view_a_trial_is_stopped_before_it_changes_a_file(files, change):
    told = launched("no namespaces", f"mkdir made; echo > made/file; {CHANGES[change]}")
    assert "stopped before it could change" in told and "--in-place" in told
    assert snapshot() == files


@needs_namespaces
@needs("setpriv")
@pytest.mark.parametrize("system", SYSTEMS)
def test_new_files_are_gone_afterwards_and_there_for_the_next_run(files, system):
    script = "[ -e data/set ] || { mkdir data; echo downloaded | tee data/part; mv data/part data/set; }; cat data/set"
    assert launched(system, script).endswith("view downloaded\ndownloaded")
    assert launched(system, script).endswith("view downloaded")
    assert snapshot() == files


CHECKPOINTS = """
if not os.path.exists("download"):
    open("download", "w").close()
    print("downloading")
assert not os.path.exists("step.pt"), "it would resume from an earlier trial"
model = nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
while True:
    model(torch.ones(2, 8)).sum().backward()
    optimizer.step()
    torch.save(model.state_dict(), "checkpoint")
    torch.save(model.state_dict(), "step.pt")
"""


@needs_namespaces
def test_a_programs_download_is_made_once_and_its_checkpoints_never_land(files):
    job, before = program(CHECKPOINTS), snapshot()
    measurement = measure(job)
    assert applied(measurement) and "downloading" not in measurement.log and snapshot() == before


@needs_namespaces
def test_a_program_that_refuses_to_find_its_own_folder_again_still_runs():
    setup = "os.mkdir('run'); open('run/config', 'w').close(); model = nn.Linear(8, 8)\n"
    assert applied(measure(program(setup + "while True: model(torch.ones(2, 8))")))


def test_in_place_lets_a_trial_write():
    code = "open('written', 'w').close(); sys.exit(3)"
    tune("--steps", "--in-place", "--", *program(code).command, code=1)
    assert Path("written").exists()
