"""One launch of an unedited program, under the hook that counts its steps."""

import math
from dataclasses import dataclass, replace

from tuner._core.failures import Cause
from tuner._measure.scripts.timeline import Timeline, warm_laps
from tuner._measure.steps.run import Process, Run, Setup
from tuner._runtime.base.tolerance import TOLERANCE
from tuner._runtime.options import HOOK
from tuner._space.layout import place
from tuner._space.placeholders import fill
from tuner._space.plan import LaunchPlan, rank_variables
from tuner._worker.bootstrap import TRIAL_SITE
from tuner._worker.protocol import TRIAL, Brief, Go, Lap

_NO_STEPS = (
    "it ended without an optimizer step or a forward call of a torch.nn.Module.\n"
    "--steps needs a Python that reads PYTHONPATH (no -I, -E or -S). For other programs use --metric or wall time"
)


@dataclass(frozen=True)
class Worked:
    """Evaluations, checkpoints and audits are in its seconds. Pauses and one-off preparation are not."""

    seconds: float
    samples: int
    steps: int
    until: float


class ProgramRun(Run):
    def __init__(self, setup: Setup, plan: LaunchPlan, brief: Brief, deadline: float, *, keeps: bool = False) -> None:
        """With `keeps`, the new files that it leaves are there for later runs."""
        job, count = setup.job, len(place(plan.layout, setup.host.hardware))
        variables = {"PYTHONPATH": TRIAL_SITE, TRIAL: brief.encode().decode().strip()}
        variables |= {HOOK: TRIAL_SITE} if plan.hooked else {}
        variables |= {TOLERANCE: str(job.tolerance)} if job.tolerance is not None and TOLERANCE not in plan.env else {}
        # A data-parallel program asks for its rank even when it is alone.
        variables |= rank_variables(0, 1) if job.data_parallel and not plan.data_parallel else {}
        meeting = replace(plan, data_parallel=job.data_parallel) if count == 1 else plan
        argv = fill(job.command, plan.placeholders)
        super().__init__(setup, meeting, argv, variables, deadline, keeps="all" if keeps else "nothing")
        self.plan, self.replicas = plan, 1 if plan.data_parallel else count
        self.brief = brief

    @property
    def position(self) -> float:
        """The samples that it has done. Replicas each do the whole work, so theirs is what one of them has done."""
        return sum(process.samples for process in self.processes.values()) / self.replicas

    @property
    def seconds(self) -> float:
        """From the start to the exit, or to now, without the hook's bookkeeping."""
        whole = max(end.seconds for end in self.launch.exits.values()) if self.has_ended else self.age
        return whole - max((process.progress.overhead for process in self.processes.values()), default=0.0)

    def work_until(self, position: float) -> Worked:
        """From its first call of a model to the step that reaches this position, or else to its exit."""
        processes = list(self.processes.values())
        first = min(process.progress.began_at for process in processes)
        # Instances that take turns all wait at their first call, so only others can begin at different times.
        late = {process: process.progress.began_at - first if self.is_concurrent else 0.0 for process in processes}
        laps = sorted(((lap, each) for each in processes for lap in each.laps), key=lambda pair: pair[0].ended)
        seconds, samples, steps = 0.0, 0, 0
        for lap, process in laps:
            seconds = max(seconds, lap.worked + late[process])
            samples, steps = samples + lap.samples, steps + lap.steps
            if samples >= position * self.replicas:
                return Worked(seconds, samples, steps, lap.ended)
        if self.has_ended:
            seconds = max(seconds, *(self._work_to_exit(process) + late[process] for process in processes))
        return Worked(seconds, samples, steps, math.inf)

    def _work_to_exit(self, process: Process) -> float:
        progress = process.progress
        return self._exited_at(process) - progress.began_at - progress.overhead - progress.one_off

    @property
    def exit_seconds(self) -> float:
        """What the interpreter took to shut down, if the run has ended."""
        finished = [each for each in self.processes.values() if each.finished_at and self.has_ended]
        return max(0.0, min((self._exited_at(each) - (each.finished_at or 0) for each in finished), default=0.0))

    def _exited_at(self, process: Process) -> float:
        return self.launch.executed_at + self.launch.exits[process.instance].seconds

    def timeline(self) -> Timeline:
        return Timeline(self.laps(), self.replicas)

    def warm_up(self) -> list[list[Lap]] | None:
        """The laps of each process's warm-up, once all are over. One that has stopped stepping holds nothing up."""
        laps = self.laps()
        counts = list(map(warm_laps, laps))
        if self.has_ended:
            counts = [min(count or len(own), math.ceil(len(own) / 2)) for count, own in zip(counts, laps, strict=True)]
        elif self.is_concurrent and any(counts):
            latest = max(own[0].ended for own in laps)
            counts = [n or (len(own) if own[-1].ended < latest else None) for n, own in zip(counts, laps, strict=True)]
        return [own[:count] for own, count in zip(laps, counts, strict=True)] if laps and all(counts) else None

    def go(self, steps: int, *, look: bool = False) -> None:
        self.order(Go(steps))
        self.wait(self.is_waiting, look=look or not self.laps())
        self.pause()

    def _check_end(self) -> None:
        if not self.processes:
            raise self.launch.failed(Cause.NO_STEPS, _NO_STEPS)
