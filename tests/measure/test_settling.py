"""A baseline that is slower in its first steps does not make other settings seem faster."""

import math
import os
import sys

import pytest

from tests.helpers import write
from tests.measuring import measure, program
from tuner._measure.job import Job
from tuner._measure.scenarios.model import with_workload

pytestmark = pytest.mark.thorough

MODEL = """
import itertools, os, time, torch
calls = itertools.count()

class Model(torch.nn.Linear):
    def forward(self, x):
        is_settling = next(calls) < 7 and "GLIBC_TUNABLES" not in os.environ
        time.sleep(0.8 if is_settling else 0.55)
        return super().forward(x)

model, batch = Model(4, 4).eval(), torch.ones(2, 4)
"""


def script():
    return program(f"{MODEL}\nwhile True:\n    model(batch)")


def factory():
    file = write("model.py", f"{MODEL}\nimport tuner\ndef build():\n    return tuner.Workload(model, batch)")
    return with_workload(Job("workload", sys.executable, os.getcwd(), "infer"), f"{file}:build")


@pytest.mark.parametrize("job", [script, factory])
def test_a_confirmation_times_the_baseline_once_it_has_settled(job):
    measured = measure(job(), "allocator=system,glibc_tuned", cutoff=None, settles=True, fresh=True, sliced=False)
    assert math.exp(measured.log_ratio) == pytest.approx(1, abs=0.05)
