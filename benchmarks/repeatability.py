"""The baseline against itself on real processes, interleaved and one after the other.

python -m benchmarks.repeatability [WORKLOAD [TRIALS]]
"""

import os
import statistics
import sys

from tuner._measure.interface import Request
from tuner._measure.job import Job
from tuner._measure.local import LocalMeasurer
from tuner._measure.scenarios import scenario_of
from tuner._measure.scenarios.model import with_workload
from tuner._space.plan import LaunchPlan

name = sys.argv[1] if sys.argv[1:] else "resnet50"
trials = int(sys.argv[2]) if sys.argv[2:] else 20
job = with_workload(Job("workload", sys.executable, os.getcwd(), "infer"), name)
host, plan = scenario_of(job).survey(), LaunchPlan(env={"TUNE_BATCH_SIZE": "4"})
request, measurer = Request(plan, plan), LocalMeasurer(job, host)
measurements = [measurer.measure(request) for _ in range(trials)]
measurer.close()
print(f"interleaved: sd {statistics.stdev(m.log_ratio for m in measurements):.1%}")
raw = [m.sample.cost for m in measurements]
print(
    f"the same trials' raw times, with no baseline beside them: sd {statistics.stdev(raw) / statistics.mean(raw):.1%}"
)
