"""File systems that get no overlay. ramfs stands in for GPFS: it would take one, and is not listed."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY, knob_study, lines_of, tune, write
from tests.protection.systems import VIEW, launched, needs_namespaces, python, without_rights

pytestmark = needs_namespaces
UNLISTED = "mount -t ramfs none cluster"
# The kernel stacks no more than two overlays.
REFUSING = (
    "mount -t tmpfs none layers; (cd layers; mkdir 0 1 u1 w1 u2 w2; "
    "mount -t overlay -o userxattr,lowerdir=0,upperdir=u1,workdir=w1 none 1; "
    "mount -t overlay -o userxattr,lowerdir=1,upperdir=u2,workdir=w2 none ../cluster)"
)
HIDING = f"mkdir cluster/below; mount -t tmpfs none cluster/below; {UNLISTED}; mkdir cluster/below"
LISTENING = (
    "import subprocess, sys; from tuner._protection import seccomp; "
    "seccomp.hold({}); sys.exit(subprocess.call(sys.argv[1:]))"
)
# The mount ends with its namespace, so its files are listed from within.
THEN_LISTED = ("sh", "-c", '"$@" && cd "$CLUSTER" && grep -r "" . && find . -mindepth 1', "sh")


@pytest.fixture(autouse=True)
def _mount_points(tmp_path, monkeypatch):
    for name in ("cluster", "layers", "local"):
        os.mkdir(name)
    monkeypatch.setenv("CLUSTER", str(tmp_path / "cluster"))


def on_a_cluster(mount=UNLISTED, folder="cluster"):
    return (*without_rights(f"{mount}; echo precious > cluster/old; cd {folder}"), *THEN_LISTED)


UNTOUCHED = ["./old:precious", "./old"]


@pytest.mark.parametrize("mount", [UNLISTED, REFUSING], ids=["unlisted", "refusing"])
def test_new_files_can_be_made_and_are_removed_and_the_rest_keeps_its_view(mount):
    write("local/notes", "precious")
    makes = (
        "mkdir out; echo new > out/draft; mv out/draft out/model; echo changed > ../local/notes; cat out/* ../local/*"
    )
    printed = launched(on_a_cluster(mount), "echo downloaded > set", f"{makes} set").splitlines()
    assert printed == ["new", "changed", "downloaded", *UNTOUCHED]
    with open("local/notes") as notes:
        assert notes.read() == "precious"


def test_a_file_that_exists_cannot_be_changed_and_the_way_on_is_named():
    changes = ["echo new > old", "rm old", "mv old other", "echo > draft; mv draft old"]
    told = launched(on_a_cluster(), *changes)
    assert told.count("cannot cover that file system") == told.count("--in-place") == len(changes)
    assert told.splitlines()[-2:] == UNTOUCHED


RECORDS_OVERLAYS = """
import os, sys
from tuner._protection import mounts, view, watcher
from tuner._protection.messages import Privacy
overlay, record = mounts.overlay, open("overlays", "w", buffering=1)
mounts.overlay = lambda *layers, **options: (print(*layers[:3], sep=":", file=record), overlay(*layers, **options))
os.mkdir("cluster/tmp")
written, kept = [os.path.abspath("cluster/below")], os.path.abspath("cluster/tmp/kept")
shown = view.View(Privacy(written, [], kept, "nothing", True, False, 1), watcher.Watcher(print), False)
shown.build()
shown.close()
"""


def test_no_layer_of_any_overlay_lies_on_an_unlisted_type(tmp_path):
    """Neither by way of TMPDIR, nor under the type of a mount that it hides."""
    assert not launched(without_rights(HIDING), python(RECORDS_OVERLAYS), in_place=True, allow_network=True)
    layers = [line.rsplit(":", 2) for line in lines_of("overlays")]
    assert str(tmp_path / "local") in [lower for lower, *_ in layers]
    assert not [lower for lower, *_ in layers if lower.startswith(str(tmp_path / "cluster"))]
    assert all("/memory/" in upper and "/memory/" in work for _, upper, work in layers)


@pytest.mark.parametrize(("mount", "kind"), [(UNLISTED, "ramfs"), (REFUSING, "overlay")], ids=["unlisted", "refusing"])
def test_the_first_lines_name_what_the_view_does_not_cover(tmp_path, mount, kind):
    study = knob_study('echo > "$CLUSTER/new"; echo cost: 1', "[1]")
    done = tune("--trials", 1, *study, prefix=on_a_cluster(mount, "."))
    told = " ".join((done.stdout + done.stderr).split())
    assert f"{tmp_path}/cluster ({kind})" in told and "so there it may not change a file that exists" in told
    assert "./new" not in done.stdout


def test_work_that_takes_turns_makes_real_files_only_once_it_is_alone():
    makes = 'mkdir "$CLUSTER/out" && echo made'
    stopped, *rest = launched(on_a_cluster(folder="."), makes, makes, mode="steps").splitlines()
    assert "only one run at a time" in stopped and rest == ["made", *UNTOUCHED]
    assert launched(on_a_cluster(), makes, mode="steps").splitlines() == ["made", *UNTOUCHED]


MEASURES = """
import json, os, sys
from tests.measuring import measure
from tuner._measure.job import Job
command = (sys.executable, sys.argv[1])
measurement = measure(Job("steps", sys.executable, os.getcwd(), command=command))
print(json.dumps([measurement.failure and measurement.failure.detail, str(measurement.sample)]))
"""
WRITES_LATE = """
import itertools, os, torch
model = torch.nn.Linear(8, 8)
for step in itertools.count():
    model(torch.ones(2, 8))
    if step == 5:
        os.mkdir(os.environ["CLUSTER"] + "/checkpoints")
"""


@pytest.mark.slow
def test_a_script_that_makes_a_real_file_is_measured_again_one_run_at_a_time():
    command = [*on_a_cluster(folder="."), *python(MEASURES, write("program.py", WRITES_LATE))]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(REPOSITORY)})
    assert done.returncode == 0, done.stderr
    outcome, *files = done.stdout.splitlines()
    failure, sample = json.loads(outcome)
    assert failure is None and "one at a time" in sample and files == UNTOUCHED


def test_a_folder_of_a_second_group_is_explained_and_works_once_it_is_named():
    groups = [4242] if os.geteuid() == 0 else [group for group in os.getgroups() if group != os.getegid()]
    os.mkdir("local/out")
    os.chown("local/out", -1, groups[0] if groups else pytest.skip("needs a second group"))
    makes = ["sh", "-c", "cd local; cd out; echo new > file && cat file"]
    told = launched(VIEW, makes)
    assert told.startswith("failed:") and "a group other than your first" in told and "newgrp" in told
    assert launched(VIEW, [*makes, "./local/out"]) == "new"


def test_another_seccomp_listener_is_named_as_the_cause():
    """WSL2 has one under mirrored networking."""
    listening = [sys.executable, "-c", LISTENING]
    told = tune(*knob_study(), prefix=listening, code=2).stderr
    assert "seccomp listener" in told and "WSL2" in told and "Linux 5.9" not in told
    told = tune("--allow-network", "--", "true", prefix=[*on_a_cluster(), *listening], code=2).stderr
    assert "cluster (ramfs)" in told and "seccomp listener" in told and "--in-place" in told
