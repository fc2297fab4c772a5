"""The slurm format, on a one-node Slurm on loopback."""

import os
import subprocess

import pytest

from tests.helpers import CPUS, METRIC, free_port, lines_of, needs, needs_two_cpus, tune, wait_until, write
from tuner._runtime.base.sysfs import parse_list

pytestmark = [
    pytest.mark.slow,
    needs("slurmctld"),
    needs_two_cpus,
    pytest.mark.skipif(os.geteuid() != 0, reason="slurmd needs root"),
]
CONFIGURATION = """ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
MpiDefault=none
NodeName=localhost NodeAddr=127.0.0.1 {node}
PartitionName=all Nodes=localhost Default=YES
"""


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    node = subprocess.check_output(["slurmd", "-C"], text=True).splitlines()[0].partition(" ")[2]
    text = CONFIGURATION.format(folder=tmp_path, ports=[free_port(), free_port()], node=node)
    monkeypatch.setenv("SLURM_CONF", str(write(tmp_path / "slurm.conf", text)))
    os.chmod(write("key", os.urandom(32).hex()), 0o600)
    files = {
        "socket": "munge",
        "key-file": "key",
        "pid-file": "munge.pid",
        "seed-file": "seed",
        "log-file": "munge.log",
    }
    daemons = [
        subprocess.Popen(
            ["munged", "--foreground", "--force", *(f"--{option}={tmp_path / name}" for option, name in files.items())]
        )
    ]
    try:
        wait_until((tmp_path / "munge").exists, 10)
        daemons += [subprocess.Popen(["slurmctld", "-D"]), subprocess.Popen(["slurmd", "-D", "-N", "localhost"])]
        wait_until(lambda: "idle" in subprocess.run(["sinfo", "-h"], capture_output=True, text=True).stdout, 30)
        yield
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


def test_sbatch_starts_ranks_on_disjoint_cpus(slurm):
    write("s.toml", "[settings]\ninstances_per_socket = 2")
    tune(
        "--space",
        "s.toml",
        "--data-parallel",
        *METRIC,
        "--",
        "sh",
        "-c",
        "echo cost: $((9 - 4 * (TUNE_INSTANCES > 1)))",
    )
    tune("export", "--format", "slurm", "-o", "job.sh")
    report = 'echo "$RANK $OMP_NUM_THREADS $(grep Cpus_allowed_list /proc/self/status | cut -f2)" >> seen'
    subprocess.run(
        ["sbatch", "--wait", "--export=PATH,SLURM_CONF", "job.sh", "sh", "-c", report], check=True, timeout=90
    )
    masks = {rank: parse_list(cpus) for rank, _threads, cpus in map(str.split, lines_of("seen"))}
    assert masks["0"].isdisjoint(masks["1"]) and masks["0"] | masks["1"] <= set(CPUS)
