"""Default studies of ordinary programs on a sample, with empty caches. Their exports are then timed from outside, on
other inputs that are four times as many, beside the plain program and an expert's version of it.

SOURCES holds clones of pytorch/examples as `examples` and of timm as `timm`, and in `own` the scripts that
docs/benchmarks.md describes. It needs espeak-ng, the [bench] extra, and the programs' models in Hugging Face's cache.
FOLDER keeps each study, its log and its row, so a run can be resumed.

python -m benchmarks.programs SOURCES FOLDER [NAME...]
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.corpus import PROGRAMS, SERVER
from benchmarks.tables import store, this_machine
from tests.helpers import TUNE, environment
from tuner._host.libraries import find_libraries
from tuner._space.values import render

LONGER = 4
TURN_SECONDS = 1.0
HEADER = ["Program", "The study", "The work", "Plain", "As claimed", "Deployed", "By hand", "Settings", "Other answers"]
SERVING = ["--serve", "http://127.0.0.1:{port}/embed", "--requests", "texts.jsonl", "--max-p99", "250ms"]
SERVER_COMMAND = [sys.executable, "-m", "uvicorn", "server:app", "--port", "{port}", "--log-level", "warning"]


def seconds_in_turns(commands, turns, folder, env):
    """Each runs from start to exit, and is stopped while another has its turn, so that the machine's drift cancels."""
    options = {"cwd": folder, "env": env, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    processes, seconds = {}, [0.0] * len(commands)
    while going := [
        index for index in range(len(commands)) if index not in processes or processes[index].poll() is None
    ]:
        for index in going:
            began = time.monotonic()
            if index in processes:
                os.killpg(processes[index].pid, signal.SIGCONT)
            else:
                processes[index] = subprocess.Popen(commands[index], start_new_session=True, **options)
            try:
                assert processes[index].wait(turns[index]) == 0, commands[index]
            except subprocess.TimeoutExpired:
                os.killpg(processes[index].pid, signal.SIGSTOP)
            seconds[index] += time.monotonic() - began
    return seconds


def study(arguments, folder, env, log):
    """The log has the seconds before each line."""
    began, answer = time.monotonic(), log.with_suffix(".json")
    with log.open("w", buffering=1) as file, answer.open("w") as output:
        command = [*TUNE, "--json", "-v", *arguments]
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=subprocess.PIPE, text=True)
        for line in process.stderr:
            file.write(f"{time.monotonic() - began:4.0f} {line}")
    assert process.wait() == 0, f"see {log}"
    return json.loads(answer.read_text()), time.monotonic() - began


def set_up(program, sources, folder, count, seed):
    """Returns the command."""
    program.write_inputs(folder, count, seed)
    source = sources / program.source
    for file in (source, *source.parent.glob("*.pt")):
        shutil.copy(file, folder)
    return [sys.executable, source.name, *program.arguments.format(count=count).split()]


def by_hand(program, command, root, folder, env):
    """The expert's command: a script that has already converted its model, or the program under an env file."""
    if program.by_hand.endswith(".py"):
        own = [sys.executable, Path(__file__).with_name("by_hand") / program.by_hand, *command[2:]]
        program.write_inputs(few := root / "few/work", 20, 2)
        first = [*own[:2], few / own[2], *own[3:]]
        subprocess.run(first, cwd=folder, env=env, check=True, capture_output=True)
        return own
    lines = program.by_hand.replace("ALLOCATOR", find_libraries()["tcmalloc"]).split()
    (root / "by-hand.env").write_text("\n".join(["TUNE_HOOK=on", *lines, ""]))
    return [*TUNE, "run", root / "by-hand.env", "--", *command]


def described(result):
    settings = ", ".join(f"`{each}={render(result['settings'].get(each))}`" for each in result["effects"])
    other = result["other_answers"]
    return [settings, f"{other['speedup']['estimate']:.2f}x" if other else ""]


def claim_of(result):
    if result["verdict"] != "faster":
        return "no gain" if result["conclusive"] else "inconclusive"
    return "{estimate:.2f}x ({low:.2f} to {high:.2f})".format(**result["speedup"])


def row_of(program, sources, root, env):
    tuned_on, deployed_on = root / "tuned/work", root / "deployed/work"
    command = set_up(program, sources, tuned_on, program.count, 0)
    result, took = study(["--steps", "--", *command], tuned_on, env, root / "study.log")
    command = set_up(program, sources, deployed_on, LONGER * program.count, 1)
    gain, starts = result["speedup"]["estimate"], result["start_seconds"]
    exported = [*TUNE, "run", tuned_on / result["env_file"], "--", *command]
    commands = [command, by_hand(program, command, root, deployed_on, env), exported]
    # The plain run gets longer turns, so that all end at about the same time.
    plain, *tuned = seconds_in_turns(commands, [TURN_SECONDS * gain, TURN_SECONDS, TURN_SECONDS], deployed_on, env)
    print(f"  plain {plain:.1f} s, by hand and tuned {tuned}", flush=True)
    claimed = plain / (starts["recommended"] + (plain - starts["baseline"]) / gain)
    gains = [f"{each:.2f}x" for each in (claimed, plain / tuned[1], plain / tuned[0])]
    return [program.title, f"{took:.0f} s", claim_of(result), f"{plain:.0f} s", *gains, *described(result)]


def row_of_the_server(sources, root, env):
    """Its export is loaded with other requests, by `tune verify`."""
    tuned_on, deployed_on = root / "tuned/work", root / "deployed/work"
    set_up(SERVER, sources, tuned_on, SERVER.count, 0)
    result, took = study([*SERVING, "--", *SERVER_COMMAND], tuned_on, env, root / "study.log")
    set_up(SERVER, sources, deployed_on, SERVER.count, 1)
    verify = [*TUNE, "verify", "--json", tuned_on / result["env_file"]]
    shutil.copy(deployed_on / "texts.jsonl", tuned_on)
    again = json.loads(subprocess.run(verify, cwd=tuned_on, env=env, stdout=subprocess.PIPE).stdout)
    deployed = f"{again['speedup']['estimate']:.2f}x"
    return [SERVER.title, f"{took:.0f} s", claim_of(result), "", "", deployed, "", *described(result)]


if __name__ == "__main__":
    sources, folder = (Path(each).absolute() for each in sys.argv[1:3])
    models = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    files = {name: folder / name / "row.json" for name in (*PROGRAMS, "server")}
    for name in sys.argv[3:] or [name for name, file in files.items() if not file.exists()]:
        shutil.rmtree(root := folder / name, ignore_errors=True)
        env = environment({"XDG_CACHE_HOME": str(root / "cache"), "HF_HOME": models, "YOLO_OFFLINE": "true"})
        row = row_of(PROGRAMS[name], sources, root, env) if name in PROGRAMS else row_of_the_server(sources, root, env)
        files[name].write_text(json.dumps(row))
        print(row, flush=True)
    rows = [json.loads(file.read_text()) for file in files.values() if file.exists()]
    store("programs", this_machine("torch", "transformers", "openvino"), HEADER, rows)
