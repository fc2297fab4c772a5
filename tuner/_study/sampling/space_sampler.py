"""What our samplers share: they choose whole settings, which Optuna then hands out parameter by parameter."""

from abc import abstractmethod
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial
from threadpoolctl import ThreadpoolController

from tuner._space.values import Settings
from tuner._study.sampling.candidates import Candidates
from tuner._study.sampling.parameters import Parameters


class SpaceSampler(BaseSampler):
    def __init__(self, candidates: Candidates) -> None:
        self.candidates, self.space = candidates, candidates.space
        self.parameters = Parameters(self.space)
        # A sampler with a grid of its own sets this when that is used up.
        self.is_done = False
        self._threads = ThreadpoolController()

    @abstractmethod
    def choose(self, study: Study, trial: FrozenTrial) -> Settings | None:
        """Settings that can run and have not been tried, if there are any."""

    def can_choose_now(self, study: Study) -> bool:
        """Whether the next choice is about as good without the results of the trials that are running."""
        return True

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.parameters.searched

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        # numpy's idle threads would spin into the next trial.
        with self._threads.limit(limits=1):
            return self.parameters.drawn(self.choose(study, trial) or self.space.start)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name} is not in this study's space")
