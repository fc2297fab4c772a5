"""The watched run of a program, from its start until it is no longer needed for screening."""

from dataclasses import replace

from tuner._measure.interface import Watch
from tuner._measure.scripts.look import Look, end_look, look_within, start_look
from tuner._measure.steps.run import Setup
from tuner._measure.watch.diagnosis import Examination
from tuner._measure.watch.held import HeldRun, let_go
from tuner._space.plan import LaunchPlan
from tuner._worker.protocol import Hold


class Watching:
    def __init__(self, setup: Setup, plan: LaunchPlan, deadline: float) -> None:
        self._setup, self._examination = setup, Examination(setup)
        self._run = start_look(setup, plan, deadline, watches=True)
        self.held: HeldRun | None = None

    def watch(self, seconds: float) -> Watch:
        look = self._look = look_within(self._run, self._setup.job, seconds, Hold())
        self.held = HeldRun.of(self._run)
        job_seconds = look.length.seconds if look.length else None
        return Watch(look.survey, self._examination.diagnosis(self._run, self.held, job_seconds))

    def finish(self) -> Look:
        """It raises `Failed` if the program was at its end, and then exits with an error."""
        look = self._look
        try:
            if look.length:
                look = replace(look, length=replace(look.length, seconds=look.length.seconds + let_go(self._run)))
        finally:
            end_look(self._setup, self._run)
        return look

    def close(self) -> None:
        self._run.close()
