"""A trial changes no real file: in a private view, and where the system allows none."""

import errno
import os
import signal
import socket
import sqlite3
from pathlib import Path

import pytest

from tests.helpers import knob_study, lines_of, start, tune, wait_until, write
from tests.measuring import applied, measure, program
from tests.protection.systems import (
    NO_VIEW,
    SYSTEMS,
    VIEW,
    begin,
    end,
    launched,
    needs_namespaces,
    on_both,
    python,
    without_rights,
)
from tuner._protection.abilities import why_no_view

pytestmark = needs_namespaces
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


def snapshot():
    return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in Path("..").rglob("*")}


@pytest.fixture
def files(tmp_path, monkeypatch):
    for name in ("a, b:c/checkpoint", "a, b:c/old/best", "outside"):
        write(name, "precious")
    os.symlink(tmp_path / "outside", "a, b:c/link")
    monkeypatch.chdir("a, b:c")
    return snapshot()


@pytest.mark.parametrize("system", ["as it is", VIEW])
def test_a_view_shows_every_change_and_lets_none_through(files, system):
    script = "; ".join(CHANGES[name] for name in ("write", "append", "replace", "outside", "through a link", "rename"))
    assert launched(system, f"{script}; rm old/best; cat moved ../outside; ls old") == "new\nnew"
    assert snapshot() == files


def test_without_a_view_a_trial_is_stopped_before_it_changes_a_file(files):
    told = launched(NO_VIEW, "true", *(f"mkdir made; echo > made/file; {change}" for change in CHANGES.values()))
    assert told.count("stopped before it could change") == told.count("--in-place") == len(CHANGES)
    assert "user.max_user_namespaces" in told
    assert snapshot() == files


@pytest.mark.parametrize("system", SYSTEMS)
def test_new_files_are_gone_afterwards_and_there_for_the_next_run(files, system):
    script = "[ -e data/set ] || { mkdir tmp; echo downloaded | tee tmp/part; mv tmp/part tmp/set; mv tmp data; }"
    assert launched(system, *[f"{script}; cat data/set"] * 2).split() == ["downloaded"] * 3
    assert snapshot() == files


small_and_large = pytest.mark.parametrize("first", ["echo first > set", "(echo first; seq 300000) > set"])


@on_both
@small_and_large
def test_a_run_that_rewrites_a_kept_file_has_its_own(files, system, first):
    rewrites = ["echo second > set; cat set", "echo third >> set; tail -1 set", "mv set other; : > other"]
    printed = launched(system, first, *rewrites, "head -1 set; grep -c third set || true")
    assert printed.split() == ["second", "third", "first", "0"]
    assert snapshot() == files


@small_and_large
def test_two_runs_at_once_share_no_kept_file(first):
    assert launched(VIEW, first, ": > set; sleep 1", "sleep 0.5; head -1 set", together=True) == "first"


def test_a_file_that_the_trial_still_has_open_is_left_if_another_job_wrote_or_replaced_it():
    holds = "for _ in 1 2 3 4; do sleep 60 >> log 2>> model & done; sleep 0.3; : > ready"
    running = begin(NO_VIEW, f"{holds}; until [ -e done ]; do sleep 0.01; done")
    wait_until(lambda: os.path.exists("ready"))
    with open("log", "a") as file:
        file.write("precious")
    os.replace(write("draft", "precious"), "model")
    write("done", "")
    end(running)
    assert lines_of("log") == lines_of("model") == ["precious"]


def test_a_rename_that_the_view_cannot_make_is_explained(files):
    os.mkdir("results")
    assert "shutil.move" in launched(VIEW, python("import os; os.rename('results', 'results.old')"))


