"""A real two-socket kernel under QEMU. Masks and memory policies are real there; timings are not."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY, needs, write
from tests.machines import EVERYTHING, machine
from tuner._deploy.formats import FORMATS
from tuner._host.host import Host
from tuner._measure.interface import Sample
from tuner._measure.job import Job
from tuner._results.result import Limits, Result
from tuner._runtime.base.sysfs import parse_list
from tuner._space.layout import Layout
from tuner._space.plan import LaunchPlan

pytestmark = [pytest.mark.qemu, *map(needs, ("qemu-system-x86_64", "busybox", "cpio", "numactl", "apt-get"))]
MODULES = (
    "virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci netfs fscache 9pnet 9pnet_virtio 9p"
)
INIT = """#!/busybox sh
for module in {modules}; do /busybox insmod /$module.ko; done
/busybox mkdir /host
/busybox mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 host /host
/busybox mount -t proc proc /host/proc
/busybox mount -t sysfs sys /host/sys
/busybox mount -t devtmpfs dev /host/dev
/busybox chroot /host /bin/sh {script}
/busybox poweroff -f
"""
REPORT = """echo "SEEN $1 $(grep Cpus_allowed_list /proc/$$/status | cut -f2) $(grep heap /proc/$$/numa_maps)"\n"""


def debian_kernel():
    depends = subprocess.check_output(["apt-cache", "depends", "linux-image-amd64"], text=True)
    subprocess.run(["apt-get", "download", re.search(r"Depends: (\S+)", depends)[1]], check=True, capture_output=True)
    subprocess.run(["dpkg-deb", "--extract", *Path().glob("*.deb"), "kernel"], check=True)
    Path("initramfs").mkdir()
    for module in MODULES.split():
        for file in Path("kernel").rglob(f"{module}.ko"):
            shutil.copy(file, "initramfs")
    return next(Path("kernel/boot").glob("vmlinuz*"))


def boot(script):
    kernel = debian_kernel()
    shutil.copy(shutil.which("busybox"), "initramfs")
    os.chmod(write("initramfs/init", INIT.format(modules=MODULES, script=shlex.quote(script))), 0o755)
    archive = subprocess.check_output(
        ["cpio", "--quiet", "-o", "-H", "newc"], input="\n".join(os.listdir("initramfs")).encode(), cwd="initramfs"
    )
    Path("initrd").write_bytes(archive)
    options = "-cpu max,vendor=GenuineIntel -smp 8,sockets=2,cores=2,threads=2 -m 1G"
    options += " -nic none -nographic -no-reboot -initrd initrd"
    options += " -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
    for node, cpus in enumerate(("0-3", "4-7")):
        options += f" -object memory-backend-ram,id=m{node},size=512M -numa node,cpus={cpus},memdev=m{node}"
    command = ["qemu-system-x86_64", *options.split(), "-kernel", kernel, "-append", "console=ttyS0 quiet panic=-1"]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=600
    ).stdout


def test_detection_and_both_launchers_on_two_sockets(tmp_path):
    plan = LaunchPlan(Layout(2, 1, pinned=True, bind_memory=True), {"OMP_NUM_THREADS": "1"})
    host = Host("other", machine([[2], [2]]), EVERYTHING)
    result = Result("numa", Job("wall", "python", "/"), host, Limits(), LaunchPlan(), plan, Sample(1), {})
    write("best.env", FORMATS["env"](result))
    write("launch.sh", FORMATS["sh"](result))
    write("report.sh", REPORT)
    tune = f"PYTHONPATH={shlex.quote(str(REPOSITORY))} {shlex.quote(sys.executable)} -m tuner"
    steps = [
        f"export PATH=/usr/bin:/bin; cd {shlex.quote(str(tmp_path))}",
        f"echo HARDWARE $({tune} hardware --json)",
        f"{tune} run best.env -- sh report.sh run",
        "sh launch.sh sh report.sh sh",
    ]
    console = boot(str(write(tmp_path / "guest.sh", "\n".join(steps))))

    assert "HARDWARE {" in console, console
    hardware = json.loads(re.search("HARDWARE (.*)", console)[1])
    assert (hardware["sockets"], hardware["physical_cores"]) == (2, 4)
    assert hardware["numa_nodes"] == {"0": [0, 1, 2, 3], "1": [4, 5, 6, 7]}
    for launcher in ("run", "sh"):
        seen = re.findall(rf"SEEN {launcher} (\S+) \S+ (\S+) (.*)", console)
        assert sorted(sorted(parse_list(cpus)) for cpus, _, _ in seen) == [[0], [2], [4], [6]], console
        for cpus, policy, pages in seen:
            node = int(cpus) // 4
            assert policy == f"bind:{node}" and re.findall(r"N(\d)=", pages) == [str(node)]
