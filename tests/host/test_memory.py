"""What processes use together, what is free, and what is said where nobody knows."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from pydantic import TypeAdapter

from tests.helpers import METRIC, tune_json, write
from tests.machines import write_files
from tests.protection.systems import launched, needs_namespaces, python
from tests.simulation import Machine, SimulatedMeasurer, simulate, space_of
from tuner._deploy.formats import FORMATS
from tuner._host.cgroups import Cgroups
from tuner._host.memory_use import MemoryUse
from tuner._measure.interface import Sample
from tuner._report import wording
from tuner._report.deploying import costs
from tuner._results.columns import columns
from tuner._results.result import Limits
from tuner._runtime.base.linux import descendants

MB = 1 << 20
# A parent with 100 MB and four forks. Each line of input is run by every fork.
FAMILY = """
import mmap, os, sys
SIZE = 100 << 20
data = bytearray(b"1") * SIZE
block = mmap.mmap(-1, SIZE)
forks = []
for _ in range(4):
    (orders, to_fork), (from_fork, answers) = os.pipe(), os.pipe()
    if not os.fork():
        os.close(to_fork)
        while order := os.read(orders, 999):
            exec(order)
            os.write(answers, b".")
        os._exit(0)
    forks.append((to_fork, from_fork))
for line in sys.stdin.buffer:
    for to_fork, from_fork in forks:
        os.write(to_fork, line), os.read(from_fork, 1)
    print(flush=True)
"""


@pytest.fixture
def family():
    """Has the forks run a line, and returns all five processes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-S", "-c", FAMILY], **pipes) as parent:

        def run(line):
            print(line, file=parent.stdin, flush=True)
            parent.stdout.readline()
            return [parent.pid, *descendants(parent.pid)]

        yield run


@pytest.mark.parametrize(
    ("line", "megabytes"),
    [
        ("pass", 100),
        ("block[::4096] = bytes(SIZE // 4096)", 200),
        ("data[: SIZE // 2 : 4096] = bytes(SIZE // 8192)", 300),
    ],
    ids=["inherited", "shared memory", "copied on write"],
)
def test_each_page_counts_once(family, line, megabytes):
    use = MemoryUse(1)
    use.look(family(line))
    assert megabytes < use.held / MB <= use.peak / MB < megabytes + 40


def test_a_burst_between_two_looks_is_added_to_what_is_shared_without_another_walk(family):
    use = MemoryUse(1e-9)
    use.look(family("pass"))
    walked = use.seconds_walked
    use.look(family("bytes([1]) * (50 << 20)"))
    assert 290 < use.peak / MB < 340 and use.held / MB < 140 and use.seconds_walked == walked


@pytest.mark.parametrize("is_known", [True, False])
def test_forks_that_free_their_parents_data_have_not_used_it_again(family, is_known):
    use = MemoryUse(1)
    if is_known:
        use.look(family("pass"))
    use.look(family("bytes([1]) * (1 << 20); data = None"))
    assert 100 < use.peak / MB < 150


def test_without_a_rollup_the_mappings_are_added_up(family):
    pids = family("pass")
    names = [f"{pid}/{name}" for pid in pids for name in ("status", "stat", "smaps")]
    write_files(Path("proc"), {name: Path("/proc", name).read_text() for name in names})
    use = MemoryUse(1, Path("proc"))
    use.look(pids)
    assert 100 < use.peak / MB < 150


def test_gvisor_gives_a_figure_that_stops_no_trial_and_no_figure_is_unknown():
    write_files(Path("proc"), {"1/status": "VmSize:\t900000 kB\nVmRSS:\t307200 kB", "2/status": "Name:\tpython"})
    use = MemoryUse(1, Path("proc"))
    use.look([2])
    use.note_ends([0])
    assert use.peak is None
    use.look([1])
    assert (use.peak, use.held) == (300 * MB, None)


def test_forked_workers_meet_a_limit_by_what_they_really_use():
    # One write for each line, since print's two would interleave between the four processes.
    code = "import os, time; data = bytes([1]) * (100 << 20); os.fork(); os.fork(); time.sleep(0.2)"
    code += r"; os.write(1, b'cost: 1\n')"
    result = tune_json("--trials", 1, "--max-memory", "200M", *METRIC, "--", sys.executable, "-S", "-c", code)
    assert "over the limit" not in json.dumps(result)


