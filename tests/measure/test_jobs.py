"""Runs of a program's job as it is deployed. The programs sleep, so their times are known."""

import sys
from pathlib import Path

import pytest

from tests.helpers import needs_two_cpus, tune, tune_json, write
from tests.measuring import applied, measure, program
from tuner._measure.scripts.typical import typical_steps
from tuner._worker.protocol import Tally

# With KNOB, each of the arguments' pairs takes the second of its seconds.
PHASES = """
on = os.environ.get("KNOB") == "1"
start, step, evaluation = ([float(each) for each in pair.split("/")][on] for pair in sys.argv[1:])
time.sleep(start)
model = nn.Linear(8, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range({steps}):
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
    time.sleep(step)
with torch.no_grad():
    for _ in range(10):
        model.eval()(torch.ones(4, 8))
        time.sleep(evaluation)
"""
KNOB = "[env]\nKNOB = [0, 1]\n[baseline]\nKNOB = 0"


def claim(job, **request):
    return measure(job, space=write("knob.toml", KNOB), cutoff=None, whole=True, fresh=True, **request)


@pytest.mark.thorough
@pytest.mark.parametrize("one_at_a_time", [False, True], ids=["in turns", "one after the other"])
def test_the_work_has_the_evaluation_and_neither_the_start_nor_the_pauses(one_at_a_time):
    found = claim(program(PHASES.format(steps=40), "0/3", "0.05/0.025", "0.1/0.4", one_at_a_time=one_at_a_time))
    assert applied(found) and found.sample.counting.stop is None
    assert found.sample.counting.work_seconds == pytest.approx(5, rel=0.2)
    assert found.reference.counting.work_seconds == pytest.approx(3, rel=0.25)
    assert found.sample.start_seconds > 3


@pytest.mark.thorough
@pytest.mark.parametrize("one_at_a_time", [False, True], ids=["in turns", "one after the other"])
def test_a_job_that_outlasts_its_time_is_stopped_at_one_step_on_both_sides(one_at_a_time):
    job = program(PHASES.format(steps=10**9), "0/0", "0.1/0.05", "0/0", one_at_a_time=one_at_a_time)
    first = claim(job, allowance=10)
    assert applied(first) and first.sample.counting.stop == first.reference.counting.stop is not None
    again = claim(job, stop_at=120)
    assert applied(again) and again.sample.counting.stop.steps == again.reference.counting.stop.steps == 30
    assert again.reference.cost / again.sample.cost == pytest.approx(2, rel=0.2)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("step", "evaluation", "verdict"), [("0.06/0.04", "0.02/0.3", "no_gain"), ("0.05/0.05", "0.4/0.1", "faster")]
)
def test_the_verdict_is_the_jobs_and_not_that_of_its_first_steps(step, evaluation, verdict):
    job = program(PHASES.format(steps=40), "0/0", step, evaluation)
    result = tune_json("--steps", "--space", write("knob.toml", KNOB), "--", *job.command)
    assert (result["verdict"], result["conclusive"]) == (verdict, True)
    if verdict == "faster":
        assert result["speedup"]["estimate"] == pytest.approx(2, rel=0.15) and result["whole_job"] > 1.1
        assert "Verified." in tune("verify", result["env_file"]).stdout


@pytest.mark.quick
@pytest.mark.parametrize(
    ("first_at", "interludes", "ended_at", "steps"),
    [
        (0.1, [], 31, None),
        (0.1, [(100, 10, 1)], 31, None),
        (0.1, [], 60, float("inf")),
        (0.1, [(50, 5, 5), (100, 15, 5)], 35, 51),
        (5, [(50, 10, 5), (100, 20, 5)], None, 50),
    ],
    ids=["only steps", "a short checkpoint", "a long evaluation at the end", "one after each epoch", "rollouts first"],
)
def test_a_trial_runs_as_far_as_it_takes_to_be_typical(first_at, interludes, ended_at, steps):
    assert typical_steps(Tally("a step", 150, 150, 1, first_at, 30, interludes), 0, ended_at) == steps


LATE_FAULT = """
model = nn.Linear(8, 8).eval()
torch.set_grad_enabled(False)
for step in range(150):
    if step == 100 and os.environ.get("KNOB") == "1":
        model.weight *= 2
    model(torch.ones(4, 8))
    time.sleep(0.01)
"""
LATE_NAN = """
model = nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(150):
    if step == 100 and os.environ.get("KNOB") == "1":
        model.weight.data[0] = torch.nan
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
    time.sleep(0.01)
"""


@pytest.mark.thorough
@pytest.mark.parametrize("code", [LATE_FAULT, LATE_NAN], ids=["outputs", "losses"])
def test_the_answers_are_compared_all_along_though_the_model_was_left_alone(code):
    assert claim(program(code)).failure.cause == "accuracy"


OWN_THREADS = """
import os, time
{before}
import torch
{after}
model = torch.nn.Linear(512, 512)
for _ in range(20):
    model(torch.ones(4, 512))
    time.sleep(0.1 / torch.get_num_threads())
if child := os.fork():
    os.waitpid(child, 0)
print("parent" if child else "child", torch.get_num_threads(), flush=True)
child or os._exit(0)
"""


@needs_two_cpus
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("before", "after", "line"),
    [
        ("", "torch.set_num_threads(1)", "torch.set_num_threads(1) at own.py:4"),
        ("os.environ['OMP_NUM_THREADS'] = '1'", "", "OMP_NUM_THREADS=1 at own.py:2"),
    ],
)
def test_a_thread_count_that_the_program_sets_is_searched_held_and_named(before, after, line):
    Path("own.py").write_text(OWN_THREADS.format(before=before, after=after).lstrip())
    space = write("s.toml", "[settings]\nthreads_per_instance = ['default', 2]")
    shown = tune("--steps", "--space", space, "--", sys.executable, "own.py").stdout
    assert "Faster" in shown and f"holds the thread count at 2, and so overrides {line}" in " ".join(shown.split())
    deployed = tune("run", "studies/own-steps/best.env", "--", sys.executable, "own.py")
    assert deployed.stdout.split() == ["child", "1", "parent", "2"]
