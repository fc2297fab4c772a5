"""A whole study: the search, then the finals, then what is stored."""

import time
from collections import Counter
from dataclasses import replace

from optuna.samplers import BaseSampler

from tuner._core.warnings import WarningKind
from tuner._host.host import Host
from tuner._measure.interface import Purpose
from tuner._results.result import Result
from tuner._space.space import Space, key_of
from tuner._space.values import changes
from tuner._storage.store import Store
from tuner._storage.winners import Winners
from tuner._study.backend_table import backend_table
from tuner._study.experiment import Experiment
from tuner._study.finals import Finals
from tuner._study.ledger import Ledger
from tuner._study.opening import left_untried, watch_and_screen
from tuner._study.sampling.candidates import Candidates
from tuner._study.sampling.choice import sampler_for
from tuner._study.search import Search
from tuner._study.thresholds import DEFAULT_TRIALS
from tuner._study.warnings import warnings_about


def run_study(
    experiment: Experiment,
    space: Space,
    store: Store,
    host: Host,
    *,
    total: int | None,
    seed: int,
    sampler: str | BaseSampler = "tune",
) -> Result:
    """Without `total`, the search ends when more trials are unlikely to pay."""
    began, most = experiment.budget.clock(), total or DEFAULT_TRIALS
    experiment.baseline = space.baseline_plan
    ledger = experiment.ledger = Ledger(store)
    stored = store.result()
    space = watch_and_screen(experiment, space, ledger, total)
    screened = experiment.budget.clock()
    if stored and space.changes_answers(stored.plan.settings):
        # An earlier release exported a lower precision unasked.
        stored = replace(stored, is_final=False, winner=None)
    if stored and stored.is_final and experiment.budget.is_usual:
        # The study has had its usual time.
        most = len(ledger.trials)
    search = Search(
        experiment,
        space,
        store,
        ledger,
        lambda narrowed: sampler_for(sampler, Candidates(narrowed, seed), most, seed, ledger),
        most,
        stops_by_itself=total is None,
    )
    search.run()
    trials = search.trials
    # Screening has answered most questions, so a search that has tried its advice may end with the time.
    has_enough = total is None and space.advice is not None and len(trials) > 1
    is_cut_short = search.out_of_time and not has_enough
    wanted = search.wanted if is_cut_short else len(trials)
    counts = {state: sum(trial.state == state for trial in trials) for state in ("complete", "pruned", "failed")}
    # Confirming the same trials again and again would in the end find a gain by chance.
    if stored and stored.trials == counts and stored.is_final:
        text = f"This is the stored result{_of_date(stored)}; nothing was measured now. --study NAME starts anew."
        return stored.warned(WarningKind.STORED, text)
    assert trials[0].sample is not None
    searched, baseline = experiment.budget.clock(), space.baseline_plan
    result = Result(store.name, experiment.job, host, experiment.limits, baseline, baseline, trials[0].sample, counts)
    result = replace(
        result,
        filed_as=store.filed_as,
        backends=backend_table(space, trials, ledger.pairs(Purpose.SCREEN)),
        crashed=stored.crashed if stored else (),
        diagnosis=ledger.watch.diagnosis if ledger.watch else None,
    )
    result = replace(result, untried=left_untried(space, trials, result, is_cut_short=search.out_of_time))
    if is_cut_short:
        result = result.warned(
            WarningKind.OUT_OF_TIME, f"--timeout ended the search after {len(trials)} of {wanted} trials."
        )
    result = Finals(experiment, space, store, ledger, began, wanted).run(result)
    seconds = (
        Counter(
            {
                "screening": screened - began,
                "search": searched - screened,
                "finals": experiment.budget.clock() - searched,
            }
        )
        + experiment.phases
    )
    result = replace(result, seconds=dict(seconds), finished_at=time.time(), host_busy=experiment.host_was_busy)
    if stored and _still_stands(stored, result):
        result = _standing(stored, result)
    result = replace(result, warnings=(*result.warnings, *experiment.warnings, *warnings_about(result, space, trials)))
    store.save_result(result)
    if store.folder:
        Winners(space, trials[0]).add(result)
    return result


def _of_date(result: Result) -> str:
    return time.strftime(" of %Y-%m-%d %H:%M", time.localtime(result.finished_at)) if result.finished_at else ""


def _still_stands(stored: Result, new: Result) -> bool:
    """A confirmed result yields to another that is as good, to a new measurement of its settings, or to their crash."""
    if stored.winner is None or stored.host_busy or stored.earlier_basis:
        return False
    own = key_of(stored.plan.settings)
    if own in map(key_of, new.crashed):
        return False
    if new.winner:
        return key_of(new.plan.settings) != own and new.speedup.estimate < stored.speedup.low
    return not (new.conclusive and new.candidate_speedup and key_of(new.candidate or {}) == own)


def _standing(stored: Result, new: Result) -> Result:
    since = new.reason or f"{changes(new.plan.settings, new.baseline.settings)} gave {new.speedup}."
    kept = replace(stored, trials=new.trials, backends=new.backends, crashed=new.crashed, warnings=new.warnings)
    text = f"The result{_of_date(stored)} stands, since the later trials did not beat it. {since}"
    return replace(kept.warned(WarningKind.STORED, text), is_final=new.is_final)
