"""The files that a study leaves to deploy with."""

from dataclasses import replace
from pathlib import Path

from tuner._deploy.command_file import write_command
from tuner._deploy.formats import FORMATS
from tuner._deploy.hook_archive import write_archive
from tuner._deploy.model_export import write_models
from tuner._results.result import Effect, Result
from tuner._storage.files import study_folder, write_atomically

_ENV_FILE = "best.env"
OTHER_FILE = "other-answers.env"


def write_files(result: Result) -> Path:
    """Returns the env file."""
    folder = study_folder(result.filed_as)
    other = _with_other_answers(result)
    for exported in filter(None, (result, other)):
        if exported.plan.hooked:
            write_archive(result.filed_as)
        write_models(exported)
    if other:
        write_atomically(folder / OTHER_FILE, FORMATS["env"](other))
    else:
        (folder / OTHER_FILE).unlink(missing_ok=True)
    write_command(result)
    write_atomically(folder / _ENV_FILE, FORMATS["env"](result))
    write_atomically(folder / "launch.sh", FORMATS["sh"](result), executable=True)
    return folder / _ENV_FILE


def _with_other_answers(result: Result) -> Result | None:
    """The result as it would be if those had been allowed to win."""
    if (other := result.other_answers) is None:
        return None
    was = result.baseline.settings
    effects = tuple(
        Effect(name, now, was.get(name)) for name, now in other.plan.settings.items() if now != was.get(name)
    )
    exported = replace(result, plan=other.plan, winner=other.measured, baseline_sample=other.measured.reference)
    return replace(exported, effects=effects, for_limits=None, conclusive=True)


def env_file_of(result: Result) -> Path:
    """The study's own, wherever it was run from. A study that was run on another machine gets one here."""
    here = study_folder(result.filed_as) / _ENV_FILE
    there = Path(result.job.folder, here)
    if there.is_file():
        return here if here.is_file() and here.samefile(there) else there
    return here if here.is_file() else write_files(result)
