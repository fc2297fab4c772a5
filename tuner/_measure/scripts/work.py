"""Measures a program: looks at it once, chooses how its pairs are timed, and counts what preparing costs its job."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tuner._core.failures import Cause, Failed
from tuner._core.objectives import StepTimes
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._host.host import Host
from tuner._measure.interface import Counting, Measurement, Request
from tuner._measure.pairing.runner import Role, Work
from tuner._measure.pairing.stopping_rule import LEADING, TURN_SECONDS, UNSLICED_SECONDS, Round
from tuner._measure.process.timeouts import deadline_for
from tuner._measure.scenario import SteppedScenario
from tuner._measure.scripts.gate import Gate
from tuner._measure.scripts.job_length import SHORT_SECONDS, JobLength
from tuner._measure.scripts.look import Look, look_at, stated_samples
from tuner._measure.scripts.program_run import ProgramRun
from tuner._measure.scripts.runner import Deadline, FreeRunner, Pace, PacedRunner, ProgramRunner, WholeRunner
from tuner._measure.scripts.samples import preparation_of, sample_of
from tuner._measure.scripts.stretch import on_the_same_stretch
from tuner._measure.steps.run import Setup
from tuner._space.plan import LaunchPlan
from tuner._worker.options import LOADER_WORKERS
from tuner._worker.protocol import Brief

# Preparing for less time than this matters to no job that could be timed by its steps.
_NOTICEABLE_SECONDS = 0.5
# A confirmation on whole runs needs time for about this many of them.
_WHOLE_RUNS = 8
# A job that lasts this many of its start-ups loses under a tenth of its gain to them.
_START_UPS = 12
_BATCHES_READ_AHEAD = 2
_NO_VIEW = StudyWarning(
    WarningKind.NO_PRIVATE_VIEW,
    "This system allows no private view of the files, so trials ran one at a time, which is noisier.",
)


class ScriptWork(Work[Any]):
    has_groups = True

    def __init__(self, scenario: SteppedScenario, host: Host, memory_room: float) -> None:
        self._scenario, self._job = scenario, scenario.job
        self._setup = Setup(scenario, host, memory_room)
        self._has_looked = self._is_first = False
        self._confirms_whole: bool | None = None
        # A backend that was cut off would go on from its cache next time, and seem quicker than it is.
        self._too_slow: set[str] = set()

    def begin(self, request: Request) -> None:
        self._limit = time.monotonic() + (math.inf if request.time_limit is None else request.time_limit)
        self._is_first, self._backend = not self._has_looked, request.plan.backend.name
        if self._is_first:
            self._first_look(request)
        if request.whole or request.plan.backend.compiles:
            self._length.watch(max(SHORT_SECONDS, _START_UPS * self._look.start_seconds), self._limit)
        self._whole_runs = self._look.whole_runs or self._why_confirmed_whole(request, self._limit)

    def takes_turns(self, request: Request) -> bool:
        return self._scenario.runs_copies_at_once and not (self._look.is_concurrent or self._whole_runs)

    def may_join_a_group(self, request: Request) -> bool:
        """With other arguments a run may warm up for longer or end sooner, and a group moves in step."""
        is_alike = request.plan.placeholders == request.reference.placeholders and not _changes_workers(request)
        return is_alike and not self._look.whole_runs

    def mends(self, failed: Failed) -> bool:
        if failed.failure.cause is Cause.PREPARATION:
            self._too_slow.add(self._backend)
        # What the first run left may be output that the program refuses to find again, and no download.
        return self._is_first and self._scenario.protection.prune_kept(-math.inf)

    def open(self, role: Role[Any]) -> ProgramRunner:
        look, length, requests, first = self._look, self._length.known, role.requests, role.requests[0]
        first_step = self._first_step_of(role)
        seconds = length.seconds if length and self._whole_runs else look.start_seconds + 10 * look.step_seconds
        deadline = max(deadline_for(self._scenario, request, seconds, len(requests)) for request in requests)
        run = ProgramRun(
            self._setup, role.plan, replace(self._brief(role.plan, look), paced=role.takes_turns), deadline
        )
        workers = [int(plan.env.get(LOADER_WORKERS, 0)) for plan in (first.plan, first.reference)]
        run.extra_warm_steps = _BATCHES_READ_AHEAD * max(workers) * _changes_workers(first)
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
        length, backend = self._length.known, role.plan.backend
        if not (length and backend.compiles and role.requests[0].cutoff and self._job.objective == "throughput"):
            return Deadline()
        detail = f"compiling takes longer than all the job's steps, which take {length.stepping_seconds:.0f} s"
        if backend.name in self._too_slow and len(role.requests) == 1:
            raise Failed(Cause.PREPARATION, detail)
        return Deadline(2 * self._look.start_seconds + length.stepping_seconds, detail)

    def _first_look(self, request: Request) -> None:
        baseline = request.baseline or request.reference
        look = self._look = look_at(self._setup, baseline, deadline_for(self._scenario, request, None))
        self._has_looked = True
        self._gate, self._length = Gate(self._job, look), JobLength(self._setup, look, self._brief(look.plan, look))

    def _brief(self, plan: LaunchPlan, look: Look) -> Brief:
        return Brief(look.kind, False, stated_samples(self._job, plan) if look.knows_samples else 1)

    def _why_confirmed_whole(self, request: Request, limit: float) -> str | None:
        """Decided once, so that all pairs of a confirmation measure the same thing."""
        length = self._length.known
        if request.whole and self._confirms_whole is None:
            seconds = length.seconds if length and self._job.objective == "throughput" else math.inf
            self._confirms_whole = seconds <= SHORT_SECONDS and _WHOLE_RUNS * seconds < limit - time.monotonic()
        return "the job is short enough" if request.whole and self._confirms_whole else None

    def measurement(self, own_runner: ProgramRunner, other: ProgramRunner, request: Request, /) -> Measurement:
        look, whole_runs, limit = self._look, self._whole_runs, self._limit
        trial, reference = runs = [own_runner.run, other.run]
        stretches = [own_runner.stretch, other.stretch]
        if trial.trains and trial.replicas > 1:
            detail = "it trains, and independent copies of a training script are no speed-up.\n"
            raise Failed(Cause.INPUT, f"{detail}Pass --data-parallel if it is, or keep to one instance")
        has_steps = not whole_runs or all(stretch.end > stretch.start for stretch in stretches)
        steady = on_the_same_stretch(runs, stretches) if has_steps else []
        preparations = list(map(preparation_of, runs))
        rates = [each.seconds / each.samples for each in steady]
        # Watching the job takes minutes, so the search asks whether preparing pays only of a trial that leads without.
        leads = not (request.cutoff and rates and rates[0] / rates[1] * LEADING > request.cutoff)
        unpaid = preparations[0] - preparations[1] if leads else 0.0
        pays_after = self._pays_after(reference, rates, unpaid, look, limit)
        if whole_runs:
            times = [self._whole(run, look, steady[index] if steady else None) for index, run in enumerate(runs)]
            # Ranking counts a first start. The confirmation finds the caches filled, as production will.
            extra = [0.0 if request.whole else _uncached_seconds(run) for run in runs]
            costs = [(each.seconds + more) / each.samples for each, more in zip(times, extra, strict=True)]
        else:
            times, costs = steady, self._costs(runs, steady, preparations, for_whole_job=request.whole)
        counting = Counting(look.step, look.knows_samples, whole_runs, self._length.known, self._length.at_least)
        own = replace(
            counting,
            preparation=preparations[0],
            pays_after=pays_after,
            step_speedup=rates[1] / rates[0] if rates else None,
        )
        sample = sample_of(trial, look, stretches[0], times[0], costs[0], own)
        beside = sample_of(reference, look, stretches[1], times[1], costs[1], counting)
        error, warnings = self._gate.judge(trial, reference)
        applied = sample.applied | ({} if error is None else {"error against fp32": f"{error:.2%}"})
        warnings = (*sample.warnings, *warnings, *[_NO_VIEW] * self._scenario.protection.uses_real_files)
        sample = replace(sample, error=error, applied=applied, warnings=warnings, lateness=request.lateness(times[0]))
        sample = replace(sample, same_text=self._gate.same_text(trial, reference))
        return Measurement(sample, beside, log=trial.launch.log(), phases={"measurement": own_runner.stretch.seconds})

    def _pays_after(
        self, reference: ProgramRun, rates: list[float], seconds: float, look: Look, limit: float
    ) -> int | None:
        """In the reference's steps. The job is watched until it is known to last that long, or not to."""
        if seconds < _NOTICEABLE_SECONDS or not rates or rates[0] >= rates[1]:
            return None
        samples = seconds / (rates[1] - rates[0])
        self._length.watch(2 * (look.start_seconds + samples * rates[1]), limit)
        return math.ceil(samples / _samples_a_step(reference))

    def _whole(self, run: ProgramRun, look: Look, steady: StepTimes | None) -> StepTimes:
        """Where samples cannot be counted, a step may be other work on each side, so the run is the unit."""
        samples = sum(lap.samples for laps in run.laps() for lap in laps)
        if not samples:
            raise run.launch.failed(Cause.IMPLAUSIBLE, "it made none of the steps that the baseline makes")
        if not look.knows_samples:
            samples = run.replicas * (self._length.known.steps if self._length.known else 1)
        latencies = steady.latencies if steady else [lap.latency for laps in run.laps() for lap in laps[-1:]]
        return StepTimes(run.seconds, samples, latencies)

    def _costs(
        self, runs: list[ProgramRun], steady: list[StepTimes], preparations: list[float], *, for_whole_job: bool
    ) -> list[float]:
        """A job of known length shares its preparation among its samples, and for a claim its start-up too."""
        costs, length = list(map(self._scenario.objective.cost, steady)), self._length.known
        if length is None or self._job.objective != "throughput":
            return costs
        samples = length.steps * _samples_a_step(runs[1])
        # The machine's speed has changed since the job's length was taken, so only the steps' ratio is used.
        fixed = length.seconds - length.stepping_seconds if for_whole_job else 0.0
        return [
            length.stepping_seconds * cost / costs[1] / samples
            + (fixed + seconds - _uncached_seconds(run) * for_whole_job) / samples / run.replicas
            for cost, seconds, run in zip(costs, preparations, runs, strict=True)
        ]


def _changes_workers(request: Request) -> bool:
    return request.plan.env.get(LOADER_WORKERS) != request.reference.env.get(LOADER_WORKERS)


def _samples_a_step(run: ProgramRun) -> float:
    laps = [lap for own in run.laps() for lap in own]
    return sum(lap.samples for lap in laps) / sum(lap.steps for lap in laps)


def _uncached_seconds(run: ProgramRun) -> float:
    fast = run.report.evidence.fast_path if run.report else None
    return fast.first_prepare_seconds - fast.prepare_seconds if fast else 0.0
