"""Measures a program: looks at it once, chooses how its pairs are timed, and counts what preparing costs its job."""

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
from tuner._measure.interface import Counting, Measurement, Purpose, Request, Watch
from tuner._measure.pairing.runner import Role, Work
from tuner._measure.pairing.settling import settling_steps
from tuner._measure.pairing.stopping_rule import TURN_SECONDS, UNSLICED_SECONDS, Round
from tuner._measure.process.timeouts import deadline_for
from tuner._measure.scenario import SteppedScenario
from tuner._measure.scripts.gate import Gate
from tuner._measure.scripts.look import Look, look_at, stated_samples
from tuner._measure.scripts.program_run import ProgramRun
from tuner._measure.scripts.runner import Deadline, FreeRunner, Pace, PacedRunner, ProgramRunner, WholeRunner
from tuner._measure.scripts.samples import preparation_of, sample_of
from tuner._measure.scripts.stretch import on_the_same_stretch
from tuner._measure.scripts.watching import Watching
from tuner._measure.scripts.whole_job import job_costs, length_by
from tuner._measure.steps.run import Setup
from tuner._measure.watch.held import HeldRun
from tuner._space.plan import LaunchPlan
from tuner._worker.protocol import Brief

# Preparing for less time than this matters to no job that could be timed by its steps.
_NOTICEABLE_SECONDS = 0.5
# A job that is no longer than this is confirmed on whole runs, if there is time for so many of them. They cannot take
# turns, so a noisy host needs several times the fewest pairs. For a very short job, a study may run past its aim.
_SHORT_SECONDS = 40.0
_WHOLE_RUNS = 24
_VERY_SHORT_SECONDS = 10.0
# Where no study has watched the job, it is given this long to end, and no more than this share of the time left.
_LENGTH_SECONDS = 45.0
_TIME_SHARE = 0.3
# Settings that gain this much may end a job that outlasted the watch, and start-up then takes much of their gain.
_FOLLOWED_GAIN = 2.0
_FOLLOWED_SECONDS = 25.0
_SETTLING_SHARE = 0.25
_NO_VIEW = StudyWarning(
    WarningKind.NO_PRIVATE_VIEW,
    "No private view covers the program's files here, so trials ran one at a time, which is noisier.",
)


