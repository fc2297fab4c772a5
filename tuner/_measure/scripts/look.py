"""Watches the baseline run freely, to learn what its steps are and how long the whole job takes."""

import contextlib
import math
import time
from dataclasses import dataclass

from tuner._core.errors import InputError
from tuner._core.failures import Cause
from tuner._measure.interface import Length
from tuner._measure.job import Job
from tuner._measure.scripts.program_run import ProgramRun
from tuner._measure.scripts.typical import typical_steps
from tuner._measure.steps.run import Setup
from tuner._space.placeholders import fill, placeholders_in
from tuner._space.plan import LaunchPlan
from tuner._worker.facts import Answers, ModelSurvey
from tuner._worker.protocol import BACKWARD, CALL, FORWARD, KINDS, OPTIMIZER, Brief, Hold, Prove, Tally

# Three to warm up, and enough after them to take turns over.
FEWEST_STEPS = 8
# Steps that all fall within less time than this are over before they could be compared.
_LEAST_SECONDS = 0.5
# A program may evaluate before it trains. One that has an optimizer is given this long to use it.
_TRAINING_WAIT = 30.0
# A call of `generate`, `encode` or a pipeline that takes longer than this is counted by the model's calls within it.
_LONG_CALL = 1.0
# After this long, two steps are enough.
_LONGEST_WAIT = 45.0
# So that the first answers have all been recorded, and a second worker has been seen.
_LOOK_SECONDS = 1.0
_REPORT_SECONDS = 30.0
# Fewer calls that write a whole text are too few to take turns over.
_FEWEST_TEXTS = 4
_LEAST_PATIENCE = 5.0
_STEPS_OF_PATIENCE = 3
WHOLE_RUN = "run"


@dataclass(frozen=True)
class Text:
    step: str
    batch: int | None
    # The prompts or recordings for each row of the model's calls. A beam search has several rows for one.
    samples_a_row: float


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
    # After how many steps a trial has seen enough of the job, where its first steps are not typical of it.
    typical_steps: float | None
    # Where a step is one token of a text: what a call that writes a whole text is.
    text: Text | None
    survey: ModelSurvey | None
    answers: Answers | None
    as_deployed: bool

    @property
    def knows_samples(self) -> bool:
        return self.batch is not None


def stated_samples(job: Job, plan: LaunchPlan) -> int | None:
    text = job.samples_per_step and fill([job.samples_per_step], plan.placeholders)[0]
    if text and not (text.isdecimal() and int(text)):
        raise InputError(f"--samples-per-step is {text}, but must be a positive whole number.")
    return int(text) if text else None


def start_look(
    setup: Setup, plan: LaunchPlan, deadline: float, *, watches: bool = False, as_deployed: bool = False
) -> ProgramRun:
    brief = Brief(None, False, stated_samples(setup.job, plan), watches=watches, as_deployed=as_deployed)
    return ProgramRun(setup, plan, brief, deadline, keeps=True)


def end_look(setup: Setup, run: ProgramRun) -> None:
    """Closes it, and keeps for later runs only the files that it made before its first call."""
    run.close()
    if first_calls := [process.progress.first_call_at for process in run.processes.values()]:
        setup.scenario.protection.prune_kept(min(first_calls))


def look_at(setup: Setup, plan: LaunchPlan, deadline: float, *, as_deployed: bool = False) -> Look:
    run = start_look(setup, plan, deadline, as_deployed=as_deployed)
    with contextlib.closing(run):
        look = look_within(run, setup.job, 0.0, Prove(trace_step=False, survey_model=True))
    end_look(setup, run)
    return look


