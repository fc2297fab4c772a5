"""Lets several processes do the same work in shuffled turns, so that the machine's drift cancels."""

import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
# Idle threads spin for a moment after their work.
_PAUSE_SECONDS = 0.3


def deployed(**settings):
    """The variables with which the hook applies these settings, as an env file has them."""
    site = str(REPOSITORY / "tuner/_runtime/site")
    return {"TUNE_HOOK": site, "PYTHONPATH": site} | {f"TUNE_{name.upper()}": text for name, text in settings.items()}


def in_turns(contenders, rounds):
    """Each contender is a Python, a module with its arguments, and variables. Each gets its seconds and its answer.

    The seconds are the mean of the rounds, so that audits count. One more round before them is not timed.
    """
    seconds, answers = each_turn(contenders, rounds)
    return {name: statistics.fmean(own[1:]) for name, own in seconds.items()}, answers


def each_turn(contenders, rounds):
    """The seconds of each contender's first turn and of its rounds, and its last answer."""
    processes, seconds, answers = {}, {name: [] for name in contenders}, {}

    def turn(name):
        time.sleep(_PAUSE_SECONDS)
        print(file=processes[name].stdin, flush=True)
        line = next(line for line in processes[name].stdout if line.startswith("turn "))
        took, answers[name] = json.loads(line.removeprefix("turn "))
        return took

    for name, (python, arguments, variables) in contenders.items():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [python, "-m", *arguments]
        processes[name] = subprocess.Popen(command, env=os.environ | variables, cwd=REPOSITORY, **pipes)
        seconds[name].append(turn(name))
    for _ in range(rounds):
        for name in random.sample(list(contenders), len(contenders)):
            seconds[name].append(turn(name))
    for process in processes.values():
        process.communicate()
    return seconds, answers


def take_turns(work):
    """A contender's side."""
    for _ in sys.stdin:
        began = time.perf_counter()
        answer = work()
        print("\nturn", json.dumps([time.perf_counter() - began, answer]), flush=True)
