"""What a user is told about a trial's protection."""

import tempfile
from collections.abc import Sequence

from tuner._core.warnings import StudyWarning, WarningKind
from tuner._protection.messages import Abilities, Copied, Left, NoRoom, Refused

IN_PLACE = "It writes to your real files."
NETWORK_BLOCKED = "It reaches no program that it did not start."
CANNOT_RENAME = (
    "In the private view of your files, a file cannot be renamed into another top-level folder, and without root "
    "neither can a folder that existed before.\nUse shutil.move there, or pass --in-place to let it change your files"
)
OTHER_GROUP = (
    "In the private view of your files, nothing can be written below a folder of another user's, or of a group other "
    "than your first.\nName the folder that it writes to in the command, as in ./out, or start tune under that group "
    "with newgrp, or pass --in-place to let it change your files"
)
_ONLY_NEW_FILES = (
    "it may not change a file that exists, and the files that it makes are removed unless something else has touched "
    "them"
)
_MOST_NAMED = 5
_READ_ONLY = "If it only reads the file, open it for reading, as with np.memmap(..., mode='r')"
_WAYS_TO_REACH = (
    "Run it once yourself so that its downloads are cached, or pass --allow-network to let every run reach "
    "databases, queues and servers for real"
)


def network_allowed(runs: int) -> str:
    return (
        f"With --allow-network, your code may run about {runs} times and is stopped midway. "
        "Each run reaches your databases, queues and trackers for real."
    )


def files_protected(abilities: Abilities | None) -> str:
    """Without `abilities`, the trials run on other hosts."""
    if abilities is None:
        return "What it writes to files is thrown away, on each worker as its system allows."
    if abilities.no_view:
        return f"There is no private view of your files here, since {abilities.no_view}. So {_ONLY_NEW_FILES}."
    if not abilities.uncovered:
        return "It runs in a private view of your files, so what it writes is thrown away."
    there = "it can only read" if abilities.no_holding else _ONLY_NEW_FILES
    return f"{_not_covered(abilities)}, so there {there}. Elsewhere, what it writes is thrown away."


def _not_covered(abilities: Abilities) -> str:
    return f"A private view of your files cannot cover {_listed(sorted(set(abilities.uncovered.values())))}"


def read_only(abilities: Abilities) -> str:
    return (
        f"{_not_covered(abilities)}, and this system has no other way to protect them, since {abilities.no_holding}.\n"
        f"{abilities.way_to_holding}. Otherwise work in another folder, or pass --in-place to let it change your files"
    )


def cannot_protect(abilities: Abilities, *, files: bool, network: bool) -> str:
    lines = []
    if network:
        lines.append(
            f"this system cannot keep a trial from reaching other programs, since {abilities.no_holding}.\n"
            f"{abilities.way_to_holding}. Pass --allow-network to go on without it."
        )
    if files and not abilities.no_view:
        lines.append(f"this system cannot let a trial write here.\n{read_only(abilities)}.")
    elif files:
        lines.append(
            f"this system cannot keep a trial from changing your files, since {abilities.no_view}.\n"
            f"{abilities.way_to_view}. Or pass --in-place to let it change them."
        )
    return "\n".join(lines)


def why_it_failed(refusals: Sequence[Refused], abilities: Abilities) -> str:
    lines = []
    if addresses := [each.what for each in refusals if not each.is_file]:
        lines.append(
            f"It tried to reach {_listed(addresses)}, and a trial reaches no program that it did not start.\n"
            f"{_WAYS_TO_REACH}"
        )
    if paths := [each.what for each in refusals if each.is_file]:
        why = (
            f"There is no private view of the files here, since {abilities.no_view}.\n{abilities.way_to_view}. "
            "Otherwise have"
            if abilities.no_view
            else "The private view cannot cover that file system.\nHave"
        )
        lines.append(
            f"It was stopped before it could change {_listed(paths)}. {why} the program write to a new folder, "
            "or pass --in-place to let it change your files"
        )
    return ".\n".join(lines)


def ran_without(refusals: Sequence[Refused]) -> list[StudyWarning]:
    warnings = []
    if addresses := [each.what for each in refusals if not each.is_file]:
        text = f"The program tried to reach {_listed(addresses)}. That was refused, and it was measured without."
        warnings.append(StudyWarning(WarningKind.REFUSED, text))
    if paths := [each.what for each in refusals if each.is_file]:
        text = f"The program asked to write to {_listed(paths)}. That was refused, and it was measured without."
        warnings.append(StudyWarning(WarningKind.REFUSED, text))
    return warnings


def left(event: Left) -> StudyWarning:
    more = f" and {event.count - len(event.paths)} more" if event.count > len(event.paths) else ""
    text = f"A trial made these, and they were left, since something else may use them: {', '.join(event.paths)}{more}."
    return StudyWarning(WarningKind.FILES_LEFT, text)


def copied(event: Copied) -> StudyWarning:
    return StudyWarning(WarningKind.FILE_COPIED, f"{_opens(event)}, which takes time. {_READ_ONLY}.")


def no_room(event: NoRoom) -> str:
    return (
        f"{_opens(event)}, and the disk would be full: {tempfile.gettempdir()} has {event.free >> 20:,} MB free.\n"
        f"{_READ_ONLY}. Otherwise point TMPDIR at a larger disk, or pass --in-place"
    )


def _opens(event: Copied | NoRoom) -> str:
    return f"The program opens {event.path} for writing, so each run copies its {event.size >> 20:,} MB"


def named_pipe(path: str) -> str:
    return (
        f"{path} is a named pipe, and many runs cannot share what another program writes to one.\n"
        "Give it a file, or pass --in-place to let every run use the pipe"
    )


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