def look_within(run: ProgramRun, job: Job, seconds: float, last_order: Prove | Hold) -> Look:
    """It lets the run go on for `seconds` after its first step, or for longer if too few steps have been seen."""
    run.wait(lambda: run.is_held or _has_seen_enough(run, job))
    # A limit on one launch is for those that are measured.
    run.deadline = math.inf
    run.wait(lambda: run.is_held or _watched_for(run) >= seconds)
    looked_until, holds = time.monotonic(), isinstance(last_order, Hold)
    if not (run.is_held or run.has_ended or (run.report and not holds)):
        run.order(last_order)
        # It hears of the order at its next step, which may never come.
        patience = _LEAST_PATIENCE + _STEPS_OF_PATIENCE * _step_seconds(run.tallies(_kind(run, job)))
        run.wait(lambda: run.is_held if holds else run.report is not None, time.monotonic() + patience)
    is_exiting = all(process.progress.is_exiting for process in run.processes.values())
    if is_exiting:
        run.wait(lambda: run.is_held, time.monotonic() + _REPORT_SECONDS)
    kind = _kind(run, job)
    tallies = run.tallies(kind)
    if not tallies:
        raise run.launch.failed(Cause.INPUT, f"it ended without a step of the kind {kind!r}; change --count-by")
    if run.trains and job.target == "infer":
        raise run.launch.failed(Cause.INPUT, "it trains, since its weights change. Leave out --target infer")
    length = _length(run, kind) if run.has_ended or (is_exiting and run.is_held) else None
    knows_samples = all(tally.samples is not None for tally in tallies)
    first, last, steps = min(t.first_at for t in tallies), max(t.last_at for t in tallies), run.steps(kind)
    whole_runs = _why_whole_runs(job, knows_samples, steps if length else None, last - first)
    if whole_runs and job.objective != "throughput":
        raise run.launch.failed(Cause.INPUT, f"a latency needs steps to time, but {whole_runs}")
    survey = run.report.evidence.survey if run.report else None
    return Look(
        run.plan,
        kind,
        tallies[0].what,
        tallies[0].batch if knows_samples else None,
        whole_runs,
        run.trains,
        run.is_concurrent,
        first - run.launch.started_at,
        (last - first) / max(1, steps - 1),
        length,
        _typical_steps(run, tallies[0], length, looked_until),
        _text(run) if kind == FORWARD and survey and survey.generates and not job.samples_per_step else None,
        survey,
        run.report.answers if run.report else None,
        run.brief.as_deployed,
    )


def _typical_steps(run: ProgramRun, tally: Tally, length: Length | None, until: float) -> float | None:
    """Only training has phases of another kind: evaluations, checkpoints, and the rollouts between updates."""
    began = min(process.progress.began_at for process in run.processes.values())
    return typical_steps(tally, began, until if length else None) if run.trains else None


def _text(run: ProgramRun) -> Text | None:
    calls, rows = run.tallies(CALL), sum(each.samples or 0 for each in run.tallies(FORWARD))
    if not (calls and rows and all(each.samples for each in calls) and run.steps(CALL) >= _FEWEST_TEXTS):
        return None
    return Text(calls[0].what, calls[0].batch, sum(each.samples or 0 for each in calls) / rows)


def _step_seconds(tallies: list[Tally]) -> float:
    return max(((each.last_at - each.first_at) / max(1, each.steps - 1) for each in tallies), default=0.0)


def _length(run: ProgramRun, kind: str) -> Length:
    tallies = run.tallies(kind)
    stepping = max(tally.last_at for tally in tallies) - min(tally.first_at for tally in tallies)
    return Length(run.seconds, stepping, run.steps(kind) // run.replicas)


def _kind(run: ProgramRun, job: Job) -> str:
    if job.count_by in KINDS:
        return job.count_by
    if run.steps(OPTIMIZER):
        return OPTIMIZER
    if run.trains or not run.steps(FORWARD):
        return BACKWARD
    calls, inner = run.steps(CALL), run.tallies(FORWARD)
    seconds = max(each.last_at for each in inner) - min(each.first_at for each in inner)
    # A latency is that of the whole call, for as long as there are enough of those to time.
    longest = _LONG_CALL if job.objective == "throughput" else _LONGEST_WAIT / FEWEST_STEPS
    is_long = seconds > longest * max(1, calls) and run.steps(FORWARD) >= max(FEWEST_STEPS, 2 * calls)
    return FORWARD if is_long else CALL


def _watched_for(run: ProgramRun) -> float:
    return time.monotonic() - min(tally.first_at for kind in KINDS for tally in run.tallies(kind))


def _has_seen_enough(run: ProgramRun, job: Job) -> bool:
    if not any(map(run.steps, KINDS)) or job.count_by == WHOLE_RUN:
        return False
    kind = _kind(run, job)
    may_train = job.target == "train" or any(process.progress.has_optimizer for process in run.processes.values())
    if kind != OPTIMIZER and not job.count_by and may_train and _watched_for(run) < _TRAINING_WAIT:
        return False
    tallies = run.tallies(kind)
    has_enough = run.steps(kind) >= (FEWEST_STEPS if _watched_for(run) < _LONGEST_WAIT else 2)
    return has_enough and time.monotonic() > min(t.first_at for t in tallies) + _LOOK_SECONDS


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
