"""Measures a program. A trial times a typical part of its job, and a claim runs the job as it is deployed."""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tuner._core.failures import Cause, Failed
from tuner._core.objectives import StepTimes
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._host.host import Host
from tuner._measure.interface import Counting, Measurement, Request, Sample, Stop, Watch
from tuner._measure.pairing.runner import Role, Work
from tuner._measure.pairing.stopping_rule import TURN_SECONDS, UNSLICED_SECONDS, Round
from tuner._measure.process.timeouts import deadline_for
from tuner._measure.scenario import SteppedScenario
from tuner._measure.scripts.gate import Gate
from tuner._measure.scripts.job_runner import Extent, FreeJobRunner, PacedJobRunner, reached_by
from tuner._measure.scripts.look import Look, look_at, stated_samples
from tuner._measure.scripts.program_run import ProgramRun
from tuner._measure.scripts.runner import FreeRunner, Pace, PacedRunner, ProgramRunner
from tuner._measure.scripts.samples import sample_of
from tuner._measure.scripts.stretch import on_the_same_stretch
from tuner._measure.scripts.watching import Watching
from tuner._measure.steps.run import Setup
from tuner._measure.watch.held import HeldRun
from tuner._space.plan import LaunchPlan
from tuner._worker.protocol import CALL, Brief

# A short job's turns are cut so that it has about this many.
_TURNS = 20
# What follows the program's last line for longer than this is no interpreter's exit, but a wrapper's further work.
_LONGEST_EXIT = 2.0
_NO_VIEW = StudyWarning(
    WarningKind.NO_PRIVATE_VIEW,
    "No private view covers the program's files here, so trials ran one at a time, which is noisier.",
)


