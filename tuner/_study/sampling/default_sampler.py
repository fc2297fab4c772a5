"""Our own sampler: the usual advice first, then a Gaussian process's best guesses, last the leader's neighbours."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from optuna import Study
from optuna.trial import FrozenTrial

from tuner._measure.interface import Purpose
from tuner._space.catalog.model import backend_in, model_of
from tuner._space.futile import is_futile
from tuner._space.narrow import recipe
from tuner._space.space import key_of
from tuner._space.values import Settings
from tuner._study.ledger import Ledger
from tuner._study.model import Model
from tuner._study.sampling.candidates import Candidates, distinct
from tuner._study.sampling.first_guesses import GUESSES
from tuner._study.sampling.gaussian_process import GaussianProcess
from tuner._study.sampling.history import History, Observation
from tuner._study.sampling.lessons import idle_settings, lesson_of, untried_values, with_value
from tuner._study.sampling.space_sampler import SpaceSampler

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
# A study tries every value of the best-known settings if those that are left take no more than this share of it.
_OWED_SHARE = 0.3
# Compiling takes about as long as this many trials.
_COMPILING_TRIALS = 10
# One trial in this many goes to settings that change the answers, while those lead.
_OTHER_ANSWERS_EVERY = 6


class DefaultSampler(SpaceSampler):
    def __init__(self, candidates: Candidates, total: int, ledger: Ledger) -> None:
        super().__init__(candidates)
        self._ledger = ledger
        space, self._total, self._model = self.space, total, GaussianProcess(self.space)
        # Nobody has advice on the user's own settings, so seeds are spread over those.
        own = [axis for axis in space.searched if axis.kind != "settings" or axis.name == "batch_size"]
        self._spread = distinct(candidates.spread(own, max(_FEWEST_SEEDS, min(_MOST_SEEDS, total // 3)))) if own else []

    def choose(self, study: Study, trial: FrozenTrial) -> Settings | None:
        space, history = self.space, self._history(study)
        tried = history.tried
        # A study that is resumed with more trials is past its seeds, though it would now draw others.
        spread = self._spread if len(tried) <= len(self._spread) + 1 else []
        guesses = [guess for _, step in self._steps(history) for guess in step]
        # Screening's best go first, since a study may have time for little else.
        if seeds := self._open_among([*guesses[: len(space.advice or ())], *spread, *guesses], history):
            return seeds[0]
        ranked = self._model.rank(history, self._prior(history))
        if owed := self._owed(history, ranked):
            return self._most_promising(owed, ranked)
        idle = idle_settings(space, history.finished)
        taught = {lesson_of(space, each, idle) for each in history.settings}
        is_others_turn = len(tried) % _OTHER_ANSWERS_EVERY == 0 and ranked and space.changes_answers(ranked[0].settings)
        leaders = [each for each in ranked if is_others_turn or not space.changes_answers(each.settings)]
        trailing = _compiling(history.finished) - _compiling(leaders[:_LEADERS])

        def in_turn(candidates: Iterable[Settings | None]) -> list[Settings]:
            found = [each for each in self._open_among(candidates, history) if backend_in(each).name not in trailing]
            found = [each for each in found if lesson_of(space, each, idle) not in taught]
            return found if is_others_turn else list(itertools.filterfalse(space.changes_answers, found))

        found = []
        if leaders and len(tried) >= (1 - _NEIGHBOUR_SHARE) * self._total:
            found = in_turn(self.candidates.neighbours(leaders[0].settings))
        found = found or in_turn(self._around(leaders[:_LEADERS]))
        if not found:
            rest = distinct(self.candidates.untried(history.settings, tried))
            found = in_turn(rest) or self._open_among(rest, history) or rest
        return self._most_promising(found, leaders) if found else None

    def _most_promising(self, candidates: list[Settings], leaders: Sequence[Observation]) -> Settings:
        worth = self._model.improvements(candidates, leaders[:1]) / list(map(self._relative_seconds, candidates))
        return candidates[int(np.argmax(worth))]

    def _owed(self, history: History, ranked: Sequence[Observation]) -> list[Settings]:
        """A trial for each value that has had none, once only enough trials are left for those and for following up."""
        values = untried_values(self.space, history)
        left = (1 - _NEIGHBOUR_SHARE) * self._total - len(history.tried)
        if not left <= len(values) <= _OWED_SHARE * self._total:
            return []
        leaders = [each.settings for each in sorted(ranked, key=lambda each: self.space.changes_answers(each.settings))]
        found = (with_value(self.space, leaders, name, value) for name, value in values)
        return [each for each in distinct(found, history.tried) if model_of(each) not in history.refused_models]

    def can_choose_now(self, study: Study) -> bool:
        history = self._history(study)
        running = set(map(key_of, history.running))
        if len(history.tried) <= len(self._spread) + 1 and distinct(self._spread, history.tried):
            return True
        for earlier, guesses in self._steps(history):
            if running & set(map(key_of, earlier)):
                return False
            if self._open_among(guesses, history):
                return True
        return True

    def _open_among(self, candidates: Iterable[Settings | None], history: History) -> list[Settings]:
        untried, refused = distinct(candidates, history.tried), history.refused_models
        return [each for each in untried if model_of(each) not in refused and not is_futile(self.space, each)]

    def _prior(self, history: History) -> list[Observation]:
        """Screening's figures stand in for the trials of each backend and dtype that has had none."""
        scale = next((each.score for each in history.finished if each.settings == self.space.baseline), np.inf)
        ran = {model_of(each.settings) for each in history.finished}
        figures = [(settings, cost) for settings, cost in self.space.screened if model_of(settings) not in ran]
        return [Observation(-1, settings, scale + cost) for settings, cost in figures if scale < np.inf]

    def _relative_seconds(self, settings: Settings) -> float:
        """Compiling for another layout or dtype begins anew."""
        seconds = self._ledger.relative_seconds(settings)
        if not backend_in(settings).compiles:
            return seconds
        compiled = {self.space.plan(trial.settings).compilation for trial in self._ledger.trials if trial.sample}
        return seconds if self.space.plan(settings).compilation in compiled else seconds + _COMPILING_TRIALS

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

    def _steps(self, history: History) -> Iterator[tuple[list[Settings], list[Settings]]]:
        """The settings whose best a step starts from, and its guesses, which so differ in one thing."""
        scores = {key_of(each.settings): each.score for each in history.finished}
        earlier = [self.space.start, *self._spread]
        for step in GUESSES:
            leader = min(earlier, key=lambda each: (self.space.changes_answers(each), scores.get(key_of(each), np.inf)))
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


def _compiling(trials: Iterable[Observation]) -> set[str]:
    """Their backends that compile. Such trials are slow to start, so those get more only while among the leaders."""
    return {backend.name for each in trials if (backend := backend_in(each.settings)).compiles}
