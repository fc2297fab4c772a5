"""A whole study: search, race, ablation, confirm."""

import contextlib
from collections import Counter
from dataclasses import replace

from optuna.samplers import BaseSampler

from tuner._core.warnings import WarningKind
from tuner._host.host import Host
from tuner._results.result import Confirmed, Interval, Result, Trial, is_fp32
from tuner._space.narrow import recipe
from tuner._space.space import Space, key_of
from tuner._storage.store import Store
from tuner._study.ablation import Ablation
from tuner._study.backend_table import backend_table
from tuner._study.confirm import NotConfirmed, compare, confirm, is_gain
from tuner._study.experiment import Experiment
from tuner._study.finalists import finalists
from tuner._study.noise import Noise
from tuner._study.pair_log import PairLog
from tuner._study.race import race
from tuner._study.sampling.candidates import Candidates
from tuner._study.sampling.choice import sampler_for
from tuner._study.search import Search
from tuner._study.thresholds import FEWEST_PAIRS, TIE
from tuner._study.warnings import warnings_about


def run_study(
    experiment: Experiment,
    space: Space,
    store: Store,
    host: Host,
    *,
    total: int,
    seed: int,
    sampler: str | BaseSampler = "tune",
) -> Result:
    began = experiment.clock()
    search = Search(experiment, space, store, lambda s: sampler_for(sampler, Candidates(s, seed), total, seed), total)
    search.run()
    trials = search.trials
    counts = {state: sum(trial.state == state for trial in trials) for state in ("complete", "pruned", "failed")}
    # Confirming the same trials again and again would in the end find a gain by chance.
    if (stored := store.result()) and stored.trials == counts and stored.is_final:
        return stored
    assert trials[0].sample is not None
    searched, baseline = experiment.clock(), space.baseline_plan
    result = Result(store.name, experiment.job, host, experiment.limits, baseline, baseline, trials[0].sample, counts)
    result = replace(result, backends=backend_table(space, trials))
    if search.out_of_time:
        result = result.warned(
            WarningKind.OUT_OF_TIME, f"--timeout ended the search after {len(trials)} of {total} trials."
        )
    experiment.pair_log = PairLog(store, len(trials))
    result = _finals(experiment, space, store, result, trials)
    seconds = Counter({"search": searched - began, "finals": experiment.clock() - searched}) + experiment.phases
    result = replace(result, warnings=(*result.warnings, *warnings_about(result, space, trials)), seconds=dict(seconds))
    store.save_result(result)
    return result


def _finals(experiment: Experiment, space: Space, store: Store, result: Result, trials: list[Trial]) -> Result:
    noise = Noise()
    leader = race(experiment, space, finalists(space, trials), noise)
    if leader is None:
        best = min(trials[1:], key=lambda trial: trial.score, default=None)
        return (
            replace(result, candidate=best.settings, candidate_applied=best.sample.applied)
            if best and best.sample
            else result
        )
    result = replace(result, candidate=leader.settings, candidate_applied=leader.sample.applied)
    if leader.log_ratio > -TIE:
        return result
    ablation = Ablation(experiment, space, leader, noise)
    effects = ablation.run()
    settings = ablation.settings
    if ablation.out_of_time:
        result = result.warned(
            WarningKind.OUT_OF_TIME, "--timeout left no time to check that each setting pays.", is_final=False
        )
    if not space.changes(settings):
        return result
    experiment.observer.step("confirming on fresh processes")
    try:
        winner = confirm(experiment, space.plan(settings), space.baseline_plan)
    except NotConfirmed as reason:
        if reason.measurement and reason.measurement.log:
            store.write_log("confirmation", reason.measurement.log)
        return result.warned(
            WarningKind.NOT_CONFIRMED, f"The best settings could not be confirmed: {reason}.", is_final=False
        )
    result = replace(
        result,
        baseline_sample=winner.reference,
        candidate=settings,
        candidate_speedup=winner.speedup,
        candidate_applied=winner.sample.applied,
    )
    if broken := experiment.limits.broken_by(winner.sample):
        return result.warned(WarningKind.LIMIT_BROKEN, f"In confirmation the best settings had {broken}.")
    if not is_gain(winner.speedup):
        return result
    if len(effects) == 1 and not winner.sample.counting:
        # The confirmation measured just this setting, and far better than the one comparison that kept it.
        effects = (replace(effects[0], gain=winner.speedup.estimate, reason=""),)
    result = replace(
        result, winner=winner, plan=space.plan(settings), effects=effects, candidate=None, candidate_speedup=None
    )
    return replace(
        result,
        best_fp32=_best_fp32(experiment, space, winner, trials),
        over_recipe=_over_recipe(experiment, space, winner, trials),
    )


def _best_fp32(experiment: Experiment, space: Space, winner: Confirmed, trials: list[Trial]) -> Confirmed | None:
    """For a winner of reduced precision, the alternative."""
    if is_fp32(winner.settings):
        return None
    best = min((trial for trial in trials if is_fp32(trial.settings)), key=lambda trial: trial.score, default=None)
    if best is None or best.sample is None:
        return None
    if best.score >= 0 or not space.changes(best.settings):
        return Confirmed(space.baseline, Interval(), 0, winner.reference, winner.reference)
    experiment.observer.step("measuring the best fp32 settings")
    with contextlib.suppress(NotConfirmed):
        if experiment.has_time_for(2 * FEWEST_PAIRS):
            return compare(experiment, space.plan(best.settings), space.baseline_plan, FEWEST_PAIRS, whole=True)
    return None


def _over_recipe(experiment: Experiment, space: Space, winner: Confirmed, trials: list[Trial]) -> Interval | None:
    settings = recipe(space)
    ran = [key_of(trial.settings) for trial in trials if trial.sample]
    if settings is None or key_of(settings) not in ran or not experiment.has_time_for(2 * FEWEST_PAIRS):
        return None
    experiment.observer.step("comparing with ipexrun's recipe")
    with contextlib.suppress(NotConfirmed):
        return compare(
            experiment, space.plan(winner.settings), space.plan(settings), FEWEST_PAIRS + (len(trials) >= 25)
        ).speedup
    return None
