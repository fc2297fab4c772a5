"""Advice on what a process cannot change for itself. Nothing here changes the host."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from tuner._host.libraries import LIBRARIES
from tuner._host.machine import Hardware
from tuner._runtime.base.cores import CPU_FOLDER
from tuner._runtime.base.sysfs import read
from tuner._space.environment import tuning_variables


def about_the_machine(hardware: Hardware, root: Path) -> Iterator[str]:
    cpu = root / CPU_FOLDER
    governors = {read(cpu / f"cpu{number}/cpufreq/scaling_governor") for number in hardware.cpus} - {"", "performance"}
    if governors:
        yield (
            f"The frequency governor is {', '.join(sorted(governors))}. 'performance' is "
            "steadier: cpupower frequency-set -g performance"
        )
    if read(cpu / "intel_pstate/no_turbo") == "1" or read(cpu / "cpufreq/boost") == "0":
        yield "Turbo is off: times are steadier, but slower. Tune as production is set."
    if hardware.has_smt:
        yield "SMT is on. Siblings share a core's vector units, so one thread a core usually wins; both ways are tried."
    nodes = len({core.node for core in hardware.cores})
    if nodes > hardware.sockets:
        yield (
            f"Sub-NUMA clustering is on ({nodes} nodes on {hardware.sockets} socket(s)). It "
            "favours an instance a node over one large one."
        )
    if hardware.is_hybrid:
        yield "There are performance and efficiency cores. The performance cores alone are tried too."
    if hardware.huge_pages == "never":
        yield (
            "Transparent huge pages are off. An administrator can write madvise to "
            "/sys/kernel/mm/transparent_hugepage/enabled."
        )
    if hardware.is_shared:
        yield (
            f"A quota of {hardware.cpu_quota:g} CPUs covers {len(hardware.cpus)} visible "
            "ones. Libraries size their pools to the "
            f"visible count and get throttled, so the budget is {hardware.budget} thread(s). A cpuset would avoid that."
        )
    if not hardware.can_bind_memory and nodes > 1:
        yield "Memory binding is denied. In Docker, --cap-add SYS_NICE allows it."
    load = float((read(root / "proc/loadavg").split() or ["0"])[0])
    if load > max(0.5, 0.1 * len(hardware.cpus)):
        yield f"The load average is {load:.1f}. Other work widens the intervals and can change which settings win."


def about_the_shell(hardware: Hardware, environment: Mapping[str, str], libraries: Mapping[str, str]) -> Iterator[str]:
    for name, value in tuning_variables(environment).items():
        if (
            name.endswith("_NUM_THREADS")
            and value.isdecimal()
            and int(value) > min(hardware.budget, len(hardware.cores))
        ):
            yield (
                f"{name}={value} in this shell oversubscribes the "
                f"{min(hardware.budget, len(hardware.cores))} usable cores."
            )
    for kind, library in LIBRARIES.items():
        if kind not in libraries and (kind != "iomp" or "sse2" in hardware.flags):
            yield f"{library.stems[-1]} is not installed, so it is not tried: {library.install}"