def test_what_another_job_has_touched_is_left_and_listed(tmp_path):
    with sqlite3.connect("app.db") as database:
        database.executescript("PRAGMA journal_mode = wal; CREATE TABLE rows(x)")
    database.close()
    trial = """
import os, sqlite3, time
os.makedirs("runs/ours")
for name in ("runs/ours/log", "appended", "replaced", "held"):
    open(name, "w").close()
reader = sqlite3.connect("app.db")
print(reader.execute("SELECT count(*) FROM rows").fetchone())
open("ready", "w").close()
while not os.path.exists("done"):
    time.sleep(0.01)
os._exit(0)
"""
    running = begin(NO_VIEW, python(trial), env={"PYTHONUNBUFFERED": "1"})
    wait_until(lambda: os.path.exists("ready"))
    write("runs/theirs/checkpoint", "precious")
    with open("appended", "a") as file:
        file.write("precious")
    os.rename(write("draft", "precious"), "replaced")
    database = sqlite3.connect("app.db", isolation_level=None)
    database.executemany("INSERT INTO rows VALUES (?)", [[n] for n in range(100)])
    with open("held"):
        write("done", "")
        read, told = end(running).splitlines()
    assert read == "(0,)"
    assert [Path(name).read_text() for name in ("runs/theirs/checkpoint", "appended", "replaced")] == ["precious"] * 3
    assert sqlite3.connect("app.db").execute("SELECT count(*) FROM rows").fetchone() == (100,)
    assert not os.path.exists("runs/ours") and not os.path.exists("ready")
    left = [str(tmp_path / name) for name in ("app.db-shm", "app.db-wal", "appended", "held", "replaced", "runs")]
    assert told.endswith(f"may use them: {', '.join(left)}.")


ORDINARY = """
import multiprocessing, os, shutil, signal, socket, sqlite3, tempfile
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
server = socket.socket(socket.AF_UNIX)
server.bind("control")
server.listen()
os.chmod("control", 0o600)
for _ in range(1000):
    os.mkdir("folder"), os.rename("folder", "other"), os.rmdir("other")
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("control")
        client.send(b".")
        server.accept()[0].close()
signal.setitimer(signal.ITIMER_REAL, 0)
with sqlite3.connect("new.db") as database:
    database.executescript("PRAGMA journal_mode = wal; CREATE TABLE rows(x); INSERT INTO rows VALUES (1)")
with tempfile.TemporaryDirectory() as folder:
    shutil.copy2("checkpoint", folder), shutil.copytree(folder, "copy")
multiprocessing.Lock(), tempfile.TemporaryFile(dir="."), os.chmod("copy", 0o555)
print("done")
"""


@on_both
def test_an_ordinary_program_works_under_a_quick_timer_and_leaves_nothing(files, system):
    assert launched(system, "true", python(ORDINARY)) == "done"
    assert snapshot() == files


def test_without_a_view_a_library_that_cannot_renew_its_cache_goes_on(files):
    write(".cache/hub/daily.json", "old")
    assert launched(NO_VIEW, "{ echo new > .cache/hub/daily.json; } 2>/dev/null || cat .cache/hub/*") == "old"


def test_a_view_that_cannot_be_made_whole_is_an_error(files):
    Path("data").write_bytes(bytes(20 << 20))
    os.mkdir("../small")
    system = without_rights("mount --bind old old; mount -t tmpfs -o size=8m none ../small")
    told = launched(system, "wc -c data", env={"TMPDIR": os.path.abspath("../small")})
    assert told.startswith("failed:") and "is full" in told


def test_a_namespace_that_is_mounted_as_a_file_does_not_stop_the_view():
    """Hosts with snaps or with Docker have such files."""
    write("net", "")
    system = without_rights("unshare --net=net true")
    assert launched(system, "echo ran") == "ran"


def test_a_large_file_that_is_opened_for_writing_is_named_before_it_fills_the_disk():
    with open("large", "wb") as file:
        file.truncate(70 << 20)
    os.mkdir("small")
    opens = python("open('large', 'r+b')")
    assert "so each run copies its 70 MB" in launched(VIEW, opens)
    assert launched(VIEW, python("open('large', 'rb'), open('large', 'wb')")) == ""
    os.renames("large", "data/large")
    system = without_rights("mount -t tmpfs -o size=60m none small; cd data")
    told = launched(system, opens, env={"TMPDIR": os.path.abspath("small")})
    assert told.startswith("failed:") and "the disk would be full" in told and "mode='r'" in told


def test_a_named_pipe_is_named_instead_of_waited_for():
    os.mkfifo("items")
    assert "items is a named pipe" in tune("--", "cat", "items", code=2).stderr
    assert "items is a named pipe" in launched(VIEW, "cat < items")


