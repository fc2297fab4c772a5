"""Studies that the release of format 2 finished or was cut off in. The fixtures were made by running it."""

import json
import os
import shutil
import sqlite3
import sys

import pytest

from tests.helpers import REPOSITORY, lines_of, tune, tune_json
from tuner._measure.interface import Purpose
from tuner._measure.scenarios import scenario_of
from tuner._storage.database import Database
from tuner._storage.migrations import FORMAT
from tuner._storage.store import Store

pytestmark = pytest.mark.thorough

FIXTURES = REPOSITORY / "tests/fixtures/format-2/cut"
WORK = {
    "model": ["--target", "infer", "--workload", "model.py:build"],
    "script": ["--steps", "--", "python", "script.py"],
    "server": ["--serve", "http://127.0.0.1:{port}/", "--", "python", "server.py", "{port}"],
}


def restore(name, stage):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    os.mkdir("studies")
    with sqlite3.connect("studies/tune.db") as database:
        database.executescript((FIXTURES / f"{name}-{stage}.sql").read_text().replace("/project", os.getcwd()))
    return Store.existing(Database("sqlite:///studies/tune.db", create=False), name)


@pytest.mark.parametrize("name", WORK)
def test_a_finished_study_reports_and_exports(name):
    restore(name, "finished")
    assert "NAP=0.01" in tune("export").stdout.splitlines()
    tune("report", "-o", "report.html")
    assert any("Faster" in line for line in lines_of("report.html"))


@pytest.mark.quick
@pytest.mark.parametrize("name", WORK)
def test_a_study_that_was_cut_off_keeps_its_trials_and_its_pairs(name):
    store = restore(name, "finals")
    assert len(store.trials()) == 5 and {pair.purpose for pair in store.pairs()} == {Purpose.CHOICE, Purpose.CLAIM}
    assert "Run its command again" in tune("export", code=1).stderr


def cases():
    for name in WORK:
        for stage in ("search", "finals", "finished"):
            is_quick = (name, stage) in (("model", "finals"), ("script", "finished"))
            yield pytest.param(name, stage, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "stage"), list(cases()))
def test_it_resumes_and_is_converted(name, stage, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    store = restore(name, stage)
    before = [trial.settings for trial in store.trials()]
    with sqlite3.connect("studies/tune.db") as database:
        # A study resumes only on its own kind of host.
        here = json.dumps(scenario_of(store.job()).survey().identity())
        patch = "UPDATE study_user_attributes SET value_json = json_patch(value_json, ?) WHERE key = 'tune:identity'"
        database.execute(patch, [here])
    result = tune_json("--study", name, "--space", "space.toml", "--trials", 5, *WORK[name])
    assert (result["verdict"], result["settings"]["NAP"]) == ("faster", 0.01)
    resumed = Store.existing(Database("sqlite:///studies/tune.db", create=False), name)
    assert [trial.settings for trial in resumed.trials()][: len(before)] == before
    assert resumed.study.user_attrs["tune_format"] == FORMAT
