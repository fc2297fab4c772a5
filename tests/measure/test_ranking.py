"""A trial of a built-in model only ranks, and a confirmation runs what is deployed. Real processes and real torch."""

import contextlib
import os
from pathlib import Path

import pytest

from tests.helpers import lines_of, write
from tests.measure.test_torch import workload
from tuner._core.failures import Cause
from tuner._measure.interface import Purpose, Request
from tuner._measure.local import LocalMeasurer
from tuner._measure.scenarios import scenario_of
from tuner._space.narrow import narrow
from tuner._space.plan import LaunchPlan
from tuner._space.spec import built_in_space

pytestmark = pytest.mark.thorough
# It notes the costly things that a launch does, and has one of the host's settings break a kernel.
SPY = """
import os, sys, time

def note(frame, event, _):
    name = frame.f_code.co_qualname
    if event == "call" and name in ("TrainingGate.__init__", "OutputGate.__init__", "Capture.capture", "Graph._audit"):
        print(name.partition(".")[0], file=open(os.environ["SEEN"], "a"))
    if event == "call" and name == "Loop.__init__" and "OMP_WAIT_POLICY" in os.environ:
        functional = sys.modules["torch.nn.functional"]
        functional.relu.__code__ = (lambda input, inplace=False: input * 2).__code__
    if event == "call" and name == "Observation.stop" and "SLOW_PROFILE" in os.environ:
        sys.modules["torch"].nn.ReLU.forward = lambda self, input: time.sleep(5) or input.relu()
    if event == "call" and name == "Reporter._prove":
        print(*["Dynamo"] * ("torch._dynamo" in sys.modules), file=open(os.environ["SEEN"], "a"))

def spy(event, arguments):
    if event == "import" and arguments[0] == "tuner._worker.workloads.classifier":
        sys.settrace(note)

sys.addaudithook(spy)
"""


@contextlib.contextmanager
def launches_of(target, monkeypatch, rows=4096):
    """The function measures some settings, and gives the measurement and what its launches did."""
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(os.path.abspath(write("spy/sitecustomize.py", SPY))))
    monkeypatch.setenv("SEEN", os.path.abspath("seen"))
    job = workload("mlp", target)
    with contextlib.closing(LocalMeasurer(job, scenario_of(job).survey())) as measurer:

        def launch(purpose=Purpose.TRIAL, **env):
            Path("seen").write_text("")
            plans = (LaunchPlan(env={"TUNE_BATCH_SIZE": str(rows), **each}) for each in (env, {}))
            request = Request(*plans, purpose, fresh=purpose is Purpose.CLAIM, cutoff=1e-3)
            return measurer.measure(request), set(filter(None, lines_of("seen")))

        assert launch()[0].failure is None
        yield launch


@pytest.mark.parametrize(("target", "gate"), [("train", "TrainingGate"), ("infer", "OutputGate")])
def test_numerics_are_gated_and_a_graph_is_captured_once_and_again_for_a_claim(target, gate, monkeypatch):
    everything = {gate, "Capture", "Graph", "Dynamo"}
    with launches_of(target, monkeypatch) as launch:
        first, seen = launch(TUNE_DTYPE="bf16")
        assert seen == everything - {"Graph"}
        later, seen = launch(TUNE_DTYPE="bf16", OMP_NUM_THREADS="1")
        assert not seen and (later.sample.applied["dtype"], later.sample.error) == ("bf16", first.sample.error)
        assert later.sample.fast_path.prepare_seconds > first.sample.fast_path.prepare_seconds / 2
        claimed, seen = launch(Purpose.CLAIM, TUNE_DTYPE="bf16", OMP_NUM_THREADS="1")
        assert seen == everything and claimed.failure is None


@pytest.mark.parametrize("target", ["train", "infer"])
def test_a_setting_of_the_host_that_breaks_a_kernel_for_the_original_too_fails_its_trial(target, monkeypatch):
    with launches_of(target, monkeypatch) as launch:
        failure = launch(OMP_WAIT_POLICY="passive")[0].failure
    assert failure.cause is Cause.ACCURACY and "its first" in failure.detail


def test_a_tiny_model_is_ranked_with_the_guards_that_it_will_have_in_production(monkeypatch):
    with launches_of("infer", monkeypatch, rows=1) as launch:
        assert ["Dynamo" in launch(TUNE_BACKEND="traced")[1] for _ in range(2)] == [True, True]


def test_no_timed_step_follows_the_profile(monkeypatch):
    monkeypatch.setenv("SLOW_PROFILE", "1")
    with launches_of("train", monkeypatch, rows=32768) as launch:
        assert launch(TUNE_FUSED_OPTIMIZER="true")[0].sample.p99 < 5


def test_a_built_in_models_export_brings_the_hook_where_it_changes_the_model():
    job = workload("mlp")
    scenario = scenario_of(job)
    space = narrow(built_in_space("infer"), scenario.context(scenario.survey()), {})
    assert space.plan(space.vary(space.start, "backend", "packed")).hooked
    assert not space.plan(space.vary(space.start, "allocator", "glibc_tuned")).hooked
