"""What the private view and the network block add to a run: `python -m benchmarks.protection`."""

import math
import os
import random
import statistics
import sys
import time

from benchmarks.tables import store, this_machine
from tuner._host.detect import detect
from tuner._host.host import Host
from tuner._host.ports import free_port
from tuner._host.software import Software
from tuner._measure.job import Job
from tuner._measure.process.launch import Launch
from tuner._measure.scenario import Scenario
from tuner._measure.scenarios import scenario_of
from tuner._space.plan import LaunchPlan

_RANKS = """
import os, sys, time, torch, torch.distributed as dist
rank = int(bool(os.fork()))
torch.set_num_threads(1)
dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[1]}", rank=rank, world_size=2)
import torchvision
model = torch.nn.parallel.DistributedDataParallel(torchvision.models.resnet18())
times = []
for _ in range(12):
    began = time.perf_counter()
    model(torch.ones(2, 3, 224, 224)).sum().backward()
    times.append(time.perf_counter() - began)
rank and print(sorted(times)[len(times) // 2])
"""
_LOADER = """
import time, torch
data = torch.utils.data.TensorDataset(torch.ones(8000, 64), torch.ones(8000))
began = time.perf_counter()
batches = sum(1 for _ in torch.utils.data.DataLoader(data, 8, num_workers=1))
print((time.perf_counter() - began) / batches)
"""


def _run(scenario: Scenario, host: Host, command: list[str]) -> tuple[float, float, str]:
    """The seconds of the whole launch, those that a study would take as the run's, and its last word."""
    began = time.monotonic()
    launch = Launch(scenario, host, LaunchPlan(), command)
    launch.wait(lambda: bool(launch.exits), lambda: math.inf)
    launch.close()
    return time.monotonic() - began, launch.exits[0].seconds, "".join(launch.log().split()[-1:])


def main() -> None:
    host = Host("here", detect(), Software(sys.executable))
    jobs = {
        name: Job("wall", "", os.getcwd(), command=("true",), in_place=is_open, allow_network=is_open)
        for name, is_open in (("unprotected", True), ("protected", False))
    }
    scenarios = {name: scenario_of(job) for name, job in jobs.items()}

    def medians(rounds: int, code: str | None, figure: int) -> list[str]:
        runs: dict[str, list[float]] = {name: [] for name in scenarios}
        for _ in range(rounds):
            for name in random.sample(list(scenarios), 2):
                command = [sys.executable, "-c", code, str(free_port())] if code else ["true"]
                runs[name].append(float(_run(scenarios[name], host, command)[figure]))
        return [f"{1000 * statistics.median(each):.3g} ms" for each in runs.values()]

    rows = [
        ["A whole launch of `true`", *medians(100, None, 0)],
        ["Its measured time", *medians(100, None, 1)],
        ["A batch of two tensors from a DataLoader's worker", *medians(5, _LOADER, 2)],
        ["A step of ResNet-18 on two ranks", *medians(5, _RANKS, 2)],
    ]
    store("protection", this_machine("torch"), ["", "Unprotected", "Protected"], rows)


if __name__ == "__main__":
    main()
