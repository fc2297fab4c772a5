"""Default studies of ordinary programs with empty caches, and then their exports, timed from outside on other inputs.

SOURCES holds clones of pytorch/examples as `examples` and of timm as `timm`, and in `own` the four scripts that
docs/benchmarks.md describes. It needs espeak-ng, the [bench] extra, and the programs' models in Hugging Face's cache.
FOLDER keeps each study, its log and its row, so a run can be resumed.

python -m benchmarks.programs SOURCES FOLDER [NAME...]
"""

import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.corpus import PROGRAMS, SCRIPTS, write_inputs
from benchmarks.tables import store, this_machine
from tests.helpers import TUNE, environment
from tuner._space.values import render

# A program that never ends is timed between these two of its lines of progress, which follow its first audit.
STRETCH = 5, 15
HEADER = ["Program", "The study", "Its answer", "Deployed", "Settings"]


def seconds_of(program, command, folder, env):
    began, moments = time.monotonic(), []
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=folder, env=env | {"PYTHONUNBUFFERED": "1"}, **options) as process:
        for line in process.stdout:
            if program.progress and re.search(program.progress, line):
                moments.append(time.monotonic())
            if len(moments) > STRETCH[1]:
                os.killpg(process.pid, signal.SIGKILL)
                return moments[STRETCH[1]] - moments[STRETCH[0]]
    assert process.returncode == 0, command
    return time.monotonic() - began


def deployed_gain(program, env_file, command, folder, env):
    """In mirrored order, so that a trend cancels."""
    ways = [command, [*TUNE, "run", env_file, "--", *command]]
    seconds = [seconds_of(program, way, folder, env) for way in (*ways, *reversed(ways))]
    print("  plain, tuned, tuned, plain:", *(f"{each:.1f} s" for each in seconds), flush=True)
    return statistics.geometric_mean([seconds[0] / seconds[1], seconds[3] / seconds[2]])


def study(command, folder, env, log):
    """The log has the seconds before each line."""
    began, arguments = time.monotonic(), [*TUNE, "--steps", "--json", "-v", "--", *command]
    answer = log.with_suffix(".json")
    with log.open("w", buffering=1) as file, answer.open("w") as output:
        process = subprocess.Popen(arguments, cwd=folder, env=env, stdout=output, stderr=subprocess.PIPE, text=True)
        for line in process.stderr:
            file.write(f"{time.monotonic() - began:4.0f} {line}")
    assert process.wait() == 0, f"see {log}"
    return json.loads(answer.read_text()), time.monotonic() - began


def row_of(program, sources, root):
    tuned_on, deployed_on = root / "tuned/work", root / "deployed/work"
    source = SCRIPTS / program.source if (SCRIPTS / program.source).exists() else sources / program.source
    for seed, folder in enumerate((tuned_on, deployed_on)):
        write_inputs(folder, seed)
        for file in source.parent.glob("*.py"):
            shutil.copy(file, folder)
    command = [sys.executable, source.name, *program.arguments.split()]
    models = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    env = environment({"XDG_CACHE_HOME": str(root / "cache"), "HF_HOME": models})
    result, seconds = study(command, tuned_on, env, root / "study.log")
    row = [program.title, f"{seconds:.0f} s"]
    if result["verdict"] != "faster":
        return [*row, result["verdict"], "", ""]
    gain = deployed_gain(program, str(tuned_on / result["env_file"]), command, deployed_on, env)
    claim = "{estimate:.2f}x ({low:.2f} to {high:.2f})".format(**result["speedup"])
    settings = ", ".join(f"`{each}={render(result['settings'].get(each))}`" for each in result["effects"])
    return [*row, claim, f"{gain:.2f}x", settings]


def store_rows(folder):
    files = [folder / name / "row.json" for name in PROGRAMS]
    rows = [json.loads(file.read_text()) for file in files if file.exists()]
    store("programs", this_machine("torch", "transformers", "openvino"), HEADER, rows)


if __name__ == "__main__":
    sources, folder = (Path(each).absolute() for each in sys.argv[1:3])
    for name in sys.argv[3:] or [name for name in PROGRAMS if not (folder / name / "row.json").exists()]:
        shutil.rmtree(folder / name, ignore_errors=True)
        row = row_of(PROGRAMS[name], sources, folder / name)
        (folder / name / "row.json").write_text(json.dumps(row))
        print(row, flush=True)
    store_rows(folder)
