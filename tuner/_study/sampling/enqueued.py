"""From the parameters that a user gave to `study.enqueue_trial` to settings."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from optuna.distributions import CategoricalDistribution

from tuner._core.errors import InputError, unknown
from tuner._space.space import THREADS, Space
from tuner._space.values import Settings, Value, as_number, render
from tuner._study.sampling.parameters import Parameters


def enqueued_settings(space: Space, wanted: Mapping[str, Any]) -> Settings:
    """What is left out stays as in the baseline, unless a given value needs it changed."""
    given = {name: _value(space, name, param) for name, param in wanted.items()}
    for choice in _completions(space, given):
        settings = space.try_resolve(choice)
        if settings is not None and all(settings.get(name) == value for name, value in given.items()):
            return settings
    # A value that has no effect beside the others is dropped, and one that cannot run raises with the reason.
    return space.resolve(space.start | given)


def _completions(space: Space, given: Settings) -> Iterator[Settings]:
    changes = ({axis.name: value} for axis in space.searched if axis.name not in given for value in axis.values)
    return (space.start | change | given for change in itertools.chain([{}], changes))


def _value(space: Space, name: str, param: Any) -> Value:
    """People write True and 4 where the parameters hold "true" and "4"."""
    parameters, setting = Parameters(space), space.setting(name)
    if name not in space.axes | space.baseline and name not in (THREADS, "pinned"):
        raise unknown("setting", name, space.axes)
    text, shape = render(param), parameters.distribution(name)
    if setting and (text == "default" or (name, text) == (THREADS, "0")):
        return setting.default
    value = setting.parse(param) if setting else param
    if isinstance(shape, CategoricalDistribution):
        if render(value) not in shape.choices:
            raise unknown(f"value of {name}", text, map(str, shape.choices))
        value = parameters.value(name, render(value))
    elif (number := as_number(value)) is None:
        raise InputError(f"{name} takes a number, not {text!r}.")
    elif not setting:
        whole = int(number) if number.is_integer() else number
        value = next((listed for listed in space.axes[name].values if as_number(listed) == number), whole)
    is_known = value == space.baseline.get(name) or (name in space.axes and value in space.axes[name].values)
    if setting and not is_known and value != setting.default and (obstacle := setting.obstacle(value, space.context)):
        raise InputError(f"{name}={text} cannot be used here: {obstacle}.")
    return value
