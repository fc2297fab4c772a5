"""Notices when a model is no longer the one that its fast path was made from. It runs before every call."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import types
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from tuner._backends.support.calls import PLAIN
from tuner._backends.support.twin import REGISTRIES

# It changes whenever a dict does, and costs a fraction of comparing one.
_dict_version = torch._C._dynamo.guards.dict_version
_version = operator.attrgetter("_version")
_address = torch.Tensor.data_ptr
# Writing through `.data`, as weight averaging and merged adapters do, leaves a tensor's version as it was.
# So this many bytes from the middle of each are compared too: one cache line.
_SAMPLED_BYTES = 64
# A NumPy array has no version at all, so more of it is.
_ARRAY_BYTES = 4096
GUARD_ATTRIBUTE = "_compiled_call_impl"


def has_hooks(model: Module) -> bool:
    """A hook expects to run once a call, on the user's own module."""
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    everywhere = any(getattr(torch_module, f"_global{name}") for name in names)
    on_weights = any(weight._backward_hooks for weight in model.parameters())
    return everywhere or on_weights or any(getattr(module, name) for module in model.modules() for name in names)


class Watch:
    """It covers attributes and hooks and, for a frozen fast path, the weights and what the attributes hold."""

    def __init__(self, model: Module, *, weights: bool) -> None:
        self._model, self._had_hooks, self._hook_count = model, has_hooks(model), RemovableHandle.next_id
        self._dicts: list[dict[Any, Any]] = []
        self._lists: list[list[Any]] = []
        self._arrays: list[memoryview] = []
        tensors: dict[int, torch.Tensor] = {}
        for module in model.modules():
            own = vars(module)
            registries = [own.get(name) for name in ("_parameters", "_buffers", "_modules")]
            is_container = isinstance(module, (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict))
            self._dicts += [own, *(each for each in registries if isinstance(each, dict) and (each or is_container))]
            values = [value for name, value in own.items() if name not in REGISTRIES and name != GUARD_ATTRIBUTE]
            for value in (*values, *module.parameters(recurse=False), *module.buffers(recurse=False)):
                if isinstance(value, torch.Tensor):
                    tensors[id(value)] = value
                # A live fast path shares these objects with the model, and so sees what is done to them.
                elif weights:
                    self._add(value)
        self._dicts = list({id(each): each for each in self._dicts}.values())
        self._dict_copies, self._list_copies = list(map(dict, self._dicts)), list(map(list, self._lists))
        self._dict_versions = list(map(_dict_version, self._dicts))
        self._tensors = [tensor for tensor in tensors.values() if weights and _is_dense(tensor)]
        # A small tensor is compared whole, and one made in inference mode has no version.
        self._versioned = [t for t in self._tensors if t.nbytes > _SAMPLED_BYTES and not t.is_inference()]
        self._versions = list(map(_version, self._versioned))
        self._addresses = list(map(_address, self._tensors))
        self._windows = [*map(_window, self._tensors), *self._arrays]
        self._sample = b"".join(self._windows)

    def changed(self) -> bool:
        return (
            # First, since the windows point into memory that a moved tensor has given up.
            list(map(_address, self._tensors)) != self._addresses
            or list(map(_version, self._versioned)) != self._versions
            or b"".join(self._windows) != self._sample
            or (list(map(_dict_version, self._dicts)) != self._dict_versions and self._dicts_differ())
            or self._lists_differ()
            or (RemovableHandle.next_id != self._hook_count and self._hooks_differ())
        )

    def _add(self, value: Any) -> None:
        if isinstance(value, dict):
            self._dicts.append(value)
        elif isinstance(value, list):
            self._lists.append(value)
        elif hasattr(value, "__array_interface__"):
            # An array of objects, or one with gaps, has no such view.
            with contextlib.suppress(TypeError, ValueError):
                self._arrays.append(memoryview(value).cast("B")[:_ARRAY_BYTES])
        elif not callable(value) and not isinstance(value, (*PLAIN, types.ModuleType)) and hasattr(value, "__dict__"):
            self._dicts.append(vars(value))

    def _dicts_differ(self) -> bool:
        """A value may have been put back, as `train()` and `eval()` in turn do."""
        for now, then in zip(self._dicts, self._dict_copies):
            names = (now.keys() | then.keys()) - {GUARD_ATTRIBUTE}
            if not all(name in now and name in then and _same(now[name], then[name]) for name in names):
                return True
        self._dict_versions = list(map(_dict_version, self._dicts))
        return False

    def _lists_differ(self) -> bool:
        # Items that are the same object are not compared, and two tensors cannot be.
        try:
            return self._lists != self._list_copies
        except (RuntimeError, ValueError):
            return True

    def _hooks_differ(self) -> bool:
        if has_hooks(self._model) != self._had_hooks:
            return True
        self._hook_count = RemovableHandle.next_id
        return False


def _same(now: Any, then: Any) -> bool:
    return now is then or (isinstance(now, PLAIN) and type(now) is type(then) and now == then)


def _is_dense(tensor: torch.Tensor) -> bool:
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return is_ordinary and tensor.is_cpu and tensor.layout is torch.strided and tensor.numel() > 0


def _window(tensor: torch.Tensor) -> Any:
    spanned = (1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))) * tensor.element_size()
    size = min(_SAMPLED_BYTES, spanned)
    return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr() + (spanned - size) // 2))
