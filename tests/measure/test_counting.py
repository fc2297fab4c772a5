"""What is taken as a program's steps and samples. Where a rate is asserted, the program sleeps, so it is known."""

import json
import math
import sys
from dataclasses import replace

import pytest

from tests.helpers import needs_two_cpus, tune, tune_json, write
from tests.measuring import applied, measure, program
from tuner._measure.scenarios import scenario_of
from tuner._measure.scripts.look import look_at
from tuner._measure.steps.run import Setup
from tuner._space.plan import LaunchPlan

pytestmark = pytest.mark.thorough

SLEEPER = """
class Sleeper(nn.Linear):
    def forward(self, batch, seconds):
        time.sleep(seconds)
model = Sleeper(1, 1)
"""
TRAINING = """
model = nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
{setup}
for step in range({steps}):
    model(torch.ones(8, 64)).sum().backward()
    optimizer.step()
"""


def training(setup="", steps=10**9, arguments=(), **fields):
    return program(TRAINING.format(setup=setup, steps=steps), *arguments, **fields)


def speedup(measurement):
    assert applied(measurement)
    return math.exp(-measurement.log_ratio)


def counted(job):
    """The step and the batch that the first look finds."""
    look = look_at(Setup(scenario_of(job), scenario_of(job).survey(), math.inf), LaunchPlan(), math.inf)
    return look.kind, look.length.steps, look.batch


SHAPES = {
    "two modules": (
        """encoder, head = nn.Linear(4, 4), nn.Linear(4, 2)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
for _ in range(3):
    head(encoder(torch.randn(32, 4))).mean().backward()
    optimizer.step()""",
        ("optimizer", 3, 32),
    ),
    "gathered gradients and an optimizer that calls its parent": (
        """class Own(torch.optim.SGD):
    def step(self):
        super().step()
model = nn.Linear(4, 4)
torch.optim.SGD(model.parameters())
optimizer = Own(model.parameters(), lr=0.1)
for index in range(12):
    model(torch.randn(5, 4)).mean().backward()
    index % 4 == 3 and optimizer.step()""",
        ("optimizer", 3, 20),
    ),
    "a step that raises, after which the program goes on": (
        """model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
try:
    optimizer.step(lambda: 1 / 0)
except ZeroDivisionError:
    pass
for _ in range(3):
    model(torch.randn(5, 4)).mean().backward()
    optimizer.step()""",
        ("optimizer", 3, 5),
    ),
    "a GAN": (
        """make, judge = nn.Linear(4, 4), nn.Linear(4, 1)
first, second = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (judge, make))
for _ in range(3):
    judge(torch.randn(16, 4)).mean().backward()
    fake = make(torch.randn(16, 4))
    judge(fake.detach()).mean().backward()
    first.step()
    judge(fake).mean().backward()
    second.step()""",
        ("optimizer", 3, 16),
    ),
    "sequence first, with no optimizer": (
        """model = nn.Sequential(nn.Embedding(9, 4), nn.LSTM(4, 4))
for _ in range(3):
    model(torch.ones(35, 20, dtype=torch.long))[0].mean().backward()
    for weight in model.parameters():
        weight.data.sub_(weight.grad)""",
        ("backward", 3, 20),
    ),
    "gradients that change no weight, and an idle optimizer": (
        """model = nn.Linear(4, 4)
torch.optim.Adam(model.parameters())
for _ in range(3):
    model(torch.randn(6, 4, requires_grad=True)).sum().backward()""",
        ("call", 3, 6),
    ),
    "inside a compiled function": (
        """model = nn.Linear(4, 4)
run = torch.compile(lambda x: model(x).sum(), backend="eager")
for _ in range(3):
    run(torch.randn(7, 4))""",
        ("call", 3, 7),
    ),
    "a compiled training step": (
        """model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
@torch.compile(backend="eager")
def step(x):
    model(x).sum().backward()
    optimizer.step()
for _ in range(3):
    step(torch.randn(7, 4))""",
        ("optimizer", 3, 7),
    ),
    "forward called by name": (
        """model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
for _ in range(3):
    model.forward(torch.randn(8, 4))""",
        ("call", 3, 8),
    ),
    "encode, in several batches": (
        """class Encoder(nn.Linear):
    def encode(self, texts):
        return [self(torch.ones(2, 4)) for _ in texts[::2]]
encode = Encoder(4, 4).encode
for _ in range(3):
    encode(["text"] * 10)""",
        ("call", 3, 10),
    ),
    "generate": (
        """import transformers
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)).eval()
for _ in range(3):
    model.generate(torch.ones(2, 4, dtype=torch.long), max_new_tokens=5, num_beams=3)""",
        ("call", 3, 2),
    ),
    "a pipeline that is given one recording at a time": (
        """import transformers
config = transformers.WhisperConfig(d_model=12, encoder_layers=1, encoder_ffn_dim=8)
model = transformers.WhisperForAudioClassification(config).eval()
hear = transformers.pipeline("audio-classification", model, feature_extractor=transformers.WhisperFeatureExtractor())
for _ in range(3):
    hear({"raw": torch.randn(4000).numpy(), "sampling_rate": 16000})""",
        ("call", 3, 1),
    ),
    "no batch": ("model = nn.Linear(4, 4)\nfor _ in range(3): model(torch.ones(4))", ("call", 3, None)),
}


