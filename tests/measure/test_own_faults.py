"""An exception in tune's own code within a trial, and a torch that the fast path does not know."""

import pytest

from tests.helpers import stored_trials, tune_json
from tests.measuring import measure, program

pytestmark = pytest.mark.thorough

STEPS = """
model = nn.Linear(8, 8).eval()
with torch.no_grad():
    while True:
        try:
            model(torch.ones(4, 8))
        except Exception:
            print("the program heard of it")
        time.sleep(0.005)
"""
PLANTED = """
def broken(*_):
    raise RuntimeError("dictionary changed size during iteration")

if module := sys.modules.get("tuner._worker.{module}"):
    module.{name} = broken
"""


@pytest.mark.parametrize(("module", "name"), [("hook.answers", "Recorder.after_call"), ("evidence", "collect")])
def test_it_is_reported_as_ours_and_never_reaches_the_program(module, name):
    measurement = measure(program(PLANTED.format(module=module, name=name) + STEPS), "allocator=system,glibc_tuned")
    assert measurement.failure.cause == "tune" and measurement.failure.is_passing
    assert "tune itself raised RuntimeError" in measurement.failure.detail and "heard of it" not in measurement.log


def study(setup, trials):
    return tune_json("--steps", "--study", "s", "--trials", trials, "--", *program(setup + STEPS).command)


def test_a_study_goes_on_without_a_watch_that_failed():
    result = study(PLANTED.format(module="watch.time_split", name="TimeSplit.functions"), 1)
    assert stored_trials("s")[0].state.name == "COMPLETE" and result["diagnosis"] is None
    assert any("Nothing was diagnosed or screened, since tune itself" in each for each in result["warnings"])


def test_under_an_unknown_torch_the_hosts_settings_are_tuned_and_the_result_says_why_no_others():
    result = study("del torch._C._storage_Use_Count\n", 2)
    baseline, trial = (each.user_attrs for each in stored_trials("s"))
    assert trial["applied"]["allocator"] != baseline["applied"]["allocator"] and trial["settings"]["backend"] == "eager"
    assert any("host's settings were tuned" in each and "_storage_Use_Count" in each for each in result["warnings"])
