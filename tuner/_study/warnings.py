"""What a user should know before acting on a result."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tuner._results.result import Result, Trial, is_fp32
from tuner._space.space import Space
from tuner._space.values import describe

_QUESTIONABLE_WALL_GAIN = 3.0


def caveats(result: Result, space: Space, trials: Sequence[Trial]) -> list[str]:
    found = [*_about_the_space(result, space), *_about_trials(trials), *_about_limits(result, space, trials)]
    return list(dict.fromkeys([*found, *_about_the_winner(result)]))


def _about_the_space(result: Result, space: Space) -> Iterator[str]:
    software, hardware = result.host.software, result.host.hardware
    if software.ipex_problem and not result.job.command:
        yield f"IPEX was not tried: {software.ipex_problem}."
    if not hardware.can_bind_memory and len(hardware.nodes_with_memory) > 1:
        yield "Memory binding is denied here: CPUs can be pinned, but memory is unbound."


def _about_trials(trials: Sequence[Trial]) -> Iterator[str]:
    causes = Counter(trial.failure.cause for trial in trials if trial.failure)
    for cause, count in causes.items():
        first = next(trial for trial in trials if trial.failure and trial.failure.cause == cause)
        assert first.failure is not None
        yield f"{count} trial(s) failed ({cause}). Trial {first.number}: {first.failure.detail}."
    numbers: dict[str, list[int]] = {}
    for trial in trials:
        for warning in trial.sample.warnings if trial.sample else ():
            numbers.setdefault(warning, []).append(trial.number)
    for warning, seen in numbers.items():
        yield f"{warning} (Trial {', '.join(map(str, seen[:5]))}{' and more' if len(seen) > 5 else ''}.)"


def _about_limits(result: Result, space: Space, trials: Sequence[Trial]) -> Iterator[str]:
    if not result.winner and (broken := result.limits.broken_by(result.baseline_sample)):
        best = min(trials, key=lambda trial: trial.score)
        way_out = "No trial met the limits."
        if best.sample and best.within_limits:
            way_out = f"The fastest trial within them, unconfirmed, had {describe(space.changes(best.settings))}."
        yield f"The baseline itself has {broken}. {way_out}"


def _about_the_winner(result: Result) -> Iterator[str]:
    winner, job = result.winner, result.job
    if winner is None:
        return
    yield from (f"In confirmation: {warning}" for warning in winner.sample.warnings if "script sets" not in warning)
    if winner.sample.training and winner.sample.batch != winner.reference.batch:
        yield (
            f"The global batch changes from {winner.reference.batch} to "
            f"{winner.sample.batch}, and with it the training."
        )
    if result.plan.data_parallel and not job.command:
        yield "The instances are data-parallel ranks: your script must use DistributedDataParallel and split the batch."
    if not is_fp32(winner.settings):
        if job.command:
            yield "A command has no accuracy gate: check the results in reduced precision yourself."
        elif winner.sample.training:
            scaling = " fp16 also needs gradient scaling." if winner.settings.get("dtype") == "fp16" else ""
            yield f"The accuracy gate compares the first loss, not convergence: check that on a real run.{scaling}"
    if job.mode == "wall" and winner.speedup.estimate > _QUESTIONABLE_WALL_GAIN:
        yield "A gain this large in wall time can mean that work was skipped: check the command's results."
    if result.over_recipe and result.over_recipe.high < 1:
        yield "ipexrun's recipe measured faster than the recommendation. Run more trials."
