"""From the trials to an answer: faster, no gain or inconclusive, each with its reason."""

import math
from dataclasses import replace

from tuner._core.warnings import WarningKind
from tuner._results.result import Confirmed, Effect, Result, about_whole_runs
from tuner._space.space import Space, key_of
from tuner._space.values import Settings, changes
from tuner._storage.store import Store
from tuner._study.alternatives import best_fp32, best_other_text, best_same_text, over_recipe
from tuner._study.budget import finals_seconds
from tuner._study.choice import Choice
from tuner._study.confirm import NotConfirmed, confirm, is_decided, is_gain
from tuner._study.contest import Contest
from tuner._study.experiment import Experiment
from tuner._study.holding import about_a_server, held
from tuner._study.ledger import Ledger
from tuner._study.same_text import is_held_back
from tuner._study.thresholds import LEAST_GAIN, MOST_PAIRS
from tuner._study.worked_out import seconds_to_check, with_its_error

# Fewer launches than this would not hold a few comparisons and a confirmation.
_LEAST_LAUNCHES = 12
# A time to allow is rounded up to whole minutes from this many seconds on.
_MINUTES_FROM = 120


class Finals:
    def __init__(
        self, experiment: Experiment, space: Space, store: Store, ledger: Ledger, began: float, wanted: int
    ) -> None:
        """`wanted` is the number of trials that the search would have made in unlimited time."""
        self._experiment, self._space, self._store, self._ledger = experiment, space, store, ledger
        trials = ledger.trials
        self._held_back = [each for each in trials if is_held_back(experiment.job, space, each.settings, each.sample)]
        self._trials = [replace(each, within_limits=False) if each in self._held_back else each for each in trials]
        self._began, self._wanted, self._has_gained = began, wanted, False
        self._search_ended = experiment.clock()

    def run(self, result: Result) -> Result:
        experiment = self._experiment
        try:
            result = self._decide(result)
        except _Stopped as stopped:
            result = stopped.result
        result = about_a_server(experiment, result, self._trials) if result.baseline_sample.curve else result
        result = replace(result, other_text=best_other_text(experiment, self._space, result, self._held_back))
        if result.conclusive and not result.winner and self._wanted > len(self._trials):
            so_far = result.reason
            result = self._out_of_time(result, "--timeout had ended the search without a gain")
            result = replace(result, reason=f"{result.reason} {so_far}")
        crashed = [settings for settings, _ in experiment.crashes]
        for settings, failure in experiment.crashes if result.winner else ():
            text = f"{self._named(settings)} failed in the finals and was left out: {failure.detail}."
            result = result.warned(WarningKind.TRIALS_FAILED, text)
        return replace(result, crashed=tuple({key_of(each): each for each in (*result.crashed, *crashed)}.values()))

    def _decide(self, result: Result) -> Result:
        """Where a changed model fails, or gains in its steps and not in the job, the best other settings get a turn."""
        try:
            return self._choose_and_confirm(result, keeps_model=False) or self._without_leader(result)
        except _Rejected as stopped:
            first = stopped.result
        assert first.candidate
        if not self._space.plan(first.candidate).changes_model:
            return first
        try:
            second = self._choose_and_confirm(result, keeps_model=True) or first
        except _Stopped as stopped:
            second = stopped.result
        if second.conclusive and not second.winner:
            return first
        return second.warned(WarningKind.NOT_CONFIRMED, f"{self._named(first.candidate)} was ahead. {first.reason}")

    def _choose_and_confirm(self, result: Result, *, keeps_model: bool) -> Result | None:
        """None if no settings may win."""
        experiment, space = self._experiment, self._space
        contest = Contest(experiment, space, self._ledger, result.crashed, keeps_model=keeps_model)
        choice = Choice(experiment, space, self._ledger, contest)
        leader = min(self._trials, key=lambda trial: trial.score if contest.may_win(trial.settings) else math.inf)
        checking = seconds_to_check(leader.sample, leader.speedup or 1) if leader.sample else 0.0
        with experiment.reserving(checking):
            best = choice.best()
        if best is None:
            return None
        sample = contest.samples.get(key_of(best))
        result = replace(result, candidate=best, candidate_applied=sample.applied if sample else {})
        if not (choice.may_gain(best) or experiment.limits.broken_by(result.baseline_sample)):
            return replace(result, reason=f"None of the settings that were tried gained {LEAST_GAIN - 1:.0%}.")
        if choice.out_of_time and not experiment.is_short:
            text = "--timeout left no time to check that each setting pays."
            result = result.warned(WarningKind.OUT_OF_TIME, text, is_final=False)
        return self._with_winner(result, self._confirm(result, best, choice.gain(best), checking), choice.effects(best))

    def _without_leader(self, result: Result) -> Result:
        others = [trial for trial in self._trials[1:] if trial.sample]
        if not others and self._wanted > len(self._trials):
            return self._out_of_time(result, "--timeout ran out, and only the baseline had been measured")
        if not others:
            step = "See why the other trials failed, below." if self._trials[1:] else "Try more trials or values."
            return replace(result, conclusive=False, reason=f"Nothing but the baseline ran. {step}")
        best = min(others, key=lambda trial: (trial.score, trial.log_ratio))
        assert best.sample is not None
        result = replace(result, candidate=best.settings, candidate_applied=best.sample.applied)
        setback = self._experiment.setbacks.get(key_of(best.settings))
        if setback and setback.is_passing:
            reason = f"The best settings could not be measured again, since {setback.detail}. Run the command again."
            return replace(result, conclusive=False, is_final=False, reason=reason)
        if setback:
            return replace(result, reason=f"When the best settings ran again, {setback.detail}.")
        if broken := result.limits.broken_by(best.sample):
            return replace(result, reason=f"No other settings kept to the limits: the fastest had {broken}.")
        if best.number in [trial.number for trial in self._held_back]:
            return replace(result, reason="All other settings that ran may change the text.")
        return replace(result, reason="The best settings crashed in an earlier run of this study.")

    def _confirm(self, result: Result, settings: Settings, likely_gain: float, checking: float) -> Confirmed:
        """Raises `_Stopped` unless the settings are worth exporting. Whole runs will take `checking` seconds."""
        experiment, space = self._experiment, self._space
        experiment.observer.step("confirming on fresh processes")
        experiment.watch_the_host_anew()
        try:
            with experiment.reserving(checking):
                # Whole runs would show a gain that only the first steps have.
                plan, settles = space.plan(settings), not checking
                measured = confirm(experiment, plan, space.baseline_plan, likely_gain, settles=settles)
            self._has_gained = is_gain(measured)
            if self._has_gained or experiment.limits.broken_by(measured.reference):
                measured = replace(measured, sample=held(experiment, space.plan(settings), measured.sample))
            if self._has_gained:
                measured = with_its_error(experiment, space.plan(settings), space.baseline_plan, measured)
        except NotConfirmed as reason:
            stop = _Rejected if reason.is_the_settings_fault else _Stopped
            raise stop(self._unconfirmed(result, reason)) from None
        result = replace(
            result,
            baseline_sample=measured.reference,
            candidate_speedup=measured.speedup,
            candidate_applied=measured.sample.applied,
        )
        if broken := experiment.limits.not_shown_by(measured.sample):
            raise _Stopped(replace(result, reason=f"In confirmation the best settings had {broken}."))
        if is_held_back(experiment.job, space, settings, measured.sample):
            raise _Rejected(replace(result, reason="In confirmation the best settings wrote other text."))
        if measured.sample.curve and not measured.sample.throughput:
            raise _Stopped(replace(result, reason="In a long run, the best settings held no rate at all."))
        if not self._has_gained and not experiment.limits.broken_by(measured.reference):
            raise _Stopped(self._without_gain(result, measured))
        if self._has_gained and measured.speedup.low < 1 and (counting := measured.sample.counting):
            text = (
                f"Its steps were {counting.step_speedup:.2f}x as fast, but the whole job may gain nothing."
                f"{about_whole_runs(counting)} If production's job is longer than this one, tune a longer one."
            )
            raise _Rejected(replace(result, reason=text))
        return measured

    def _unconfirmed(self, result: Result, reason: NotConfirmed) -> Result:
        if reason.measurement is None:
            return self._out_of_time(result, "--timeout ran out before the best settings were confirmed")
        if reason.measurement.log:
            self._store.write_log("confirmation", reason.measurement.log)
        text = f"The best settings could not be confirmed, since {reason}."
        if reason.is_the_settings_fault:
            return replace(result.warned(WarningKind.NOT_CONFIRMED, text), reason=text)
        return replace(result, conclusive=False, is_final=False, reason=f"{text} Run the command again.")

    def _without_gain(self, result: Result, measured: Confirmed) -> Result:
        if measured.own_stalls:
            stalls = f"{measured.own_stalls} of {measured.pairs + measured.set_aside} fresh runs"
            return replace(result, reason=f"The best settings stalled in {stalls}, far more often than the baseline.")
        if is_decided(measured) and measured.speedup.estimate < LEAST_GAIN:
            return replace(result, reason=f"On fresh runs the best settings gained under {LEAST_GAIN - 1:.0%}.")
        if measured.pairs + measured.set_aside < MOST_PAIRS:
            return self._out_of_time(result, "--timeout ran out while the gain was still within the noise")
        reason = (
            f"The runs differ too much: {measured.pairs} fresh pairs neither show a gain nor rule one out. "
            "Try again on a quieter host, under a new --study name."
        )
        return replace(result, conclusive=False, reason=reason)

    def _out_of_time(self, result: Result, what: str) -> Result:
        experiment = self._experiment
        launch = experiment.launch_seconds
        search = (self._wanted - len(self._trials)) * launch
        seconds = search + finals_seconds(self._space, self._trials, self._wanted, launch)
        # A later trial may yet take the lead, and then needs finals of its own.
        foreseen = max(seconds, _LEAST_LAUNCHES * launch) / experiment.measurer.slots
        # A resume that adds trials may confirm other settings, so it needs well over the time that was too short.
        needed = math.ceil(max(foreseen, 2 * (experiment.clock() - self._search_ended)))
        allow = f"{math.ceil(needed / 60)}m" if needed >= _MINUTES_FROM else f"{needed}s"
        used = experiment.clock() - self._began
        reason = f"After {used:.0f} s, {what}. The same command resumes the study; allow it --timeout {allow}."
        return replace(result, conclusive=False, is_final=False, reason=reason)

    def _with_winner(self, result: Result, winner: Confirmed, effects: tuple[Effect, ...]) -> Result:
        experiment, space = self._experiment, self._space
        counting = winner.sample.counting
        # The confirmation measured just this setting, and better than any one comparison could.
        whole = (counting and counting.step_speedup) or winner.speedup.estimate
        is_alone = len(effects) == 1
        effects = tuple(
            replace(e, gain=whole, reason="") if is_alone or not (e.gain or e.reason) else e for e in effects
        )
        for_limits = None if self._has_gained else experiment.limits.broken_by(winner.reference)
        if for_limits:
            effects = tuple(replace(each, gain=None, reason="needed to run within the limits") for each in effects)
        fp32 = best_fp32(experiment, space, winner, self._trials)
        same_text = best_same_text(experiment, space, winner, self._trials, fp32)
        recipe = over_recipe(experiment, space, winner, self._trials)
        self._require_no_crash(result, winner.settings)
        return replace(
            result,
            winner=winner,
            plan=space.plan(winner.settings),
            baseline_sample=winner.reference,
            effects=effects,
            for_limits=for_limits,
            candidate=None,
            candidate_applied=winner.sample.applied,
            best_fp32=fp32,
            best_same_text=same_text,
            over_recipe=recipe,
        )

    def _require_no_crash(self, result: Result, settings: Settings) -> None:
        for crashed, failure in self._experiment.crashes:
            if key_of(crashed) == key_of(settings):
                reason = f"The best settings failed in a later run: {failure.detail}."
                raise _Rejected(replace(result, candidate=settings, reason=reason))

    def _named(self, settings: Settings) -> str:
        return changes(settings, self._space.baseline)


class _Stopped(Exception):
    """The finals have their answer, and it exports nothing new."""

    def __init__(self, result: Result) -> None:
        self.result = result


class _Rejected(_Stopped):
    """These settings are out, for a reason that need not hold for others."""
