"""Chooses the winner, by measuring whichever comparison is worth most for its time, for as long as one is."""

import math
import random
from collections.abc import Iterator

import numpy as np

from tuner._core.statistics import SURPRISE
from tuner._measure.interface import Purpose
from tuner._results.result import Effect
from tuner._space.catalog.model import backend_in
from tuner._space.space import INHERITED, THREADS, Space, key_of
from tuner._space.values import Settings, changes
from tuner._study.contest import Contest, Price
from tuner._study.estimates import pair_seconds, pairs_for
from tuner._study.experiment import Experiment
from tuner._study.ledger import Ledger
from tuner._study.model import Sides
from tuner._study.sampling.lessons import idle_settings
from tuner._study.thresholds import LEAST_GAIN, LEAST_LOW, TIE
from tuner._study.variants import THREAD_COUNTS, Variants

# What a changed setting must gain to stay is two thirds of one measurement's noise, within these bounds.
_LEAST_PRICE, _MOST_PRICE = 0.01, 0.018
# A backend that production must install, and load at each start, has to gain this much more.
_BACKEND_PRICE = 0.04
# A comparison is made while it is expected to improve the choice by this much for each of its seconds.
_WORTH_A_SECOND = 0.00003
# However quick comparisons are, they count as this long, and there are no more than so many after the last trial.
_LEAST_SECONDS = 2.0
_MOST_COMPARISONS = 40
_MOST_FOR_CORES = 8
# The finals stay in proportion to the search: so many comparisons follow a trial, or as many as fit in these seconds.
_COMPARISONS_A_TRIAL, _SPARED_SECONDS = 1.4, 120.0
# So many of the fastest settings lend their values to the best one.
_LEADERS = 8
# Effects that are smaller than this are taken to add up, and so can share a pair.
_SMALL = 0.08
# So many such pairs are drawn for each comparison, and each takes a change with this chance.
_MIXES = 12
_TAKEN = 0.75
# Settings with less chance of a gain than this are not confirmed. It is low, since the noise is known only roughly.
_LEAST_CHANCE = 0.002