@pytest.mark.parametrize("name", SHAPES)
def test_steps_and_samples(name):
    code, expected = SHAPES[name]
    assert counted(program(code)) == expected


def test_the_user_can_say_what_a_step_and_a_sample_are():
    job = program(SHAPES["encode, in several batches"][0], count_by="forward", samples_per_step="99")
    assert counted(job) == ("forward", 15, 99)
    assert "neither a positive number" in tune("--steps", "--samples-per-step", "0", "--", *job.command, code=2).stderr


def test_a_smaller_batch_in_a_mapping_is_slower_by_the_sample():
    loop = """import collections
n = int(sys.argv[1])
while True:
    model(collections.UserDict(x=torch.ones(n, 8)), 0.02 + n / 1000)"""
    assert speedup(measure(program(SLEEPER + loop, "{n}"), "n=64,4")) == pytest.approx(1 / 4.57, rel=0.1)


def test_both_sides_are_timed_on_the_same_stretch_of_uneven_work():
    loop = "for n in range(1, 200): model(torch.ones(4, 1), 3 / (10 + n) / int(sys.argv[1]))"
    assert speedup(measure(program(SLEEPER + loop, "{n}"), "n=2,3", cutoff=None)) == pytest.approx(1.5, rel=0.08)


def test_a_call_that_comes_while_the_first_is_prepared_is_not_taken_as_the_proof():
    code = """import threading
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).eval()
def serve():
    with torch.no_grad():
        while True:
            model(torch.ones(8, 64))
for _ in range(2):
    threading.Thread(target=serve).start()
"""
    assert applied(measure(program(code), "backend=eager,onnxruntime"))["backend"] == "onnxruntime"


@pytest.mark.slow
def test_every_thread_and_process_counts():
    code = f"""import multiprocessing, threading
{SLEEPER}
def serve():
    while True:
        model(torch.ones(1, 1), 0.2)
def threads():
    for _ in range(4):
        threading.Thread(target=serve).start()
if __name__ == "__main__":
    for _ in range(int(sys.argv[1])):
        multiprocessing.get_context("spawn").Process(target=threads).start()
"""
    measurement = measure(program(code, "{n}"), "n=1,2")
    assert speedup(measurement) == pytest.approx(2, rel=0.1)
    assert measurement.sample.throughput == pytest.approx(40, rel=0.1) and measurement.sample.p50 >= 0.2


DDP = 'torch.distributed.init_process_group("gloo"); model = nn.parallel.DistributedDataParallel(model)'


@pytest.mark.slow
def test_every_rank_under_torchrun_counts_and_takes_the_fast_path():
    job = training(DDP)
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    measurement = measure(replace(job, command=(sys.executable, *launcher, job.command[1])), "dtype=bf16")
    assert (applied(measurement)["dtype"], measurement.sample.batch) == ("bf16", 16)


@needs_two_cpus
def test_a_data_parallel_program_has_a_baseline_of_one_rank():
    measurement = measure(training(DDP, data_parallel=True), "instances_per_socket=2")
    assert applied(measurement) and (measurement.reference.batch, measurement.sample.batch) == (8, 16)


def test_a_program_that_trains_is_refused_as_inference():
    job = program(SHAPES["sequence first, with no optimizer"][0], target="infer")
    assert "it trains" in measure(job).failure.detail


