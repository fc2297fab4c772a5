"""`tune diagnose`, on programs whose time is planted. They sleep, so their split is known."""

import contextlib
import sys

import numpy as np
import pytest

from tests.helpers import needs_two_cpus, tune, tune_json, write
from tests.measuring import program
from tuner._measure.interface import Purpose, Request
from tuner._measure.local import LocalMeasurer
from tuner._measure.scenarios import scenario_of
from tuner._space.plan import LaunchPlan
from tuner._worker.hook.typical_order import in_an_even_mix

PLANTED = """
class Napping(nn.Linear):
    def forward(self, x, attention_mask=None, input_ids=None):
        time.sleep({model})
        return super().forward(x)

def collate(rows):
    time.sleep({data})
    return torch.stack(rows)

def tidy_up():
    time.sleep({other})

time.sleep(1)
model = Napping(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model.weight.register_hook(lambda gradient: time.sleep({model}))
for x in torch.utils.data.DataLoader(torch.randn(40, 8), 2, collate_fn=collate):
    model(x).sum().backward()
    optimizer.step()
    tidy_up()
"""
FAULTY = """
torch.set_num_threads(4 * os.cpu_count())
class Padded(nn.Linear):
    def forward(self, input_ids, attention_mask):
        time.sleep(0.04)
        return super().forward(input_ids)

model, kept = Padded(8, 8).eval(), []
model.weight.data.fill_(1e-40)
mask = torch.tensor([[1] * 8, [1] * 2 + [0] * 6])
for _ in range(120):
    model(input_ids=torch.ones(2, 8), attention_mask=mask)
    kept.append(bytes([1]) * (3 << 20))
"""


def diagnosis(code):
    return tune_json("diagnose", "--", *program(code).command)


@pytest.mark.parametrize(("model", "data", "other"), [(0.03, 0.003, 0.037), (0.005, 0.08, 0.01)])
def test_a_planted_split_is_found_within_five_points(model, data, other):
    found = diagnosis(PLANTED.format(model=model, data=data, other=other))
    planted = {"model": 20 * model, "data": 10 * data, "other": 10 * other}
    assert found["shares"] == pytest.approx(planted, abs=0.05) and sum(found["shares"].values()) == pytest.approx(1)
    assert found["start_seconds"] > 1 and (found["dtype"], found["padding"]) == ("fp32", None)
    assert next(iter(found["functions"])).startswith("tidy_up (program.py:")
    assert any("waits for its DataLoader" in each for each in found["findings"]) == (data > 0.05)
    assert not any("gradients" in each or "memory grows" in each for each in found["findings"])


@needs_two_cpus
def test_python_that_holds_the_gil_is_not_charged_to_the_next_function_that_lets_go_of_it():
    code = """
def think():
    until = time.perf_counter() + 0.002
    while time.perf_counter() < until:
        pass

def hand_over():
    time.sleep(0)

model = nn.Linear(4, 4)
for _ in range(1500):
    model(torch.ones(2, 4))
    think()
    hand_over()
"""
    functions = {name.split()[0]: share for name, share in diagnosis(code)["functions"].items()}
    assert functions["think"] > 3 * functions.get("hand_over", 0)


def test_each_fault_is_named_with_its_next_step():
    found = diagnosis(FAULTY)
    said = " ".join(found["findings"])
    assert found["padding"] == 0.375 and "aten::addmm" in found["operators"]
    for words in ("38% of the tokens are padding", "torch.no_grad()", "denormal", "OMP_NUM_THREADS", "memory grows"):
        assert words in said


def test_the_split_is_that_of_the_process_that_does_the_work():
    code = """import multiprocessing
class Napping(nn.Linear):
    def forward(self, x):
        time.sleep(0.02)
model = Napping(4, 4)
def work(_):
    model(torch.ones(2, 4))
with torch.no_grad():
    work(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(work, range(100))
"""
    found = diagnosis(code)
    assert found["shares"]["model"] > 0.8 and found["watched_seconds"] > 1.2


def test_a_program_that_has_stopped_stepping_is_still_diagnosed():
    job = program(
        "model = nn.Linear(4, 4)\nfor _ in range(20): model(torch.ones(2, 4)); time.sleep(0.03)\ntime.sleep(600)"
    )
    with contextlib.closing(LocalMeasurer(job, scenario_of(job).survey())) as measurer:
        watch = measurer.measure(Request(LaunchPlan(), LaunchPlan(), Purpose.WATCH, screens=True)).watch
    assert watch.diagnosis.dtype == "fp32" and not watch.has_sample


def test_a_program_is_diagnosed_as_a_trial_runs_and_its_failure_is_reported():
    write("notes", "mine")
    code = "open('notes', 'w').write('spoiled')\nnn.Linear(4, 4).bfloat16()(torch.ones(2, 4).bfloat16())\n"
    assert "The model computes in bf16" in tune("diagnose", "--", *program(code).command).stdout
    assert "exited with code 3" in tune("diagnose", "--", *program(f"{code}sys.exit(3)").command, code=1).stderr
    with open("notes") as notes:
        assert notes.read() == "mine"


@pytest.mark.quick
def test_bad_input_gets_its_cause():
    assert "give the program after --" in tune("diagnose", code=2).stderr
    assert "without an optimizer step" in tune("diagnose", "--", sys.executable, "-c", "", code=1).stderr


@pytest.mark.quick
@pytest.mark.parametrize("count", [5, 32, 2000, 2048])
def test_an_even_mix_has_the_same_batches_and_any_stretch_of_it_is_typical(count):
    mixed = in_an_even_mix(np.arange(count), 32)
    batches = [mixed[start : start + 32].tolist() for start in range(0, count, 32)]
    assert sorted(batches) == [list(range(start, min(count, start + 32))) for start in range(0, count, 32)]
    for start in range(0, count - 320, 320):
        assert mixed[start : start + 320].mean() == pytest.approx(count / 2, rel=0.15)
