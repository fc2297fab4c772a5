"""Screening on real forks: one start of the program ranks and checks every candidate."""

import contextlib
import math
import os
import sys

import pytest

from tests.browser import check_report
from tests.helpers import lines_of, needs_ipex, needs_two_cpus, tune, tune_json, write
from tests.measuring import program
from tuner._core.failures import Cause
from tuner._measure.interface import Purpose, Request
from tuner._measure.job import Job
from tuner._measure.local import LocalMeasurer
from tuner._measure.scenarios import scenario_of
from tuner._measure.scenarios.model import with_workload
from tuner._space.plan import LaunchPlan

pytestmark = pytest.mark.thorough

MODEL = """
print(file=open("starts", "a"), flush=True)

class Model(nn.Sequential):
    def forward(self, x):
        time.sleep(0.01 if "TUNE_FLUSH_DENORMAL" in os.environ else 0.03)
        if os.environ.get("TUNE_DTYPE") == "fp16":
            os.abort()
        return super().forward(x)

model = Model(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
"""
INFERS = f"""{MODEL}
model.eval()
with torch.no_grad():
    for rows in range(4, 24):
        model(torch.randn(rows, 64))
"""
TRAINS = f"""{MODEL}
optimizer = torch.optim.Adam(model.parameters())
while True:
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
"""
FACTORY = f"""import os, time, torch, tuner
from torch import nn
{MODEL}
def build():
    return tuner.Workload(model, torch.randn(8, 64))
"""
BASELINE = LaunchPlan()


def screened(job, *candidates, baseline=BASELINE, **options):
    with contextlib.closing(LocalMeasurer(job, scenario_of(job).survey())) as measurer:
        assert measurer.measure(Request(baseline, baseline, Purpose.WATCH, screens=True)).watch.survey
        return measurer.screen([Request(LaunchPlan(env=e), baseline, Purpose.SCREEN, **options) for e in candidates])


@pytest.mark.parametrize("kind", ["script", "factory"])
def test_each_candidate_gets_its_figure_its_check_or_its_crash_from_one_start(kind):
    job = program(INFERS, in_place=True)
    if kind == "factory":
        job = Job("workload", sys.executable, os.getcwd(), "infer", in_place=True)
        job = with_workload(job, f"{write('model.py', FACTORY)}:build")
    flushes = {"TUNE_FLUSH_DENORMAL": "true"}
    crashed, quick, packed = screened(job, {"TUNE_DTYPE": "fp16"}, flushes, {"TUNE_BACKEND": "packed"})
    assert crashed.failure.cause is Cause.CRASH and not crashed.failure.in_reference
    assert math.exp(-quick.log_ratio) == pytest.approx(3, rel=0.2)
    assert packed.sample.fast_path.backend == "packed" and packed.sample.error < 1e-4
    assert len(lines_of("starts")) == 1


def test_a_candidate_that_is_not_ready_in_time_costs_the_others_nothing():
    code = INFERS.replace("os.abort()", "time.sleep(600)")
    candidates = {"TUNE_FLUSH_DENORMAL": "true"}, {"TUNE_DTYPE": "fp16"}
    quick, late = screened(program(code, in_place=True), *candidates, time_limit=20, cutoff=1e-3)
    assert quick.sample and late.failure.cause is Cause.TIMEOUT


@needs_two_cpus
def test_an_inherited_binding_leaves_a_candidate_all_the_cpus():
    code = """
class Model(nn.Linear):
    def forward(self, x):
        print("TUNE_FLUSH_DENORMAL" in os.environ, len(os.sched_getaffinity(0)), file=open("cpus", "a"), flush=True)
        return super().forward(x)

model = Model(512, 512).eval()
with torch.no_grad():
    for _ in range(20):
        model(torch.randn(512, 512))
"""
    bound = LaunchPlan(env={"OMP_PROC_BIND": "spread"})
    (candidate,) = screened(program(code, in_place=True), {"TUNE_FLUSH_DENORMAL": "true"}, baseline=bound)
    seen = set(lines_of("cpus"))
    assert candidate.sample and "False 1" in seen
    assert {line for line in seen if "True" in line} == {f"True {len(os.sched_getaffinity(0))}"}


def test_a_candidate_with_wrong_answers_is_refused():
    code = """
class Model(nn.Sequential):
    def forward(self, x):
        guard = vars(self[0]).get("_compiled_call_impl")
        # Each layer is right, as the audit sees, and the whole is not.
        return super().forward(x) + 100 * bool(guard and not guard._context.is_bypassed)

model = Model(nn.Linear(64, 64)).eval()
with torch.no_grad():
    for _ in range(20):
        model(torch.randn(8, 64))
"""
    (wrong,) = screened(program(code), {"TUNE_BACKEND": "packed"})
    assert wrong.failure.cause is Cause.ACCURACY and "its outputs" in wrong.failure.detail


@needs_ipex
def test_a_backend_can_still_be_imported_for_a_program_that_is_at_its_exit():
    code = "model = nn.Linear(64, 64).eval()\nwith torch.no_grad():\n    [model(torch.ones(8, 64)) for _ in range(20)]"
    (ipex,) = screened(program(code), {"TUNE_BACKEND": "ipex"})
    assert ipex.sample.fast_path.backend == "ipex"


def test_training_steps_are_screened_with_their_update():
    (fused,) = screened(program(TRAINS, in_place=True), {"TUNE_FUSED_OPTIMIZER": "true"})
    assert fused.sample.fast_path.fused_optimizer and fused.sample.cost > 0.03


# torch has no fast kernels for products of 16-bit numbers once oneDNN is off, on any CPU.
IN_16_BITS = """
torch.backends.mkldnn.enabled = False
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(512, 1024), nn.SiLU(), nn.Linear(1024, 512)).bfloat16().eval()
with torch.no_grad():
    for _ in range(int(sys.argv[1])):
        x = torch.randn(256, 512).bfloat16()
        y = model(x)
    assert y.dtype == model[0].weight.dtype == torch.bfloat16
    guard = vars(model[0]).get("_compiled_call_impl")
    exact = copy.deepcopy(model).float()(x.float())
print(bool(guard and guard._context.uses), float((y - exact).norm() / exact.norm()))
"""


def test_a_real_gain_goes_from_its_diagnosis_through_faster_to_tune_run():
    command = program(f"import copy{IN_16_BITS}").command
    write("space.toml", "[settings]\ndtype = ['bf16', 'fp32']")
    result = tune_json("--steps", "--space", "space.toml", "--trials", "2", "--", *command, "1000000")
    check_report()
    assert result["verdict"] == "faster", result["reason"]
    assert (result["diagnosis"]["dtype"], result["env"]["TUNE_DTYPE"]) == ("bf16", "fp32")
    assert result["applied"]["dtype"] == "fp32" and not result["warnings"]
    was_used, error = tune("run", result["env_file"], "--", *command, "3").stdout.split()
    assert was_used == "True" and float(error) < 0.01
