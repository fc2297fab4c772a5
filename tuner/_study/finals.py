"""From the trials to an answer: faster, no gain or inconclusive, each with its reason."""

import math
from dataclasses import replace

from tuner._core.warnings import WarningKind
from tuner._measure.interface import Sample
from tuner._results.result import Confirmed, Effect, OtherAnswers, Result
from tuner._space.space import Space, key_of
from tuner._space.values import Settings, changes
from tuner._storage.store import Store
from tuner._study.choice import Choice
from tuner._study.confirm import confirm, hold_claim
from tuner._study.contest import Contest
from tuner._study.estimates import LEAST_PAIR_SECONDS, USUAL_PAIR_SECONDS, finals_seconds, pair_seconds, pairs_for
from tuner._study.experiment import Experiment
from tuner._study.holding import about_a_server
from tuner._study.ledger import Ledger
from tuner._study.thresholds import FEWEST_PAIRS, LEAST_GAIN
from tuner._study.verdict import Claim, Outcome, Verdict, is_gain, summary_of, verdict_on

# Fewer launches than this would not hold a few comparisons and a confirmation.
_LEAST_LAUNCHES = 12
# A time to allow is rounded up to whole minutes from this many seconds on.
_MINUTES_FROM = 120
# Of a pair's share of the time, the rest is for its last turn and its proof.
_PLANNED_SHARE = 0.8


