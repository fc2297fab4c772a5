"""Edited files, damaged databases and calls that miss a word: each message names the cause."""

import os
import re
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import TUNE, knob_study, tune, write
from tuner._cli.study import command as study_command
from tuner._core.errors import InputError
from tuner._deploy import envfile
from tuner._space.spec import read_space

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("export OMP_NUM_THREADS=1 MKL_NUM_THREADS=1", "line 2 goes on after its value"),
        ("OMP_NUM_THREADS=four", "line 2, OMP_NUM_THREADS: 'four' is not a whole number"),
        ("PATH=$PATH:/opt/bin", "line 2 has a .* that a shell would expand"),
        ('PATH="$PATH:/opt/bin"', "line 2 has a .* that a shell would expand"),
        ("ONEDNN_MAX_CPU_ISA=AVX52", "line 2, ONEDNN_MAX_CPU_ISA: unknown value"),
        ("TUNE_PINNED=false\nTUNE_NUMA_BIND=true", "line 2, TUNE_PINNED: it is false, but TUNE_NUMA_BIND"),
        ("TUNE_ARG_threads_per_instance=2\nOMP_NUM_THREADS=1", "line 2, .* but OMP_NUM_THREADS is 1"),
        ('# tune.record: {"settings":[1]}', "line 2, tune.record, is damaged"),
        ('# tune.exact: {"A=B":"1"}', "line 2, tune.exact, is damaged"),
        ("A='open", "line 2 is not one NAME=value"),
        ("TUNE_PINED=true", "line 2: .*'TUNE_PINNED'"),
        ("TUNE_SMT=maybe", "line 2, TUNE_SMT"),
    ],
)
def test_an_env_file_is_refused_with_the_line_and_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        envfile.read(Path(write("edited.env", f"# mine\n{text}")))


def test_quoted_text_is_taken_as_it_stands():
    write("edited.env", "A='$HOME B=1'\nC=\"\\$x\"\nD=a b")
    assert envfile.read(Path("edited.env")).plan.env == {"A": "$HOME B=1", "C": "$x", "D": "a b"}


def test_a_missing_preload_and_another_cpu_are_said():
    write("a.env", 'LD_PRELOAD=/nowhere/libmine.so\n# tune.record: {"host":{"CPU model":"Abacus"}}')
    shown = tune("run", "a.env", "--", "true").stderr
    assert "/nowhere/libmine.so, which does not exist" in shown and "measured on Abacus" in shown


@pytest.mark.parametrize(("call", "printed"), [("plan >&-", ""), ("run a.env -- echo ran 2>&-", "ran\n")])
def test_a_closed_stream_does_no_harm(call, printed):
    write("a.env", "")
    done = subprocess.run(["sh", "-c", f'"$@" {call}', "sh", *TUNE], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, printed, "")


@pytest.mark.parametrize("part", ["a", '"a"', " 'a' "])
def test_a_key_of_thousands_of_parts_is_refused(part):
    with pytest.raises(InputError, match="line 2 has a key of more than"):
        read_space(Path(write("s.toml", f"[env]\n{'.'.join([part] * 12_000)} = 1")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps", "python", "train.py", "--epochs", 9], "put -- before the command to run"),
        (["run", "best.env", "python", "serve.py"], "-- python serve.py"),
        (["--study", "tune.db", "--", "true"], "A database goes in --storage"),
    ],
)
def test_a_call_that_misses_a_word(arguments, message):
    assert message in tune(*arguments, code=2).stderr


def test_a_damaged_database_is_called_so():
    tune(*knob_study())
    assert "A database goes in --storage" in tune("export", "--study", "tune.db", code=2).stderr
    with sqlite3.connect("studies/tune.db") as database:
        database.execute("UPDATE trial_system_attributes SET value_json = substr(value_json, 1, 9)")
    assert "It is damaged" in tune("report", code=1).stderr
    os.truncate("studies/tune.db", 10_000)
    assert "It is damaged" in tune("export", code=1).stderr


@pytest.mark.parametrize("duration", ["1h30", "1.2.3"])
def test_a_duration_with_a_part_that_has_no_unit_is_refused(duration):
    assert "not a duration" in tune("--timeout", duration, "--", "true", code=2).stderr


def test_the_help_begins_with_the_trials_and_the_time_and_shows_every_option_once():
    shown = re.findall(r"^  (?:-\w, )?(--[a-z0-9-]+)", tune("--help").stdout, re.MULTILINE)
    assert shown[:2] == ["--trials", "--timeout"]
    assert sorted(shown) == sorted(["--help", *(option.opts[-1] for option in study_command.params)])


def test_a_missing_script_is_refused_even_in_a_dry_run():
    assert (
        "trian.py does not exist" in tune("--steps", "--dry-run", "--", sys.executable, "-u", "trian.py", code=2).stderr
    )
    tune("--dry-run", "--", sys.executable, "-m", "black", "new.py")