def test_with_the_network_a_socket_at_a_relative_path_answers_in_the_view():
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("relative")
        server.listen()
        connects = python("import socket; print(socket.socket(socket.AF_UNIX).connect_ex('relative'))")
        assert launched(VIEW, connects, allow_network=True) == "0"


def test_what_is_mounted_on_demand_and_is_there_now_is_shown():
    """A tmpfs stands in for the automounter's own file system, which takes root."""
    os.makedirs("home")
    os.makedirs("site")
    code = """
import os
from tuner._protection.messages import Privacy
from tuner._protection import mounts, view, watcher
table, home = mounts.mounted, os.path.abspath("home")
mounts.mounted = lambda: table() | {home: mounts.Mount("autofs", False)}
privacy = Privacy([], [], os.path.abspath("site/kept"), "nothing", True, False, 1)
shown = view.View(privacy, watcher.Watcher(print), False)
shown.build()
print(open(f"{home}/me/file").read(), os.listdir(f"{home}/other"))
shown.close()
"""
    mounted = "mount -t tmpfs none home; mkdir home/me home/other; touch home/other/x; mount -t tmpfs none home/me"
    system = without_rights(f"{mounted}; printf mine > home/me/file")
    assert launched(system, python(code), in_place=True, allow_network=True) == "mine []"


@pytest.mark.parametrize(
    ("switch", "status", "named"),
    [
        ("kernel/apparmor_restrict_unprivileged_userns", "", "apparmor_restrict_unprivileged_userns=0"),
        ("kernel/other", "Seccomp:\t2", "seccomp=unconfined"),
        ("kernel/other", "Seccomp:\t0", "Linux 5.11"),
    ],
)
def test_the_true_cause_of_a_missing_view_is_named(switch, status, named):
    write(f"proc/sys/{switch}", "1\n"), write("proc/self/status", status)
    cause, way = why_no_view(errno.EPERM, "proc")
    assert named in way and ("Docker" in cause + way) == ("\t2" in status)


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


def test_a_programs_download_is_made_once_and_its_checkpoints_never_land(files):
    job, before = program(CHECKPOINTS), snapshot()
    measurement = measure(job)
    assert applied(measurement) and "downloading" not in measurement.log and snapshot() == before


def test_a_program_that_refuses_to_find_its_own_folder_again_still_runs():
    setup = "os.mkdir('run'); open('run/config', 'w').close(); model = nn.Linear(8, 8)\n"
    assert applied(measure(program(setup + "while True: model(torch.ones(2, 8))")))


def test_every_command_that_runs_the_users_code_keeps_the_files_unless_it_is_told_not_to():
    work = knob_study('echo new > checkpoint; echo "cost: $((10 - $1))"', "[1, 5]")[2:]
    write("factory.py", "open('checkpoint', 'w').write('new')\ndef build():\n    raise SystemExit(3)")
    env_file = "studies/job-metric/best.env"
    commands = [(work, 0), (["compare", "knob=5", *work], 0), (["sweep", "knob", *work], 0), (["verify", env_file], 0)]
    for arguments, code in [*commands, (["--target", "infer", "--workload", "factory.py:build"], 1)]:
        write("checkpoint", "precious")
        done = tune(*arguments, code=code)
        assert "private view" in done.stdout + done.stderr and lines_of("checkpoint") == ["precious"]
    assert "writes to your real files" in tune("verify", "--in-place", env_file).stdout
    assert lines_of("checkpoint") == ["new"]


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_the_kept_files_are_removed_however_the_controller_ends(number, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    os.mkdir("tmp")
    study = knob_study(
        "[ -e go ] || { mkdir -p .cache; [ ! -e .cache/got ] || sleep 60; : > .cache/got; }; echo cost: 1"
    )
    running = start(*study, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    wait_until(lambda: list(Path("tmp").glob("tune-kept-*/kept/*")))
    running.send_signal(number)
    running.communicate()
    if number == signal.SIGKILL:
        write("go", "")
        tune("--trials", 1, *study)
    assert not list(Path("tmp").glob("tune-kept-*"))
