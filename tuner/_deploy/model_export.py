"""Puts the winner's models beside the env file.

Production must run the very int8 model that was judged. Any other converted model only spares it the conversion.
"""

import shutil
from pathlib import Path

from tuner._core.errors import TuneError
from tuner._deploy.envfile import MODEL_FOLDERS
from tuner._measure.int8_models import folder_of
from tuner._results.result import Result
from tuner._runtime.base.agreement import AGREEMENT_FILE
from tuner._runtime.base.folders import CONVERTED_MODELS, checksum_of, converted_folder, is_whole
from tuner._runtime.options import INT8_MODELS
from tuner._storage.files import study_folder


def model_folders(result: Result) -> dict[str, Path]:
    """Those that travel with the export, by the variable that names each."""
    fast_path = result.winner.sample.fast_path if result.winner else None
    needed = {INT8_MODELS: fast_path and fast_path.judged_model, CONVERTED_MODELS: fast_path and fast_path.converted}
    folder = study_folder(result.filed_as).absolute()
    return {variable: folder / name for variable, name in MODEL_FOLDERS.items() if needed[variable]}


def write_models(result: Result) -> None:
    folders, fast_path = model_folders(result), result.winner.sample.fast_path if result.winner else None
    if fast_path and (target := folders.get(INT8_MODELS)) and not _holds(target, str(fast_path.judged_model)):
        if not _holds(source := folder_of(result.job), str(fast_path.judged_model)):
            raise TuneError(
                f"the int8 model that was judged is neither in {target} nor in the cache.\nRun a new study."
            )
        _copy(source, target)
    if fast_path and (target := folders.get(CONVERTED_MODELS)):
        target.mkdir(parents=True, exist_ok=True)
        # One that has left the cache, or was made on another host, is converted again where it is needed.
        for name in fast_path.converted:
            if not is_whole(target / name) and is_whole(source := Path(converted_folder(), name)):
                _copy(source, target / name)


def _copy(source: Path, target: Path) -> None:
    try:
        shutil.copytree(source, target, dirs_exist_ok=True)
        # The cache is for its owner alone, and a container may run as anyone.
        shutil.copymode(target.parent, target)
    except OSError as error:
        raise TuneError(f"{target} cannot be written: {error}.") from error


def _holds(folder: Path, model: str) -> bool:
    graph, _, checksum = model.partition("-")
    return (folder / graph).is_dir() and checksum_of(folder / graph, but=AGREEMENT_FILE) == checksum
