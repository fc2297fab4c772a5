"""What a user should know before acting on a result."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tuner._core.warnings import HOST_BUSY, StudyWarning, WarningKind
from tuner._results.result import Result, Trial, is_fp32
from tuner._space.space import Space

_Found = Iterator[tuple[WarningKind, str]]


def warnings_about(result: Result, space: Space, trials: Sequence[Trial]) -> list[StudyWarning]:
    found = [*_about_the_space(result, space), *_about_trials(trials), *_about_limits(result)]
    found += [
        *_about_the_winner(result, space),
        *_about_the_host(result),
    ]
    return [StudyWarning(*each) for each in dict.fromkeys(found)]


def _about_the_host(result: Result) -> _Found:
    if result.host_busy:
        advice = (
            "Tune again on a quiet host, under a new --study name." if result.is_final else "Resume on a quiet host."
        )
        yield WarningKind.HOST_BUSY, f"{HOST_BUSY} {advice}"


def _about_the_space(result: Result, space: Space) -> _Found:
    software, hardware = result.host.software, result.host.hardware
    if software.ipex_problem and not space.context.command:
        yield WarningKind.BACKEND_MISSING, f"IPEX was not tried: {software.ipex_problem}."
    if space.survey and space.survey.unknown_torch:
        yield WarningKind.MODEL_UNCHANGED, f"Only the host's settings were tuned: {space.survey.unknown_torch}."
    if not hardware.can_bind_memory and len(hardware.nodes_with_memory) > 1:
        yield WarningKind.MEMORY_UNBOUND, "Memory binding is denied here: CPUs can be pinned, but memory is unbound."


def _about_trials(trials: Sequence[Trial]) -> _Found:
    causes = Counter(trial.failure.cause for trial in trials if trial.failure)
    for cause, count in causes.items():
        first = next(trial for trial in trials if trial.failure and trial.failure.cause == cause)
        assert first.failure is not None
        yield (
            WarningKind.TRIALS_FAILED,
            f"{count} trial(s) failed ({cause}). Trial {first.number}: {first.failure.detail}.",
        )
    numbers: dict[StudyWarning, list[int]] = {}
    for trial in trials:
        for warning in trial.sample.warnings if trial.sample else ():
            numbers.setdefault(warning, []).append(trial.number)
    for warning, seen in numbers.items():
        yield warning.kind, f"{warning} (Trial {', '.join(map(str, seen[:5]))}{' and more' if len(seen) > 5 else ''}.)"


def _about_limits(result: Result) -> _Found:
    if not result.winner and (broken := result.limits.broken_by(result.baseline_sample)):
        yield (
            WarningKind.LIMIT_BROKEN,
            f"The baseline itself has {broken}, and nothing within the limits was confirmed.",
        )


def _about_the_winner(result: Result, space: Space) -> _Found:
    winner, scenario = result.winner, result.scenario
    if winner is None:
        return
    for warning in winner.sample.warnings:
        if warning.kind is not WarningKind.UNCOMPARED:
            yield warning.kind, f"In confirmation: {warning}"
    if winner.sample.training and winner.sample.batch != winner.reference.batch:
        yield (
            WarningKind.BATCH_CHANGED,
            (
                f"The global batch changes from {winner.reference.batch} to "
                f"{winner.sample.batch}, and with it the training."
            ),
        )
    if result.plan.data_parallel and not result.job.data_parallel:
        yield (
            WarningKind.DATA_PARALLEL,
            "The instances are data-parallel ranks: your script must use DistributedDataParallel and split the batch.",
        )
    if not is_fp32(space.changes(winner.settings)):
        if not (result.plan.hooked or winner.sample.error is not None):
            yield (
                WarningKind.REDUCED_PRECISION,
                "A command has no accuracy gate: check the results in reduced precision yourself.",
            )
        elif winner.sample.training:
            yield (
                WarningKind.REDUCED_PRECISION,
                "The accuracy gate compares a few steps, not convergence: check that on a real run.",
            )
        if not space.context.keeps_answers and result.job.tolerance is None:
            yield (
                WarningKind.REDUCED_PRECISION,
                "These settings lower the precision of any model that you run with them, which changes its answers. "
                "To keep those, tune with --set dtype=fp32.",
            )
    if winner.speedup.estimate > scenario.objective.doubtful_gain:
        yield (
            WarningKind.DOUBTFUL_GAIN,
            "A gain this large in wall time can mean that work was skipped: check the command's results.",
        )
    if result.over_recipe and result.over_recipe.high < 1:
        yield WarningKind.RECIPE_FASTER, "ipexrun's recipe measured faster than the recommendation. Run more trials."
