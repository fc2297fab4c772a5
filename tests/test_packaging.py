"""Installed outside the checkout; and the examples."""

import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY, needs, tune_json, write

pytestmark = pytest.mark.thorough

EXAMPLES = REPOSITORY / "examples"
SECONDS = ["--metric", r"seconds: (\S+)"]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_main_job_runs_from_an_install(source, tmp_path):
    pip, wanted = [sys.executable, "-m", "pip", "--quiet"], f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", REPOSITORY], check=True)
        (wanted,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", "installed", wanted], check=True)
    assert (tmp_path / "installed/tuner/search_spaces/train.toml").exists()
    result = tune_json(
        "--target", "infer", "--workload", "mlp", "--trials", 1, env={"PYTHONPATH": str(tmp_path / "installed")}
    )
    assert result["trials"]["complete"] == 1


@needs("cc")
def test_the_openmp_example():
    subprocess.run(["cc", "-O2", "-fopenmp", EXAMPLES / "openmp_loop.c", "-o", "loop", "-lm"], check=True)
    assert (
        tune_json("--space", EXAMPLES / "openmp_loop.toml", "--trials", 1, *SECONDS, "--", "./loop")["trials"][
            "complete"
        ]
        == 1
    )


@pytest.mark.slow
def test_the_tabular_example():
    script = [sys.executable, EXAMPLES / "tabular.py"]
    write("space.toml", subprocess.check_output([*script, "--print-space"], text=True))
    result = tune_json("--space", "space.toml", "--trials", 1, *SECONDS, "--", *script, "{frames}", "{sklearn}")
    assert result["settings"]["frames"] == "pandas"


@pytest.mark.slow
def test_the_training_script_example():
    result = tune_json("--steps", "--trials", 1, "--", sys.executable, EXAMPLES / "train_script.py", "--epochs", 90)
    assert result["trials"]["complete"] == 1
