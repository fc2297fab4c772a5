"""Any command, run to its end and timed by the clock or by a figure that it prints."""

import re
from dataclasses import replace
from typing import Any

from tuner._core.errors import InputError
from tuner._core.objectives import HIGH_METRIC, LOW_METRIC, WALL_TIME, Objective
from tuner._host.host import Host
from tuner._measure.job import Job
from tuner._measure.pairing.runner import Work
from tuner._measure.user_program import UserProgram
from tuner._measure.whole_runs.work import CommandWork
from tuner._measure.work_options import CommandOptions, WorkOptions


class CommandScenario(UserProgram):
    modes = ("wall", "metric")
    takes = (CommandOptions,)

    @classmethod
    def job_for(cls, options: WorkOptions, common: Job) -> Job:
        if options.metric is None:
            options.refuse(("maximize", "decimal_mark"), CommandOptions.elsewhere)
        else:
            _check_metric(options.metric)
        return replace(common, mode="metric" if options.metric else "wall")

    @property
    def objective(self) -> Objective:
        return HIGH_METRIC if self.job.maximize else LOW_METRIC if self.job.metric else WALL_TIME

    def timed_by(self) -> str:
        return f"metric {self.job.metric}{', maximised' * self.job.maximize}" if self.job.metric else "wall time"

    def work(self, host: Host, memory_room: float) -> Work[Any]:
        return CommandWork(self, host, memory_room)


def _check_metric(metric: str) -> None:
    try:
        groups = re.compile(metric).groups
    except re.error as error:
        raise InputError(f"--metric {metric} is not a regular expression: {error}.") from error
    if not groups:
        raise InputError(f"--metric {metric} needs a group around the number, as in 'time: (\\S+)'.")


SCENARIO = CommandScenario
