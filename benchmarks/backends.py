"""A recommendation, as deployed, beside each peer driven by hand: inference in fp32, training or generation.

Every contender stays alive and is stopped while another runs, in shuffled rounds, so that drift cancels. Each further
ENV_FILE=PYTHON is deployed too, as on an interpreter with another torch.

python -m benchmarks.backends best.env [ENV_FILE=PYTHON...]
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.helpers import REPOSITORY, TUNE, environment, wait_until
from tuner._core.linux import adopt_orphans, descendants, kill_descendants
from tuner._deploy import envfile
from tuner._host.detect import detect
from tuner._worker.protocol import WorkloadSpec

ROUNDS, TURN_SECONDS, WARM_BATCHES = 40, 0.25, 12
PEERS = {
    "infer": ["openvino-latency", "openvino-throughput", "onnxruntime", "inductor", "ipexrun"],
    "train": ["by-hand-eager", "by-hand-compiled"],
    "generate": ["by-hand-bf16", "by-hand-compiled", "by-hand-bf16-compiled"],
}


class Contender:
    def __init__(self, name, way, launcher, folder):
        self.name, self.folder, self.turns = name, Path(tempfile.mkdtemp(dir=folder)), []
        script = "generating_contender.py" if job["target"] == "generate" else "contender.py"
        command = [*launcher, str(REPOSITORY / "benchmarks" / script), way, self.folder]
        self.errors = Path(f"{self.folder}.log")
        with self.errors.open("w") as errors:
            env = environment({"PYTHONPATH": str(REPOSITORY), "PYTHONSAFEPATH": "1", "WORKLOAD": SPEC})
            self.process = subprocess.Popen(command, env=env, stdout=errors, stderr=errors)

    def moments(self):
        return [list(map(float, lines)) for file in self.folder.iterdir() if (lines := file.read_text().split())]

    def is_warm(self):
        """It is stopped as soon as it is, so that the others can start."""
        assert self.process.poll() is None, f"{self.name} ended:\n{self.errors.read_text()[-3000:]}"
        instances = self.moments()
        if not hasattr(self, "pids") and instances and min(map(len, instances)) >= WARM_BATCHES:
            self.pids = [self.process.pid, *descendants(self.process.pid)]
            self.signal(signal.SIGSTOP)
        return hasattr(self, "pids")

    def signal(self, number):
        for pid in self.pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def take_turn(self):
        began = time.monotonic()
        self.signal(signal.SIGCONT)
        time.sleep(TURN_SECONDS)
        self.signal(signal.SIGSTOP)
        self.turns.append((began, time.monotonic()))

    def rate(self):
        """Batches a second of its own turns. Two streams finish batches in pairs, so an even number counts."""
        total = 0
        for moments in self.moments():
            ends = [
                sum(max(0, min(end, m) - start) for start, end in self.turns) for m in moments if m > self.turns[0][0]
            ]
            count = (len(ends) - 1) // 2 * 2
            span, turns = ends[count] - ends[0], sum(end - start for start, end in self.turns)
            assert span > turns / 2, f"{self.name} worked for only {span:.1f} s of {turns:.1f} s; did it compile again?"
            total += count / span
        return total


job = envfile.read(Path(sys.argv[1])).record["job"]
SPEC = WorkloadSpec(job["kind"], job["name"], None, None, job["target"], None).encode().decode()
launchers = {way: (way, [sys.executable]) for way in ("stock", *PEERS[job["target"]])}
if "ipexrun" in launchers:
    launchers["ipexrun"] = "ipexrun", [Path(sys.executable).with_name("ipexrun")]
for argument in sys.argv[1:]:
    file, _, python = argument.partition("=")
    launchers[f"tune {argument}"] = "tune", [*TUNE, "run", file, "--", python or sys.executable]

adopt_orphans()
with tempfile.TemporaryDirectory() as scratch:
    try:
        contenders = []
        for name, (way, launcher) in launchers.items():
            # Preparing is mostly one thread's work, so two start at a time.
            wait_until(lambda: sum(not each.is_warm() for each in contenders) < 2, 1800)
            contenders.append(Contender(name, way, launcher, scratch))
        wait_until(lambda: sum(not each.is_warm() for each in contenders) == 0, 1800)
        for _ in range(ROUNDS):
            for contender in random.sample(contenders, len(contenders)):
                contender.take_turn()
        rates = {contender.name: contender.rate() for contender in contenders}
        for contender in contenders:
            assert "leaves the fast path" not in contender.errors.read_text(), contender.errors.read_text()
    finally:
        kill_descendants()
best = max(rates[name] for name in PEERS[job["target"]])
print(f"{job['name']} {job['target']} on {detect().describe()}")
for name, rate in rates.items():
    print(f"{name}: {rate / rates['stock']:.2f}x stock, {rate / best:.3f}x the fastest peer, {rate:.3g}/s")
