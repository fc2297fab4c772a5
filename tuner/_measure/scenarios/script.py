"""An unedited PyTorch program, whose steps a start-up hook finds and whose models it changes."""

from dataclasses import replace
from typing import Any

from tuner._core.errors import InputError
from tuner._host.host import Host
from tuner._measure.job import Job
from tuner._measure.pairing.runner import Work
from tuner._measure.scenario import SteppedScenario
from tuner._measure.user_program import UserProgram
from tuner._measure.work_options import ScriptOptions, WorkOptions
from tuner._space.placeholders import placeholders_in


class ScriptScenario(UserProgram, SteppedScenario):
    modes = ("steps",)
    takes = (ScriptOptions,)

    @classmethod
    def job_for(cls, options: WorkOptions, common: Job) -> Job | None:
        if not options.steps:
            return None
        if options.metric is not None:
            raise InputError("--steps and --metric are two ways to measure; choose one.")
        samples = options.samples_per_step
        is_valid = samples is None or (samples.isdecimal() and int(samples) > 0)
        if not is_valid and samples not in [f"{{{name}}}" for name in placeholders_in(options.command)]:
            raise InputError(
                f"--samples-per-step {samples} is neither a positive number nor a {{name}} of the command."
            )
        return replace(common, mode="steps", count_by=options.count_by, samples_per_step=samples)

    def timed_by(self) -> str:
        job = self.job
        told = [job.count_by and f"counted by {job.count_by}", job.samples_per_step and f"of {job.samples_per_step}"]
        return " ".join(filter(None, ["steps", *told]))

    def default_space(self) -> str:
        return "script"

    def work(self, host: Host, memory_room: float) -> Work[Any]:
        # It needs NumPy, which a mistake in the options should not have to wait for.
        from tuner._measure.scripts.work import ScriptWork

        return ScriptWork(self, host, memory_room)

    def how_it_is_run(self) -> str:
        copies = "up to five copies at once" if self.runs_copies_at_once else "one run at a time"
        return f"The script will be run many times, {copies}, and stopped once it has been measured."


SCENARIO = ScriptScenario
