"""A study keeps its own files, whatever it and the others are called later."""

import re
from dataclasses import replace
from pathlib import Path

import optuna
import pytest

from tests.helpers import tune
from tests.simulation import Machine, SimulatedMeasurer, simulate, space_of
from tuner._deploy.deployment import deployment_of
from tuner._deploy.formats import FORMATS
from tuner._deploy.study_files import write_files
from tuner._storage.database import Database
from tuner._storage.filing import FILED_AS
from tuner._storage.store import Store

STORAGE = "sqlite:///studies/tune.db"


def stored(name):
    return Store.existing(Database(STORAGE, create=False), name)


def run(name, best):
    """A study that `best` wins. Returns its env file."""
    store = Store.open(Database(STORAGE, create=True), name)
    space, machine = space_of({"KNOB": [1, best]}, {"KNOB": 1}), Machine(lambda settings: 1 / settings["KNOB"])
    result, _ = simulate(space, SimulatedMeasurer(machine), 2, store=store)
    store.write_log("0", f"the log of {best}")
    return write_files(result)


def rename(name, to, *, without=None):
    """As the dashboard does it."""
    old = optuna.load_study(study_name=name, storage=STORAGE)
    new = optuna.create_study(study_name=to, storage=STORAGE, directions=old.directions)
    new.add_trials(old.trials)
    for key, value in old.user_attrs.items():
        if key != without:
            new.set_user_attr(key, value)
    optuna.delete_study(study_name=name, storage=STORAGE)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("without", [None, FILED_AS], ids=["of today", "of an earlier release"])
def test_a_study_that_takes_anothers_name_deploys_its_own_files_and_leaves_the_others(without):
    first, second = run("A", 2), run("B", 3)
    before = files_in(first.parent)
    rename("A", "old", without=without), rename("B", "A", without=without)
    page = Path(re.search(r"Wrote (\S+)\.", tune("report", "--study", "A").stdout)[1]).read_text()
    assert "KNOB=3" in Path(re.search(r'id="deploy">tune run (\S+)', page)[1]).read_text()
    assert [stored(name).log_of(0)[1] for name in ("old", "A")] == ["the log of 2", "the log of 3"]
    result = stored("A").result()
    hooked = replace(result, plan=replace(result.plan, hooked=True))
    assert write_files(hooked) == second and Path(deployment_of(hooked).hook).parent.samefile(second.parent)
    assert all("studies/B/launch.sh" in FORMATS[name](hooked) for name in ("docker", "systemd"))
    assert files_in(first.parent) == before
    assert Store.in_folder(Database(STORAGE, create=False), first.parent).name == "old"


def test_a_new_study_under_a_name_that_was_given_up_gets_a_folder_of_its_own():
    first = run("A", 2)
    before = files_in(first.parent)
    rename("A", "old")
    second = run("A", 3)
    assert "KNOB=3" in second.read_text() and files_in(first.parent) == before
    optuna.delete_study(study_name="old", storage=STORAGE)
    assert stored("A").folder == second.parent
