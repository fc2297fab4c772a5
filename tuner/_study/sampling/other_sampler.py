"""Lets any Optuna sampler drive a study. It knows nothing of layouts, so its draws are moved to ones that can run."""

from collections.abc import Iterator, Sequence
from typing import Any

from optuna import Study
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from tuner._space.space import THREADS, Axis, key_of
from tuner._space.values import Settings, Value, as_number, render
from tuner._study.sampling.candidates import Candidates
from tuner._study.sampling.history import History
from tuner._study.sampling.space_sampler import SpaceSampler


class OtherSampler(SpaceSampler):
    """The trial's parameters are what ran, not what was drawn, so the sampler learns from the truth."""

    def __init__(self, candidates: Candidates, inner: BaseSampler) -> None:
        super().__init__(candidates)
        self._inner = inner
        self._drawn: set[int] = set()

    def choose(self, study: Study, trial: FrozenTrial) -> Settings | None:
        inner, history = self._inner, History.of(study)
        # Only now, so that the baseline and enqueued trials use up none of a grid. It may write to the trial.
        inner.before_trial(study, trial)
        trial = study.get_trials(deepcopy=False)[trial.number]
        self._drawn.add(trial.number)
        params = inner.sample_relative(study, trial, inner.infer_relative_search_space(study, trial))
        choice: Settings = {}
        for axis in self.space.searched:
            if axis.name not in params:
                shape = self.parameters.searched[axis.name]
                params[axis.name] = inner.sample_independent(study, trial, axis.name, shape)
            choice[axis.name] = self._nearest_listed(axis, params[axis.name])
        settings = next(filter(None, map(self.candidates.resolved, self._mended(choice))), self.space.baseline)
        if key_of(settings) not in history.tried:
            return settings
        return next(self.candidates.untried([settings, *history.settings], history.tried), None)

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        if trial.number not in self._drawn:
            return
        try:
            self._inner.after_trial(study, trial, state, values)
        except RuntimeError as error:
            # Grid samplers end a study with Study.stop, which raises outside Study.optimize.
            if "Study.stop" not in str(error):
                raise
            self.is_done = True

    def _nearest_listed(self, axis: Axis, param: Any) -> Value:
        for value in axis.values:
            if render(value) == render(param) or (value is None and param == 0 and axis.name == THREADS):
                return value
        counts = [value for value in axis.values if as_number(value) is not None]
        if counts and (number := as_number(param)) is not None:
            return min(counts, key=lambda value: abs((as_number(value) or 0) - number))
        return self.space.start.get(axis.name)

    def _mended(self, choice: Settings) -> Iterator[Settings]:
        """The choice, then with one setting put back, then with more and more of them."""
        start = self.space.start
        # Too many threads for the instances is the usual clash.
        names = sorted(self.candidates.shuffled(list(choice)), key=lambda name: name != THREADS)
        yield choice
        yield from (choice | {name: start.get(name)} for name in names)
        yield from (choice | {name: start.get(name) for name in names[: end + 1]} for end in range(len(names)))
