"""The winner's models travel with the export."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.helpers import tune
from tests.simulation import Machine, SimulatedMeasurer, simulate, space_of
from tuner._core.errors import TuneError
from tuner._deploy.study_files import write_files
from tuner._measure.int8_models import folder_of
from tuner._report.wording import findings
from tuner._runtime.base.agreement import LABELS, Agreement
from tuner._runtime.base.folders import checksum_of
from tuner._worker.facts import FastPath


def judged_result():
    machine = Machine(lambda settings: 1 / settings["A"])
    result, _ = simulate(space_of({"A": [1, 2]}, {"A": 1}), SimulatedMeasurer(machine), 3)
    model = folder_of(result.job) / "graph"
    model.mkdir(parents=True, exist_ok=True)
    (model / "piece-0.bin").write_text("judged")
    agreement = Agreement(LABELS, 0.995, 0.98, 200, model=f"graph-{checksum_of(model, but='')}")
    fast_path = FastPath(
        "openvino", "int8", False, False, False, 1, 1.0, 0.8, 1.0, 1.0, 0.001, None, agreement=agreement
    )
    return replace(result, winner=replace(result.winner, sample=replace(result.winner.sample, fast_path=fast_path)))


def test_both_launchers_find_it_after_the_folder_has_moved():
    result = judged_result()
    assert "the same top label for 99.5% (at least 98.0%" in " ".join(findings(result))
    shutil.move(write_files(result).parent, "moved")
    read = ["sh", "-c", 'cat "$TUNE_INT8_MODELS"/graph/*']
    assert tune("run", "moved/best.env", "--", *read).stdout == "judged"
    assert subprocess.check_output(["sh", "moved/launch.sh", *read], env=os.environ, text=True) == "judged"


def test_another_model_in_the_cache_is_not_exported():
    result = judged_result()
    (folder_of(result.job) / "graph/piece-0.bin").write_text("from a later study")
    with pytest.raises(TuneError, match="Run a new study"):
        write_files(result)
    assert not list(Path().rglob("best.env"))