class ScriptWork(Work[Any]):
    has_groups = True

    def __init__(self, scenario: SteppedScenario, host: Host, memory_room: float) -> None:
        self._scenario, self._job = scenario, scenario.job
        self._setup = Setup(scenario, host, memory_room)
        self._has_looked = self._has_watched = self._has_followed = self._has_measured = False
        self._look: Look
        self._watching: Watching | None = None
        self._confirms_whole: bool | None = None
        # The settings that were followed to the job's end, and what the job gained by that run.
        self._followed: tuple[LaunchPlan, float] | None = None
        # A backend that was cut off would go on from its cache next time, and seem quicker than it is.
        self._too_slow: set[str] = set()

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
        self._limit = time.monotonic() + (math.inf if request.time_limit is None else request.time_limit)
        self._backend = request.plan.backend.name
        self._end_watching()
        needs_length = request.whole or request.plan.backend.compiles
        if not self._has_looked or (needs_length and not (self._has_watched or self._look.length)):
            seconds = min(_LENGTH_SECONDS, _TIME_SHARE * (self._limit - time.monotonic())) if needs_length else 0.0
            deadline = deadline_for(self._scenario, request, None)
            self._take(look_at(self._setup, request.baseline or request.reference, deadline, seconds))
            self._has_watched = needs_length
        if request.likely_gain >= _FOLLOWED_GAIN and not (self._look.length or self._has_followed):
            self._follow(request)
        self._whole_runs = self._look.whole_runs or self._why_confirmed_whole(request, self._limit)

    def close(self) -> None:
        if self._watching:
            self._watching.close()

    def takes_turns(self, request: Request) -> bool:
        return self._scenario.runs_copies_at_once and not (self._look.is_concurrent or self._whole_runs)

    def may_join_a_group(self, request: Request) -> bool:
        """With other arguments a run may warm up for longer or end sooner, and a group moves in step."""
        is_alike = request.plan.placeholders == request.reference.placeholders
        return is_alike and not self._look.whole_runs

    def mends(self, failed: Failed) -> bool:
        if failed.failure.cause is Cause.PREPARATION:
            self._too_slow.add(self._backend)
        # What the first run left may be output that the program refuses to find again, and no download.
        return not self._has_measured and self._scenario.protection.prune_kept(-math.inf)

    def open(self, role: Role[Any]) -> ProgramRunner:
        look, length, requests, first = self._look, self._look.length, role.requests, role.requests[0]
        first_step = self._first_step_of(role)
        seconds = length.seconds if length and self._whole_runs else look.start_seconds + 10 * look.step_seconds
        deadline = max(deadline_for(self._scenario, request, seconds, len(requests)) for request in requests)
        brief = self._brief(role.plan, look)
        brief = replace(brief, paced=role.takes_turns, as_deployed=first.purpose is Purpose.CHECK)
        run = ProgramRun(self._setup, role.plan, brief, deadline)
        if role.is_reference and first.settles:
            run.extra_warm_steps = _settling_steps(look)
        if role.takes_turns:
            return PacedRunner(run, first_step)
        request = replace(first, cutoff=None) if role.is_reference else first
        return (WholeRunner if self._whole_runs else FreeRunner)(run, first_step, request, role.after)

    def pace(self, runners: Sequence[Any], request: Request) -> Pace | None:
        if not isinstance(runners[0], PacedRunner):
            return None
        positions, before = [runner.position for runner in runners], runners[0].pace
        start = before.start if before else max(positions)
        previous, seconds = max(start, min(positions)), TURN_SECONDS if request.sliced else UNSLICED_SECONDS
        stride = max(seconds * min(runner.rate for runner in runners), *(runner.batch for runner in runners))
        return Pace(start, previous, previous + stride)

    def round(self, trial: Any, reference: Any, pace: Pace | None) -> Round:
        if pace is None or trial.run.has_ended or reference.run.has_ended:
            return Round(is_last=True)
        timelines, reached = [trial.run.timeline(), reference.run.timeline()], min(trial.position, reference.position)
        times = [timeline.between(pace.previous, reached) for timeline in timelines]
        costs = list(map(self._scenario.objective.cost, times))
        steps = min(len(timeline.between(pace.start, reached).latencies) for timeline in timelines)
        return Round(math.log(costs[0] / costs[1]), sum(each.seconds for each in times), steps)

    def _first_step_of(self, role: Role[Any]) -> Deadline:
        """Compiling is of no use to a job whose steps, all together, take less time."""
        length, backend = self._look.length, role.plan.backend
        if not (length and backend.compiles and role.requests[0].cutoff and self._job.objective == "throughput"):
            return Deadline()
        detail = f"compiling takes longer than all the job's steps, which take {length.stepping_seconds:.0f} s"
        if backend.name in self._too_slow and len(role.requests) == 1:
            raise Failed(Cause.PREPARATION, detail)
        return Deadline(2 * self._look.start_seconds + length.stepping_seconds, detail)

    def _follow(self, request: Request) -> None:
        """Lets the faster settings run on, to learn how long the job is and what it gains."""
        self._has_followed = True
        seconds = min(_FOLLOWED_SECONDS, _TIME_SHARE * (self._limit - time.monotonic()))
        if self._look.seconds_ahead > request.likely_gain * seconds:
            return
        # The baseline was never seen that far, and might fail there too.
        with contextlib.suppress(Failed):
            deadline = deadline_for(self._scenario, request, None)
            faster = look_at(self._setup, request.plan, deadline, seconds, as_deployed=True)
            if faster.length and (length := length_by(faster, self._look)):
                self._look = replace(self._look, length=length)
                self._followed = request.plan, length.seconds / faster.length.seconds

    def _end_watching(self) -> None:
        watching, self._watching = self._watching, None
        if watching:
            self._take(watching.finish())
            self._has_watched = True

    def _take(self, look: Look) -> None:
        self._look, self._gate, self._has_looked = look, Gate(self._job, look), True

    def _brief(self, plan: LaunchPlan, look: Look) -> Brief:
        samples = stated_samples(self._job, plan) if look.knows_samples else 1
        return Brief(look.kind, False, samples, sequence_first=look.survey.sequence_first if look.survey else [])

    def _why_confirmed_whole(self, request: Request, limit: float) -> str | None:
        """Decided once, so that all pairs of a confirmation measure the same thing."""
        length = self._look.length
        if request.purpose is Purpose.CHECK:
            return "they check what was worked out"
        if request.whole and self._confirms_whole is None:
            seconds = length.seconds if length and self._job.objective == "throughput" else math.inf
            at_hand = min(limit - time.monotonic(), math.inf if seconds < _VERY_SHORT_SECONDS else request.spare_time)
            self._confirms_whole = seconds <= _SHORT_SECONDS and _WHOLE_RUNS * seconds < at_hand
        return "the job is short enough" if request.whole and self._confirms_whole else None

    def measurement(self, own_runner: ProgramRunner, other: ProgramRunner, request: Request, /) -> Measurement:
        look, whole_runs, job_range, self._has_measured = self._look, self._whole_runs, None, True
        trial, reference = runs = [own_runner.run, other.run]
        stretches = [own_runner.stretch, other.stretch]
        if trial.trains and trial.replicas > 1:
            detail = "it trains, and independent copies of a training script are no speed-up.\n"
            raise Failed(Cause.INPUT, f"{detail}Pass --data-parallel if it is, or keep to one instance")
        has_steps = not whole_runs or all(stretch.end > stretch.start for stretch in stretches)
        steady = on_the_same_stretch(runs, stretches) if has_steps else []
        preparations = list(map(preparation_of, runs))
        rates = [each.seconds / each.samples for each in steady]
        pays_after = _pays_after(reference, rates, preparations[0] - preparations[1])
        if whole_runs:
            times = [self._whole(run, look, steady[index] if steady else None) for index, run in enumerate(runs)]
            # Ranking counts a first start. The confirmation finds the caches filled, as production will.
            extra = [0.0 if request.whole else _uncached_seconds(run) for run in runs]
            costs = [(each.seconds + more) / each.samples for each, more in zip(times, extra, strict=True)]
        else:
            times, costs = steady, list(map(self._scenario.objective.cost, steady))
            if look.length and self._job.objective == "throughput":
                extras = [(preparation_of(run) - _uncached_seconds(run) * request.whole) / run.replicas for run in runs]
                # Production audits one of the first calls of a model that was prepared, which a trial does not.
                extras[0] += costs[1] * _samples_a_step(reference) * (preparations[0] > preparations[1])
                samples = look.length.steps * _samples_a_step(reference)
                costs, job_range = job_costs(look.length, samples, costs, extras, with_start_up=request.whole)
        counting = Counting(look.step, look.knows_samples, whole_runs, self._look.length, look.longer_than)
        own = replace(
            counting,
            preparation=preparations[0],
            pays_after=pays_after,
            job_range=job_range if request.whole else None,
            step_speedup=rates[1] / rates[0] if rates else None,
            followed_speedup=self._followed[1] if self._followed and self._followed[0] == request.plan else None,
        )
        sample = sample_of(trial, look, stretches[0], times[0], costs[0], own)
        beside = sample_of(reference, look, stretches[1], times[1], costs[1], counting)
        error, warnings = self._gate.judge(trial, reference)
        dtype = look.survey.dtype if look.survey else "fp32"
        applied = sample.applied | ({} if error is None else {f"error against {dtype}": f"{error:.2%}"})
        warnings = (*sample.warnings, *warnings, *[_NO_VIEW] * self._scenario.protection.uses_real_files)
        sample = replace(sample, error=error, applied=applied, warnings=warnings, lateness=request.lateness(times[0]))
        sample = replace(sample, same_text=self._gate.same_text(trial, reference))
        if sample.same_text is False:
            sample = replace(sample, applied=applied | {"text differs": self._gate.first_other_token(trial, reference)})
        return Measurement(sample, beside, log=trial.launch.log(), phases={"measurement": own_runner.stretch.seconds})

    def _whole(self, run: ProgramRun, look: Look, steady: StepTimes | None) -> StepTimes:
        """Where samples cannot be counted, a step may be other work on each side, so the run is the unit."""
        samples = sum(lap.samples for laps in run.laps() for lap in laps)
        if not samples:
            raise run.launch.failed(Cause.IMPLAUSIBLE, "it made none of the steps that the baseline makes")
        if not look.knows_samples:
            samples = run.replicas * (self._look.length.steps if self._look.length else 1)
        latencies = steady.latencies if steady else [lap.latency for laps in run.laps() for lap in laps[-1:]]
        return StepTimes(run.seconds, samples, latencies)


def _pays_after(reference: ProgramRun, rates: list[float], seconds: float) -> int | None:
    """After how many of the reference's steps so many seconds of preparing have paid for themselves."""
    if seconds < _NOTICEABLE_SECONDS or not rates or rates[0] >= rates[1]:
        return None
    return math.ceil(seconds / (rates[1] - rates[0]) / _samples_a_step(reference))


def _settling_steps(look: Look) -> int:
    """A job of few steps must keep most of them for the timing."""
    steps = settling_steps(look.step_seconds)
    return min(steps, int(_SETTLING_SHARE * look.length.steps)) if look.length else steps


def _samples_a_step(run: ProgramRun) -> float:
    laps = [lap for own in run.laps() for lap in own]
    return sum(lap.samples for lap in laps) / sum(lap.steps for lap in laps)


def _uncached_seconds(run: ProgramRun) -> float:
    fast = run.report.evidence.fast_path if run.report else None
    return fast.first_prepare_seconds - fast.prepare_seconds if fast else 0.0