class Finals:
    def __init__(
        self, experiment: Experiment, space: Space, store: Store, ledger: Ledger, began: float, wanted: int
    ) -> None:
        """`wanted` is the number of trials that the search would have made in unlimited time."""
        self._experiment, self._space, self._store, self._ledger = experiment, space, store, ledger
        self._budget, self._trials, self._began, self._wanted = experiment.budget, ledger.trials, began, wanted
        self._search_ended = self._budget.clock()
        self._claims: list[Claim] = []

    def run(self, result: Result) -> Result:
        experiment = self._experiment
        result = self._with_other_answers(self._decided(result))
        result = about_a_server(experiment, result, self._trials) if result.baseline_sample.curve else result
        if result.conclusive and not result.winner and self._wanted > len(self._trials):
            so_far = result.reason
            result = self._out_of_time(result, "--timeout had ended the search without a gain")
            result = replace(result, reason=f"{result.reason} {so_far}")
        crashed = [settings for settings, _ in experiment.crashes]
        for settings, failure in experiment.crashes if result.winner else ():
            text = f"{self._named(settings)} failed in the finals and was left out: {failure.detail}."
            result = result.warned(WarningKind.TRIALS_FAILED, text)
        return replace(result, crashed=tuple({key_of(each): each for each in (*result.crashed, *crashed)}.values()))

    def _decided(self, result: Result) -> Result:
        """Where a changed model fails or gains nothing in the job, the best settings that leave it alone get a turn."""
        first = self._attempt(result, keeps_model=False)
        was_refuted = self._claims and first.conclusive and first.candidate == self._claims[0].plan.settings
        if not (was_refuted and self._claims[0].plan.changes_model and self._budget.allows(self._pair_seconds(1))):
            return first
        second = self._attempt(result, keeps_model=True)
        if not second.winner and (second.conclusive or not second.candidate):
            return first
        ahead = self._named(self._claims[0].plan.settings)
        return second.warned(WarningKind.NOT_CONFIRMED, f"{ahead} was ahead. {first.reason}")

    def _attempt(self, result: Result, *, keeps_model: bool) -> Result:
        experiment, space = self._experiment, self._space
        contest = Contest(experiment, space, self._ledger, result.crashed, keeps_model=keeps_model)
        choice = Choice(experiment, space, self._ledger, contest)
        best = choice.best()
        is_wanted = best and (choice.may_gain(best) or experiment.limits.broken_by(result.baseline_sample))
        other = None if keeps_model else contest.best_with_other_answers(best if is_wanted else None)
        claims = self._confirmed([each for each in (best if is_wanted else None, other) if each], contest)
        if other and not any(claim.plan.settings == other and len(claim.pairs) >= FEWEST_PAIRS for claim in claims):
            text = f"Unconfirmed, and with other answers: {self._named(other)} measured {contest.gain(other):.2f}x."
            result = result.warned(WarningKind.NOT_CONFIRMED, text)
        if best is None:
            return self._without_leader(result)
        sample = contest.samples.get(key_of(best))
        applied = sample.applied if sample else {}
        result = replace(result, candidate=best, candidate_gain=contest.gain(best), candidate_applied=applied)
        result = _with_its_curve(result, sample)
        if not is_wanted:
            which = "that keep the answers" if other else "that were tried"
            return replace(result, reason=f"None of the settings {which} gained {LEAST_GAIN - 1:.0%}.")
        if choice.out_of_time and not self._budget.is_usual:
            text = "--timeout left no time to check that each setting pays."
            result = result.warned(WarningKind.OUT_OF_TIME, text, is_final=False)
        result = self._judged(result, claims[0])
        if result.winner:
            effects = _with_the_claim(choice.effects(best), result.winner, result.for_limits)
            return replace(result, effects=effects, over_recipe=contest.over_recipe(best))
        return result

    def _confirmed(self, candidates: list[Settings], contest: Contest) -> list[Claim]:
        """Under --timeout, the second is left out if the time would then not do for the first."""
        if not candidates:
            return []
        experiment, gain = self._experiment, contest.gain(candidates[0])
        if 2 * FEWEST_PAIRS * self._pair_seconds(gain) + experiment.closing_seconds > self._budget.limit:
            candidates = candidates[:1]
        claims = [Claim(self._space.plan(each), contest.model.noise) for each in candidates]
        experiment.observer.step(f"confirming {' and, with other answers, '.join(map(self._named, candidates))}")
        experiment.watch_the_host_anew()
        confirm(experiment, claims, self._space.baseline_plan, self._allowance(gain))
        self._claims += claims
        return claims

    def _pair_seconds(self, gain: float) -> float:
        return pair_seconds(self._trials[0], gain, self._experiment.launch_seconds)

    def _allowance(self, gain: float) -> float:
        """For one pair of runs of a program's job. One that was seen to end is stopped only for --timeout."""
        budget, sample = self._budget, self._trials[0].sample
        has_ended = sample and sample.counting and sample.counting.length
        if has_ended and FEWEST_PAIRS * self._pair_seconds(gain) < _PLANNED_SHARE * budget.limit:
            return math.inf
        if budget.left == math.inf:
            return USUAL_PAIR_SECONDS
        share = _PLANNED_SHARE * budget.left / pairs_for(gain)
        return max(share, LEAST_PAIR_SECONDS) if budget.is_usual else share

    def _judged(self, result: Result, claim: Claim) -> Result:
        verdict = self._verdict_on(claim)
        if measured := verdict.measured:
            result = replace(result, baseline_sample=measured.reference, candidate_speedup=measured.speedup)
            result = _with_its_curve(replace(result, candidate_applied=measured.sample.applied), measured.sample)
        if claim.failed and claim.failed.log:
            self._store.write_log("confirmation", claim.failed.log)
        match verdict.outcome:
            case Outcome.EXPORT if measured:
                for_limits = None if is_gain(measured) else result.limits.broken_by(measured.reference)
                return replace(result, winner=measured, plan=claim.plan, for_limits=for_limits, candidate=None)
            case Outcome.OUT_OF_TIME:
                return self._out_of_time(result, verdict.reason)
            case Outcome.UNLUCKY:
                reason = f"{verdict.reason} Run the command again."
                return replace(result, conclusive=False, is_final=False, reason=reason)
            case Outcome.FAILED:
                return replace(result.warned(WarningKind.NOT_CONFIRMED, verdict.reason), reason=verdict.reason)
        return replace(result, conclusive=verdict.outcome is not Outcome.TOO_NOISY, reason=verdict.reason)

    def _verdict_on(self, claim: Claim) -> Verdict:
        limits = self._experiment.limits
        if len(claim.pairs) >= FEWEST_PAIRS and not claim.failed:
            measured = summary_of(claim)
            if self._space.changes_answers(measured.settings, measured.sample.same_text):
                return Verdict(Outcome.NO_GAIN, "In confirmation the best settings wrote other text.", measured)
            if is_gain(measured) or limits.broken_by(measured.reference):
                hold_claim(self._experiment, claim)
        return verdict_on(claim, limits)

    def _with_other_answers(self, result: Result) -> Result:
        """They are offered if they are clearly faster than what is exported."""
        space, offers = self._space, []
        for claim in (each for each in self._claims if len(each.pairs) >= FEWEST_PAIRS and not each.failed):
            measured = summary_of(claim)
            is_faster = is_gain(measured) and measured.speedup.low > result.speedup.estimate
            is_other = space.changes_answers(measured.settings, measured.sample.same_text)
            if is_faster and is_other and not result.limits.broken_by(measured.sample):
                offers.append(OtherAnswers(claim.plan, measured))
        return replace(result, other_answers=max(offers, key=lambda each: each.measured.speedup.estimate, default=None))

    def _without_leader(self, result: Result) -> Result:
        others = [trial for trial in self._trials[1:] if trial.sample]
        if not others and self._wanted > len(self._trials):
            return self._out_of_time(result, "--timeout ran out, and only the baseline had been measured")
        if not others:
            step = "See why the other trials failed, below." if self._trials[1:] else "Try more trials or values."
            return replace(result, conclusive=False, reason=f"Nothing but the baseline ran. {step}")
        if not (others := [trial for trial in others if not trial.changes_answers]):
            return replace(result, reason="All other settings that ran change the answers.")
        best = min(others, key=lambda trial: (trial.score, trial.log_ratio))
        assert best.sample is not None
        result = replace(result, candidate=best.settings, candidate_applied=best.sample.applied)
        result = _with_its_curve(result, best.sample)
        setback = self._experiment.setbacks.get(key_of(best.settings))
        if setback and setback.is_passing:
            reason = f"The best settings could not be measured again, since {setback.detail}. Run the command again."
            return replace(result, conclusive=False, is_final=False, reason=reason)
        if setback:
            return replace(result, reason=f"When the best settings ran again, {setback.detail}.")
        if broken := result.limits.broken_by(best.sample):
            return replace(result, reason=f"No other settings kept to the limits: the fastest had {broken}.")
        return replace(result, reason="The best settings failed in an earlier run of this study.")

    def _out_of_time(self, result: Result, what: str) -> Result:
        launch, now = self._experiment.launch_seconds, self._budget.clock()
        search = (self._wanted - len(self._trials)) * launch
        seconds = search + finals_seconds(self._space, self._trials, self._wanted, launch)
        # A later trial may yet take the lead, and then needs finals of its own.
        foreseen = max(seconds, _LEAST_LAUNCHES * launch) / self._experiment.measurer.slots
        # A resume that adds trials may confirm other settings, so it needs well over the time that was too short.
        needed = math.ceil(max(foreseen, 2 * (now - self._search_ended)))
        allow = f"{math.ceil(needed / 60)}m" if needed >= _MINUTES_FROM else f"{needed}s"
        reason = (
            f"After {now - self._began:.0f} s, {what}. The same command resumes the study; allow it --timeout {allow}."
        )
        return replace(result, conclusive=False, is_final=False, reason=reason, needed_timeout=allow)

    def _named(self, settings: Settings) -> str:
        return changes(settings, self._space.baseline)


def _with_the_claim(effects: tuple[Effect, ...], winner: Confirmed, for_limits: str | None) -> tuple[Effect, ...]:
    """The confirmation has measured a lone setting better than any one comparison could."""
    if for_limits:
        return tuple(replace(each, gain=None, reason="needed to run within the limits") for each in effects)
    whole, is_alone = winner.speedup.estimate, len(effects) == 1
    return tuple(replace(e, gain=whole, reason="") if is_alone or not (e.gain or e.reason) else e for e in effects)


def _with_its_curve(result: Result, candidate: Sample | None) -> Result:
    return replace(result, candidate_sample=candidate) if candidate and candidate.curve else result
