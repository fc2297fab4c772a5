"""Deployed speed beside that of an earlier commit, and beside stock PyTorch, with every audit counted.

The processes stay alive and take turns in shuffled rounds, so that drift cancels.

python -m benchmarks.earlier COMMIT WORKLOAD:infer|train:BATCH BACKEND...
"""

import random
import statistics
import subprocess
import sys
import tempfile
import time

from tests.helpers import REPOSITORY, environment
from tuner._host.detect import detect

ROUNDS = 50
PROGRAM = """
import itertools, sys, time, torch, tuner
from tuner._backends.support.calls import Call
from tuner._worker import workloads
from tuner._worker.protocol import WorkloadSpec

kind, name, target = sys.argv[1:]
torch.manual_seed(0)
work = workloads.load(WorkloadSpec(kind, name, None, None, target, None))()
batches, trains = list(itertools.islice(work.batches, 8)), target == "train"
tuner.apply(work.model.train(trains), batches[0][0], **{"optimizer": work.optimizer} if trains else {})
torch.set_grad_enabled(trains)

def step(inputs, targets):
    outputs = Call.of(inputs).on(work.model)
    if trains:
        work.optimizer.zero_grad()
        work.loss(outputs, targets).backward()
        work.optimizer.step()

for batch in batches * 3:
    step(*batch)
print(flush=True)
steps = itertools.cycle(batches)
for line in sys.stdin:
    began = time.perf_counter()
    for _ in range(int(line)):
        step(*next(steps))
    print(time.perf_counter() - began, flush=True)
"""


def start(source, variables):
    env = environment({"PYTHONPATH": str(source), "PYTHONSAFEPATH": "1", "TUNE_BATCH_SIZE": batch, **variables})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", PROGRAM, kind, name, target], env=env, **pipes)


def seconds_for(process, steps):
    print(steps, file=process.stdin, flush=True)
    seconds = float(process.stdout.readline())
    # Its threads spin for a moment.
    time.sleep(0.03)
    return seconds


commit, workload, *backends = sys.argv[1:]
*described, target, batch = workload.split(":")
kind, name = described if len(described) == 2 else ("vision", described[0])
print(f"{name}, {target}, batch {batch}, on {detect().describe()}")
with tempfile.TemporaryDirectory() as earlier:
    archive = subprocess.run(["git", "archive", commit, "tuner"], cwd=REPOSITORY, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
    for backend in backends:
        variables = {"TUNE_BACKEND": backend, "TUNE_CHANNELS_LAST": "true"}
        sides = {"now": start(REPOSITORY, variables), commit: start(earlier, variables), "stock": start(earlier, {})}
        for process in sides.values():
            process.stdout.readline()
        steps = max(1, round(0.25 / max(seconds_for(process, 1) for process in sides.values())))
        times = {side: [] for side in sides}
        for _ in range(ROUNDS):
            for side in random.sample(list(sides), len(sides)):
                times[side].append(seconds_for(sides[side], steps))
        for process in sides.values():
            process.communicate()
        figures = []
        for side in (commit, "stock"):
            median = statistics.median(theirs / ours for theirs, ours in zip(times[side], times["now"], strict=True))
            figures.append(f"{sum(times[side]) / sum(times['now']):.3f}x {side} (median turn {median:.3f}x)")
        print(f"{backend}: {', '.join(figures)}", flush=True)
