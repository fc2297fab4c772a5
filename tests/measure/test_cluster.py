import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from tests.dask_cluster import cluster
from tests.helpers import (
    CPUS,
    is_alive,
    knob_study,
    lines_of,
    needs_two_cpus,
    start,
    stored_trials,
    tune,
    wait_until,
)
from tuner._measure.cluster.coordinator import ClusterMeasurer
from tuner._measure.interface import Request
from tuner._measure.job import Job
from tuner._runtime.base.linux import descendants
from tuner._space.plan import LaunchPlan

pytestmark = [needs_two_cpus, pytest.mark.thorough]
SCRIPT = """cpus=$(grep Cpus_allowed_list /proc/self/status | cut -f2)
echo "${OMP_NUM_THREADS-}${MKL_NUM_THREADS-}${MALLOC_TRIM_THRESHOLD_-}$cpus" >> seen
[ $1 = 4 ] && mkdir once 2>/dev/null && { echo $$ > pid; sleep 600; }
sleep 0.05; echo "cost: $((10 - $1))"
"""


def test_a_lost_workers_trial_is_tried_elsewhere_and_counted_once(tmp_path):
    with cluster([CPUS[:1], CPUS[1:2]], tmp_path) as (address, workers):
        controller = start("--scheduler", address, *knob_study(SCRIPT, [1, 2, 3, 4, 5, 6], in_place=True))
        pid = int(wait_until(lambda: lines_of("pid"))[0])
        wait_until(lambda: len(set(lines_of("seen"))) > 1)
        next(worker for worker in workers if pid in descendants(worker.pid)).kill()
        shown, progress = controller.communicate(timeout=120)
    assert "Faster: 2.25x" in shown and "was lost" in progress, progress
    trials = stored_trials("knob")
    assert sorted((t.user_attrs["settings"]["knob"], t.state.name) for t in trials) == [
        (n, "COMPLETE") for n in range(1, 7)
    ]
    assert set(lines_of("seen")) == {str(CPUS[0]), str(CPUS[1])}
    assert not is_alive(pid)
    assert Path("studies/knob/logs/0.log").read_text() == "cost: 9\n"


def test_a_worker_that_was_lost_can_come_back_under_its_address(tmp_path):
    job = Job("wall", sys.executable, str(tmp_path), command=("true",))
    request, notices = Request(LaunchPlan(), LaunchPlan()), []
    with (
        cluster([CPUS], tmp_path) as (address, workers),
        contextlib.closing(ClusterMeasurer(address, job, "test", notices.append)) as measurer,
    ):
        measurer.admit_workers()
        before = measurer.measure(request).host
        workers[0].kill()
        workers[0].wait()
        command = [*workers[0].args, "--worker-port", before.rpartition(":")[2]]
        again = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        try:
            after = measurer.measure(request)
        finally:
            again.kill()
            again.wait()
    assert after.failure is None and after.host == before, notices


@pytest.mark.slow
def test_a_worker_that_differs_is_left_out_with_the_reason(tmp_path):
    with cluster([CPUS[:1], CPUS[:1], CPUS], tmp_path) as (address, _):
        done = tune("--scheduler", address, *knob_study())
    assert done.stderr.count("is left out: ") == 2 and "Faster" in done.stdout


@pytest.mark.slow
def test_a_factory_reaches_a_worker_that_lacks_its_file(tmp_path):
    source = "import torch, tuner\ndef build():\n    return tuner.Workload(torch.nn.Linear(4, 4), torch.ones(3, 4))\n"
    job = Job("workload", sys.executable, "/absent", "infer", "factory", "build", "/absent/model.py", source)
    with cluster([CPUS[:1]], tmp_path) as (address, _):
        measurer = ClusterMeasurer(address, job, "test", print)
        try:
            assert measurer.admit_workers().hardware.cpus == (CPUS[0],)
            measurement = measurer.measure(Request(LaunchPlan(), LaunchPlan(), cutoff=1e-3))
        finally:
            measurer.close()
    assert measurement.sample.batch == 3
