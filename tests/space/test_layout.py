import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import REPOSITORY, tune, tune_json, write
from tests.machines import AVX2, EVERYTHING, amx_xeon, machine, write_sysroot
from tuner._deploy import envfile
from tuner._deploy.formats.launcher import awk_variables
from tuner._host.detect import detect
from tuner._host.host import Host
from tuner._runtime.base.sysfs import parse_list
from tuner._space.catalog import CATALOG
from tuner._space.layout import Layout, Unfit, place
from tuner._space.narrow import narrow
from tuner._space.plan import LaunchPlan, instances_of
from tuner._space.setting import Context
from tuner._space.spec import built_in_space

pytestmark = pytest.mark.quick

SPACE = built_in_space("infer")


def plan(root, hardware, *assignments, **options):
    sets = [word for assignment in assignments for word in ("--set", assignment)]
    return tune_json("plan", "--sysroot", write_sysroot(root, hardware), *sets, **options)


@st.composite
def machines(draw):
    nodes = st.lists(st.lists(st.integers(1, 7), min_size=1, max_size=3), min_size=1, max_size=3)
    quota = draw(st.none() | st.floats(0.5, 30))
    whole = machine(draw(nodes), smt=draw(st.sampled_from([1, 2, 4])), adjacent=draw(st.booleans()), quota=quota)
    denied = draw(st.sets(st.sampled_from(whole.cpus), max_size=len(whole.cpus) - 1))
    cores = [replace(c, cpus=tuple(sorted(set(c.cpus) - denied)), efficiency=c.cpus[0] % 5 == 4) for c in whole.cores]
    with_memory = tuple(sorted(draw(st.sets(st.sampled_from(whole.nodes)))))
    return replace(whole, cores=tuple(core for core in cores if core.cpus), nodes_with_memory=with_memory)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(machines(), st.randoms(use_true_random=False))
def test_any_settings_give_disjoint_instances_inside_the_allowed_cpus(hardware, random):
    space = narrow(SPACE, Context(hardware, EVERYTHING), {})
    for _ in range(5):
        chosen = (
            space.try_resolve({name: random.choice(axis.values) for name, axis in space.axes.items()}) or space.baseline
        )
        instances = instances_of(space.plan(chosen), hardware, EVERYTHING.libraries)
        cpus = [cpu for instance in instances for cpu in instance.cpus]
        assert all(instance.cpus for instance in instances)
        if hardware.is_shared:
            assert {(instance.cpus, instance.numa_node) for instance in instances} == {(hardware.cpus, None)}
            assert not chosen["pinned"] or len(instances) * chosen["threads_per_instance"] <= hardware.budget
            assert not {"OMP_PROC_BIND", "OMP_PLACES", "KMP_AFFINITY"} & instances[0].env.keys()
            continue
        assert len(cpus) == len(set(cpus)) and set(cpus) <= set(hardware.cpus)
        for instance in instances:
            if instance.numa_node is not None:
                assert instance.numa_node in hardware.nodes_with_memory
                assert set(instance.cpus) <= set(hardware.numa_nodes[instance.numa_node])


@st.composite
def cgroup_files(draw, quota):
    """The quota is on any level of a nested cgroup, in either version, whose mount may start below the root."""
    amount, root = round(quota * 1000) if quota else None, draw(st.sampled_from(["/", "/pod"]))
    level = draw(st.sampled_from(["", "/pod", "/pod/job"] if root == "/" else ["", "/job"]))
    if draw(st.booleans()):
        files = {"proc/self/mountinfo": f"30 1 0:26 {root} /sys/fs/cgroup rw - cgroup2 cgroup2 rw"}
        return files | {"proc/self/cgroup": "0::/pod/job", f"sys/fs/cgroup{level}/cpu.max": f"{amount or 'max'} 1000"}
    return {
        "proc/self/mountinfo": f"30 1 0:26 {root} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct",
        "proc/self/cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/pod/job",
        f"sys/fs/cgroup/cpu,cpuacct{level}/cpu.cfs_quota_us": amount or -1,
        f"sys/fs/cgroup/cpu,cpuacct{level}/cpu.cfs_period_us": 1000,
    }


