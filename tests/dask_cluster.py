"""A real scheduler and workers on loopback. The benchmarks use it too."""

import contextlib
import os
import subprocess
import sys

from tests.helpers import environment, free_port


@contextlib.contextmanager
def cluster(cpu_sets, folder):
    """Yields the address and the workers, one for each set of CPUs."""
    from distributed import Client

    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": folder}
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    # What Dask's nanny gives its workers.
    nanny = environment({"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": "65536"})
    processes = [
        subprocess.Popen([sys.executable, "-m", "distributed.cli.dask_scheduler", "--port", str(port), *local], **quiet)
    ]
    try:
        worker = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--nthreads", "1", "--no-nanny", *local]
        for cpus in cpu_sets:
            processes.append(
                subprocess.Popen(worker, env=nanny, preexec_fn=lambda cpus=cpus: os.sched_setaffinity(0, cpus), **quiet)
            )
        with Client(address, timeout=60) as client:
            client.wait_for_workers(len(cpu_sets), timeout=60)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()
