"""The report and the dashboard, in a real browser; CSV and MLflow."""

import csv
import itertools
import json
import re
import shutil
import time
from pathlib import Path

import optuna
import optuna_dashboard
import pytest

from tests.browser import browser_page, check_report
from tests.helpers import METRIC, free_port, knob_study, needs, start, tune, tune_json, wait_until, write

HOSTILE = '=1+1</script><img src=x onerror="window.hacked=1">```[red]'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("review")
    write(folder / "s.toml", f"[args]\nmode = ['plain', 'crash', {json.dumps(HOSTILE)}]")
    script = 'case $1 in plain) echo cost: 4 ;; crash) echo "<b>oops</b>"; exit 1 ;; *) echo cost: 2 ;; esac'
    write(folder / "modes.sh", script)
    shown = tune(
        "--study", "sh-metric", "--space", "s.toml", *METRIC, "--", "sh", "modes.sh", "{mode}", cwd=folder
    ).stdout
    assert HOSTILE in shown
    return folder


@needs("chromium")
def test_the_report_opens_offline_and_keeps_text_as_text(folder):
    tune("report", "-o", "report.html", cwd=folder)
    problems = []
    with browser_page() as page:
        page.on("pageerror", problems.append)
        page.on("requestfailed", problems.append)
        page.goto((folder / "report.html").as_uri())
        page.wait_for_selector("#progress .scatterlayer .point")
        text = page.inner_text("body")
        assert page.evaluate("window.hacked") is None
    assert "Faster: 2.00x" in text and HOSTILE in text and "<b>oops</b>" in text
    assert not problems and "Its settings: mode=crash" in text and "studies/sh-metric/logs/" in text


@needs("chromium")
def test_the_reports_first_screen_says_what_to_run_at_any_width_in_either_theme(folder):
    tune("report", "-o", "report.html", cwd=folder)
    red = "([part, name]) => getComputedStyle(document.querySelector(part))[name].match(/[0-9]+/)[0] * 1"
    with browser_page() as page:
        for width, theme in itertools.product([360, 1060, 1400], ["light", "dark"]):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(color_scheme=theme)
            page.goto((folder / "report.html").as_uri())
            page.wait_for_selector("#progress .xtick text")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.inner_text("#deploy").startswith("tune run studies/sh-metric/best.env -- sh modes.sh")
            costs = page.locator("#costs").bounding_box()
            assert costs["y"] + costs["height"] <= 800
            background = page.evaluate(red, ["body", "backgroundColor"])
            ink = page.evaluate(red, ["#progress .xtick text", "fill"])
            assert (background < 50 and ink > 200) if theme == "dark" else (background > 200 and ink < 50)


def test_the_terminal_leads_with_the_verdict_and_keeps_the_rest_for_verbose():
    study = [*METRIC, "--set", "knob=1,5", "--trials", 3, "--", "sh", "-c", "echo cost: $((10 - {knob}))"]
    plain, verbose = tune(*study), tune("--verbose", *study)
    assert plain.stdout.split()[0] == "Faster:" and "tune run studies/sh-metric/best.env -- sh -c" in plain.stdout
    assert len(plain.stdout.splitlines()) <= 16
    for text in ("Left out", "Seen in the running process", "peak memory"):
        assert text in verbose.stdout + verbose.stderr and text not in plain.stdout + plain.stderr


@needs("chromium")
def test_the_dashboard_shows_the_note_figures_and_artifacts(folder):
    server = start("dashboard", "--port", 0, "--storage", f"sqlite:///{folder}/studies/tune.db")
    try:
        address = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]
        with browser_page() as page:
            study = page.request.get(f"{address}/api/studies/1").json()
            (artifact,) = study["artifacts"]
            assert "TUNE_FORMAT=1" in page.request.get(f"{address}/artifacts/1/{artifact['artifact_id']}").text()
            page.goto(f"{address}/dashboard/studies/1")
            page.get_by_text("READ THE NOTE TAB FIRST").first.wait_for()
            pointer = page.locator("#tune-pointer")
            pointer.wait_for()
            assert pointer.bounding_box()["y"] < 1000
            pointer.click()
            page.get_by_text("Trust this note.").first.wait_for()
            assert HOSTILE in page.inner_text("body") and page.evaluate("window.hacked") is None
    finally:
        server.terminate()
        server.communicate()
    assert len(study["plotly_graph_objects"]) >= 3 and all(trial["artifacts"] for trial in study["trials"])
    assert {"raw_time", "memory_mb"} <= {column["key"] for column in study["union_user_attrs"] if column["sortable"]}


