"""What the scenarios that run a user's own command line share."""

import itertools
import os
import re
import shlex
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path

from tuner._host.host import Host
from tuner._measure.job import Job
from tuner._measure.scenario import Scenario
from tuner._space.setting import Context

_SCRIPT_SUFFIXES = (".py", ".sh")
_OTHER_LANGUAGES = (".bash", ".pl", ".rb", ".js", ".mjs", ".R", ".jl", ".lua", ".php", ".awk", ".jar")


class UserProgram(Scenario):
    @abstractmethod
    def timed_by(self) -> str: ...

    @property
    def interpreter(self) -> str:
        program = self.job.command[0]
        return program if re.fullmatch(r"python[\d.]*", os.path.basename(program)) else self.job.python

    def describe(self) -> str:
        return f"{shlex.join(self.job.for_storing().command)} ({self.timed_by()})"

    def default_name(self) -> str:
        script = next((word for word in self.job.command if word.endswith(_SCRIPT_SUFFIXES)), self.job.command[0])
        return f"{re.sub(r'[^A-Za-z0-9_.-]', '', Path(script).stem) or 'command'}-{self.job.mode}"

    def default_space(self) -> str:
        return "command"

    def context(self, host: Host) -> Context:
        job = self.job
        several = job.data_parallel or job.target == "infer"
        return Context(host.hardware, host.software, job.command, job.data_parallel, several, hooked=self.has_steps)

    def source_files(self) -> list[str]:
        """Other arguments may be files that it writes."""
        program, *arguments = self.job.command
        operands = [word for word in arguments if not word.startswith("-")]
        modules = [name.replace(".", "/") for flag, name in itertools.pairwise(arguments) if flag == "-m"]
        return [
            program,
            *(word for word in arguments if word.endswith(_SCRIPT_SUFFIXES)),
            *(word for word in operands[:1] if word.endswith(_OTHER_LANGUAGES)),
            *(f"{module}{end}" for module in modules for end in (".py", "/__main__.py")),
        ]

    def with_command(self, command: tuple[str, ...]) -> Job:
        return replace(self.job, command=command)

    def how_it_is_run(self) -> str:
        return "The command will be run many times, one run at a time."
