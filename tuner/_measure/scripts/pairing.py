"""Measures a program: looks at it once, chooses how its pairs are timed, and counts what preparing costs its job."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from tuner._core.failures import Cause, Failed
from tuner._core.objectives import StepTimes
from tuner._core.warnings import StudyWarning, WarningKind
from tuner._host.host import Host
from tuner._measure.interface import Counting, Measurement, Request
from tuner._measure.pairing.stopping_rule import LEADING
from tuner._measure.process.timeouts import deadline_for
from tuner._measure.scenario import SteppedScenario
from tuner._measure.scripts import pairs
from tuner._measure.scripts.gate import Gate
from tuner._measure.scripts.job_length import SHORT_SECONDS, JobLength
from tuner._measure.scripts.look import Look, look_at, stated_samples
from tuner._measure.scripts.run import Run, Setup
from tuner._measure.scripts.samples import preparation_of, sample_of
from tuner._measure.scripts.timing import NotPaced, on_the_same_stretch
from tuner._space.plan import LaunchPlan
from tuner._worker.hook.protocol import Brief
from tuner._worker.options import LOADER_WORKERS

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
_ALONE = {
    Cause.MEMORY: "Two copies did not fit in memory, so they ran one after the other, which is noisier.",
    Cause.CRASH: "Two copies could not run at once, so they ran one after the other, which is noisier.",
}


class ScriptPairing:
    def __init__(self, scenario: SteppedScenario, host: Host, memory_room: float) -> None:
        self._scenario, self._job = scenario, scenario.job
        self._setup = Setup(scenario, host, memory_room)
        self._look: Look | None = None
        self._interleaves = scenario.interleaves
        self._warnings: tuple[StudyWarning, ...] = ()
        self._confirms_whole: bool | None = None
        # A backend that was cut off would go on from its cache next time, and seem quicker than it is.
        self._too_slow: set[str] = set()

    def measure(self, request: Request) -> Measurement:
        limit = _limit_of(request)
        is_first = self._look is None
        look = self._look or self._first_look(request)
        if request.whole or request.plan.backend.compiles:
            self._length.watch(max(SHORT_SECONDS, _START_UPS * look.start_seconds), limit)
        whole_runs = look.whole_runs or self._why_confirmed_whole(request, limit)
        began = time.monotonic()
        try:
            pair = self._pair(request, limit, is_whole=bool(whole_runs))
        except Failed:
            # What the first run left may be output that the program refuses to find again, and no download.
            if not is_first or not self._scenario.protection.prune_kept(-math.inf):
                raise
            pair = self._pair(request, limit, is_whole=bool(whole_runs))
        start_up = max(laps[0].ended for laps in pair.runs[0].laps()) - began if pair.runs[0].laps() else 0.0
        phases = {"warm-up": start_up, "measurement": time.monotonic() - began - start_up}
        return replace(self._measurement(pair, request, whole_runs, limit), phases=phases)

    @property
    def can_group(self) -> bool:
        return self._interleaves and self._look is not None and not self._look.whole_runs

    def measure_group(self, requests: Sequence[Request]) -> list[Measurement | Failed | None]:
        members = {index: request for index, request in enumerate(requests) if _does_the_same_work(request)}
        outcomes: list[Measurement | Failed | None] = [None] * len(requests)
        if len(group := list(members.values())) < 2:
            return outcomes
        limit, began = _limit_of(group[0]), time.monotonic()
        try:
            found = pairs.in_a_group(self._starter(group, limit, is_whole=False), group, self._scenario.objective)
        except NotPaced:
            return outcomes
        phases = {"measurement": (time.monotonic() - began) / len(group)}
        for (index, request), pair in zip(members.items(), found, strict=True):
            try:
                if isinstance(pair, Failed):
                    raise pair
                outcomes[index] = replace(self._measurement(pair, request, None, limit), phases=phases)
            except Failed as failed:
                outcomes[index] = failed
        return outcomes

    def close(self) -> None:
        """Nothing runs between measurements."""

    def _first_look(self, request: Request) -> Look:
        try:
            baseline = request.baseline or request.reference
            look = self._look = look_at(self._setup, baseline, deadline_for(self._scenario, request, None))
        except Failed as failed:
            failed.failure = replace(failed.failure, in_reference=True)
            raise
        self._gate, self._length = Gate(self._job, look), JobLength(self._setup, look, self._brief(look.plan, look))
        is_watched = self._scenario.protection.uses_real_files
        self._interleaves &= not (look.is_concurrent or is_watched)
        self._warnings += (_NO_VIEW,) * is_watched
        return look

    def _brief(self, plan: LaunchPlan, look: Look) -> Brief:
        return Brief(look.kind, False, stated_samples(self._job, plan) if look.knows_samples else 1)

    def _why_confirmed_whole(self, request: Request, limit: float) -> str | None:
        """Decided once, so that all pairs of a confirmation measure the same thing."""
        length = self._length.known
        if request.whole and self._confirms_whole is None:
            seconds = length.seconds if length and self._job.objective == "throughput" else math.inf
            self._confirms_whole = seconds <= SHORT_SECONDS and _WHOLE_RUNS * seconds < limit - time.monotonic()
        return "the job is short enough" if request.whole and self._confirms_whole else None

    def _starter(self, requests: Sequence[Request], limit: float, *, is_whole: bool) -> pairs.Start:
        look, length, first = self._look, self._length.known, requests[0]
        assert look is not None
        seconds = length.seconds if length and is_whole else look.start_seconds + 10 * look.step_seconds
        workers = [int(plan.env.get(LOADER_WORKERS, 0)) for plan in (first.plan, first.reference)]

        def start(plan: LaunchPlan, paced: bool) -> Run:
            unlimited = (replace(request, time_limit=None) for request in requests)
            deadline = max(deadline_for(self._scenario, request, seconds, len(requests)) for request in unlimited)
            run = Run(self._setup, plan, replace(self._brief(plan, look), paced=paced), min(limit, deadline))
            run.extra_warm_steps = _BATCHES_READ_AHEAD * max(workers) * _changes_workers(first)
            return run

        return start

    def _pair(self, request: Request, limit: float, *, is_whole: bool) -> pairs.Pair:
        look, length, backend = self._look, self._length.known, request.plan.backend
        assert look is not None
        start = self._starter([request], limit, is_whole=is_whole)
        is_bounded = length and backend.compiles and request.cutoff and self._job.objective == "throughput"
        patience = 2 * look.start_seconds + length.stepping_seconds if length and is_bounded else math.inf
        try:
            if backend.name in self._too_slow and is_bounded:
                raise pairs.TooSlowToPrepare
            if self._interleaves and not is_whole and (pair := self._side_by_side(start, request, patience)):
                return pair
            return pairs.one_by_one(start, request, patience, is_whole=is_whole)
        except pairs.TooSlowToPrepare:
            assert length is not None
            self._too_slow.add(backend.name)
            detail = f"compiling takes longer than all the job's steps, which take {length.stepping_seconds:.0f} s"
            raise Failed(Cause.PREPARATION, detail) from None

    def _side_by_side(self, start: pairs.Start, request: Request, patience: float) -> pairs.Pair | None:
        """None if the two must run one after the other."""
        try:
            return pairs.side_by_side(start, request, self._scenario.objective, patience)
        except NotPaced:
            self._interleaves = False
        except Failed as failed:
            cause, is_baseline = failed.failure.cause, request.plan == request.reference
            if cause is not Cause.MEMORY and not (cause is Cause.CRASH and is_baseline):
                raise
            # A trial may yet fit on its own. If even two baselines cannot run, no later pair will.
            if is_baseline:
                self._interleaves = False
                self._warnings += (StudyWarning(WarningKind.NOT_INTERLEAVED, _ALONE[cause]),)
        return None

    def _measurement(self, pair: pairs.Pair, request: Request, whole_runs: str | None, limit: float) -> Measurement:
        look, (trial, reference) = self._look, pair.runs
        assert look is not None
        if trial.trains and trial.replicas > 1:
            detail = "it trains, and independent copies of a training script are no speed-up.\n"
            raise Failed(Cause.INPUT, f"{detail}Pass --data-parallel if it is, or keep to one instance")
        has_steps = not whole_runs or all(stretch.end > stretch.start for stretch in pair.stretches)
        steady = on_the_same_stretch(pair.runs, pair.stretches) if has_steps else []
        preparations = list(map(preparation_of, pair.runs))
        rates = [each.seconds / each.samples for each in steady]
        # Watching the job takes minutes, so the search asks whether preparing pays only of a trial that leads without.
        leads = not (request.cutoff and rates and rates[0] / rates[1] * LEADING > request.cutoff)
        unpaid = preparations[0] - preparations[1] if leads else 0.0
        pays_after = self._pays_after(reference, rates, unpaid, look, limit)
        if whole_runs:
            times = [self._whole(run, look, steady[index] if steady else None) for index, run in enumerate(pair.runs)]
            # Ranking counts a first start. The confirmation finds the caches filled, as production will.
            extra = [0.0 if request.whole else _uncached_seconds(run) for run in pair.runs]
            costs = [(each.seconds + more) / each.samples for each, more in zip(times, extra, strict=True)]
        else:
            times, costs = steady, self._costs(pair, steady, preparations, for_whole_job=request.whole)
        counting = Counting(look.step, look.knows_samples, whole_runs, self._length.known, self._length.at_least)
        own = replace(
            counting,
            preparation=preparations[0],
            pays_after=pays_after,
            step_speedup=rates[1] / rates[0] if rates else None,
        )
        sample = sample_of(trial, look, pair.stretches[0], times[0], costs[0], own)
        beside = sample_of(reference, look, pair.stretches[1], times[1], costs[1], counting)
        error, warnings = self._gate.judge(trial, reference)
        applied = sample.applied | ({} if error is None else {"error against fp32": f"{error:.2%}"})
        warnings = (*sample.warnings, *warnings, *self._warnings)
        sample = replace(sample, error=error, applied=applied, warnings=warnings, lateness=request.lateness(times[0]))
        sample = replace(sample, same_text=self._gate.same_text(trial, reference))
        return Measurement(sample, beside, pruned=pair.is_pruned, log=trial.launch.log())

    def _pays_after(self, reference: Run, rates: list[float], seconds: float, look: Look, limit: float) -> int | None:
        """In the reference's steps. The job is watched until it is known to last that long, or not to."""
        if seconds < _NOTICEABLE_SECONDS or not rates or rates[0] >= rates[1]:
            return None
        samples = seconds / (rates[1] - rates[0])
        self._length.watch(2 * (look.start_seconds + samples * rates[1]), limit)
        return math.ceil(samples / _samples_a_step(reference))

    def _whole(self, run: Run, look: Look, steady: StepTimes | None) -> StepTimes:
        """Where samples cannot be counted, a step may be other work on each side, so the run is the unit."""
        samples = sum(lap.samples for laps in run.laps() for lap in laps)
        if not samples:
            raise run.launch.failed(Cause.IMPLAUSIBLE, "it made none of the steps that the baseline makes")
        if not look.knows_samples:
            samples = run.replicas * (self._length.known.steps if self._length.known else 1)
        latencies = steady.latencies if steady else [lap.latency for laps in run.laps() for lap in laps[-1:]]
        return StepTimes(run.seconds, samples, latencies)

    def _costs(
        self, pair: pairs.Pair, steady: list[StepTimes], preparations: list[float], *, for_whole_job: bool
    ) -> list[float]:
        """A job of known length shares its preparation among its samples, and for a claim its start-up too."""
        costs, length = list(map(self._scenario.objective.cost, steady)), self._length.known
        if length is None or self._job.objective != "throughput":
            return costs
        samples = length.steps * _samples_a_step(pair.runs[1])
        # The machine's speed has changed since the job's length was taken, so only the steps' ratio is used.
        fixed = length.seconds - length.stepping_seconds if for_whole_job else 0.0
        return [
            length.stepping_seconds * cost / costs[1] / samples
            + (fixed + seconds - _uncached_seconds(run) * for_whole_job) / samples / run.replicas
            for cost, seconds, run in zip(costs, preparations, pair.runs, strict=True)
        ]


def _limit_of(request: Request) -> float:
    return time.monotonic() + (math.inf if request.time_limit is None else request.time_limit)


def _changes_workers(request: Request) -> bool:
    return request.plan.env.get(LOADER_WORKERS) != request.reference.env.get(LOADER_WORKERS)


def _does_the_same_work(request: Request) -> bool:
    """With other arguments a run may warm up for longer or end sooner, and a group goes through the job together."""
    return request.plan.placeholders == request.reference.placeholders and not _changes_workers(request)


def _samples_a_step(run: Run) -> float:
    laps = [lap for own in run.laps() for lap in own]
    return sum(lap.samples for lap in laps) / sum(lap.steps for lap in laps)


def _uncached_seconds(run: Run) -> float:
    fast = run.report.evidence.fast_path if run.report else None
    return fast.first_prepare_seconds - fast.prepare_seconds if fast else 0.0