def test_the_csv_has_a_row_a_trial_and_no_formula(folder):
    tune("report", "-o", "trials.csv", cwd=folder)
    with (folder / "trials.csv").open() as file:
        assert {row["mode"]: row["state"] for row in csv.DictReader(file)} == {
            "plain": "complete",
            "crash": "failed",
            f"'{HOSTILE}": "complete",
        }


def test_mlflow_gets_a_parent_run_and_a_child_a_trial(monkeypatch, tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    assert "MLflow" not in str(tune_json("--mlflow", uri, *knob_study())["warnings"])
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("tune").experiment_id])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    assert parent.data.metrics["speedup"] == pytest.approx(1.8)
    assert sorted(run.data.params["knob"] for run in runs if run is not parent) == ["1", "2", "5"]
    client.delete_experiment(parent.info.experiment_id)
    assert "experiment 'tune' was deleted" in tune_json("--mlflow", uri, *knob_study())["warnings"][-1]


def test_an_unreachable_mlflow_costs_a_warning():
    result = tune_json("--mlflow", f"http://127.0.0.1:{free_port()}", *knob_study())
    assert result["verdict"] == "faster" and "MLflow" in result["warnings"][-1]


def test_the_report_of_a_study_with_a_crash_holds_on_a_phone(folder):
    check_report(folder)


def test_from_another_folder_and_after_a_rename_the_report_names_files_that_exist(folder):
    storage = f"sqlite:///{shutil.copy(folder / 'studies/tune.db', 'copy.db')}"
    optuna.copy_study(from_study_name="sh-metric", from_storage=storage, to_storage=storage, to_study_name="renamed")
    for name in ("sh-metric", "renamed"):
        tune("report", "--storage", storage, "--study", name, "-o", "report.html")
        page = Path("report.html").read_text()
        assert Path(re.search(r'id="deploy">tune run (\S+)', page)[1]).is_file() and "&lt;b&gt;oops" in page
        assert f"--storage {storage} --format" in page


def test_a_study_that_is_not_over_shows_the_command_that_resumes_it():
    command = ["--", "sh", "-c", "sleep 0.4; echo cost: $((10 - {knob}))", "--api-key", "hunter2-secret"]
    assert not tune_json(*METRIC, "--set", "knob=1,2,5", "--timeout", "6s", *command)["conclusive"]
    tune("report", "-o", "report.html")
    page = Path("report.html").read_text()
    resume, allowed = re.search('id="resume">tune (.*)', page)[1], re.search(r"allow it (--timeout \w+)", page)[1]
    assert "--set knob=1,2,5" in resume and "hunter2" not in page
    assert resume.count("--timeout") == 1 and f"{allowed} -- sh" in resume


def test_an_interrupted_study_says_what_is_known_and_how_to_go_on():
    study = start(*METRIC, "--set", "knob=1,2,3,4,5", "--", "sh", "-c", "sleep 0.3; echo cost: $((10 - {knob}))")
    wait_until(lambda: Path("studies/sh-metric/logs/1.log").exists())
    time.sleep(0.3)
    study.terminate()
    study.communicate()
    note = optuna_dashboard.get_note(optuna.load_study(study_name="sh-metric", storage="sqlite:///studies/tune.db"))
    for text in (note, tune("report", code=1).stderr):
        assert re.search(r"x in trial 1: \w+=", text) and "--set knob=1,2,3,4,5" in text
