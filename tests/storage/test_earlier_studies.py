"""Studies that the releases of formats 2 and 3 finished or were cut off in. The fixtures were made by running them."""

import json
import os
import shutil
import sqlite3
import sys

import pytest

from tests.helpers import REPOSITORY, lines_of, tune, tune_json
from tuner._measure.interface import Purpose
from tuner._measure.scenarios import scenario_of
from tuner._report.wording import findings, headline
from tuner._storage.database import Database
from tuner._storage.migrations import FORMAT
from tuner._storage.store import Store

pytestmark = pytest.mark.thorough

FIXTURES = {2: REPOSITORY / "tests/fixtures/format-2/cut", 3: REPOSITORY / "tests/fixtures/format-3"}
WORK = {
    "model": ["--target", "infer", "--workload", "model.py:build"],
    "script": ["--steps", "--", "python", "script.py"],
    "server": ["--serve", "http://127.0.0.1:{port}/", "--", "python", "server.py", "{port}"],
}


# The best value that each study has tried. The short ones of format 3 never came to 0.01.
NAPS = {(3, "script"): 0.015, (3, "server"): 0.015}


def restore(version, name, stage):
    shutil.copytree(FIXTURES[version], ".", dirs_exist_ok=True)
    os.mkdir("studies")
    with sqlite3.connect("studies/tune.db") as database:
        database.executescript((FIXTURES[version] / f"{name}-{stage}.sql").read_text().replace("/project", os.getcwd()))
    return Store.existing(Database("sqlite:///studies/tune.db", create=False), name)


@pytest.mark.parametrize("version", FIXTURES)
@pytest.mark.parametrize("name", WORK)
def test_a_finished_study_reports_and_exports(version, name):
    restore(version, name, "finished")
    assert f"NAP={NAPS.get((version, name), 0.01)}" in tune("export").stdout.splitlines()
    tune("report", "-o", "report.html")
    assert any("Faster" in line for line in lines_of("report.html"))


@pytest.mark.quick
def test_an_earlier_estimate_is_called_one_and_an_earlier_alternative_is_still_shown():
    result = restore(3, "script", "finished").result()
    assert "1.23x" in headline(result) and "estimated for the whole job by an earlier release" in headline(result)
    assert "Confirmed" not in tune("export").stdout
    shutil.rmtree("studies")
    assert "Best in full precision (fp32): 2." in str(findings(restore(3, "dense", "finished").result()))


@pytest.mark.quick
@pytest.mark.parametrize("name", WORK)
def test_a_study_that_was_cut_off_keeps_its_trials_and_its_pairs(name):
    store = restore(2, name, "finals")
    claim = Purpose.EARLIER if name == "script" else Purpose.CLAIM
    assert len(store.trials()) == 5 and {pair.purpose for pair in store.pairs()} == {Purpose.CHOICE, claim}
    assert "Run its command again" in tune("export", code=1).stderr


def cases():
    are_quick = (2, "model", "finals"), (2, "script", "finished"), (3, "script", "finals"), (3, "server", "finished")
    for version, folder in FIXTURES.items():
        for file in sorted(file for name in WORK for file in folder.glob(f"{name}-*.sql")):
            case = version, *file.stem.split("-")
            yield pytest.param(*case, marks=[] if case in are_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("version", "name", "stage"), list(cases()))
def test_it_resumes_and_is_converted(version, name, stage, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    store = restore(version, name, stage)
    before = [trial.settings for trial in store.trials()]
    with sqlite3.connect("studies/tune.db") as database:
        # A study resumes only on its own kind of host.
        here = json.dumps(scenario_of(store.job()).survey().identity())
        patch = "UPDATE study_user_attributes SET value_json = json_patch(value_json, ?) WHERE key = 'tune:identity'"
        database.execute(patch, [here])
    named = ["--set", "dtype=fp32,bf16"] if (version, name) == (3, "model") else []
    trials = len(before) if version == 3 else 5
    result = tune_json("--study", name, "--space", "space.toml", "--trials", trials, *named, *WORK[name])
    assert (result["verdict"], result["basis"]) == ("faster", "confirmed")
    assert result["settings"]["NAP"] == NAPS.get((version, name), 0.01)
    resumed = Store.existing(Database("sqlite:///studies/tune.db", create=False), name)
    assert [trial.settings for trial in resumed.trials()][: len(before)] == before
    assert resumed.study.user_attrs["tune_format"] == FORMAT
    # No pair of the earlier kind is part of a script's claim.
    assert name != "script" or (result["whole_job"] > 1 and resumed.result().winner.sample.start_seconds)
