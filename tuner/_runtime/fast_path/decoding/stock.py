"""Shows that a model is transformers' own code and nothing else, and that it stays as it was.

Such a model's call is a pure function of its weights and inputs. So it may be converted in another process, be left
out, and be run a second time for an audit.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.calls import is_ordinary
from tuner._runtime.backends.support.process import without_collections
from tuner._runtime.base.libraries import is_standard
from tuner._runtime.fast_path.stand_in import ATTRIBUTE
from tuner._runtime.fast_path.weights import Watch

MODEL_LIBRARIES = ("transformers", "torch", "peft")
# What transformers itself calls on. With `kernels` installed, some of its layers are called through that.
_LIBRARIES = {*MODEL_LIBRARIES, "huggingface_hub", "kernels", "packaging", "numpy", "typing_extensions", "tuner"}
_NOT_OF_THE_CALL = (ATTRIBUTE, "generation_config", "_forward_hooks", "_output_capturing_hooks_installed")
# After one call that asks for hidden states, its hooks stay on the model, and do nothing in the other calls.
_IDLE_HOOKS = "transformers.utils.output_capturing"
_OF_ANY_MODULE = set(vars(Module()))
# Namespaces of modules and classes, by their owner's id and by a name that is looked up in them.
Places = dict[tuple[int, str], Mapping[str, Any]]


def is_of_generate(model: Module) -> bool:
    """Whether `generate` would call it: a model of transformers that can generate, or the encoder of one."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    own: Any = model
    return isinstance(model, base) and (own.can_generate() or type(model).__name__.endswith(("Encoder", "Stack")))


class Stock:
    """A model as it was when it was found to be stock. Making one raises `Refusal` if it is not."""

    def __init__(self, model: Module, places: Places) -> None:
        """`places` are where its calls were seen to find their functions."""
        modules = list(model.modules())
        for cls in set(map(type, modules)):
            if cls.__module__.partition(".")[0] not in MODEL_LIBRARIES:
                raise Refusal(f"its {cls.__name__} is not transformers' own")
        self._hooks = [hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        hooked = {getattr(hook, "__module__", None) for hooks in self._hooks for hook in hooks.values()}
        self._hook_count = sum(map(len, self._hooks))
        if hooked - {_IDLE_HOOKS} or any(module.training for module in modules):
            raise Refusal("some of its modules have hooks, or are in training mode")
        self.weights = [*model.parameters(), *model.buffers()]
        if not all(map(is_ordinary, self.weights)):
            raise Refusal("its weights are not dense tensors on the CPU")
        configs = {id(each.config): vars(each.config) for each in modules if "config" in vars(each)}.values()
        parts = [part for each in modules for part in (each._modules, each._parameters, each._buffers) if part]
        # Its attributes are held, and not the model, so that a model which the program drops is freed.
        self._now: list[Any] = [*map(vars, modules[1:]), *parts, *configs, *_registries()]
        self._now += [value for config in configs for value in config.values() if isinstance(value, dict)]
        # Adapters keep their scales, and which of them are active, in such.
        own = [value for each in modules for name, value in vars(each).items() if name not in _OF_ANY_MODULE]
        self._now += [value for value in own if type(value) in (dict, list)]
        self._then, self._own = [each.copy() for each in self._now], dict(vars(model))
        self._getters, self._names = [each.get for each in places.values()], [name for _, name in places]
        self._functions = self._found()
        self._watch = Watch(self.weights)

    def changed(self, model: Module) -> bool:
        try:
            is_same = self._now == self._then and vars(model) == self._own and self._found() == self._functions
        # A tensor has been replaced, and comparing it gives no truth value.
        except RuntimeError:
            return True
        return not is_same or sum(map(len, self._hooks)) != self._hook_count or self._watch.changed(self.weights)

    def has_its_weights(self) -> bool:
        return self._watch.is_current()

    def _found(self) -> list[Any]:
        return [get(name) for get, name in zip(self._getters, self._names)]


def _registries() -> list[Any]:
    """Where transformers looks up the functions for attention and for its masks."""
    found = (
        sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS,
        sys.modules["transformers.masking_utils"].ALL_MASK_ATTENTION_FUNCTIONS,
    )
    return [mapping for each in found for mapping in (each._global_mapping, each._local_mapping)]


def without_hooks(model: Module) -> Module:
    """A copy that shares its weights, and that can be pickled."""
    memo: dict[int, Any] = {id(each): each for each in (*model.parameters(), *model.buffers())}
    memo |= {id(each._forward_hooks): type(each._forward_hooks)() for each in model.modules()}
    return copy.deepcopy(model, memo)


def described(value: Any) -> Any:
    """All that a model's answers depend on, in a form that is the same in each process."""
    if isinstance(value, Module):
        return type(value).__name__, described({k: v for k, v in vars(value).items() if k not in _NOT_OF_THE_CALL})
    if hasattr(value, "to_json_string") or dataclasses.is_dataclass(type(value)):
        return described(vars(value))
    if isinstance(value, Mapping):
        return [(str(name), described(each)) for name, each in value.items()]
    if isinstance(value, (set, frozenset)):
        return sorted(map(repr, value))
    if isinstance(value, (list, tuple)):
        return [described(each) for each in value]
    return value if isinstance(value, torch.Tensor) else getattr(value, "__qualname__", value)


@contextlib.contextmanager
def libraries_only(places: Places) -> Iterator[None]:
    """Meanwhile any other Python, such as a patched method, raises `Refusal` in this thread before it has run.

    `places` gets each place where a later patch could replace a function that the model called.
    """
    found: list[str] = []

    def stop(frame: FrameType, event: str, builtin: Any) -> None:
        caller = frame if event == "c_call" else frame.f_back
        if event not in ("call", "c_call") or caller is None or package_of(caller) not in (*MODEL_LIBRARIES, "tuner"):
            return
        name = builtin.__name__ if event == "c_call" else frame.f_code.co_name
        if event == "call" and package_of(caller) != "tuner" and not _is_allowed(frame):
            found.append(f"it calls {name}, which is not transformers' own")
            raise Refusal(found[0])
        if package_of(frame) not in MODEL_LIBRARIES:
            return
        spaces = (frame.f_globals, caller.f_globals, vars(torch), vars(torch.nn.functional))
        places.update({(id(space), name): space for space in spaces if name in space})
        owner = frame.f_locals.get("self") if event == "call" else getattr(builtin, "__self__", None)
        classes = [cls for cls in type(owner).__mro__ if cls.__module__.partition(".")[0] in MODEL_LIBRARIES]
        places.update({(id(cls), name): vars(cls) for cls in classes})

    earlier = sys.getprofile()
    if earlier is not None:
        raise Refusal("a profiler is watching it")
    # A collection would run the program's finalisers in this thread, and they would be taken for the model's code.
    with without_collections():
        sys.setprofile(stop)
        try:
            yield
        finally:
            sys.setprofile(None)
    # The library may have caught it.
    if found:
        raise Refusal(found[0])


def _is_allowed(frame: FrameType) -> bool:
    package = package_of(frame)
    file = str(getattr(sys.modules.get(package), "__file__", None))
    return package in _LIBRARIES or is_standard(file)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
