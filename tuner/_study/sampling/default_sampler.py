"""Our own sampler: the usual advice first, then a Gaussian process's best guesses, last the leader's neighbours."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from optuna import Study
from optuna.trial import FrozenTrial

from tuner._measure.interface import Purpose
from tuner._results.result import is_fp32
from tuner._space.narrow import recipe
from tuner._space.space import key_of
from tuner._space.values import Settings
from tuner._study.ledger import Ledger
from tuner._study.model import Model
from tuner._study.sampling.candidates import Candidates, distinct
from tuner._study.sampling.first_guesses import GUESSES
from tuner._study.sampling.gaussian_process import GaussianProcess
from tuner._study.sampling.history import History, Observation
from tuner._study.sampling.known_slow import KnownSlow
from tuner._study.sampling.space_sampler import SpaceSampler
from tuner._study.sampling.uncompiled import Uncompiled

# A third of the trials are seeds, within these bounds: enough to fit a model, and no more than it needs.
_FEWEST_SEEDS = 3
_MOST_SEEDS = 10
# The best few are searched around, since the very best may be luck.
_LEADERS = 4
# These bound the time that scoring the candidates takes.
_MOST_NEIGHBOURS = 600
_RANDOM_CANDIDATES = 150
# The last trials go to the leader's neighbours: there is no time left to follow up a distant guess.
_NEIGHBOUR_SHARE = 0.15
# The best fp32 settings are always reported, so one trial in this many goes to them while a reduced dtype leads.
_FP32_EVERY = 6
# So many trials have given the first guesses and the best fp32 settings their turns.
_FEWEST_TO_END = 18


class DefaultSampler(SpaceSampler):
    def __init__(self, candidates: Candidates, total: int, ledger: Ledger) -> None:
        super().__init__(candidates)
        self._ledger = ledger
        space, self._total, self._model = self.space, total, GaussianProcess(self.space)
        # Nobody has advice on the user's own settings, so seeds are spread over those.
        own = [axis for axis in space.searched if axis.kind != "settings" or axis.name == "batch_size"]
        self._spread = distinct(candidates.spread(own, max(_FEWEST_SEEDS, min(_MOST_SEEDS, total // 3)))) if own else []

    def choose(self, study: Study, trial: FrozenTrial) -> Settings | None:
        history = self._history(study)
        tried, is_slow = history.tried, KnownSlow(self.space, history.finished)

        def open_among(candidates: Iterable[Settings | None]) -> list[Settings]:
            return [settings for settings in distinct(candidates, tried) if not is_slow(settings)]

        # A study that is resumed with more trials is past its seeds, though it would now draw others.
        spread = self._spread if len(tried) <= len(self._spread) + 1 else []
        guesses = [guess for _, step in self._steps(history, is_slow) for guess in step]
        if seeds := open_among([*spread, *guesses]):
            return seeds[0]
        ranked = self._model.rank(history)
        uncompiled = Uncompiled(self.candidates, history, is_slow)
        if compiled := open_among([uncompiled.best_with_compiling(ranked)]):
            return compiled[0]

        def to_explore(candidates: Iterable[Settings | None]) -> list[Settings]:
            return open_among(map(uncompiled.in_place_of, candidates))

        if len(tried) % _FP32_EVERY == 0 and (alternatives := to_explore(self._fp32_candidates(ranked))):
            return alternatives[int(np.argmin(self._model.predict(alternatives)[0]))]

        def may_lead(candidates: Iterable[Settings]) -> list[Settings]:
            return list(itertools.filterfalse(is_slow.cannot_lead, candidates))

        found = []
        if ranked and len(tried) >= (1 - _NEIGHBOUR_SHARE) * self._total:
            found = may_lead(to_explore(self.candidates.neighbours(ranked[0].settings)))
        found = found or may_lead(to_explore(self._around(ranked[:_LEADERS])))
        if not found:
            rest = distinct(self.candidates.untried(history.settings, tried))
            found = may_lead(rest) or open_among(rest) or rest
        if not found:
            return None
        worth = self._model.predict(found)[1] / list(map(self._ledger.relative_seconds, found))
        return found[int(np.argmax(worth))]

    def has_hope(self, study: Study) -> bool:
        """Backends and dtypes that the user has named are tried to the end."""
        axes = [self.space.axes.get(name) for name in ("backend", "dtype")]
        if any(axis and axis.explicit for axis in axes):
            return True
        history = self._history(study)
        untried = self.candidates.untried(history.settings, history.tried)
        is_slow = KnownSlow(self.space, history.finished)
        return len(history.tried) < _FEWEST_TO_END or not all(map(is_slow.cannot_lead, untried))

    def can_choose_now(self, study: Study) -> bool:
        history = self._history(study)
        running, is_slow = set(map(key_of, history.running)), KnownSlow(self.space, history.finished)
        if len(history.tried) <= len(self._spread) + 1 and distinct(self._spread, history.tried):
            return True
        for earlier, guesses in self._steps(history, is_slow):
            if running & set(map(key_of, earlier)):
                return False
            if not all(map(is_slow, distinct(guesses, history.tried))):
                return True
        return True

    def _history(self, study: Study) -> History:
        """Where an earlier run of the study has compared its best settings, their scores follow from that too."""
        history = History.of(study)
        if not self._ledger.pairs(Purpose.CHOICE):
            return history
        model = Model(self.space, self._ledger.observations())
        means = model.differences([each.settings for each in history.finished], self.space.baseline).mean
        pairs = zip(history.finished, means, strict=True)
        return replace(
            history, finished=[replace(each, score=mean) if each.score < np.inf else each for each, mean in pairs]
        )

    def _steps(self, history: History, is_slow: KnownSlow) -> Iterator[tuple[list[Settings], list[Settings]]]:
        """The settings whose best a step starts from, and its guesses, which so differ in one thing."""
        scores = {key_of(each.settings): each.score for each in history.finished}
        earlier = [self.space.start, *self._spread]
        for step in GUESSES:
            leader = min(earlier, key=lambda settings: (is_slow(settings), scores.get(key_of(settings), np.inf)))
            guesses = distinct(map(self.candidates.listed, step(self.space, leader)))
            yield earlier, guesses
            # The start has no advice in it, and leads only by chance where that does nothing.
            earlier = distinct([*guesses, *(each for each in earlier if each != self.space.start), recipe(self.space)])
            earlier = earlier or [self.space.start]
        yield earlier, []

    def _around(self, leaders: Sequence[Observation]) -> Iterator[Settings | None]:
        candidates = self.candidates
        near = [settings for leader in leaders for settings in candidates.neighbours(leader.settings)]
        yield from candidates.shuffled(near)[:_MOST_NEIGHBOURS]
        if candidates.everything is not None:
            yield from candidates.everything
            return
        for _ in range(_RANDOM_CANDIDATES):
            yield candidates.drawn()
            if near:
                yield candidates.any_neighbour(candidates.random.choice(near))

    def _fp32_candidates(self, ranked: Sequence[Observation]) -> Iterator[Settings]:
        if ranked and self.space.setting("dtype") and not is_fp32(ranked[0].settings):
            origins = [ranked[0], *[each for each in ranked if is_fp32(each.settings)][:2]]
            near = (settings for origin in origins for settings in self.candidates.neighbours(origin.settings))
            yield from filter(is_fp32, near)