def test_unknown_memory_meets_no_limit_asks_for_nothing_and_is_shown_as_unknown():
    stored = TypeAdapter(Sample).validate_python({"cost": 1, "memory": 0})
    assert stored.memory is None and "could not be measured" in Limits(memory=MB).broken_by(stored)
    machine = Machine(lambda settings: 1 / settings["A"])
    result, store = simulate(space_of({"A": [1, 2]}, {"A": 1}), SimulatedMeasurer(machine), 3)
    manifest, script = FORMATS["k8s"](result), FORMATS["slurm"](result)
    (container,) = yaml.safe_load(manifest)["spec"]["template"]["spec"]["containers"]
    assert list(container["resources"]["requests"]) == ["cpu"] and "--mem=" not in script
    assert "is unknown" in manifest and "is unknown" in script
    assert ["peak memory, MB", "unknown", "unknown"] in map(list, wording.comparison(result)[1])
    assert "unknown" in str(costs(result))
    assert "memory_mb" not in columns(store.trials()[0], result.scenario.objective)
    known = replace(result, winner=replace(result.winner, sample=replace(result.sample, memory=1000 * MB)))
    assert "1500Mi" in FORMATS["k8s"](known) and "--mem=1500M" in FORMATS["slurm"](known)


V2 = {
    "proc/self/mountinfo": "1 1 0:1 / /cg rw - cgroup2 cgroup2 rw",
    "proc/self/cgroup": "0::/pod/job",
    "cg/pod/job/memory.max": 800 * MB,
    "cg/pod/job/memory.current": 100 * MB,
    "cg/pod/memory.max": 1000 * MB,
    "cg/pod/memory.current": 900 * MB,
    "cg/pod/memory.stat": f"file {500 * MB}\nshmem {200 * MB}\ninactive_file {200 * MB}\nactive_file {100 * MB}",
}
V1 = {
    "proc/self/mountinfo": "1 1 0:1 / /cg rw - cgroup cgroup rw,memory",
    "proc/self/cgroup": "4:memory:/pod/job",
    "cg/pod/job/memory.limit_in_bytes": 9223372036854771712,
    "cg/pod/memory.limit_in_bytes": 1000 * MB,
    "cg/pod/memory.usage_in_bytes": 900 * MB,
    "cg/pod/memory.stat": f"inactive_file {MB}\ntotal_inactive_file {200 * MB}\ntotal_active_file {100 * MB}",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_what_is_free_is_the_tightest_limit_less_all_but_its_page_cache(tmp_path, files):
    write_files(tmp_path, files)
    assert Cgroups(tmp_path).free_memory() == 400 * MB


GROWS = "import time; held = []\nfor _ in range(100): held.append(bytes([1]) * (8 << 20)); time.sleep(0.01)"


@needs_namespaces
def test_a_trial_is_stopped_when_its_cgroup_has_nothing_left():
    """The trial itself writes that its cgroup is full, which a walk of its own pages would never show."""
    write_files(Path("cg"), {"memory.max": 1000 * MB, "memory.current": 100 * MB})
    write("mounts", f"1 1 0:1 / {os.path.abspath('cg')} rw - cgroup2 cgroup2 rw")
    shell = 'mount --bind mounts /proc/$$/mountinfo; exec "$@"'
    fills = f"echo {990 * MB} > cg/memory.current; sleep 20"
    told = launched(("unshare", "-Urm", "sh", "-ec", shell, "sh"), fills, in_place=True, allow_network=True)
    assert "memory that is free here was running out" in told


@pytest.fixture
def small_cgroup():
    own = [line.split(":")[2] for line in Path("/proc/self/cgroup").read_text().split() if ":memory:" in line]
    folder = Path(f"/sys/fs/cgroup/memory{''.join(own)}/tune-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("needs a cgroup v1 memory controller that it may write to")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(folder.rmdir)
        (folder / "memory.limit_in_bytes").write_text(str(400 * MB))
        yield folder


def test_a_trial_that_grows_is_stopped_before_the_kernel_kills_anything(small_cgroup):
    enters = ("sh", "-ec", f'echo $$ > {small_cgroup}/cgroup.procs; exec "$@"', "sh")
    told = launched(enters, python(GROWS), "echo the next one runs")
    assert "memory that is free here was running out" in told and told.endswith("the next one runs")
    assert "oom_kill 0" in (small_cgroup / "memory.oom_control").read_text()
