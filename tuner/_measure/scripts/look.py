"""Watches the baseline run freely, to learn what its steps are and how long the whole job takes."""

import contextlib
import math
import time
from dataclasses import dataclass, replace

from tuner._core.errors import InputError
from tuner._core.failures import Cause
from tuner._measure.interface import Length
from tuner._measure.job import Job
from tuner._measure.scripts.program_run import ProgramRun
from tuner._measure.steps.run import Setup
from tuner._space.placeholders import fill, placeholders_in
from tuner._space.plan import LaunchPlan
from tuner._worker.facts import Answers, ModelSurvey
from tuner._worker.protocol import BACKWARD, CALL, FORWARD, KINDS, OPTIMIZER, Brief, Prove

# Three to warm up, and enough after them to take turns over.
FEWEST_STEPS = 8
# Steps that all fall within less time than this are over before they could be compared.
_LEAST_SECONDS = 0.5
# A program may evaluate before it trains. One that has an optimizer is given this long to use it.
_TRAINING_WAIT = 30.0
# After this long, a program that is still in its first calls of `generate` or `encode` is counted by their parts.
_UNIT_WAIT = 60.0
# So that the first answers have all been recorded, and a second worker has been seen.
_LOOK_SECONDS = 1.0
_REPORT_SECONDS = 30.0
WHOLE_RUN = "run"


@dataclass(frozen=True)
class Look:
    plan: LaunchPlan
    kind: str
    step: str
    # None if its samples cannot be told.
    batch: int | None
    # Why whole runs are timed instead of steps, if they are.
    whole_runs: str | None
    trains: bool
    is_concurrent: bool
    start_seconds: float
    step_seconds: float
    length: Length | None
    survey: ModelSurvey | None
    answers: Answers | None

    @property
    def knows_samples(self) -> bool:
        return self.batch is not None


def stated_samples(job: Job, plan: LaunchPlan) -> int | None:
    text = job.samples_per_step and fill([job.samples_per_step], plan.placeholders)[0]
    if text and not (text.isdecimal() and int(text)):
        raise InputError(f"--samples-per-step is {text}, but must be a positive whole number.")
    return int(text) if text else None


def look_at(setup: Setup, plan: LaunchPlan, deadline: float) -> Look:
    job = setup.job
    with contextlib.closing(
        ProgramRun(setup, plan, Brief(None, False, stated_samples(job, plan)), deadline, keeps=True)
    ) as run:
        run.wait(lambda: _has_seen_enough(run, job))
        if not run.report:
            run.order(Prove(trace_step=False, survey_model=True))
            run.wait(lambda: run.report is not None, time.monotonic() + _REPORT_SECONDS)
        if all(process.progress.is_exiting for process in run.processes.values()):
            run.wait(lambda: False, time.monotonic() + _REPORT_SECONDS)
        kind = _kind(run, job)
        tallies, length = run.tallies(kind), _length(run, kind)
        if not tallies:
            raise run.launch.failed(Cause.INPUT, f"it ended without a step of the kind {kind!r}; change --count-by")
        if run.trains and job.target == "infer":
            raise run.launch.failed(Cause.INPUT, "it trains, since its weights change. Leave out --target infer")
    setup.scenario.protection.prune_kept(min(process.progress.first_call_at for process in run.processes.values()))
    knows_samples = all(tally.samples is not None for tally in tallies)
    first, last, steps = min(t.first_at for t in tallies), max(t.last_at for t in tallies), run.steps(kind)
    whole_runs = _why_whole_runs(job, knows_samples, steps if length else None, last - first)
    if whole_runs and job.objective != "throughput":
        raise run.launch.failed(Cause.INPUT, f"a latency needs steps to time, but {whole_runs}")
    return Look(
        plan,
        kind,
        tallies[0].what,
        tallies[0].batch if knows_samples else None,
        whole_runs,
        run.trains,
        run.is_concurrent,
        first - run.launch.started_at,
        (last - first) / max(1, steps - 1),
        length,
        run.report.evidence.survey if run.report else None,
        run.report.answers if run.report else None,
    )


def length_within(setup: Setup, look: Look, brief: Brief, seconds: float) -> Length | None:
    """None if the job takes longer."""
    with contextlib.closing(ProgramRun(setup, look.plan, replace(brief, paced=False), math.inf)) as run:
        run.wait(lambda: False, time.monotonic() + seconds)
        return _length(run, look.kind)


def _length(run: ProgramRun, kind: str) -> Length | None:
    tallies = run.tallies(kind)
    if not run.has_ended or not tallies:
        return None
    stepping = max(tally.last_at for tally in tallies) - min(tally.first_at for tally in tallies)
    return Length(run.seconds, stepping, run.steps(kind) // run.replicas)


def _kind(run: ProgramRun, job: Job) -> str:
    if job.count_by in KINDS:
        return job.count_by
    if run.steps(OPTIMIZER):
        return OPTIMIZER
    if run.trains or not run.steps(FORWARD):
        return BACKWARD
    is_slow = not run.has_ended and run.steps(CALL) < FEWEST_STEPS and _watched_for(run) > _UNIT_WAIT
    return FORWARD if is_slow else CALL


def _watched_for(run: ProgramRun) -> float:
    return time.monotonic() - min(tally.first_at for kind in KINDS for tally in run.tallies(kind))


def _has_seen_enough(run: ProgramRun, job: Job) -> bool:
    if not run.processes or job.count_by == WHOLE_RUN:
        return False
    kind = _kind(run, job)
    may_train = job.target == "train" or any(process.progress.has_optimizer for process in run.processes.values())
    if kind != OPTIMIZER and not job.count_by and may_train and _watched_for(run) < _TRAINING_WAIT:
        return False
    tallies = run.tallies(kind)
    return run.steps(kind) >= FEWEST_STEPS and time.monotonic() > min(t.first_at for t in tallies) + _LOOK_SECONDS


def _why_whole_runs(job: Job, knows_samples: bool, steps: int | None, seconds: float) -> str | None:
    if job.count_by == WHOLE_RUN:
        return "--count-by asks for them"
    if not knows_samples and placeholders_in(job.command):
        return "its arguments vary and its samples cannot be counted (--samples-per-step would state them)"
    if steps is not None and steps < FEWEST_STEPS:
        return f"it makes only {steps} step(s)"
    if steps is not None and seconds < _LEAST_SECONDS and job.objective == "throughput":
        return f"all its steps take only {seconds:.2f} s"
    return None
