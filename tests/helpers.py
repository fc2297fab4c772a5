"""Runs the product as a user does."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.forked import run_forked
from tuner._space.environment import without_tuning

REPOSITORY = Path(__file__).parent.parent
TUNE = [sys.executable, "-m", "tuner"]
CPUS = sorted(os.sched_getaffinity(0))
METRIC = ["--metric", r"cost: (\S+)"]

needs_two_cpus = pytest.mark.two_cpus
needs_ipex = pytest.mark.skipif(
    not find_spec("intel_extension_for_pytorch"), reason="IPEX has no wheel for this platform"
)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def outside_data(name):
    if "TUNE_TEST_DATA" not in os.environ:
        pytest.skip("TUNE_TEST_DATA does not name the folder of outside data")
    return Path(os.environ["TUNE_TEST_DATA"], name)


def environment(extra=None):
    return without_tuning(os.environ) | (extra or {})


def tune(*arguments, code=0, env=None, prefix=(), cwd=None):
    """A call with its own variables or a prefix starts a new interpreter, and so does `tune run`."""
    arguments = tuple(map(str, arguments))
    if env or prefix or arguments[:1] == ("run",):
        command = [*prefix, *TUNE, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=environment(env), cwd=cwd, timeout=900)
    else:
        done = run_forked(arguments, environment(), cwd, timeout=900)
    assert done.returncode == code, done.stdout + done.stderr
    assert arguments[:1] == ("run",) or "\nTraceback" not in "\n" + done.stderr
    return done


def tune_json(*arguments, **options):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    return json.loads(tune(*arguments[:split], "--json", *arguments[split:], **options).stdout)


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*TUNE, *map(str, arguments)], env=environment(), **pipes, **options)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def lines_of(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def stored_trials(name, storage="sqlite:///studies/tune.db"):
    import optuna

    return optuna.load_study(study_name=name, storage=storage).trials


def knob_study(script='echo "cost: $((10 - $1))"', values="[1, 2, 5]", *, in_place=False):
    """The arguments of a quick study of a shell script whose $1 is the searched value."""
    write("space.toml", f"[args]\nknob = {values}\n")
    write("job.sh", script)
    return [
        "--study",
        "knob",
        "--space",
        "space.toml",
        *["--in-place"] * in_place,
        *METRIC,
        "--",
        "sh",
        "job.sh",
        "{knob}",
    ]


def refuses_a_second_controller(storage):
    """On other CPUs and in another folder, as on another host. The first goes on unharmed."""
    script = 'echo > started; until [ -e go ]; do sleep 0.05; done; echo "cost: $((10 - $1))"'
    study = ["--storage", storage, "--study", "shared", *knob_study(script, in_place=True)[2:]]
    first = start(*study, preexec_fn=lambda: os.sched_setaffinity(0, CPUS[:1]))
    try:
        wait_until(lambda: lines_of("started"))
        shutil.copytree(".", "elsewhere", ignore=shutil.ignore_patterns("studies", "*.db*"))
        write("elsewhere/go", "")
        refused = tune(*study, code=1, cwd="elsewhere", prefix=["taskset", "-c", str(CPUS[1])]).stderr
    finally:
        write("go", "")
        shown = first.communicate()
    assert "study shared is being run by another process" in refused
    assert "Faster: 1.80x" in shown[0], shown
