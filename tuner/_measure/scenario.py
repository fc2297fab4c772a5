"""What a scenario must say: what is run, and how it is timed. The scenarios themselves are in `scenarios/`."""

import math
import os
import socket
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

from tuner._core.objectives import STEP_OBJECTIVES, Objective, StepObjective
from tuner._host.detect import detect
from tuner._host.host import Host
from tuner._host.software import probe
from tuner._measure.interface import Purpose
from tuner._measure.job import Job
from tuner._measure.option import Options
from tuner._measure.pairing.runner import Work
from tuner._measure.work_options import WorkOptions
from tuner._protection import wording
from tuner._protection.policy import Protection, abilities
from tuner._space.environment import without_tuning
from tuner._space.plan import LaunchPlan
from tuner._space.proof import Proof
from tuner._space.setting import Context


class Scenario(ABC):
    # The values of `Job.mode` that it stands for.
    modes: ClassVar[tuple[str, ...]]
    # The models of the options that it takes, beside those for any work.
    takes: ClassVar[tuple[type[Options], ...]] = ()
    # Whether single steps are timed, which gives latencies.
    has_steps: ClassVar[bool] = False
    # Whether tune builds the model, and so applies and checks its settings.
    prepares_model: ClassVar[bool] = False
    # Whether the work is a server, whose figure is a rate that it must be seen to hold.
    serves: ClassVar[bool] = False
    # What must still be measured after the confirmation takes as long as this many trials.
    closing_launches: ClassVar[float] = 0
    # Seconds that the baseline may take without --trial-timeout.
    baseline_timeout: ClassVar[float] = math.inf

    def __init__(self, job: Job) -> None:
        self.job = job

    @classmethod
    @abstractmethod
    def job_for(cls, options: WorkOptions, common: Job) -> Job | None:
        """`common` completed, if the options ask for this scenario."""

    @property
    @abstractmethod
    def objective(self) -> Objective: ...

    @abstractmethod
    def describe(self) -> str:
        """Part of a study's identity, so it must not change between releases."""

    @abstractmethod
    def default_name(self) -> str: ...

    @abstractmethod
    def default_space(self) -> str:
        """The name of a file in `search_spaces/`."""

    @abstractmethod
    def context(self, host: Host) -> Context:
        """What the space is narrowed to. It raises if the work cannot run on the host."""

    @abstractmethod
    def work(self, host: Host, memory_room: float) -> Work[Any]:
        """What the measuring loop runs."""

    @abstractmethod
    def source_files(self) -> list[str]:
        """The files whose change makes it other work."""

    @abstractmethod
    def with_command(self, command: tuple[str, ...]) -> Job:
        """The job that times `command` in place of this work, for `tune verify`."""

    @property
    def interpreter(self) -> str:
        """The Python whose packages the trials use."""
        return self.job.python

    @property
    def interleaves(self) -> bool:
        """Whether two copies are alive at once, each paused while the other runs."""
        return False

    @property
    def runs_copies_at_once(self) -> bool:
        """Among the real files, two copies would write to the same ones."""
        return self.interleaves and not self.protection.uses_real_files

    @property
    def runs_user_code(self) -> bool:
        return bool(self.job.command or self.job.file)

    @cached_property
    def protection(self) -> Protection:
        """Of this scenario's launches. Its measurer closes it."""
        job = self.job
        return Protection(
            job.folder,
            job.command,
            keeps_files=self.runs_user_code and not job.in_place,
            blocks_network=self.runs_user_code and not job.allow_network,
            interleaves=self.interleaves,
        )

    def how_it_is_run(self) -> str:
        """A sentence for the user, where the work is the user's own code."""
        return "Your factory will be run many times."

    def announcements(self, runs: int, what: str, *, runs_here: bool = True) -> list[str]:
        """The lines that begin a measurement of about so many runs. `what` says what is being done."""
        if not self.runs_user_code:
            return [what]
        job = self.job
        if runs_here:
            self.protection.check()
        files = wording.files_protected(abilities() if runs_here else None) if not job.in_place else wording.IN_PLACE
        if job.allow_network:
            return [wording.network_allowed(runs), what, f"{self.how_it_is_run()} {files}"]
        return [what, f"{self.how_it_is_run()} {files} {wording.NETWORK_BLOCKED}"]

    def announcement_of_one_run(self) -> str:
        self.protection.check()
        files = wording.IN_PLACE if self.job.in_place else wording.files_protected(abilities())
        network = "" if self.job.allow_network else f" {wording.NETWORK_BLOCKED}"
        return f"Watching one run, which is stopped within a minute of its first step. {files}{network}"

    def survey(self) -> Host:
        software = probe(self.interpreter, import_torch=self.prepares_model, environment=without_tuning(os.environ))
        return Host.of(socket.gethostname(), detect(), software)


class SteppedScenario(Scenario):
    """Work whose single steps are timed."""

    has_steps = True
    # A script that never steps must not run its ten hours.
    baseline_timeout = 1200

    @property
    def objective(self) -> StepObjective:
        return STEP_OBJECTIVES[self.job.objective]

    @property
    def interleaves(self) -> bool:
        return not self.job.one_at_a_time


class LoopScenario(SteppedScenario):
    """Work whose process steps for as long as it is told to, through `tuner._worker.step_control`."""

    # Set in each instance, beside the plan's.
    variables: ClassVar[dict[str, str]]
    may_pause_a_step: ClassVar[bool] = True

    @abstractmethod
    def argv(self, plan: LaunchPlan, purpose: Purpose, graphs: str | None) -> list[str]:
        """`graphs` is a folder in which launches may leave what later ones need."""

    @abstractmethod
    def passed(self, plan: LaunchPlan, purpose: Purpose, proof: Proof) -> None:
        """Is told of each launch that ran as planned."""

    @property
    @abstractmethod
    def never_waits(self) -> bool:
        """Whether a step is known, without watching it, never to wait for a disk or a server."""
