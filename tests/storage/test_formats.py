"""What the release of format 1 stored still opens. The fixtures were made by running it."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY, knob_study, lines_of, start, stored_trials, tune, tune_json, write
from tests.machines import EVERYTHING, amx_xeon, machine
from tuner._api.work import space_for
from tuner._host.host import Host
from tuner._measure.job import Job
from tuner._measure.scenarios import scenario_of
from tuner._measure.scenarios.model import with_workload
from tuner._results.result import Limits
from tuner._space.spec import built_in_space
from tuner._storage.as_begun import as_begun
from tuner._storage.identity import identity_of
from tuner._storage.migrations import FORMAT

FIXTURES = REPOSITORY / "tests/fixtures/format-1"


def restore(name):
    os.mkdir("studies")
    with sqlite3.connect("studies/tune.db") as database:
        database.executescript((FIXTURES / name).read_text())


def adopt():
    """A study resumes only on its own kind of host, so give it this one's. Returns its arguments."""
    here = json.dumps(scenario_of(Job("metric", sys.executable, ".", command=("sh",))).survey().identity())
    with sqlite3.connect("studies/tune.db") as database:
        table = "study_system_attributes"
        database.execute(
            f"UPDATE {table} SET value_json = json_patch(value_json, ?) WHERE key = 'tune:identity'", [here]
        )
        job = json.loads(database.execute(f"SELECT value_json FROM {table} WHERE key = 'tune:job'").fetchone()[0])
    return ["--space", FIXTURES / "space.toml", "--metric", job["metric"], "--", *job["command"]]


def rename(study_id, name):
    server = start("dashboard", "--port", 0)
    try:
        address = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]
        body, headers = json.dumps({"study_name": name}).encode(), {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(f"{address}/api/studies/{study_id}/rename", body, headers))
    finally:
        server.terminate()
        server.communicate()


def test_a_study_and_its_env_file_open_whole():
    restore("study.sql")
    env_file = shutil.copy(FIXTURES / "best.env", ".")
    assert {"POOL=4", "TUNE_ARG_chunk=8"} < set(tune("export").stdout.splitlines())
    tune("report", "-o", "trials.csv")
    assert len(lines_of("trials.csv")) == 6
    assert tune("run", env_file, "--", "sh", "-c", "echo $POOL {chunk}").stdout == "4 8\n"
    assert tune_json("verify", env_file)["verified"]


@pytest.mark.parametrize("name", ["finished", "interrupted"])
def test_studies_export_what_the_release_exported_and_report(name):
    restore("resumable.sql")
    title, *lines = tune("export", "--study", name).stdout.splitlines()
    # The release's title and record held the command, which no file that travels does now.
    released = [re.sub(r'"command":.*"\],', "", line) for line in lines_of(FIXTURES / f"{name}.env")[1:]]
    assert lines == released and title == f"# Study {name}: a program of your own"
    tune("report", "--study", name, "-o", "report.html")
    assert "1 trial(s) failed (crash)" in Path("report.html").read_text()


def test_a_finished_study_resumes_without_measuring():
    restore("resumable.sql")
    write("pause", "0")
    result = tune_json("--study", "finished", "--trials", 12, *adopt())
    assert result["speedup"]["estimate"] == pytest.approx(2.25) and not lines_of("runs")
    stored, marked = result["warnings"]
    assert stored == "1 trial(s) failed (crash). Trial 1: it exited with code 3." and "the stored result" in marked


@pytest.mark.parametrize("sampler", ["tune", "tpe"])
def test_an_interrupted_study_resumes(sampler):
    restore("resumable.sql")
    before = [trial.params for trial in stored_trials("interrupted")]
    result = tune_json("--study", "interrupted", "--trials", 12, "--sampler", sampler, *adopt())
    assert (result["settings"]["POOL"], result["settings"]["chunk"], sum(result["trials"].values())) == (4, 8, 12)
    assert [trial.params for trial in stored_trials("interrupted")][: len(before)] == before


def test_a_study_that_inherited_a_bound_on_memory_resumes_under_the_same_one():
    restore("resumable.sql")
    arguments = ["--study", "interrupted", "--trials", 12, *adopt()]
    with sqlite3.connect("studies/tune.db") as database:
        inherited = json.dumps({"inherited variables": "MALLOC_ARENA_MAX=2"})
        database.execute(
            "UPDATE study_system_attributes SET value_json = json_patch(value_json, ?) WHERE key = 'tune:identity'",
            [inherited],
        )
    assert "MALLOC_ARENA_MAX=4" in tune(*arguments, env={"MALLOC_ARENA_MAX": "4"}, code=2).stderr
    assert tune_json(*arguments, env={"MALLOC_ARENA_MAX": "2"})["verdict"] == "faster"


@pytest.mark.slow
def test_the_result_survives_the_dashboards_rename():
    study = knob_study("echo >> runs; echo cost: $((10 - $1))", in_place=True)
    tune(*study)
    exported, runs = tune("export").stdout, lines_of("runs")
    rename(1, "renamed")
    assert tune("export").stdout == exported.replace("Study knob", "Study renamed").replace(
        ':"knob",', ':"renamed","filed_as":"knob",'
    )
    tune("report", "-o", "trials.csv")
    assert len(lines_of("trials.csv")) == 4
    assert tune_json("--study", "renamed", *study[2:])["verdict"] == "faster" and lines_of("runs") == runs


def test_a_format_1_result_survives_it_too():
    restore("study.sql")
    rename(1, "renamed")
    assert "TUNE_ARG_chunk=8" in tune("export", "--study", "renamed").stdout


def test_a_model_that_was_pickled_after_apply_loads_and_runs():
    code = f"""import torch
model = torch.load({str(FIXTURES / "applied.pt")!r}, weights_only=False)
x = torch.randn(2, 3, 4, 4)
exact = torch.nn.functional.conv2d(x, model[0].weight, model[0].bias).flatten(1)
assert model(x).dtype == torch.float32 and model(x).allclose(exact, atol=0.05) and not model(x).equal(exact)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_newer_formats_are_refused():
    restore("study.sql")
    with sqlite3.connect("studies/tune.db") as database:
        database.execute("UPDATE study_user_attributes SET value_json = ? WHERE key = 'tune_format'", [str(FORMAT + 1)])
    assert "later release of torch-cpu-tune" in tune("export", code=2).stderr
    assert (
        "later release of torch-cpu-tune" in tune("run", write("new.env", "TUNE_FORMAT=3"), "--", "true", code=2).stderr
    )


def test_a_study_of_a_built_in_space_keeps_the_space_that_it_began_with():
    """The identity is what the release computed for the same simulated machine."""
    host = Host("simulated", amx_xeon(), EVERYTHING)
    for target, stored in json.loads((FIXTURES / "identities.json").read_text()).items():
        job = with_workload(Job("workload", "python", "/", target), "mlp")
        space = space_for(job, built_in_space(target), host)
        assert identity_of(job, host, space, Limits()) != stored
        assert identity_of(job, host, as_begun(space, stored), Limits()) == stored


def test_on_one_cpu_it_keeps_its_thread_count_too():
    host, job = Host("simulated", machine([[1]]), EVERYTHING), Job("wall", "python", "/", command=("true",))
    space = space_for(job, built_in_space("command"), host)
    stored = identity_of(job, host, space, Limits()) | {"space threads_per_instance": "1,default"}
    assert identity_of(job, host, as_begun(space, stored), Limits()) == stored