COUNTS = st.none() | st.integers(1, 3)
LAYOUTS = st.builds(
    Layout, COUNTS, st.integers(1, 5), st.just(True), *[st.booleans()] * 3, st.none() | st.integers(1, 6)
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(machines(), LAYOUTS, st.sampled_from(["atom", "lowpower"]), st.data())
def test_the_sh_launcher_places_instances_as_tune_does(tmp_path_factory, hardware, layout, slow_kind, data):
    slow = ",".join(str(cpu) for core in hardware.cores if core.efficiency for cpu in core.cpus)
    files = data.draw(cgroup_files(hardware.cpu_quota)) | {f"sys/devices/cpu_{slow_kind}/cpus": slow}
    root = write_sysroot(tmp_path_factory.mktemp("root"), hardware, files)
    program, seen = REPOSITORY / "tuner/_deploy/formats/place.awk", detect(root)
    done = subprocess.run(
        ["awk", "-v", f"root={root}", *awk_variables(layout), "-f", program], capture_output=True, text=True
    )
    try:
        instances = instances_of(LaunchPlan(layout), seen, {})
    except Unfit:
        instances = ()
    expected = [([] if seen.is_shared else list(each.cpus), each.numa_node) for each in instances]
    printed = [line.split("@") for line in done.stdout.split()]
    assert [(sorted(parse_list(cpus)), int(node) if node else None) for cpus, node in printed] == expected
    assert done.returncode == (0 if expected else 1), done.stderr
    assert (seen.cpu_quota is None) == (hardware.cpu_quota is None)


@pytest.mark.parametrize("sockets", [[[56]], [[40], [16]], [[28], [28]]])
def test_a_pod_gets_the_measured_instances_however_its_cpus_lie(sockets):
    text = 'TUNE_INSTANCES_PER_SOCKET=2\nOMP_NUM_THREADS=14\n# tune.record: {"host": {"sockets": "2"}}'
    layout = envfile.read(Path(write("best.env", text))).plan.layout
    assert [len(where.cpus) for where in place(layout, machine(sockets))] == [14] * 4


def test_a_vm_with_a_socket_for_each_cpu_gets_every_count():
    whole = machine([[1]] * 8)
    hardware = replace(whole, cores=tuple(replace(core, node=0) for core in whole.cores), nodes=(0,))
    space = narrow(SPACE, Context(hardware, EVERYTHING), {})
    choices = [{name: value} for name in ("instances", "instances_per_socket") for value in space.axes[name].values]
    assert {space.instances(space.resolve(choice)) for choice in choices} == {1, 2, 4, 8}
    assert "instances" not in narrow(SPACE, Context(amx_xeon(), EVERYTHING), {}).axes


def test_sierra_forest_has_bf16_and_newer_levels_have_their_names():
    # Linux does not list the flag that gives it bf16.
    listed, software = machine([[8]], flags=f"{AVX2} avx_vnni"), replace(EVERYTHING, unlisted_flags=("avx_ne_convert",))
    space = narrow(SPACE, Context(Host.of("", listed, software).hardware, software), {})
    assert "bf16" in space.axes["dtype"].values and space.context.hardware.identity()["ISA"] == "AVX2_VNNI"
    assert (
        list(map(CATALOG["isa"].parse, ["avx512_core_amx_fp16", "AVX10_1_512_AMX_FP16"]))
        == ["AVX512_CORE_AMX_FP16"] * 2
    )


@pytest.mark.parametrize(("torch", "is_searched"), [("2.9.1", True), ("2.10.0+cpu", False)])
def test_on_arm_a_torch_with_its_own_malloc_gets_no_allocator(torch, is_searched):
    space = narrow(SPACE, Context(machine([[8]], flags="asimd"), replace(EVERYTHING, versions={"torch": torch})), {})
    assert len({"allocator", "huge_pages"} & {axis.name for axis in space.searched}) == 2 * is_searched
    assert ("a mimalloc of their own" not in str(space.left_out)) == is_searched


def test_a_spin_count_stands_beside_a_wait_policy_and_openvino_beside_no_preloaded_allocator():
    software = replace(EVERYTHING, versions={"openvino": "1", "nncf": "1"})
    space = narrow(SPACE, Context(amx_xeon(), software), {})
    assert space.resolve({"omp_wait_policy": "passive", "gomp_spincount": 10_000})["gomp_spincount"] == 10_000
    assert space.try_resolve({"backend": "openvino"}) and not space.try_resolve(
        {"backend": "openvino", "allocator": "tcmalloc"}
    )


def test_four_cores_with_adjacent_siblings(tmp_path):
    (instance,) = plan(tmp_path, machine([[4]], smt=2, adjacent=True), "threads_per_instance=4")["instances"]
    assert instance["cpus"] == [0, 2, 4, 6]
    assert instance["env"]["OMP_NUM_THREADS"] == "4"


@pytest.mark.parametrize(("instances", "threads", "idle"), [(3, 42, 2), (4, 21, 44), (32, 3, 32)])
def test_no_instance_straddles_uneven_nodes(tmp_path, instances, threads, idle):
    hardware = machine([[43, 43, 42]])
    planned = plan(tmp_path, hardware, f"instances_per_socket={instances}")
    assert [len(instance["cpus"]) for instance in planned["instances"]] == [threads] * instances
    assert all(
        set(instance["cpus"]) <= set(hardware.numa_nodes[instance["numa_node"]]) for instance in planned["instances"]
    )
    assert len(planned["idle_cores"]) == idle


def test_cpu_ids_follow_the_mask_of_the_job():
    whole, layout = machine([[16]], smt=2), Layout(2, 1, pinned=True)
    for first in (4, 8):
        job = replace(whole, cores=whole.cores[first : first + 2])
        assert [where.cpus for where in place(layout, job)] == [(first,), (first + 1,)]


def test_under_a_quota_not_pinning_is_a_candidate():
    space = narrow(SPACE, Context(machine([[40]], quota=4), EVERYTHING), {})
    assert space.axes["threads_per_instance"].values == (None, 1, 2, 3, 4)
    assert not space.plan(space.resolve({"threads_per_instance": 4})).layout.pinned


def test_performance_cores_alone_are_a_candidate():
    whole = machine([[6]])
    hybrid = replace(whole, cores=tuple(replace(core, efficiency=core.cpus[0] < 4) for core in whole.cores))
    space = narrow(SPACE, Context(hybrid, EVERYTHING), {})
    assert True in space.axes["performance_cores_only"].values
    assert place(space.plan(space.resolve({"performance_cores_only": True})).layout, hybrid)[0].cpus == (4, 5)


def test_a_layout_that_does_not_fit_is_refused(tmp_path):
    root = write_sysroot(tmp_path, amx_xeon())
    refused = tune(
        "plan", "--sysroot", root, "--set", "instances_per_socket=8", "--set", "threads_per_instance=20", code=2
    )
    assert "do not fit on 56" in refused.stderr


def test_on_graviton_a_script_gets_fast_math_and_the_operator_cache_and_a_plain_command_only_the_cache():
    def searched(*, hooked):
        context = Context(machine([[8]], flags="asimd sve bf16"), EVERYTHING, ("python", "x.py"), hooked=hooked)
        return {axis.name for axis in narrow(SPACE, context, {}).searched} & {"onednn_fpmath", "ideep_cache"}

    assert searched(hooked=True) == {"onednn_fpmath", "ideep_cache"} and searched(hooked=False) == {"ideep_cache"}
