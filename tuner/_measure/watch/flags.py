"""Finds the options with which a study could search what a program's source leaves to its command line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner._measure.scenario import Scenario
from tuner._space.placeholders import placeholders_in

# By the placeholder that searches each.
_FLAGS = {
    "batch_size": r"--(?!train)([\w-]*[-_])?(batch([-_]?size)?|bs)",
    "beams": r"--(num[-_]?)?beams?([-_]?size)?",
    "loader_workers": r"--([\w-]*[-_])?workers",
}


@dataclass(frozen=True)
class Flags:
    found: dict[str, str]
    # The placeholders that the command has already.
    searched: set[str]

    @classmethod
    def of(cls, scenario: Scenario) -> "Flags":
        job = scenario.job
        files = [Path(job.folder, name) for name in scenario.source_files() if name.endswith(".py")]
        source = "".join(file.read_text(errors="replace") for file in files if file.is_file())
        words = [word.partition("=")[0] for word in job.command] + re.findall(r"""["'](--[\w-]+)["']""", source)
        found = {name: word for name, flag in _FLAGS.items() for word in reversed(words) if re.fullmatch(flag, word)}
        return cls(found, placeholders_in(job.command))

    def how_to_search(self, name: str, values: Sequence[int] = ()) -> str | None:
        """The first of the values is today's. None if the program has no such option, or it is searched already."""
        if name not in self.found or name in self.searched:
            return None
        listed = f", and give tune --set {name}={','.join(map(str, dict.fromkeys(values)))}" if values else ""
        return f"To have a study search it, end the command with {self.found[name]} '{{{name}}}'{listed}."
