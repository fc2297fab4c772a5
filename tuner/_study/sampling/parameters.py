"""Settings as Optuna's parameters, and back."""

from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tuner._space.space import THREADS, Axis, Space
from tuner._space.values import Settings, Value, as_number, render


class Parameters:
    """Counts are numbers, so that samplers and plots see their order. All else is text.

    A thread count that is left to the runtime is 0.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self.searched = {axis.name: self.distribution(axis.name) for axis in space.searched}

    def of(self, settings: Settings) -> dict[str, tuple[Any, BaseDistribution]]:
        """All that ran: what was searched, and also what was fixed or implied."""
        described = {}
        for name in self._space.axes | settings:
            shape = self.distribution(name, settings.get(name))
            described[name] = _param(settings.get(name), shape), shape
        return described

    def drawn(self, settings: Settings) -> dict[str, Any]:
        """What a sampler returns to get these settings."""
        return {name: _param(settings.get(name), shape) for name, shape in self.searched.items()}

    def choice(self, params: Mapping[str, Any]) -> Settings:
        return self._space.start | {name: self.value(name, param) for name, param in params.items()}

    def value(self, name: str, param: Any) -> Value:
        known = self._known(name)
        if isinstance(self.searched.get(name) or self.distribution(name), CategoricalDistribution):
            return next(value for value in known if render(value) == param)
        return next((value for value in known if as_number(value) == param), param or None)

    def distribution(self, name: str, value: Value = None) -> BaseDistribution:
        """Choices are sorted, since Optuna refuses a resumed study whose choices have moved. A range may widen."""
        baseline, axis = self._space.baseline.get(name), self._axis(name)
        numbers = [as_number(each) for each in (*axis.values, baseline, baseline if value is None else value)]
        if name == THREADS and self._space.setting(name):
            return IntDistribution(0, len(self._space.context.hardware.cpus))
        if None in numbers or not (axis.numbers or axis.values == (baseline,)):
            return CategoricalDistribution(sorted(set(map(render, self._known(name)))))
        ends = sorted(number for number in numbers if number is not None)
        if all(number.is_integer() for number in ends):
            return IntDistribution(int(ends[0]), int(ends[-1]))
        return FloatDistribution(ends[0], ends[-1])

    def _axis(self, name: str) -> Axis:
        return self._space.axes.get(name) or Axis(name, "settings", (self._space.baseline.get(name),))

    def _known(self, name: str) -> list[Value]:
        """The listed values, and those that resolving can put in their place."""
        setting = self._space.setting(name)
        implied = [*([setting.default] if setting else []), *[True] * (name == "pinned")]
        return [*self._axis(name).values, self._space.baseline.get(name), *implied]


def _param(value: Value, shape: BaseDistribution) -> Any:
    if isinstance(shape, CategoricalDistribution):
        return render(value)
    number = as_number(value) or 0
    return int(number) if isinstance(shape, IntDistribution) else number
