"""A copy of a model that can be run with no harm to the model, and that tells whether running changed it."""

from __future__ import annotations

import contextlib
import io
import pickle
import types
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch.nn import Module

from tuner._backends.support.calls import PLAIN
from tuner._backends.support.twin import REGISTRIES, own_modules, twin_of

_BY_REFERENCE = (torch.Tensor, Module, type, types.FunctionType, types.ModuleType)


class _Noted:
    """Stands in a pickle for what was only noted."""


class _Pickled:
    """Pickle reaches into any container or object. Tensors, modules and code are only noted."""

    def __init__(self, value: Any) -> None:
        self.noted: list[Any] = []
        file = io.BytesIO()

        class Pickler(pickle.Pickler):
            # Unlike `persistent_id`, this is not called for each word of a tokenizer's vocabulary.
            def reducer_override(_, part: Any) -> Any:
                if part is _Noted or not isinstance(part, _BY_REFERENCE):
                    return NotImplemented
                self.noted.append(part)
                return _Noted, (len(self.noted) - 1,)

        # A generator pickles a new tensor each time.
        Pickler(file).dump(bytes(value.get_state()) if isinstance(value, torch.Generator) else value)
        self.data = file.getvalue()
        self.marks = [(id(part), _version(part)) for part in self.noted]

    def load(self, replace: Callable[[Any], Any]) -> Any:
        class Unpickler(pickle.Unpickler):
            def find_class(_, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                return (lambda index: replace(self.noted[index])) if found is _Noted else found

        return Unpickler(io.BytesIO(self.data)).load()


def _version(part: Any) -> int | None:
    return part._version if isinstance(part, torch.Tensor) and not part.is_inference() else None


def _attributes(twin: Module) -> Iterator[tuple[dict[str, Any], str, Any]]:
    for module in own_modules(twin):
        state = vars(module)
        yield from ((state, n, v) for n, v in list(state.items()) if n not in REGISTRIES and not isinstance(v, PLAIN))


def isolated(model: Module, *, live: bool, weights: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Module:
    """Live buffers stay shared, since the fast path shares them too and the check puts them back."""
    with torch.inference_mode(False):
        twin = twin_of(model, weights)
        copies: dict[int, Any] = {id(old): new for old, new in zip(model.modules(), twin.modules())}

        def copy_of(part: Any) -> Any:
            if id(part) not in copies and isinstance(part, torch.Tensor) and not isinstance(part, torch.nn.Parameter):
                copies[id(part)] = part.detach().clone()
            return copies.get(id(part), part)

        for module in own_modules(twin):
            for name, buffer in module._buffers.items():
                module._buffers[name] = copies.setdefault(id(buffer), buffer) if live else copy_of(buffer)
        # Listed first, so that every original stays alive and no id is used twice.
        for state, name, value in list(_attributes(twin)):
            if isinstance(value, torch.Generator):
                copies.setdefault(id(value), torch.Generator().set_state(value.get_state()))
            elif id(value) not in copies:
                # What cannot be pickled, such as a lock or an open file, is shared.
                with contextlib.suppress(Exception):
                    copies[id(value)] = _Pickled(value).load(copy_of)
            state[name] = copies.get(id(value), value)
    return twin


class Attributes:
    """All that a twin's attributes hold, to any depth."""

    def __init__(self, twin: Module) -> None:
        self._before = []
        for value in {id(value): value for _, _, value in _attributes(twin)}.values():
            with contextlib.suppress(Exception):
                self._before.append((value, _Pickled(value)))

    def changed(self) -> bool:
        pairs = ((before, _Pickled(value)) for value, before in self._before)
        return any((before.data, before.marks) != (now.data, now.marks) for before, now in pairs)
