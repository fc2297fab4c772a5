import json
import tarfile
from collections import Counter
from dataclasses import replace

import pytest

from tests.helpers import CPUS, outside_data, tune, tune_json
from tests.machines import amx_xeon, machine, write_sysroot
from tuner._host.detect import detect
from tuner._host.isa import level_in
from tuner._report.advice import about_the_machine, about_the_shell
from tuner._runtime.backends.support.streams import seats_on

pytestmark = pytest.mark.quick

RECORDED = [
    "cascadelake-2s-snc2",
    "knl-snc4-mcdram",
    "kunpeng920-2s-arm",
    "opteron-cgroup2-cpuset",
    "raptorlake-hybrid",
    "skylake-2s-smt",
    "xeon-4s-offline-old-kernel",
]
V2 = {"proc/self/mountinfo": "30 1 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw", "proc/self/cgroup": "0::/pod/job"}


@pytest.mark.parametrize("name", RECORDED)
def test_recorded_machines_match_hwloc(name, tmp_path):
    expected = json.loads(outside_data("topologies/expected.json").read_text())[name]
    with tarfile.open(outside_data(f"topologies/{name}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="tar")
    hardware = detect(tmp_path)
    assert hardware.sockets == expected["sockets"]
    assert sorted(list(core.cpus) for core in hardware.cores) == sorted(expected["cores"])
    assert {str(node): cpus for node, cpus in hardware.numa_nodes.items()} == expected["numa_nodes"]
    efficiency = [cpu for core in hardware.cores if core.efficiency for cpu in core.cpus]
    assert efficiency == expected.get("cpu_kinds_slowest_first", [[]])[0]
    require_streams_on_their_own_cores(hardware)


def require_streams_on_their_own_cores(hardware):
    cores, nodes = hardware.cores, Counter(core.node for core in hardware.cores)
    core_of = {cpu: core for core in cores for cpu in core.cpus}
    for streams in range(2, len(cores) + 1):
        seats = seats_on(cores, streams, len(cores))
        shares = [{core_of[cpu] for cpu in seat.cpus} for seat in seats]
        assert len(seats) == streams and len(set().union(*shares)) == sum(map(len, shares))
        assert {seat.threads for seat in seats} == {len(shares[0])}
        if len(shares[0]) <= max(nodes.values()):
            assert all(len({core.node for core in share}) == 1 for share in shares)
        if streams % len(nodes) == 0 and len(set(nodes.values())) == 1 and len(cores) % streams == 0:
            assert sum(map(len, shares)) == len(cores)
    assert seats_on(cores, 2, len(cores) - 1)[0].cpus is None


def test_an_amx_xeon(tmp_path):
    require_streams_on_their_own_cores(amx_xeon())
    seen = tune_json("hardware", "--sysroot", write_sysroot(tmp_path, amx_xeon()))
    assert (seen["sockets"], seen["physical_cores"], len(seen["cpus"]), seen["cpu_quota"]) == (2, 112, 224, None)
    assert seen["isa"][-1] == "AVX512_CORE_AMX"
    assert seen["numa_nodes"]["1"] == [*range(56, 112), *range(168, 224)]


@pytest.mark.parametrize(
    ("inner", "outer", "budget"), [("max", "400000", 4), ("50000", "400000", 1), ("max", "max", 40)]
)
def test_the_tightest_v2_quota_up_the_tree_is_the_budget(tmp_path, inner, outer, budget):
    files = {"sys/fs/cgroup/pod/job/cpu.max": f"{inner} 100000", "sys/fs/cgroup/pod/cpu.max": f"{outer} 100000"}
    assert detect(write_sysroot(tmp_path, machine([[40]]), V2 | files)).budget == budget


def test_v1_limits_in_a_container_of_a_hybrid_host(tmp_path):
    mounts = [
        f"1 1 0:1 /docker/a /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}"
        for name in ("cpu,cpuacct", "cpuset", "memory")
    ]
    files = {
        "proc/self/mountinfo": "\n".join([*mounts, "1 1 0:1 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"]),
        "proc/self/cgroup": "3:cpu,cpuacct:/docker/a\n2:cpuset:/docker/a\n1:memory:/docker/a\n0::/",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 250000,
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
        "sys/fs/cgroup/cpuset/cpuset.cpus": "2-5\0",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 1 << 30,
    }
    hardware = detect(write_sysroot(tmp_path, machine([[8]]), files))
    assert (hardware.cpu_quota, hardware.cpus, hardware.memory) == (2.5, (2, 3, 4, 5), 1 << 30)


def test_core_kinds_and_nodes_without_memory(tmp_path):
    root = write_sysroot(
        tmp_path, replace(machine([[2, 2]]), nodes_with_memory=(0,)), {"sys/devices/cpu_atom/cpus": "2-3"}
    )
    hardware = detect(root)
    assert [core.efficiency for core in hardware.cores] == [False, False, True, True]
    assert hardware.nodes_with_memory == (0,)


def test_a_narrowed_mask_is_all_that_is_seen():
    assert tune_json("hardware", prefix=["taskset", "-c", str(CPUS[-1])])["cpus"] == CPUS[-1:]


def test_a_folder_that_is_no_sysroot_is_refused():
    assert "no usable CPU" in tune("hardware", "--sysroot", ".", code=2).stderr


def test_advice_names_what_a_process_cannot_change(tmp_path):
    hardware = replace(machine([[4, 4]], smt=2, quota=2), huge_pages="never")
    cpu = "sys/devices/system/cpu"
    files = {
        f"{cpu}/cpu0/cpufreq/scaling_governor": "powersave",
        f"{cpu}/intel_pstate/no_turbo": 1,
        "proc/loadavg": "9.0 1 1",
    }
    root = write_sysroot(tmp_path, hardware, files)
    advice = " ".join([*about_the_machine(hardware, root), *about_the_shell(hardware, {"OMP_NUM_THREADS": "64"}, {})])
    for topic in (
        "powersave",
        "Turbo",
        "SMT",
        "Sub-NUMA",
        "huge pages",
        "quota",
        "load",
        "OMP_NUM_THREADS=64",
        "libjemalloc2",
    ):
        assert topic in advice
    assert not list(about_the_machine(machine([[4]]), tmp_path / "nothing"))


@pytest.mark.parametrize(
    ("prose", "level"),
    [
        ("Intel AVX2 with Intel DL Boost", "AVX2_VNNI"),
        ("Intel AVX-512 with AVX512BW, AVX512VL, and AVX512DQ extensions", "AVX512_CORE"),
        ("Intel AVX-512 with Intel DL Boost and bfloat16 support", "AVX512_CORE_BF16"),
        ("Intel AVX-512 with float16, Intel DL Boost and bfloat16 support", "AVX512_CORE_FP16"),
        ("Intel AVX10.1 and Intel AMX with bfloat16 and 8-bit integer support", "AVX512_CORE_AMX"),
    ],
)
def test_onednn_prose_names_a_level(prose, level):
    assert level_in(prose) == level