class Choice:
    def __init__(self, experiment: Experiment, space: Space, ledger: Ledger, contest: Contest) -> None:
        self._experiment, self._space, self._ledger, self._contest = experiment, space, ledger, contest
        self._variants = Variants(space, ledger.trials)
        self._idle = idle_settings(space, ledger.trials) - {THREADS}
        self._comparisons = sum(pair.after_trials == len(ledger.trials) for pair in ledger.pairs(Purpose.CHOICE))
        self._has_failed, self._random = False, random.Random(self._comparisons)
        quick = _SPARED_SECONDS / max(_LEAST_SECONDS, ledger.pair_seconds())
        in_proportion = round(max(quick, _COMPARISONS_A_TRIAL * len(ledger.trials)))
        self._most_for_speed = self._most = min(_MOST_COMPARISONS, in_proportion)
        self._has_checked_loser = False
        self.out_of_time = False

    def best(self) -> Settings | None:
        """The best of the settings that have been measured, other than the baseline's."""
        while incumbent := self._incumbent():
            # Many rivals that are each within a tie could keep slow comparisons going for a long time.
            is_quick = self._comparisons * self._ledger.pair_seconds() <= _SPARED_SECONDS
            least = 0.0 if is_quick and self._experiment.budget.can_spare(self._seconds_for_one(incumbent)) else TIE
            has_compared = self._compare(incumbent, self._rivals(incumbent), self._price, least)
            if not (has_compared or self._checks_loser(incumbent)):
                fewest = self._on_fewest_cores(incumbent)
                # It may have crashed in those comparisons.
                if self._contest.may_win(fewest):
                    simplest = self._variants.without_the_idle(fewest)
                    return simplest if self._contest.may_win(simplest) else fewest
        return None

    def may_gain(self, settings: Settings) -> bool:
        budget = self._experiment.budget
        # A gain that the search has hardly seen takes many pairs, for which the usual length may have no room.
        is_short = budget.is_usual and not budget.allows(self._seconds_to_confirm(settings))
        least = LEAST_GAIN if is_short else LEAST_LOW
        return self._contest.gain(settings) > least and self._contest.chances_to_gain([settings])[0] > _LEAST_CHANCE

    def effects(self, settings: Settings) -> tuple[Effect, ...]:
        effects = [self._effect(settings, name) for name in self._space.changes(settings)]
        return tuple(sorted(effects, key=lambda effect: -(effect.gain or 0)))

    def _price(self, settings: Settings) -> float:
        # A short study cannot tell its settings apart, and would drop several that pay together.
        most = _LEAST_PRICE if self._experiment.budget.is_usual else _MOST_PRICE
        each = min(max(_LEAST_PRICE, self._contest.model.noise / 1.5), most)
        return each * self._variants.changes_in(settings) + _BACKEND_PRICE * backend_in(settings).is_extra

    def _incumbent(self) -> Settings | None:
        return next(iter(self._contest.ranked(self._contest.measured.values(), self._price)), None)

    def _rivals(self, incumbent: Settings) -> list[Settings]:
        """The other leaders, the incumbent with one change, and where such changes lead if each is taken that pays."""
        contest = self._contest
        leaders = contest.ranked(contest.measured.values(), lambda _: 0)[:_LEADERS]
        rivals, reached = [*leaders, *self._variants.on_torch_alone(incumbent)], incumbent
        for _ in self._space.axes:
            near = [*self._variants.put_backs(reached).values(), *self._variants.swaps(reached, leaders)]
            rivals += near if reached is incumbent else [reached]
            if (better := contest.ranked([reached, *near], self._price)[0]) == reached:
                break
            reached = better
        ranked = contest.ranked([*rivals, reached, incumbent], self._price)
        place = ranked.index(incumbent)
        # A setting that the search has shown to do nothing is tried again only where it looks as if it pays.
        return [*ranked[:place], *(each for each in ranked[place + 1 :] if not self._adds_the_idle(each, incumbent))]

    def _adds_the_idle(self, rival: Settings, incumbent: Settings) -> bool:
        return any(rival.get(name) != incumbent.get(name) for name in self._idle & self._space.changes(rival).keys())

    def _checks_loser(self, incumbent: Settings) -> bool:
        """Before a study ends without a confirmation, one more pair shows that this was not down to a stall."""
        has_time = self._experiment.budget.allows(self._ledger.pair_seconds())
        if self.may_gain(incumbent) or self._has_checked_loser or not has_time:
            return False
        self._has_checked_loser = True
        self._measure_and_repeat_a_surprise(incumbent, self._space.baseline)
        return True

    def _compare(self, incumbent: Settings, rivals: list[Settings], price: Price, least_stake: float = 0.0) -> bool:
        """False if no comparison is worth its time, if no rival has so much at stake, or if there is none left."""
        if not rivals or self._comparisons >= self._most:
            return False
        contest = self._contest
        by_noise, by_running = contest.stakes(incumbent, rivals, price)
        if (by_noise + by_running).max() < least_stake:
            return False
        pairs = [(rival, incumbent) for rival in rivals]
        pairs += self._mixes(incumbent, [rivals[index] for index in np.argsort(-by_noise)])
        worth = contest.model.shares_told(pairs, rivals, incumbent) @ by_noise
        worth[: len(rivals)] += by_running
        worth /= [max(_LEAST_SECONDS, contest.seconds(pair)) for pair in pairs]
        if worth.max() < _WORTH_A_SECOND:
            return False
        if not self._experiment.budget.allows(self._seconds_for_one(incumbent)):
            self.out_of_time = True
            return False
        self._measure_and_repeat_a_surprise(*pairs[int(worth.argmax())])
        return True

    def _measure_and_repeat_a_surprise(self, one: Settings, other: Settings) -> None:
        """Either that figure or an earlier one was a stall, and only a third can show which."""
        expected = self._contest.model.differences([one], other).mean[0]
        if SURPRISE < abs(self._measure(one, other) - expected) < math.inf:
            self._measure(one, other)

    def _seconds_for_one(self, leader: Settings) -> float:
        """For one more comparison, and then the confirmation."""
        return self._ledger.pair_seconds() + self._seconds_to_confirm(leader)

    def _seconds_to_confirm(self, leader: Settings) -> float:
        experiment, gain = self._experiment, self._contest.gain(leader)
        confirming = pairs_for(gain) * pair_seconds(self._ledger.trials[0], gain, experiment.launch_seconds)
        return confirming / experiment.measurer.slots + experiment.closing_seconds

    def _mixes(self, incumbent: Settings, rivals: list[Settings]) -> Iterator[Sides]:
        """Pairs that share out the small changes of several rivals. Each tells as much as a pair of its own would."""
        found = self._contest.model.differences(rivals, incumbent)
        are_small = np.abs(found.mean) + np.sqrt(found.variance) < _SMALL
        small = [_differing(rival, incumbent) for rival, is_small in zip(rivals, are_small, strict=True) if is_small]
        # After a failure there would be no telling whose it was.
        for _ in range(_MIXES * (len(small) > 1 and not self._has_failed)):
            sides, taken = [dict(incumbent), dict(incumbent)], set[str]()
            for change in small:
                if taken.isdisjoint(change) and self._random.random() < _TAKEN:
                    self._random.choice(sides).update(change)
                    taken |= change.keys()
            one, other = map(self._space.try_resolve, sides)
            if one and other and one != other and self._contest.may_win(one) and self._contest.may_win(other):
                yield one, other

    def _measure(self, settings: Settings, reference: Settings) -> float:
        """The log ratio, which is infinite for a failure."""
        experiment, space = self._experiment, self._space
        experiment.observer.step(f"comparing the best settings, which differ in {changes(settings, reference)}")
        # The sides take turns at going first, so that a trend cancels.
        plans, is_even = (space.plan(settings), space.plan(reference)), self._comparisons % 2 == 0
        request = experiment.request(*plans, purpose=Purpose.CHOICE, fresh=True, reference_first=is_even)
        measurement = experiment.measure(request)
        failure = measurement.failure
        self._comparisons += 1
        self._contest.read()
        self._has_failed |= bool(failure)
        if failure and not failure.in_reference and not experiment.budget.is_over:
            self._contest.leave_out(settings)
        return measurement.log_ratio

    def _on_fewest_cores(self, best: Settings) -> Settings:
        """Bisects for the start of the plateau."""
        fastest, self._most = best, self._most_for_speed + _MOST_FOR_CORES
        for name in THREAD_COUNTS if self._space.changes(best).keys() - {INHERITED} and self.may_gain(best) else ():
            fewer = self._variants.fewer_threads(best, name)
            while fewer:
                middle = len(fewer) // 2
                if self._is_as_fast(fewer[middle], fastest):
                    best, fewer = fewer[middle], fewer[:middle]
                else:
                    fewer = fewer[middle + 1 :]
        return best

    def _is_as_fast(self, smaller: Settings, fastest: Settings) -> bool:
        def price(settings: Settings) -> float:
            return -TIE if settings == smaller else 0

        contest = self._contest
        # The model knows a count that never ran only from its neighbours, and a plateau begins abruptly.
        cores = self._space.cores
        has_run = any(cores(each) == cores(smaller) for each in contest.measured.values())
        if has_run and contest.model.differences([smaller], fastest).mean[0] > SURPRISE:
            return False
        is_unknown = contest.may_win(smaller) and key_of(smaller) not in contest.measured
        has_time = self._experiment.budget.can_spare(self._seconds_for_one(fastest))
        if is_unknown and self._comparisons < self._most and has_time:
            self._measure(smaller, fastest)
        while contest.may_win(smaller) and has_time and self._compare(fastest, [smaller], price):
            pass
        if not contest.may_win(smaller) or key_of(smaller) not in contest.measured:
            return False
        found = contest.model.differences([smaller], fastest)
        return bool(found.mean[0] < TIE and found.mean[0] + math.sqrt(found.variance[0]) < 2 * TIE)

    def _effect(self, settings: Settings, name: str) -> Effect:
        space, gain, reason = self._space, None, ""
        simpler = self._variants.put_backs(settings).get(name)
        if name in space.axes and not self._variants.may_put_back(name):
            reason = "as in every trial" if name == INHERITED else "set by you"
        elif simpler is None:
            reason = "comes with the others"
        elif space.changes(simpler) and not self._contest.may_win(simpler):
            reason = "needed to run, or to keep to the limits"
        elif space.changes(simpler):
            found = self._contest.model.differences([simpler], settings)
            if not self._contest.model.tells_apart(simpler, settings):
                reason = "not measured on its own"
            elif found.mean[0] > max(_LEAST_PRICE, math.sqrt(found.variance[0])):
                gain = math.exp(found.mean[0])
            elif space.cores(settings) < space.cores(simpler):
                reason = "as fast on fewer cores"
            else:
                reason = "not checked in time" if self.out_of_time else "too little to tell"
        return Effect(name, settings.get(name), space.baseline.get(name), gain, reason)


def _differing(settings: Settings, reference: Settings) -> Settings:
    return {name: settings.get(name) for name in settings | reference if settings.get(name) != reference.get(name)}
