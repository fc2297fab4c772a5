"""The files that a study leaves to deploy with."""

from pathlib import Path

from tuner._deploy.command_file import write_command
from tuner._deploy.formats import FORMATS
from tuner._deploy.hook_archive import write_archive
from tuner._deploy.model_export import write_models
from tuner._results.result import Result
from tuner._storage.files import study_folder, write_atomically

_ENV_FILE = "best.env"


def write_files(result: Result) -> Path:
    """Returns the env file."""
    folder = study_folder(result.filed_as)
    if result.plan.hooked:
        write_archive(result.filed_as)
    write_models(result)
    write_command(result)
    write_atomically(folder / _ENV_FILE, FORMATS["env"](result))
    write_atomically(folder / "launch.sh", FORMATS["sh"](result), executable=True)
    return folder / _ENV_FILE


def env_file_of(result: Result) -> Path:
    """The study's own, wherever it was run from. A study that was run on another machine gets one here."""
    here = study_folder(result.filed_as) / _ENV_FILE
    there = Path(result.job.folder, here)
    if there.is_file():
        return here if here.is_file() and here.samefile(there) else there
    return here if here.is_file() else write_files(result)
