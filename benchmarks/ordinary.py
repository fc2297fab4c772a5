"""Default studies of any programs with empty caches, and then their exports, timed from outside on other inputs.

python -m benchmarks.ordinary NAME 'COMMAND TO TUNE' 'COMMAND WITH OTHER INPUTS' [NAME ...]
"""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.tables import store, this_machine
from tests.helpers import TUNE, environment
from tuner._space.values import render


def seconds_of(command, env):
    began = time.monotonic()
    subprocess.run(command, env=env, check=True, capture_output=True)
    return time.monotonic() - began


def deployed_gain(env_file, command, env):
    """In mirrored order, so that a trend cancels."""
    ways = [command, [*TUNE, "run", env_file, "--", *command]]
    plain, tuned, tuned_again, plain_again = (seconds_of(way, env) for way in (*ways, *reversed(ways)))
    return statistics.geometric_mean([plain / tuned, plain_again / tuned_again])


def row_of(name, tuned, other):
    with tempfile.TemporaryDirectory() as cache:
        models = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        env, began = environment({"XDG_CACHE_HOME": cache, "HF_HOME": models}), time.monotonic()
        study = [*TUNE, "--steps", "--json", "--study", os.path.basename(cache), "--", *shlex.split(tuned)]
        result = json.loads(subprocess.check_output(study, env=env))
        seconds = f"{time.monotonic() - began:.0f} s"
        if result["verdict"] != "faster":
            return [name, seconds, result["reason"], "", ""]
        settings = ", ".join(f"`{each}={render(result['settings'].get(each))}`" for each in result["effects"])
        gain = deployed_gain(result["env_file"], shlex.split(other), env)
        return [name, seconds, result["reason"], settings, f"{gain:.2f}x"]


if __name__ == "__main__":
    rows = [row_of(*sys.argv[first : first + 3]) for first in range(1, len(sys.argv), 3)]
    store("ordinary", this_machine("torch"), ["Program", "The study", "Its answer", "Settings", "Deployed"], rows)
