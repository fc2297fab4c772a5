"""`tuner.tune`, as a program or a notebook calls it."""

import json
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from inspect import signature

import optuna
import pytest

import tuner
from tests.helpers import environment, lines_of, tune_json, write
from tuner._cli import study as command_line

pytestmark = pytest.mark.quick
KNOB = {
    "command": ["sh", "-c", "echo {knob} >> runs; echo cost: $((10 - {knob}))"],
    "metric": r"cost: (\S+)",
    "in_place": True,
}
CALLER = f"""
import json, logging, os, resource, signal, sys, tuner

def state():
    loggers = [logging.getLogger(name) for name in ("", "tuner", "mine")]
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    return [(x.level, x.propagate, x.disabled, list(x.handlers)) for x in loggers], handlers, dict(os.environ), limits

logging.basicConfig(filename="own.log", filemode="w", level=logging.WARNING)
signal.signal(signal.SIGTERM, lambda *_: None)
resource.setrlimit(resource.RLIMIT_NOFILE, (200, 2000))
before = state()
first = tuner.tune(**{KNOB}, settings={{"knob": [1, 2, 5]}}, trials=5, mlflow="sqlite:///mlflow.db")
second = tuner.tune(**{KNOB}, settings={{"knob": [1, 2, 5]}}, trials=5)
assert state() == before
assert (first.speedup, first.env_file) == (second.speedup, second.env_file) and "MLflow" not in str(first.warnings)
import optuna
assert optuna.logging.get_verbosity() == logging.INFO
assert "torch" not in sys.modules
logging.warning("still mine")
"""


def knob_space(values="[1, 2, 5]"):
    return KNOB | {"space": write("space.toml", f"[args]\nknob = {values}"), "study": "knob"}


def test_it_gives_what_the_command_line_gives():
    result = tuner.tune(**knob_space())
    assert (result.verdict, result.settings) == ("faster", {"knob": 5})
    assert result.speedup.estimate == pytest.approx(9 / 5)
    assert result.study.best_params == {"knob": 5} and "TUNE_ARG_knob=5" in result.env_file.read_text()
    runs = lines_of("runs")
    shown = tune_json("--study", "knob", "--space", "space.toml", "--metric", KNOB["metric"], "--", *KNOB["command"])
    assert shown["speedup"]["low"] == result.speedup.low and lines_of("runs") == runs


def test_two_calls_print_nothing_and_leave_the_process_as_it_was():
    done = subprocess.run([sys.executable, "-c", CALLER], capture_output=True, text=True, env=environment())
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert lines_of("own.log") == ["WARNING:root:still mine"]


def test_it_runs_off_the_main_thread_and_logs_its_progress(caplog):
    with caplog.at_level(logging.DEBUG, "tuner"), ThreadPoolExecutor() as pool:
        assert pool.submit(tuner.tune, **knob_space()).result().verdict == "faster"
    assert "knob=5: 1.80x" in caplog.text and "beside a fresh reference" in caplog.text


def test_verbose_prints_to_stderr(capfd):
    tuner.tune(**knob_space(), verbose=True)
    printed = capfd.readouterr()
    assert printed.out == "" and "starting 1 instance(s) with knob=5" in printed.err


def test_the_keywords_are_the_command_lines_options():
    options = {parameter.name for parameter in command_line.command.params}
    only_printing = {"as_json", "dry_run", "sysroot", "version"}
    assert set(signature(tuner.tune).parameters) == options - only_printing - {"assignments"} | {"settings", "command"}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "say what to tune"),
        ({"target": "trian"}, "Did you mean 'train'"),
        ({"command": "python train.py"}, "list of arguments"),
        ({"target": "train", "trials": 0}, "above 0"),
        ({"target": "train", "trials": "many"}, "trials: Input should be a valid integer"),
        ({"target": "train", "timeout": "soon"}, "not a duration"),
        ({"target": "train", "settings": {"dtpye": "bf16"}}, "Did you mean 'dtype'"),
        ({"target": "train", "settings": {"dtype": []}}, "0 values"),
        ({"target": "train", "sampler": optuna.samplers.TPESampler}, "an Optuna sampler"),
        ({"command": ["false"]}, "the baseline failed"),
    ],
)
def test_it_raises_where_the_command_line_fails(keywords, message):
    with pytest.raises(tuner.TuneError, match=message):
        tuner.tune(**keywords)


def test_trials_that_the_user_enqueues_are_run_even_past_the_total():
    study = tuner.tune(**knob_space(), trials=1).study
    for knob in (7, "2", "seven"):
        study.enqueue_trial({"knob": knob})
    result = tuner.tune(**knob_space(), trials=1)
    assert [trial.params.get("knob") for trial in result.study.trials] == [1, 7, 2, None]
    assert "takes a number" in result.study.trials[-1].user_attrs["failure"]
    assert result.settings == {"knob": 7} and result.speedup.estimate == pytest.approx(3)


def test_a_study_that_the_user_created_and_filled_still_starts_with_the_baseline():
    optuna.create_study(study_name="knob", storage="sqlite:///own.db").enqueue_trial({"knob": 5})
    for _ in range(2):
        result = tuner.tune(**knob_space(), trials=2, storage="sqlite:///own.db")
        assert lines_of("runs")[0] == "1" and "2" not in lines_of("runs")
        assert result.speedup.estimate == pytest.approx(9 / 5)


def test_each_pair_of_the_finals_is_in_the_study():
    pairs = tuner.tune(**knob_space()).study.user_attrs["tune:pairs"]
    confirming = [pair["measurement"] for pair in json.loads(json.dumps(pairs)) if pair["purpose"] == "claim"]
    assert [(m["sample"]["cost"], m["reference"]["cost"]) for m in confirming] == [(5, 9)] * 2