def test_a_program_keeps_its_sitecustomize_and_its_own_module_called_tuner(monkeypatch):
    write("site/sitecustomize.py", "import builtins; builtins.CUSTOMISED = True")
    write("tuner.py", "import __main__; OWN = __main__.IS_WANTED")
    monkeypatch.setenv("PYTHONPATH", "site")
    job = training("IS_WANTED = True; import tuner; assert CUSTOMISED and tuner.OWN")
    measurement = measure(job, "threads_per_instance=1", "onednn_cache=4096", "fused_optimizer=true", profile=True)
    assert applied(measurement).items() >= {"threads": "1", "optimizer": "fused"}.items()
    assert measurement.sample.reaches_onednn is False and "aten::addmm" in measurement.sample.operators


@needs_two_cpus
def test_a_program_that_overrides_a_setting_is_told_how():
    failure = measure(training("torch.set_num_threads(1)"), "threads_per_instance=2").failure
    assert failure.cause == "mismatch" and "torch.set_num_threads(1) at program.py:6" in failure.detail


def test_a_very_short_program_is_timed_whole():
    measurement = measure(training(steps=20))
    assert applied(measurement) and "all its steps take only" in measurement.sample.counting.whole_runs
    # Importing torch alone takes longer.
    assert measurement.sample.start_seconds > 0.2 and measurement.sample.counting.work_seconds


EXCLUSIVE = "import socket; only = socket.socket(socket.AF_UNIX); only.bind('\\0' + os.getcwd()[-80:])"


def test_two_copies_that_clash_run_one_after_the_other():
    measurement = measure(training(EXCLUSIVE))
    assert applied(measurement) and "could not run at once" in measurement.sample.warnings[0].text


@pytest.mark.slow
def test_one_at_a_time_never_has_two_copies():
    measurement = measure(training(EXCLUSIVE, one_at_a_time=True))
    assert applied(measurement) and measurement.sample.warnings == ()


def test_a_program_with_no_steps_gets_a_clear_message():
    assert "without an optimizer step" in tune("--steps", "--", sys.executable, "-c", "print('hello')", code=1).stderr


def test_a_study_finds_the_known_ratio_of_steps_and_confirms_it_on_whole_runs():
    job = program(SLEEPER + "for _ in range(16): model(torch.ones(4, 1), int(sys.argv[1]) / 1000)")
    write("s.toml", "[args]\npause = [200, 50]")
    shown = tune("--steps", "--verbose", "--space", "s.toml", "--", *job.command, "{pause}").stdout
    assert "pairs of whole runs" in shown and "one call of Sleeper, with 4 sample(s)" in shown
    result = tune_json("--steps", "--space", "s.toml", "--", *job.command, "{pause}")
    assert (result["settings"], result["throughput"]["unit"]) == ({"pause": 50}, "samples/s")
    # The start is the same on both sides, and only the whole job has it.
    assert 1.1 < result["whole_job"] < result["speedup"]["estimate"] == pytest.approx(4, rel=0.25)
    assert result["latency"]["recommended"]["p50"] == pytest.approx(0.05, rel=0.15)


def test_a_job_that_stops_long_before_its_dataloader_does_is_watched_to_its_end():
    steps = """for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(100_000, 1))):
    model(batch, 0.1)
    if step == 119:
        break"""
    assert json.loads(tune("diagnose", "--json", "--", *program(SLEEPER + steps).command).stdout)["job_seconds"] > 12


def test_only_the_runs_of_a_claim_audit_as_production_does():
    code = """model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)).eval()
torch.set_grad_enabled(False)
batch = torch.ones(8, 256)
for _ in range(60):
    time.sleep(0.02)
    model(batch)
    if audit := sys.modules.get("tuner._runtime.fast_path.audit"):
        if not hasattr(audit, "noted"):
            audit.noted = audit.Audit.note_times
            audit.Audit.note_times = lambda *args: print("audited", flush=True) or audit.noted(*args)"""
    job = program(code)
    checked, tried = (measure(job, "backend=eager,traced", cutoff=None, whole=whole) for whole in (True, False))
    assert applied(checked) and applied(tried) and checked.sample.counting.work_seconds
    assert "audited" in checked.log and "audited" not in tried.log


def test_a_model_that_takes_the_sequence_first_has_the_same_batch_within_a_graph():
    code = """model = nn.Sequential(nn.Embedding(9, 4), nn.LSTM(4, 4)).eval()
torch.set_grad_enabled(False)
while True:
    model(torch.ones(35, 20, dtype=torch.long))"""
    measurement = measure(program(code), "backend=eager,traced")
    assert applied(measurement) and (measurement.sample.batch, measurement.reference.batch) == (20, 20)
