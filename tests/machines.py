"""Machines that we lack, written out as sysfs trees or built as values."""

from tuner._host.machine import Core, Hardware
from tuner._host.software import Software
from tuner._runtime.base.sysfs import format_list

AVX2 = "sse2 sse4_1 avx avx2"
AMX = (
    f"{AVX2} avx_vnni avx512f avx512bw avx512vl avx512dq avx512_vnni avx512_bf16 avx512_fp16 amx_tile amx_int8 amx_bf16"
)
EVERYTHING = Software(
    "python",
    libraries={"iomp": "/lib/libiomp5.so", "jemalloc": "/lib/libjemalloc.so.2", "tcmalloc": "/lib/libtcmalloc.so.4"},
)


def machine(sockets, *, smt=1, adjacent=False, flags=AVX2, quota=None):
    """`sockets` lists, for each socket, the core count of each of its nodes."""
    places = [(socket, size) for socket, sizes in enumerate(sockets) for size in sizes]
    slots = [(socket, node) for node, (socket, size) in enumerate(places) for _ in range(size)]
    cores = tuple(
        Core(tuple(index * smt + t if adjacent else index + t * len(slots) for t in range(smt)), socket, node)
        for index, (socket, node) in enumerate(slots)
    )
    nodes = tuple(range(len(places)))
    return Hardware("Test CPU", cores, tuple(flags.split()), nodes, nodes, quota, 512 << 30, huge_pages="madvise")


def amx_xeon():
    return machine([[56], [56]], smt=2, flags=AMX)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def write_sysroot(root, hardware, extra=None):
    files = {
        "proc/cpuinfo": f"model name\t: {hardware.model}\nflags\t\t: {' '.join(hardware.flags)}",
        "proc/self/status": f"Cpus_allowed_list:\t{format_list(hardware.cpus)}",
        "sys/devices/system/node/online": format_list(hardware.nodes),
    }
    for core in hardware.cores:
        for cpu in core.cpus:
            files[f"sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id"] = core.socket
            files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = format_list(core.cpus)
    for node, cpus in hardware.numa_nodes.items():
        size = 1 << 24 if node in hardware.nodes_with_memory else 0
        files[f"sys/devices/system/node/node{node}/cpulist"] = format_list(cpus)
        files[f"sys/devices/system/node/node{node}/meminfo"] = f"Node {node} MemTotal: {size} kB"
    return write_files(root, files | (extra or {}))
