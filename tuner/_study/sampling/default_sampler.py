"""Our own sampler: a spread of seeds first, then a Gaussian process's best guesses, last the leader's neighbours."""

from collections.abc import Iterator, Sequence

import numpy as np
from optuna import Study
from optuna.trial import FrozenTrial

from tuner._results.result import is_fp32
from tuner._space.narrow import recipe
from tuner._space.values import Settings
from tuner._study.sampling.candidates import Candidates, distinct
from tuner._study.sampling.first_guesses import first_guesses
from tuner._study.sampling.gaussian_process import GaussianProcess
from tuner._study.sampling.history import History, Observation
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
# The best fp32 settings are always reported, so one trial in this many goes to them while a reduced dtype leads.
_FP32_EVERY = 6
# By this share of the trials the leader's layout has settled, and half of the rest may go to other backends on it.
_BACKENDS_FROM = 0.5


class DefaultSampler(SpaceSampler):
    def __init__(self, candidates: Candidates, total: int) -> None:
        super().__init__(candidates)
        self._total = total
        self._model = GaussianProcess(self.space)
        # No model can guess how an untried backend does, so each gets a seed.
        backends = self.space.axes["backend"].values if "backend" in self.space.axes else ()
        spread = candidates.spread(max(_FEWEST_SEEDS, len(backends), min(_MOST_SEEDS, total // 3)))
        self._firsts = distinct([self.space.baseline, recipe(self.space)])
        self._seeds = distinct([*self._firsts, *first_guesses(self.space), *spread])

    def choose(self, study: Study, trial: FrozenTrial) -> Settings | None:
        history = History.of(study)
        tried = history.tried
        # A study that is resumed with more trials is past its seeds, though it would now draw others.
        if len(tried) < len(self._seeds) and (seeds := distinct(self._seeds[len(self._firsts) :], tried)):
            return seeds[0]
        ranked = self._model.rank(history)
        if len(tried) % _FP32_EVERY == 0 and (alternatives := distinct(self._fp32_candidates(ranked), tried)):
            return alternatives[int(np.argmin(self._model.predict(alternatives)[0]))]
        found = self._other_backends(ranked, history)
        if found:
            return found[int(np.argmax(self._model.predict(found)[1]))]
        if ranked and len(tried) >= (1 - _NEIGHBOUR_SHARE) * self._total:
            found = distinct(self.candidates.neighbours(ranked[0].settings), tried)
        found = found or distinct(self._around(ranked[:_LEADERS]), tried)
        # Nearly all of a space that is too large to list has been tried.
        found = found or distinct(self.candidates.untried(history.settings, tried))
        return found[int(np.argmax(self._model.predict(found)[1]))] if found else None

    def _other_backends(self, ranked: Sequence[Observation], history: History) -> list[Settings]:
        """The leader under each backend that has run only among other major settings, and was judged by them."""
        if not ranked or "backend" not in self.space.axes or len(history.tried) < _BACKENDS_FROM * self._total:
            return []
        leader = ranked[0].settings
        alike = [s for s in history.settings if all(s.get(name) == leader.get(name) for name in ("dtype", "isa"))]
        judged = {s.get("backend") for s in alike if self.space.instances(s) == self.space.instances(leader)}
        ran = {each.settings.get("backend") for each in ranked}
        others = [s for s in self.candidates.neighbours(leader) if s.get("backend") in ran - judged]
        others = distinct(others, history.tried)
        return others if 2 * len(others) <= self._total - len(history.tried) else []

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
