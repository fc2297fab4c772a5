"""What Dynamo would capture, and must not.

An audit would find each of these only after some calls had been wrong.
"""

from __future__ import annotations

import collections
import contextlib
import types
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import builder
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.user_defined import UserDefinedObjectVariable

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.base.libraries import OWN_FOLDER, installed_name

_QUESTIONS = {"is_compiling", "is_dynamo_compiling", "is_torchdynamo_compiling", "getenv"}
# How Dynamo names what is reached from the call's own arguments.
_ARGUMENTS = ("L['args'][1]", "L['args'][2]")


class Unguarded:
    """What a trace depends on and Dynamo does not guard: the methods that it called, and an OrderedDict's order."""

    def __init__(self) -> None:
        """It is made while Dynamo still holds the trace."""
        objects = InstructionTranslator.current_tx().output.side_effects.keepalive
        traced = set(map(id, torch._guards.TracingContext.get_traced_code() or ()))
        methods = [
            (cls, name)
            for cls in set(map(type, objects))
            for base in cls.__mro__
            for name, value in vars(base).items()
            if isinstance(value, (types.FunctionType, property)) and id(_code_of(value)) in traced
        ]
        self._classes, self._names = [cls for cls, _ in methods], [name for _, name in methods]
        self._methods = list(map(getattr, self._classes, self._names))
        # Dynamo does guard `forward`, and an object's own attribute cannot stand in for a special method.
        own = {(cls, name) for cls, name in methods if name != "forward" and not name.startswith(("__", "_call_impl"))}
        self._overridable = [
            (weakref.ref(each), name)
            for each in objects
            for cls, name in own
            if type(each) is cls and hasattr(cls, "__weakref__") and name not in getattr(each, "__dict__", [name])
        ]
        ordered = [each for each in objects if isinstance(each, collections.OrderedDict) and len(each) > 1]
        self._orders = [(weakref.ref(each), list(each)) for each in ordered]

    def changed(self) -> bool:
        if list(map(getattr, self._classes, self._names)) != self._methods:
            return True
        if any(name in getattr(reference(), "__dict__", ()) for reference, name in self._overridable):
            return True
        return any((now := reference()) is not None and list(now) != keys for reference, keys in self._orders)


def _code_of(method: Any) -> types.CodeType | None:
    return getattr(getattr(method, "fget", method), "__code__", None)


@contextlib.contextmanager
def without_shortcuts() -> Iterator[None]:
    """Dynamo would draw from Python's generator to see what a model gets, and would call past a function's cache.

    It would also make a tensor that is marked as static, as transformers' caches are, part of the graph.
    """
    call_wrapped = WrapperUserFunctionVariable.call_function

    def call_unless_cached(variable: Any, *args: Any) -> Any:
        code = getattr(getattr(variable.wrapper_obj, "__wrapped__", None), "__code__", None)
        if hasattr(variable.wrapper_obj, "cache_info") and code and not _is_library(code):
            raise Refusal(f"it calls {code.co_name}, whose results are cached")
        return call_wrapped(variable, *args)

    with contextlib.ExitStack() as patches:
        patches.enter_context(
            mock.patch.object(UserDefinedObjectVariable, "_supported_random_functions", staticmethod(set))
        )
        patches.enter_context(mock.patch.object(WrapperUserFunctionVariable, "call_function", call_unless_cached))
        patches.enter_context(mock.patch.object(builder, "get_static_address_type", lambda _: None))
        yield


def _is_library(code: types.CodeType) -> bool:
    """Libraries are written to be compiled, and their makers see to it that the answers stay the same."""
    return bool(installed_name(code.co_filename)) or code.co_filename.startswith(OWN_FOLDER)


def require_faithful_trace() -> None:
    """Raises `Refusal`. It is called while Dynamo still holds the trace."""
    _require_no_questions()
    _require_no_shared_containers()


def _require_no_shared_containers() -> None:
    """Dynamo replays a change to a container by filling it anew, which loses what another thread has put in."""
    effects: Any = InstructionTranslator.current_tx().output.side_effects
    for variable in effects._get_modified_vars():
        if isinstance(variable.mutation_type, ValueMutationExisting) or _is_changed_container(variable):
            name = variable.source.name() if callable(variable.source.name) else variable.source.name
            is_own = any(each in name for each in _ARGUMENTS) and "deque" not in variable.python_type().__name__
            if not (is_own or name.endswith("_buffers")):
                raise Refusal(f"its Python changes a {variable.python_type().__name__} that outlives the call")


def _is_changed_container(variable: Any) -> bool:
    """An object of the program's own subclass of one."""
    containers = dict, list, set, collections.deque, collections.UserDict, collections.UserList
    is_old = isinstance(variable.mutation_type, AttributeMutationExisting)
    return is_old and isinstance(getattr(variable, "value", None), containers)


def _require_no_questions() -> None:
    for code in torch._guards.TracingContext.get_traced_code() or ():
        for name in () if _is_library(code) else _QUESTIONS.intersection(code.co_names):
            raise Refusal(f"{code.co_name} calls {name}, which would not tell a graph the truth")
