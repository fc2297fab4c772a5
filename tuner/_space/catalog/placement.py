"""How many instances and threads, and where."""

from collections import Counter

from tuner._space.layout import Layout
from tuner._space.setting import Context, Setting, differs, when
from tuner._space.values import Settings, Value, count, switch

ONE_CPU = "there is one CPU"
_LAUNCHER = "tune run"


def layout_of(settings: Settings) -> Layout:
    instances, threads = settings.get("instances_per_socket"), settings.get("threads_per_instance")
    in_all = settings.get("instances")
    return Layout(
        instances=in_all if isinstance(in_all, int) else None,
        instances_per_socket=instances if isinstance(instances, int) and not in_all else None,
        threads=threads if isinstance(threads, int) else None,
        pinned=bool(settings.get("pinned")),
        smt=bool(settings.get("smt")),
        performance_only=bool(settings.get("performance_cores_only")),
        bind_memory=bool(settings.get("numa_bind")),
    )


def _instance_counts(context: Context) -> list[Value]:
    hardware = context.hardware
    cores = min(hardware.budget, *Counter(core.socket for core in hardware.cores).values())
    nodes = max(1, len({core.node for core in hardware.cores}) // hardware.sockets)
    counts = {n for n in range(1, cores + 1) if cores % n == 0} | {nodes, 2 * nodes, cores // 4, cores // 2}
    return [*([None] if hardware.sockets > 1 else []), *sorted(n for n in counts if 1 <= n <= cores)]


def _counts_across_sockets(context: Context) -> list[Value]:
    """Some hypervisors show each vCPU as a socket, and all of them in one NUMA node."""
    hardware = context.hardware
    cores, has_real_sockets = len(hardware.cores), hardware.sockets <= len({core.node for core in hardware.cores})
    counts = [n for n in range(2, min(hardware.sockets, hardware.budget + 1)) if cores % n == 0]
    return [] if has_real_sockets or not counts else [None, *counts]


def _thread_counts(context: Context) -> list[Value]:
    most = min(context.hardware.budget, len(context.hardware.cores))
    ladder = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, most // 4, most // 2, most * 3 // 4, most}
    return [None, *sorted(n for n in ladder if 1 <= n <= most)]


def _several_instances(value: Value, context: Context) -> str | None:
    several = isinstance(value, int) and value * context.hardware.sockets > 1
    return when(
        several and not context.several_instances,
        "several copies of a command need --data-parallel (they share the work) or --target infer (they are replicas)",
    )


def _memory_binding(value: Value, context: Context) -> str | None:
    if not context.hardware.can_bind_memory:
        return "memory binding is denied here, so memory is unbound"
    return when(len(context.hardware.nodes_with_memory) < 2, "there is one NUMA node")


SETTINGS = (
    Setting(
        "instances_per_socket",
        "Processes on each socket; by default one process spans all sockets",
        count(1),
        auto=_instance_counts,
        obstacle=_several_instances,
        moot=lambda settings: when(
            settings.get("instances") and settings["instances_per_socket"] != 1, "instances is set"
        ),
        major=True,
        needs=_LAUNCHER,
    ),
    Setting(
        "instances",
        "Processes in all, whatever the sockets; searched where a VM shows sockets that are not real",
        count(2),
        auto=_counts_across_sockets,
        obstacle=_several_instances,
        major=True,
        needs=_LAUNCHER,
    ),
    Setting(
        "threads_per_instance",
        "Threads in each process; by default its whole share of the cores",
        count(1),
        variable="OMP_NUM_THREADS",
        auto=_thread_counts,
        obstacle=lambda value, context: when(
            isinstance(value, int) and value > len(context.hardware.cpus),
            f"only {len(context.hardware.cpus)} CPUs are usable",
        ),
        futile=lambda value, context: when(len(context.hardware.cpus) == 1, ONE_CPU),
        check=lambda value, proof: differs(proof.compute_threads, value),
    ),
    Setting("pinned", "Hold each process to its own CPUs", switch, default=False, needs=_LAUNCHER),
    Setting(
        "smt",
        "Use every hardware thread of a core",
        switch,
        default=False,
        # MKL otherwise caps the thread count at the physical cores.
        env=lambda value: {"MKL_DYNAMIC": "false"},
        obstacle=lambda value, context: when(not context.hardware.has_smt, "the cores have no SMT siblings"),
        needs=_LAUNCHER,
    ),
    Setting(
        "performance_cores_only",
        "Leave the efficiency cores idle",
        switch,
        default=False,
        obstacle=lambda value, context: when(not context.hardware.is_hybrid, "all cores are of one kind"),
        major=True,
        needs=_LAUNCHER,
    ),
    Setting(
        "numa_bind",
        "Bind each process's memory to its NUMA node",
        switch,
        default=False,
        futile=_memory_binding,
        needs=_LAUNCHER,
    ),
)
