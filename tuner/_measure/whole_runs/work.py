"""Runs an opaque command to its end, for its wall time or the metric it prints."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from tuner._core.failures import Cause, Failed
from tuner._host.host import Host
from tuner._measure.interface import Measurement, Request, Sample
from tuner._measure.pairing.runner import Role, Runner, Work
from tuner._measure.process.launch import UNBOUND, Launch
from tuner._measure.process.outside import OutsideEvidence
from tuner._measure.process.timeouts import deadline_for
from tuner._measure.scenario import Scenario
from tuner._measure.whole_runs.metric import read_metric, unit_of
from tuner._space.placeholders import fill
from tuner._space.plan import LaunchPlan

# A run that has taken this many times the cutoff is stopped: it cannot win.
_HOPELESS = 3.0
# A run this much quicker than the baseline, or the second figure with most of its output missing, skipped the work.
_IMPLAUSIBLE = 10.0
_IMPLAUSIBLE_IF_SILENT = 2.0


class CommandRunner(Runner):
    """Its one turn is a whole run."""

    def __init__(self, run: Callable[[], Measurement]) -> None:
        self._run, self.measurement = run, Measurement()

    @property
    def cost(self) -> float:
        assert self.measurement.sample is not None
        return self.measurement.sample.cost

    def turn(self, pace: None) -> Iterator[None]:
        self.measurement = self._run()
        yield

    def close(self) -> None:
        """The run has ended with its turn."""


class CommandWork(Work[CommandRunner]):
    def __init__(self, scenario: Scenario, host: Host, memory_room: float) -> None:
        self._scenario, self._job, self._host, self._memory_room = scenario, scenario.job, host, memory_room
        # Without a study, the first plan is the baseline's. Its latest run counts, as a first may be cold.
        self._baseline: LaunchPlan | None = None
        self._seconds: float | None = None
        self._lines = 0
        self._unit: str | None = None
        self._labels: list[str] = []

    def open(self, role: Role[CommandRunner]) -> CommandRunner:
        return CommandRunner(lambda: self._run(role.plan, role.requests[0], None if role.is_reference else role.after))

    def measurement(self, trial: CommandRunner, reference: CommandRunner, request: Request) -> Measurement:
        return replace(trial.measurement, reference=reference.measurement.sample)

    def _run(self, plan: LaunchPlan, request: Request, reference: CommandRunner | None) -> Measurement:
        job = self._job
        self._baseline = request.baseline or self._baseline or plan
        deadline = deadline_for(self._scenario, request, self._seconds)
        launch = Launch(self._scenario, self._host, plan, fill(job.command, plan.placeholders))
        launch.memory_room = self._memory_room
        count = len(launch.instances)
        replicas = 1 if job.data_parallel else count
        give_up = deadline
        if not job.metric and reference and request.cutoff:
            give_up = min(
                deadline, launch.started_at + 1 + _HOPELESS * max(1, request.cutoff) * reference.cost * replicas
            )
        outside = OutsideEvidence(plan, launch)
        try:
            finished = launch.wait(lambda: len(launch.exits) == count, lambda: give_up)
        finally:
            launch.close()
        if not finished:
            seconds = time.monotonic() - launch.started_at
            if give_up == deadline:
                raise launch.failed(Cause.TIMEOUT, f"it was not done after {seconds:.0f} s")
            return Measurement(Sample(seconds / replicas, memory=launch.memory), pruned=True, log=launch.log())
        seconds = max(end.seconds for end in launch.exits.values())
        try:
            applied = outside.checked()
            if not job.metric and plan != self._baseline:
                self._check_plausible(launch, seconds)
            cost = self._metric(launch, replicas) if job.metric else seconds / replicas
        except Failed as failed:
            failed.log = launch.log()
            raise
        if plan == self._baseline:
            self._seconds, self._lines = seconds, launch.outputs[0].lines
        sample = Sample(
            cost,
            memory=launch.memory,
            applied=applied,
            instance_cpus=[list(instance.cpus) for instance in launch.instances],
            timeline=[[(launch.started_at, launch.started_at + launch.exits[n].seconds)] for n in range(count)],
            warnings=() if launch.memory_bound else (UNBOUND,),
        )
        return Measurement(sample, log=launch.log(), phases={"measurement": seconds})

    def _check_plausible(self, launch: Launch, seconds: float) -> None:
        went_silent = launch.outputs[0].lines < self._lines / 2
        if self._seconds and self._seconds / seconds > (_IMPLAUSIBLE_IF_SILENT if went_silent else _IMPLAUSIBLE):
            raise Failed(
                Cause.IMPLAUSIBLE,
                f"it exited after {seconds:.2f} s, against the baseline's {self._seconds:.2f} s, and may have skipped "
                "its work. If it did the work, have it print its time and use --metric",
            )

    def _metric(self, launch: Launch, replicas: int) -> float:
        """Rates of replicas add up, and of their times the worst counts. Ranks report through the first."""
        values = []
        for output in launch.outputs[:replicas]:
            found = output.last_match()
            if found is None:
                raise Failed(Cause.METRIC, f"its output has no match for the metric {self._job.metric}")
            self._labels, label = self._labels or list(output.labels), list(output.labels)[-1]
            if label in self._labels[:-1] and self._labels[-1] not in output.labels:
                detail = f"the metric matched its {label!r} line, and not the {self._labels[-1]!r} line as before"
                raise Failed(Cause.METRIC, detail)
            values.append(read_metric(found, self._job.decimal_mark))
            self._unit = unit_of(found) if self._unit is None else self._unit
            if unit_of(found) != self._unit:
                raise Failed(
                    Cause.INPUT,
                    f"the metric's unit changes: '{found.text} {unit_of(found)}' after '{self._unit}'. Print one unit",
                )
        return 1 / sum(values) if self._job.maximize else max(values)
