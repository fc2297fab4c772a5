"""The model's settings in unedited programs: in trials, where answers are compared, and in production."""

import contextlib
import glob
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.helpers import environment, needs_two_cpus, tune, write
from tests.machines import EVERYTHING, machine
from tests.measuring import applied, measure, program
from tuner._deploy import envfile
from tuner._deploy.formats import FORMATS
from tuner._deploy.hook_archive import write_archive
from tuner._host.host import Host
from tuner._measure.interface import Sample
from tuner._measure.scripts.agreement import require_agreement
from tuner._results.result import Confirmed, Interval, Limits, Result
from tuner._runtime.base.judge import WrongAnswer
from tuner._runtime.base.tolerance import Tolerance
from tuner._space.narrow import narrow, recipe
from tuner._space.setting import Context
from tuner._space.spec import built_in_space, with_overrides
from tuner._storage.as_begun import as_begun
from tuner._study.sampling.candidates import Candidates
from tuner._worker.facts import Answers, ModelSurvey

pytestmark = pytest.mark.thorough

TRAINS = """
data = torch.utils.data.TensorDataset(torch.randn(64, 3, 8, 8), torch.randn(64, 2))
first, second = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten()), nn.Linear(144, 2)
optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()])
{setup}
while True:
    for x, y in torch.utils.data.DataLoader(data, 8, shuffle=True):
        optimizer.zero_grad()
        (second(first(x)) - y).square().mean().backward()
        optimizer.step()
"""
INFERS = """
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).eval()
{setup}
with torch.no_grad():
    while True:
        {call}
"""


def infers(setup="", call="model(torch.randn(8, 64))", **fields):
    return program(INFERS.format(setup=setup, call=call), **fields)


def test_training_with_several_models_takes_every_setting_and_keeps_its_losses():
    sets = "dtype=bf16", "channels_last=true", "fused_optimizer=true", "flush_denormal=true"
    measurement = measure(program(TRAINS.format(setup="")), *sets)
    assert applied(measurement).items() >= {"dtype": "bf16", "optimizer": "fused", "denormals": "flushed"}.items()
    assert 0 < measurement.sample.error < 0.01
    assert measurement.sample.survey == ModelSurvey(
        True, False, True, True, False, False, weights=396, rows=8, is_mostly_linear=False
    )


@pytest.mark.parametrize(
    ("setup", "call", "settings"),
    [
        ("model = torch.compile(model, backend='eager')", "model(torch.randn(8, 64))", {"backend": "packed"}),
        ("torch.autocast('cpu').__enter__()", "model(torch.randn(8, 64))", {"flush_denormal": "true"}),
        ("import tuner; tuner.apply(model, torch.ones(8, 64))", "model(torch.randn(8, 64))", {"backend": "traced"}),
    ],
    ids=["compiles", "autocasts", "applies"],
)
def test_a_program_that_has_been_tuned_by_hand(setup, call, settings):
    measurement = measure(infers(setup, call), *(f"{name}={value}" for name, value in settings.items()))
    assert applied(measurement)["backend"] == settings.get("backend", "eager") and measurement.sample.error < 1e-3
    assert measurement.sample.survey.autocasts == ("autocast" in setup)


def test_errors_that_add_up_over_calls_fail_the_trial_though_each_call_passes():
    call = "x = (model(globals().get('x', torch.ones(8, 64))).repeat(1, 8) * 300).sin()"
    failure = measure(infers(call=call), "dtype=bf16").failure
    assert failure.cause == "accuracy" and "its outputs moved" in failure.detail


def test_tokens_that_a_model_hands_back_do_not_stand_for_its_answer():
    setup = """class Embedder(nn.Sequential):
    def forward(self, tokens, mask):
        return {"tokens": tokens, "mask": mask, "vectors": super().forward(tokens.float())}
model = Embedder(*model).eval()"""
    call = "model(torch.randint(9, (8, 64)), torch.ones(8, 64, dtype=torch.long))"
    assert 1e-4 < measure(infers(setup, call), "dtype=bf16").sample.error < 0.05


@pytest.mark.parametrize(("change", "is_fast"), [("self.kind or 1", True), ("self.kind + 1", False)])
def test_a_model_that_sets_itself_up_once_takes_the_fast_path_and_one_that_counts_does_not(change, is_fast):
    setup = f"""class Noting(nn.Sequential):
    def forward(self, x):
        self.kind = {change}
        return super().forward(x)
model = Noting(*model).eval()
model.kind = 0"""
    measurement = measure(infers(setup), "dtype=bf16")
    refusal = measurement.sample.fast_path.refusal
    assert applied(measurement)["dtype"] == "bf16" and (refusal is None if is_fast else "keeps changing" in refusal)


