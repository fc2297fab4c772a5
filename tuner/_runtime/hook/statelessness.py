"""Reads a data set's objects and code, to show that loading a sample changes nothing and draws nothing.

A worker has its own copy of all state, so it would repeat the draws of each epoch and lose each write.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import os
import re
import sys
import sysconfig
import textwrap
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tuner._runtime.backends.support.calls import PLAIN

# Values that are only ever read, unless the code is seen to write to them.
_DATA = (*PLAIN, torch.Tensor, os.PathLike, re.Pattern, slice, bytearray)
_DATA_PACKAGES = ("numpy", "pandas", "pyarrow", "PIL", "scipy", "datetime", "decimal")
# The methods that run without being named.
_IMPLICIT = {"__getitem__", "__getitems__", "__call__", "forward", "__iter__", "__getattr__", "__missing__"}
_WRITES = re.compile(
    r"append(left)?|extend|insert|pop(left|item)?|remove|discard|clear|add|update|setdefault|sort|reverse|put|fill"
    r"|seek|read(line)?|send|write.*|save.*|__set.*|[a-z]\w*[a-z0-9]_"
)
# These act on the world outside, or on an argument, whoever owns them.
_EFFECTS = re.compile(r"setattr|delattr|exec|eval|globals|shuffle|write.*|save.*|dump|unlink|rename|imwrite|.*seed")
_DRAWS = re.compile(r"_?rand(om|n|int|perm|range|(n|int)?_like)?|(uniform|normal|bernoulli)_?|multinomial|choices?")
_OWN_GENERATORS = {"Generator", "default_rng", "RandomState", "Random"}
# A method with one of these names returns a new object, whatever it is called on.
_COPIES = {"copy", "clone", "astype", "convert", "split", "tolist", "resize", "crop"}
# A function with one of these names may return its argument, or a view of it.
_VIEWS = re.compile(r"as_?(array|tensor)|from_numpy|getattr|vars|iter|reshape|squeeze")


class KeepsState(Exception):
    """The message says what could not be shown to be free of state."""


class Reading:
    """All that loading can reach from the given objects. Raises `KeepsState`."""

    def __init__(self, *roots: Any) -> None:
        # What the program could change between two batches: dicts and lists, tensors and arrays, and globals.
        self.containers: list[Any] = []
        self.globals: list[tuple[Mapping[str, Any], str]] = []
        self._seen: dict[int, Any] = {}
        self._names, self._classes = set(_IMPLICIT), set[type]()
        self._visit_all(roots)
        # A method may name others, and reach objects of further classes.
        done = 0
        while done != len(self._seen):
            done = len(self._seen)
            self._visit_all([vars(cls).get(name) for cls in list(self._classes) for name in self._names])
        self.globals += [(vars(cls), name) for cls in self._classes for name in self._names if name in vars(cls)]

    def _visit_all(self, values: Any) -> None:
        for value in values:
            if not isinstance(value, PLAIN) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)

    def _visit(self, value: Any) -> None:
        module = type(value).__module__
        if isinstance(value, Iterator) or "random" in module or isinstance(value, torch.Generator):
            raise KeepsState(f"it holds a {type(value).__name__}")
        if isinstance(value, _DATA) or module.partition(".")[0] in _DATA_PACKAGES:
            self.containers += [value] if isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray" else []
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, (types.MethodType, types.BuiltinFunctionType)):
            self._visit_all([value.__self__, getattr(value, "__func__", None)])
        elif isinstance(value, (property, staticmethod, classmethod, functools.partial)):
            self._visit_all([getattr(value, name, None) for name in ("fget", "__func__", "func", "args", "keywords")])
        elif isinstance(value, types.ModuleType):
            self._classes.update([] if _is_library(getattr(value, "__file__", None)) else [value])  # type: ignore[list-item]
        elif isinstance(value, type):
            self._classes.update(cls for cls in value.__mro__ if not _is_library(_file_of(cls)))
        else:
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        if isinstance(value, (dict, list, tuple, set, frozenset)):
            if getattr(value, "default_factory", None):
                raise KeepsState("it holds a defaultdict, which grows as it is read")
            self.containers += [value] if isinstance(value, (dict, list, set)) else []
            self._visit_all(value.values() if isinstance(value, dict) else value)
        elif not hasattr(value, "__dict__") and not hasattr(value, "__slots__") and not _is_descriptor(value):
            raise KeepsState(f"it holds a {type(value).__name__}")
        # Module's own code only calls the hooks and `forward`, and sets no attribute in doing so.
        self._classes.update(cls for cls in type(value).__mro__ if cls is not torch.nn.Module and _file_of(cls))
        slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
        attributes = getattr(value, "__dict__", None)
        self._visit_all([attributes, *slots])
        if attributes and (callable(value) or hasattr(type(value), "__getitem__")):
            # A data set's or a transform's own attributes come before its many samples.
            self.containers.insert(0, attributes)

    def _visit_function(self, function: types.FunctionType) -> None:
        """A library's function is taken to keep no state. Its objects' methods are read, as is all of the program."""
        name = function.__qualname__
        if _is_library(function.__code__.co_filename) and "." not in name:
            if _DRAWS.fullmatch(name):
                raise KeepsState(f"it draws random numbers with {name}")
            return
        try:
            tree = _tree_of(function.__code__)
        except (OSError, SyntaxError, TypeError) as error:
            raise KeepsState(f"the source of {name} cannot be read") from error
        variables = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        if deed := _Effects(tree, function).first(variables | attributes):
            raise KeepsState(f"{name} {deed}")
        self._names |= attributes
        read = [each for each in variables if each in function.__globals__]
        self.globals += [(function.__globals__, each) for each in read]
        self._visit_all([function.__globals__[each] for each in read])
        self._visit_all([function.__defaults__, function.__kwdefaults__])
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                self._visit_all([cell.cell_contents])


class _Effects:
    """What one function does to objects that it did not make itself."""

    def __init__(self, tree: ast.AST, function: types.FunctionType) -> None:
        self._tree, self._globals = tree, function.__globals__
        assignments = list(_assignments(tree))
        parameters = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        self._own = {name for name, _ in assignments} - parameters
        while borrowed := {name for name, value in assignments if name in self._own and not self._is_own(value)}:
            self._own -= borrowed
        # A number that is passed in may be counted up, and `*args` and `**kwargs` are made for the call.
        arguments = [node for node in ast.walk(tree) if isinstance(node, ast.arguments)]
        self._own |= {each.arg for node in arguments for each in (node.vararg, node.kwarg) if each}
        self._indices = {each.arg for each in arguments[0].args[1:2] if function.__name__ == "__getitem__"}

    def first(self, names: set[str]) -> str | None:
        makes_generator = not names.isdisjoint(_OWN_GENERATORS)
        if not makes_generator and any(map(_DRAWS.fullmatch, names)):
            return "draws random numbers"
        for node in ast.walk(self._tree):
            if isinstance(node, (ast.Global, ast.Nonlocal)):
                return f"sets {node.names[0]}"
            if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
                if not self._is_own(node.value):
                    return f"writes to {ast.unparse(node.value)}"
            elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                if node.target.id not in self._own | self._indices:
                    return f"changes {node.target.id} in place"
            elif isinstance(node, ast.Call) and self._has_effect(node):
                return f"calls {ast.unparse(node.func)}"
        return None

    def _has_effect(self, call: ast.Call) -> bool:
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        given = [*call.args[1:], *(each.value for each in call.keywords)]
        if name == "open" and any(re.fullmatch("r?[wax+].*", str(getattr(each, "value", ""))) for each in given):
            return True
        if any(each.arg in ("out", "inplace", "file") for each in call.keywords):
            return True
        if not isinstance(call.func, ast.Attribute):
            return bool(_EFFECTS.fullmatch(name)) or (name == "next" and not all(map(self._is_own, call.args[:1])))
        if self._is_module(call.func.value):
            return bool(_EFFECTS.fullmatch(name))
        return not self._is_own(call.func.value) and bool(_WRITES.fullmatch(name))

    def _is_own(self, node: ast.AST) -> bool:
        """Whether the expression gives an object that this call has made."""
        if isinstance(node, ast.Name):
            return node.id in self._own
        if isinstance(node, (ast.Attribute, ast.Subscript, ast.Starred, ast.NamedExpr)):
            return self._is_own(node.value)
        if isinstance(node, (ast.IfExp, ast.BoolOp)):
            return all(map(self._is_own, node.values if isinstance(node, ast.BoolOp) else (node.body, node.orelse)))
        if not isinstance(node, ast.Call):
            return True
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if isinstance(node.func, ast.Attribute) and not self._is_module(node.func.value):
            return name in _COPIES or self._is_own(node.func.value)
        return not _VIEWS.fullmatch(name) or all(map(self._is_own, node.args[:1]))

    def _is_module(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Attribute) and self._is_module(node.value):
            return isinstance(getattr(self._module(node.value), node.attr, None), types.ModuleType)
        return isinstance(node, ast.Name) and isinstance(self._globals.get(node.id), types.ModuleType)

    def _module(self, node: Any) -> Any:
        return self._globals[node.id] if isinstance(node, ast.Name) else getattr(self._module(node.value), node.attr)


def _assignments(tree: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Each local name, with each expression that it is taken from."""
    for node in ast.walk(tree):
        parts = vars(node)
        source: Any = parts.get("value") or parts.get("iter") or parts.get("context_expr")
        targets = parts.get("targets") or [parts.get("target") or parts.get("optional_vars")]
        for target in filter(None, targets) if source and not isinstance(node, ast.AugAssign) else ():
            names = [x.id for x in ast.walk(target) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
            # What is unpacked or looped over may be the members of something new, which are not new themselves.
            is_whole = isinstance(target, ast.Name) and "iter" not in parts
            sources = [source] if is_whole else [source, *getattr(source, "elts", ()), *getattr(source, "args", ())]
            yield from ((name, each) for name in names for each in sources)


def _tree_of(code: types.CodeType) -> ast.AST:
    if code.co_name != "<lambda>":
        return ast.parse(textwrap.dedent(inspect.getsource(code)))
    module = ast.parse("".join(inspect.findsource(code)[0]))
    lambdas = [node for node in ast.walk(module) if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
    return ast.Tuple(list(lambdas))


def _is_descriptor(value: Any) -> bool:
    """A slot, or a method that is written in C."""
    return inspect.isdatadescriptor(value) or inspect.ismethoddescriptor(value)


def _file_of(cls: type) -> str | None:
    return getattr(sys.modules.get(cls.__module__), "__file__", "<main>" if cls.__module__ == "__main__" else None)


def _is_library(path: str | None) -> bool:
    return path is None or "-packages/" in path or path.startswith((sysconfig.get_path("stdlib"), "<frozen"))
