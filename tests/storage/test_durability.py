"""Nothing is lost, and nothing is left behind."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.helpers import (
    CPUS,
    is_alive,
    knob_study,
    lines_of,
    needs_two_cpus,
    refuses_a_second_controller,
    start,
    stored_trials,
    tune,
    tune_json,
    wait_until,
    write,
)
from tuner._core.errors import TuneError
from tuner._runtime.base.linux import descendants
from tuner._storage.files import write_atomically

pytestmark = pytest.mark.thorough


def stalls_at(run):
    return (
        f"echo >> runs; [ $(wc -l < runs) = {run} ] && "
        f'{{ setsid sleep 600 & echo $! > pid; wait; }}; echo "cost: $((10 - $1))"'
    )


@pytest.mark.parametrize(
    ("number", "run", "code"),
    [
        (signal.SIGINT, 9, 130),
        (signal.SIGKILL, 11, -9),
        pytest.param(signal.SIGKILL, 6, -9, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, 6, 130, marks=pytest.mark.slow),
    ],
)
def test_an_interrupted_study_leaves_nothing_running_and_resumes(number, run, code):
    study = knob_study(stalls_at(run), in_place=True)
    controller = start(*study)
    (pid,) = wait_until(lambda: lines_of("pid"))
    controller.send_signal(number)
    assert "Traceback" not in controller.communicate()[1] and controller.returncode == code
    wait_until(lambda: not is_alive(pid), 10)
    assert sum(trial.state.name == "COMPLETE" for trial in stored_trials("knob")) >= 2
    result = tune_json(*study)
    assert (result["verdict"], result["trials"]["complete"]) == ("faster", 3)
    assert "RUNNING" not in {trial.state.name for trial in stored_trials("knob")}


def test_a_killed_controller_leaves_no_stopped_process():
    def stopped():
        return [pid for pid in descendants(controller.pid) if ") T " in "".join(lines_of(f"/proc/{pid}/stat"))]

    controller = start(
        "--steps", "--", sys.executable, "-c", "import torch\nm = torch.nn.Linear(4, 4)\nwhile 1: m(torch.ones(2, 4))"
    )
    wait_until(stopped)
    everyone = list(descendants(controller.pid))
    controller.kill()
    controller.communicate()
    assert wait_until(lambda: not any(map(is_alive, everyone)), 10)


@needs_two_cpus
def test_a_resume_after_a_change_is_refused_with_both_values():
    tune(*knob_study())
    refused = tune(*knob_study(values="[1, 2, 6]"), code=2).stderr
    assert "space knob: 1,2,5 then, 1,2,6 now" in refused and "--study" in refused
    assert "contents of job.sh" in tune(*knob_study("echo cost: 1"), code=2).stderr
    on_one_cpu = tune(*knob_study(), code=2, prefix=["taskset", "-c", str(CPUS[0])])
    assert f"CPUs: {len(CPUS)} then, 1 now" in on_one_cpu.stderr
    assert len(stored_trials("knob")) == 3


@needs_two_cpus
def test_two_studies_cannot_share_cpus_but_may_split_them():
    study = knob_study(stalls_at(1), in_place=True)
    first = start(*study, preexec_fn=lambda: os.sched_setaffinity(0, CPUS[:1]))
    try:
        wait_until(lambda: lines_of("pid"))
        second = ["--study", "second", *study[2:]]
        assert f"held by process {first.pid}, study knob" in tune(*second, code=1).stderr
        assert tune_json(*second, prefix=["taskset", "-c", str(CPUS[1])])["verdict"] == "faster"
        waiting = start("--wait", "--study", "third", *study[2:])
        assert "Waiting" in waiting.stderr.readline()
    finally:
        first.terminate()
        first.communicate()
    assert "Faster" in waiting.communicate()[0]


def test_a_corrupt_database_is_named_and_left_as_it_is():
    write("studies/tune.db", "not a database" * 100)
    assert "not a database" in tune(*knob_study(), code=1).stderr
    assert Path("studies/tune.db").read_text() == "not a database" * 100


def test_when_nothing_more_can_be_written_earlier_results_stay_readable():
    study = knob_study()
    tune(*study)
    exported = tune("export").stdout
    full_disk = ["prlimit", "--fsize=4096"]
    assert "tune.db" in tune("--study", "next", *study[2:], code=1, prefix=full_disk).stderr
    assert tune("export").stdout == exported


def test_a_failed_write_keeps_the_old_file(monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    write("best.env", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TuneError, match="No space left"):
        write_atomically(Path("best.env"), "new")
    assert os.listdir() == ["best.env"] and Path("best.env").read_text() == "old"


@needs_two_cpus
def test_a_second_controller_is_refused_from_another_folder_too(tmp_path):
    refuses_a_second_controller(f"sqlite:///{tmp_path}/shared.db")