def test_a_whole_run_is_compared_to_its_end():
    """The program itself goes wrong late, which no audit of its model can see."""
    job = program(
        """
model = nn.Sequential(nn.Linear(64, 8)).eval()
with torch.no_grad():
    for step in range(400):
        model(torch.randn(8, 64) * (2 if step > 300 and "TUNE_BACKEND" in os.environ else 1))
""",
        count_by="run",
    )
    assert "its outputs moved" in measure(job, "backend=packed").failure.detail


def test_a_tolerance_of_zero_reaches_the_programs_model():
    assert "past the tolerance of 0.00%" in measure(infers(tolerance=0.0), "dtype=bf16").failure.detail


def test_a_program_that_generates_is_known_to():
    setup = """class Writer(nn.Sequential):
    def generate(self, x):
        return [self(x) for _ in range(3)]
model = Writer(*model).eval()"""
    assert measure(infers(setup, "model.generate(torch.randn(8, 64))"), "dtype=bf16").sample.same_text is not None


def test_a_program_that_never_repeats_itself_is_said_not_to_be_compared():
    measurement = measure(infers("torch.seed()"), "backend=packed")
    assert applied(measurement) and measurement.sample.error is None
    assert "does not repeat its answers" in measurement.sample.warnings[0].text


@needs_two_cpus
def test_loader_workers_held_to_one_cpu_are_flagged():
    setup = "batches = iter(torch.utils.data.DataLoader(range(99), num_workers=2))"
    measurement = measure(infers(setup), "omp_proc_bind=close", "omp_places=threads")
    assert applied(measurement) and "DataLoader workers" in measurement.sample.warnings[0].text


def test_what_a_trial_compiles_outlives_it_in_the_named_cache_and_nothing_else_there_changes(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", os.getcwd())
    write("notes", "mine")
    job = program("""
open("notes", "w").write("spoiled")
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Softmax(1))
while True:
    model(torch.ones(2, 8)).sum().backward()
""")
    first, later = (measure(job, "backend=compile", *more).sample.fast_path for more in ([], ["flush_denormal=true"]))
    assert first.backend == later.backend == "compile" and later.first_prepare_seconds >= first.prepare_seconds
    assert {".so", ".gch"} <= {path.suffix for path in Path("tune").rglob("*")}
    assert Path("notes").read_text() == "mine"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("got", "problem"),
    [
        (Answers(losses=[2.0, 1.01], moves={"then": [1.0, 0.9]}), None),
        (Answers(losses=[2.0, 2.0], moves={"then": [1.0, 1.0]}), "losses moved"),
        (Answers(losses=[2.0, float("nan")], moves={"then": [1.0, 1.0]}), "losses differed"),
        (Answers(moves={"then": [1.0, 1.0]}), "losses differed"),
        (Answers(losses=[2.0, 1.0], moves={"then": [0.0, 0.0]}), "0 times the size"),
        (Answers(losses=[2.0, 1.0], moves={"then": [1.3, 0.0]}), "all but vanished"),
    ],
)
def test_planted_faults_in_training_are_seen(got, problem):
    want = Answers(losses=[2.0, 1.0], moves={"then": [1.0, 1.0]})
    with pytest.raises(WrongAnswer, match=problem) if problem else contextlib.nullcontext():
        assert require_agreement(got, want, Tolerance(None, is_lossy=True)) < 0.01


def script_space(*assignments):
    context = Context(machine([[4]]), EVERYTHING, ("python", "x.py"), hooked=True)
    return narrow(with_overrides(built_in_space("script"), assignments), context, {})


@pytest.mark.quick
def test_a_fixed_value_is_fixed_in_the_recipe_too():
    settings = recipe(script_space("dtype=bf16", "allocator=jemalloc"))
    assert (settings["dtype"], settings["allocator"]) == ("bf16", "jemalloc")


@pytest.mark.quick
def test_no_trial_goes_to_what_the_program_cannot_use():
    space = script_space().after(ModelSurvey(False, False, True, is_frozen=False))
    near = list(Candidates(space, 0).neighbours(space.baseline))
    assert {each["backend"] for each in near} <= {"eager", "ipex", "compile"}
    assert "loader_workers" not in space.axes
    assert space.baseline_plan.env == {} and not space.baseline_plan.hooked


@pytest.mark.quick
def test_a_script_study_that_the_release_began_keeps_its_space():
    space = as_begun(script_space(), {"space dtype": "fp32", "space openmp": "gnu,intel"})
    assert space.axes["dtype"].values == ("fp32",) and not {"backend", "loader_workers"} & space.axes.keys()


SAVES = """
torch.manual_seed(0)
model, x = nn.Linear(64, 4).eval(), torch.randn(8, 64)
with torch.no_grad():
    y = model(x)
torch.save(model, "whole.pt")
exact = x @ model.weight.T + model.bias
print("exact" if y.allclose(exact, atol=1e-5) else "rounded" if y.allclose(exact, atol=0.05) else "wrong")
"""


