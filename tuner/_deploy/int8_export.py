"""Puts the int8 model that was judged beside the env file, since production must run that very one."""

import shutil
from pathlib import Path

from tuner._core.errors import TuneError
from tuner._measure.int8_models import folder_of
from tuner._results.result import Result
from tuner._runtime.base.agreement import AGREEMENT_FILE, INT8_FOLDER
from tuner._runtime.base.folders import checksum_of
from tuner._storage.files import study_folder


def int8_path(result: Result) -> Path | None:
    fast_path = result.winner.sample.fast_path if result.winner else None
    return study_folder(result.study).absolute() / INT8_FOLDER if fast_path and fast_path.judged_model else None


def write_int8_models(result: Result) -> None:
    if (target := int8_path(result)) is None:
        return
    assert result.winner and result.winner.sample.fast_path
    judged, source = str(result.winner.sample.fast_path.judged_model), folder_of(result.job)
    if _holds(target, judged):
        return
    if not _holds(source, judged):
        raise TuneError(f"the int8 model that was judged is neither in {target} nor in the cache.\nRun a new study.")
    try:
        shutil.copytree(source, target, dirs_exist_ok=True)
        # The cache is for its owner alone, and a container may run as anyone.
        shutil.copymode(target.parent, target)
    except OSError as error:
        raise TuneError(f"{target} cannot be written: {error}.") from error


def _holds(folder: Path, model: str) -> bool:
    graph, _, checksum = model.partition("-")
    return (folder / graph).is_dir() and checksum_of(folder / graph, but=AGREEMENT_FILE) == checksum
