"""Shows that a model is transformers' own code and nothing else, and that it stays as it was.

Such a model's call is a pure function of its weights and inputs. So it may be converted in another process, be left
out, and be run a second time for an audit.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from tuner._backends.interface import Refusal
from tuner._backends.support.calls import is_ordinary
from tuner._worker.fast_path.stand_in import ATTRIBUTE
from tuner._worker.fast_path.weights import Watch

_MODEL_LIBRARIES = ("transformers", "torch")
# What transformers itself calls on. With `kernels` installed, some of its layers are called through that.
_LIBRARIES = {*_MODEL_LIBRARIES, "huggingface_hub", "kernels", "packaging", "numpy", "typing_extensions", "tuner"}
_NOT_OF_THE_CALL = (ATTRIBUTE, "generation_config")


def is_of_generate(model: Module) -> bool:
    """Whether `generate` would call it: a model of transformers that can generate, or the encoder of one."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    own: Any = model
    return isinstance(model, base) and (own.can_generate() or type(model).__name__.endswith(("Encoder", "Stack")))


def is_in_generate() -> bool:
    """Whether the nearest caller outside torch and tune is transformers' loop, which takes logits in any dtype."""
    frame: Any = sys._getframe(1)
    while frame and _package_of(frame) in ("tuner", "torch"):
        frame = frame.f_back
    return frame is not None and _package_of(frame) == "transformers" and ".generation" in frame.f_globals["__name__"]


class Stock:
    """A model as it was when it was found to be stock. Making one raises `Refusal` if it is not."""

    def __init__(self, model: Module) -> None:
        modules = list(model.modules())
        classes = {base for module in modules for base in type(module).__mro__}
        for cls in set(map(type, modules)):
            if cls.__module__.partition(".")[0] not in _MODEL_LIBRARIES:
                raise Refusal(f"its {cls.__name__} is not transformers' own")
        self._hooks = [hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        if any(self._hooks) or any(module.training for module in modules):
            raise Refusal("some of its modules have hooks, or are in training mode")
        self.weights = [*model.parameters(), *model.buffers()]
        if not all(map(is_ordinary, self.weights)):
            raise Refusal("its weights are not dense tensors on the CPU")
        configs = {id(each.config): vars(each.config) for each in modules if "config" in vars(each)}.values()
        parts = [part for each in modules for part in (each._modules, each._parameters, each._buffers) if part]
        files = [vars(sys.modules[name]) for name in {cls.__module__ for cls in classes} if ".models." in name]
        # Its attributes are held, and not the model, so that a model which the program drops is freed.
        self._now: list[Any] = [*map(vars, modules[1:]), *parts, *configs, *map(vars, classes), *files]
        self._now += [value for config in configs for value in config.values() if isinstance(value, dict)]
        self._then, self._own = list(map(dict, self._now)), dict(vars(model))
        self._watch = Watch(self.weights)

    def changed(self, model: Module) -> bool:
        try:
            is_same = self._now == self._then and vars(model) == self._own
        # A tensor has been replaced, and comparing it gives no truth value.
        except RuntimeError:
            return True
        return not is_same or any(self._hooks) or self._watch.changed(self.weights)


def described(value: Any) -> Any:
    """All that a model's answers depend on, in a form that is the same in each process."""
    if isinstance(value, Module):
        return type(value).__name__, described({k: v for k, v in vars(value).items() if k not in _NOT_OF_THE_CALL})
    if hasattr(value, "to_json_string"):
        return described(vars(value))
    if isinstance(value, Mapping):
        return [(str(name), described(each)) for name, each in value.items()]
    if isinstance(value, (set, frozenset)):
        return sorted(map(repr, value))
    if isinstance(value, (list, tuple)):
        return [described(each) for each in value]
    return value if isinstance(value, torch.Tensor) else getattr(value, "__qualname__", value)


@contextlib.contextmanager
def libraries_only() -> Iterator[None]:
    """Meanwhile any other Python, such as a patched method, raises `Refusal` in this thread before it has run."""
    allowed, found = _LIBRARIES | sys.stdlib_module_names, []

    def stop(frame: FrameType, event: str, _: Any) -> None:
        is_called_by_library = frame.f_back is not None and _package_of(frame.f_back) in _MODEL_LIBRARIES
        if event == "call" and is_called_by_library and _package_of(frame) not in allowed:
            found.append(f"it calls {frame.f_code.co_name}, which is not transformers' own")
            raise Refusal(found[0])

    earlier = sys.getprofile()
    if earlier is not None:
        raise Refusal("a profiler is watching it")
    sys.setprofile(stop)
    try:
        yield
    finally:
        sys.setprofile(None)
    # The library may have caught it.
    if found:
        raise Refusal(found[0])


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