class ScriptWork(Work[Any]):
    has_groups = True

    def __init__(self, scenario: SteppedScenario, host: Host, memory_room: float) -> None:
        self._scenario, self._job = scenario, scenario.job
        self._setup = Setup(scenario, host, memory_room)
        self._has_looked = self._has_watched = self._has_measured = False
        self._look: Look
        self._watching: Watching | None = None
        # None while only some warm steps are timed.
        self._extent: Extent | None = None

    def watch(self, request: Request) -> Watch:
        watching = Watching(self._setup, request.reference, deadline_for(self._scenario, request, None))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(watching.close)
            watch, self._watching = watching.watch(request.watch_seconds), watching
            on_failure.pop_all()
        if not request.screens:
            self._end_watching()
        return watch

    def held(self, request: Request) -> HeldRun | None:
        if not (self._watching or self._has_watched):
            self.watch(replace(request, screens=True))
        return self._watching.held if self._watching else None

    def begin(self, request: Request) -> None:
        self._end_watching()
        if not (self._has_looked and self._gate.can_judge(as_deployed=request.whole)):
            deadline = deadline_for(self._scenario, request, None)
            self._take(look_at(self._setup, request.baseline or request.reference, deadline, as_deployed=request.whole))
        self._extent = self._extent_of(request)

    def close(self) -> None:
        if self._watching:
            self._watching.close()

    def takes_turns(self, request: Request) -> bool:
        return self._scenario.runs_copies_at_once and not (self._look.is_concurrent or self._look.whole_runs)

    def may_join_a_group(self, request: Request) -> bool:
        """With other arguments a run may warm up for longer or end sooner, and a group moves in step."""
        is_alike = request.plan.placeholders == request.reference.placeholders
        return is_alike and not self._look.whole_runs

    def mends(self, failed: Failed) -> bool:
        # What the first run left may be output that the program refuses to find again, and no download.
        return not self._has_measured and self._scenario.protection.prune_kept(-math.inf)

    def open(self, role: Role[Any]) -> ProgramRunner:
        requests, first, extent = role.requests, role.requests[0], self._extent
        deadline = max(
            deadline_for(self._scenario, each, self._usual_seconds(first), len(requests)) for each in requests
        )
        brief = replace(self._brief(role.plan, first), paced=role.takes_turns)
        run = ProgramRun(self._setup, role.plan, brief, deadline)
        if not role.takes_turns:
            request = replace(first, cutoff=None) if role.is_reference else first
            return FreeJobRunner(run, extent, request, role.after) if extent else FreeRunner(run, request, role.after)
        runner = PacedJobRunner(run, extent) if extent else PacedRunner(run)
        if first.whole:
            # A start that is part of a claim has the CPUs to itself.
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(runner.close)
                runner.load()
                on_failure.pop_all()
        return runner

    def pace(self, runners: Sequence[Any], request: Request) -> Pace | None:
        if not isinstance(runners[0], PacedRunner):
            return None
        going = [runner for runner in runners if not runner.run.has_ended] or runners
        positions, before = [runner.run.position for runner in going], runners[0].pace
        start = before.start if before else max(positions)
        previous, seconds = max(start, min(positions)), self._turn_seconds()
        stride = max(seconds * min(runner.rate for runner in going), *(runner.batch for runner in going))
        pace = Pace(start, previous, previous + stride)
        return runners[0].last_turn(pace, runners) if isinstance(runners[0], PacedJobRunner) else pace

    def round(self, trial: Any, reference: Any, pace: Pace | None) -> Round:
        if pace and isinstance(trial, PacedJobRunner):
            return trial.round(reference, pace)
        if pace is None or trial.run.has_ended or reference.run.has_ended:
            return Round(is_last=True)
        timelines = [trial.run.timeline(), reference.run.timeline()]
        reached = min(trial.run.position, reference.run.position)
        times = [timeline.between(pace.previous, reached) for timeline in timelines]
        costs = list(map(self._scenario.objective.cost, times))
        steps = min(len(timeline.between(pace.start, reached).latencies) for timeline in timelines)
        return Round(math.log(costs[0] / costs[1]), sum(each.seconds for each in times), steps)

    def measurement(self, own_runner: ProgramRunner, other: ProgramRunner, request: Request, /) -> Measurement:
        look, trial, reference, self._has_measured = self._look, own_runner.run, other.run, True
        if trial.trains and trial.replicas > 1:
            detail = "it trains, and independent copies of a training script are no speed-up.\n"
            raise Failed(Cause.INPUT, f"{detail}Pass --data-parallel if it is, or keep to one instance")
        sides = [own_runner, other]
        sample, beside = self._of_the_job(sides, request) if self._extent else self._of_warm_steps(sides, request)
        error, warnings = self._gate.judge(trial, reference, is_claim=request.whole)
        applied = dict(sample.applied)
        if error is not None:
            applied[f"error against {look.survey.dtype if look.survey else 'fp32'}"] = f"{error:.2%}"
        if (same_text := self._gate.same_text(trial, reference, is_claim=request.whole)) is False:
            applied["text differs"] = self._gate.first_other_token(trial, reference)
        if self._scenario.protection.uses_real_files:
            warnings = (*warnings, _NO_VIEW)
        warnings = (*sample.warnings, *warnings)
        sample = replace(sample, error=error, applied=applied, warnings=warnings, same_text=same_text)
        return Measurement(sample, beside, log=trial.launch.log(), phases={"measurement": own_runner.stretch.seconds})

    def _of_warm_steps(self, sides: list[ProgramRunner], request: Request) -> list[Sample]:
        times = on_the_same_stretch([side.run for side in sides], [side.stretch for side in sides])
        return [self._sample(side, own, request) for side, own in zip(sides, times, strict=True)]

    def _of_the_job(self, sides: list[ProgramRunner], request: Request) -> list[Sample]:
        position, samples = reached_by(sides), []
        # A longer job exits only once too. What one side takes beyond the other, as for a last checkpoint, is work.
        exiting = min(_LONGEST_EXIT, *(side.run.exit_seconds for side in sides)) if position == math.inf else 0.0
        for side in sides:
            run, worked = side.run, side.run.work_until(position)
            if not worked.samples:
                raise run.launch.failed(Cause.IMPLAUSIBLE, "it made none of the steps that the baseline makes")
            warming = run.warm_up() or [[] for _ in run.laps()]
            warm = [
                lap for own, first in zip(run.laps(), warming, strict=True) for lap in own[len(first) :] or own[-1:]
            ]
            latencies = [lap.latency for lap in warm if lap.ended <= worked.until] or [warm[0].latency]
            count: float = worked.samples
            if not self._look.knows_samples and position == math.inf:
                # A step may be other work on each side, so the reference's steps are the unit.
                count = run.replicas * sides[-1].run.position
            stop = Stop(position, worked.steps // run.replicas) if position < math.inf else None
            times = StepTimes(worked.seconds - exiting, count, latencies)
            of_the_job = {"work_seconds": times.seconds, "exit_seconds": exiting, "stop": stop}
            samples.append(self._sample(side, times, request, **of_the_job))
        return samples

    def _sample(self, side: ProgramRunner, times: StepTimes, request: Request, **of_the_job: Any) -> Sample:
        look, step = self._look, self._look.step
        if look.text and side.run.brief.kind == CALL:
            step = look.text.step
        elif look.text:
            times = replace(times, samples=times.samples * look.text.samples_a_row)
        counting = Counting(step, look.knows_samples, look.whole_runs, look.length, **of_the_job)
        sample = sample_of(side.run, look, side.stretch, times, self._scenario.objective.cost(times), counting)
        return replace(sample, lateness=request.lateness(times))

    def _extent_of(self, request: Request) -> Extent | None:
        look = self._look
        if look.whole_runs:
            return Extent(math.inf)
        if request.whole:
            return Extent(request.stop_at, time.monotonic() + request.allowance)
        is_throughput = self._job.objective == "throughput"
        if look.typical_steps and is_throughput and request.plan != request.reference:
            return Extent(look.typical_steps * (look.batch or 1))
        return None

    def _usual_seconds(self, request: Request) -> float:
        """What one run of the baseline takes, on the safe side."""
        look = self._look
        seconds = look.start_seconds + 10 * look.step_seconds
        if not self._extent:
            return seconds
        if look.length:
            return look.length.seconds
        return seconds + (request.allowance if request.whole else look.step_seconds * (look.typical_steps or 0))

    def _turn_seconds(self) -> float:
        length = self._look.length
        if not self._extent:
            return TURN_SECONDS
        if length and not self._setup.host.hardware.cpu_quota:
            return min(UNSLICED_SECONDS, max(TURN_SECONDS, length.stepping_seconds / _TURNS))
        return UNSLICED_SECONDS

    def _end_watching(self) -> None:
        watching, self._watching = self._watching, None
        if watching:
            self._take(watching.finish())
            self._has_watched = True

    def _take(self, look: Look) -> None:
        self._look, self._gate, self._has_looked = look, Gate(self._job, look), True

    def _brief(self, plan: LaunchPlan, request: Request) -> Brief:
        """Other settings may write a text of another length, so a claim counts the texts and not their tokens."""
        look = self._look
        kind = CALL if look.text and request.whole and self._job.objective == "throughput" else look.kind
        samples = stated_samples(self._job, plan) if look.knows_samples else 1
        sequence_first = look.survey.sequence_first if look.survey else []
        return Brief(kind, False, samples, as_deployed=request.whole, sequence_first=sequence_first)
