"""An unedited PyTorch script, whose steps a start-up hook finds."""

from dataclasses import replace
from typing import ClassVar

from tuner._core.errors import InputError
from tuner._host.host import Host
from tuner._measure.interface import Pairing
from tuner._measure.job import Job
from tuner._measure.pairing.by_memory import InterleavedIfItFits
from tuner._measure.scenario import SteppedScenario
from tuner._measure.user_program import UserProgram
from tuner._measure.work_options import WorkOptions
from tuner._space.placeholders import fill
from tuner._space.plan import LaunchPlan
from tuner._worker.bootstrap import SITE_FOLDER


class ScriptScenario(UserProgram, SteppedScenario):
    modes = ("steps",)
    variables: ClassVar = {"PYTHONPATH": SITE_FOLDER}

    @classmethod
    def job_for(cls, options: WorkOptions, common: Job) -> Job | None:
        if not options.steps:
            return None
        cls.check(options)
        if options.metric is not None:
            raise InputError("--steps and --metric are two ways to measure; choose one.")
        return replace(common, mode="steps")

    def timed_by(self) -> str:
        return "steps"

    def argv(self, plan: LaunchPlan) -> list[str]:
        return fill(self.job.command, plan.placeholders)

    def pairing(self, host: Host, memory_room: float) -> Pairing:
        return InterleavedIfItFits(self, host, memory_room)

    def announcement(self) -> str:
        if not self.interleaves:
            return super().announcement()
        return (
            "The script will be run many times, two copies at once, and stopped once it has been measured. "
            "If copies would clash (ports, checkpoints), pass --one-at-a-time."
        )


SCENARIO = ScriptScenario