@pytest.fixture
def without_tune():
    return os.environ.get("TUNE_TEST_STOCK_PYTHON") or pytest.skip("make test sets up the interpreter")


def exported(format_name, **choice):
    space, job, sample = script_space(), program(SAVES), Sample(1.0, instance_cpus=[[0]])
    plan, host = space.plan(space.resolve(choice)), Host("here", space.context.hardware, EVERYTHING)
    winner = Confirmed(plan.settings, Interval(2, 2, 2), 6, sample, sample)
    write_archive("s")
    result = Result("s", job, host, Limits(), space.baseline_plan, plan, sample, {}, winner)
    return write(f"exported.{format_name}", FORMATS[format_name](result))


def ran(*command, **variables):
    done = subprocess.run(command, capture_output=True, text=True, env=environment(variables), check=True)
    return done.stdout.strip(), [line for line in done.stderr.splitlines() if line.startswith(("tune:", "warning:"))]


def test_every_way_to_deploy_applies_the_settings_where_tune_is_not_installed(without_tune, tmp_path):
    file, command = exported("env", dtype="bf16"), (without_tune, "program.py")
    assert ran(*command) == ("exact", [])
    assert ran("sh", "-c", f'set -a; . ./{file}; exec "$@"', "sh", *command) == ("rounded", [])
    launcher = exported("sh", dtype="bf16")
    Path("studies/s/hook.zip").unlink()
    printed, (only_warning,) = ran("sh", launcher, *command, XDG_CACHE_HOME=str(tmp_path / "cache"))
    assert printed == "rounded" and "were measured on Test CPU" in only_warning
    (unpacked,) = (tmp_path / "cache/tune").glob("hook-*.zip")
    unpacked.write_bytes(b"")
    assert ran("sh", launcher, *command, XDG_CACHE_HOME=str(tmp_path / "cache"))[0] == "rounded"
    assert tune("run", file, "--", *command).stdout == "rounded\n"
    assert b"tuner" not in Path("whole.pt").read_bytes()
    assert (
        ran(without_tune, "-c", "import torch; print(torch.load('whole.pt', weights_only=False).out_features)")[0]
        == "4"
    )


def test_the_archive_of_the_hook_opens_on_python_39():
    """Its zip loader is of an older kind. torch is a stand-in here, so the start goes no further than the import."""
    found = glob.glob(os.path.expanduser("~/.pyenv/versions/3.9*/bin/python")) or glob.glob("/usr/bin/python3.9")
    python = found[0] if found else pytest.skip("Python 3.9 is not installed")
    write_archive("s")
    write("torch.py", "")
    hook = os.path.abspath("studies/s/hook.zip")
    code = "import sys, torch; print(sys.modules['tuner'].apply.__name__)"
    assert ran(python, "-c", code, TUNE_HOOK=hook, PYTHONPATH=hook)[0] == "apply"


def test_what_cannot_be_applied_runs_unchanged_and_is_said_once(without_tune):
    done = tune("run", exported("env", backend="ipex", dtype="bf16"), "--", without_tune, "program.py")
    assert done.stdout == "exact\n" and done.stderr.count("tune:") == 1 and "ipex cannot be loaded" in done.stderr
    assert "-I, -E and -S" in tune("run", "exported.env", "--", sys.executable, "-I", "-c", "pass").stderr


def test_an_env_file_of_the_release_switches_no_hook_on():
    file = write("old.env", "TUNE_FORMAT=1\nTUNE_DTYPE=bf16\n")
    assert tune("run", file, "--", *program(SAVES).command).stdout == "exact\n"


@pytest.mark.quick
def test_the_hook_reaches_every_export_and_is_read_back():
    deployment = envfile.read(Path(exported("env", dtype="bf16")))
    assert deployment.plan == replace(deployment.plan, hooked=True, env={"TUNE_DTYPE": "bf16"})
    marks = {"json": "hook.zip", "slurm": "TUNE_HOOK=", "k8s": "/launch.sh", "systemd": "/launch.sh"}
    for name, mark in marks.items():
        assert mark in Path(exported(name, dtype="bf16")).read_text()
        assert mark not in Path(exported(name, huge_pages=True)).read_text()


def test_an_unedited_classifier_is_seen_to_skip_its_padding():
    code = """
class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layer = nn.Embedding(9, 64), nn.Linear(64, 4)
    def forward(self, input_ids, attention_mask):
        return (self.layer(self.words(input_ids)) * attention_mask[..., None]).sum(1)
model, mask = Pooled().eval(), (torch.arange(200) < torch.tensor([200, 3, 190, 4, 5, 6])[:, None]).long()
with torch.no_grad():
    while True:
        model(input_ids=torch.randint(1, 9, mask.shape) * mask, attention_mask=mask)
        time.sleep(0.01)
"""
    measured = measure(program(code), "skip_padding=true")
    assert applied(measured)["padding"] == "skipped" and measured.reference.survey.can_skip_padding
