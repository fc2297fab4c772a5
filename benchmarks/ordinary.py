"""A default study of any program with empty caches, and then its export, timed from outside on other inputs.

python -m benchmarks.ordinary 'COMMAND TO TUNE' 'COMMAND WITH OTHER INPUTS'
"""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time

from tests.helpers import TUNE, environment
from tuner._host.detect import detect


def seconds_of(command, env):
    began = time.monotonic()
    subprocess.run(command, env=env, check=True, capture_output=True)
    return time.monotonic() - began


def deployed_gain(env_file, command, env):
    """In mirrored order, so that a trend cancels."""
    ways = [command, [*TUNE, "run", env_file, "--", *command]]
    plain, tuned, tuned_again, plain_again = (seconds_of(way, env) for way in (*ways, *reversed(ways)))
    return statistics.geometric_mean([plain / tuned, plain_again / tuned_again])


if __name__ == "__main__":
    tuned, other = map(shlex.split, sys.argv[1:])
    with tempfile.TemporaryDirectory() as cache:
        models = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        env, began = environment({"XDG_CACHE_HOME": cache, "HF_HOME": models}), time.monotonic()
        study = [*TUNE, "--steps", "--json", "--study", os.path.basename(cache), "--", *tuned]
        result = json.loads(subprocess.check_output(study, env=env))
        print(f"{detect().describe()}\nstudy: {time.monotonic() - began:.0f} s. {result['reason']} {result['effects']}")
        if result["verdict"] == "faster":
            print(f"deployed on the other inputs: {deployed_gain(result['env_file'], other, env):.2f}x")
