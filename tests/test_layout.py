import subprocess
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import REPOSITORY, tune, tune_json
from tests.machines import EVERYTHING, amx_xeon, machine, write_sysroot
from tuner._deploy.formats.launcher import awk_variables
from tuner._host.detect import detect
from tuner._space.layout import Layout, Unfit, place
from tuner._space.narrow import narrow
from tuner._space.plan import instances_of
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
        assert len(cpus) == len(set(cpus)) and set(cpus) <= set(hardware.cpus)
        assert not chosen["pinned"] or len(cpus) <= hardware.budget
        for instance in instances:
            if instance.numa_node is not None:
                assert instance.numa_node in hardware.nodes_with_memory
                assert set(instance.cpus) <= set(hardware.numa_nodes[instance.numa_node])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    machines(), st.builds(Layout, st.none() | st.integers(1, 3), st.integers(1, 5), st.just(True), *[st.booleans()] * 3)
)
def test_the_sh_launcher_places_instances_as_tune_does(tmp_path_factory, hardware, layout):
    files = {
        "proc/self/mountinfo": "30 1 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
        "proc/self/cgroup": "0::/job",
        "sys/fs/cgroup/cpu.max": f"{round(hardware.cpu_quota * 1000) if hardware.cpu_quota else 'max'} 1000",
        "sys/devices/cpu_atom/cpus": ",".join(
            str(cpu) for core in hardware.cores if core.efficiency for cpu in core.cpus
        ),
    }
    root = write_sysroot(tmp_path_factory.mktemp("root"), hardware, files)
    program = REPOSITORY / "tuner/_deploy/formats/place.awk"
    done = subprocess.run(
        ["awk", "-v", f"root={root}", *awk_variables(layout), "-f", program], capture_output=True, text=True
    )
    try:
        expected = [
            (list(where.cpus), "" if where.numa_node is None else str(where.numa_node))
            for where in place(layout, detect(root))
        ]
    except Unfit:
        expected = []
    printed = [line.split("@") for line in done.stdout.split()]
    assert [(sorted(map(int, cpus.split(","))), node) for cpus, node in printed] == expected
    assert done.returncode == (0 if expected else 1), done.stderr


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
