"""Has Dynamo turn a model's call into one graph.

Dynamo guards each value that the model's Python read, and replays its writes once the graph has run. With one graph,
nothing has happened until then, so any exception from the graph leaves the whole call to be made in another way.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import UserDict
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch
import torch._dynamo
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn import Module

from tuner._runtime.backends.interface import Refusal, gist
from tuner._runtime.backends.support.calls import Call, leaves
from tuner._runtime.backends.support.dynamo import MISS, Compiled, marked_free
from tuner._runtime.backends.support.signals import SignalsHeard
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.distrust import Unguarded, require_faithful_trace, without_shortcuts
from tuner._runtime.fast_path.engine import Declined, NeedsFixedSizes, Unprepared
from tuner._runtime.fast_path.graph import Graph
from tuner._runtime.fast_path.padded_encoder import with_padded_encoders
from tuner._runtime.fast_path.reasons import users_line
from tuner._runtime.fast_path.shape_caches import with_shape_caches
from tuner._runtime.fast_path.wanted import WANTED

# Each takes seconds, and holds a copy of the weights.
_MOST_CAPTURES = 8
_SETTINGS = {
    # Dynamo would otherwise take it on trust that no hook is added, and that no weight changes its shape.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    # Only sizes are symbols. A counter that were one would lose other threads' counts.
    "specialize_int": True,
    "specialize_float": True,
    # It would run NumPy's functions in torch, with other types and other random numbers.
    "trace_numpy": False,
    "suppress_errors": False,
    "allow_rnn": True,
    # Under DistributedDataParallel it would cut the graph into one for each bucket of gradients.
    "optimize_ddp": False,
}


class _Reached(Exception):
    """Stops a call at its graph."""


class _Probe(threading.local):
    # Set while this thread only wants to know which graph a call has, and with which inputs.
    found: list[tuple[Graph, Sequence[Any]]] | None = None
    # Of the latest trace.
    unguarded: Unguarded


_PROBE = _Probe()


class Capture:
    def __init__(self, context: Context, *, is_fixed: bool = False) -> None:
        """With `is_fixed`, each shape of its inputs gets a graph of its own."""
        _keep_fused_attention_out()
        self._context, self._is_fixed, self._captures = context, is_fixed, 0
        self._start_anew()

    def _start_anew(self) -> None:
        # Dynamo holds on to its backend, which therefore must not hold this object.
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._compiled = Compiled(backend=functools.partial(_take_graph, self._context, self.graphs))
        self._unguarded: list[Unguarded] = []
        self._callers: set[int] = set()

    def after_fork(self) -> None:
        """A thread that was within a call at the fork may have held the lock of Dynamo's guards, and never frees it."""
        if self._callers:
            self._captures = 0
            self._start_anew()
        for graph in self.graphs:
            graph.after_fork()

    def run(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises `Unprepared` if the call has no graph."""
        if any(map(Unguarded.changed, self._unguarded)):
            self._start_anew()
        # Dynamo does not guard that two containers are not one and the same.
        containers = [id(each) for each in (*args, *kwargs.values()) if isinstance(each, (list, dict))]
        if len(set(containers)) < len(containers):
            raise Declined
        self._callers.add(caller := threading.get_ident())
        try:
            # A graph changes torch's modes and thread count as it goes, and an exception could leave them so.
            with SignalsHeard(waits=True):
                outputs = self._compiled.run(_call, (model, args, kwargs), {})
        finally:
            self._callers.discard(caller)
        if outputs is MISS:
            raise Unprepared
        return outputs

    def find(self, model: Module, call: Call) -> tuple[Graph, Sequence[Any]] | None:
        """The call's graph and that graph's inputs, if it has been captured. The call has no effect."""
        with _probing() as found, contextlib.suppress(Unprepared):
            self.run(model, *call)
        return found[0] if found else None

    def capture(self, model: Module, call: Call) -> tuple[Graph, Sequence[Any]]:
        """The same, for a call that has no graph yet. Raises `Refusal`."""
        if self._captures >= _MOST_CAPTURES:
            if self._is_fixed:
                raise Declined(f"its sizes cannot be left free, and only {_MOST_CAPTURES} shapes get a graph")
            raise Refusal(f"what its Python reads keeps changing, and would need more than {_MOST_CAPTURES} graphs")
        # Tokenizers return a UserDict, whose methods Dynamo does not follow unless it is told to.
        has_user_dict = any(isinstance(each, UserDict) for each in (*call.args, *call.kwargs.values()))
        free = [] if self._is_fixed else self._free_dimensions(call)
        own = {"dont_skip_tracing": has_user_dict, "automatic_dynamic_shapes": not self._is_fixed}
        settings = torch._dynamo.config.patch(_SETTINGS | own)
        try:
            with settings, _with_our_patches(), marked_free(free), _probing():
                self._compiled.compile_and_run(_call, (model, *call), {})
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            reason = (
                str(cause)
                if isinstance(cause, Refusal)
                else f"it cannot be captured: {gist(cause).removeprefix('Refusal: ')}"
            )
            line = users_line(
                (each.filename, each.lineno) for each in reversed(getattr(error, "real_stack", None) or [])
            )
            # An earlier call had a graph, so it may be only a free size that stands in the way.
            kind = NeedsFixedSizes if self._captures else Refusal
            raise kind(f"{reason} ({line})" if line else reason) from error
        self._captures += 1
        self._unguarded.append(vars(_PROBE).pop("unguarded"))
        if found := self.find(model, call):
            return found
        raise Refusal("what its Python reads is different at each call")

    def _free_dimensions(self, call: Call) -> list[tuple[torch.Tensor, int]]:
        """A graph of fixed shapes is faster, so a dimension is left free only once it has changed. Tokens always do."""
        tensors = [leaf for leaf in leaves(call) if isinstance(leaf, torch.Tensor)]
        tokens = [tensor for tensor in tensors if tensor.dim() == 2 and not tensor.is_floating_point()]
        # The int8 model that was judged must serve batches of any size, and streams take parts of one.
        is_split = self._context.int8_folder or self._context.options.streams > 1
        batches = [tensor for tensor in tensors if tensor.dim() > 1] if is_split else list(tokens)
        # Labels of a fixed number would fix the rows.
        batches += [tensor for tensor in tensors if any(tensor.shape == each.shape[:1] for each in batches)]
        return [(tensor, 1) for tensor in tokens] + [(tensor, 0) for tensor in batches]


def _call(model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if WANTED not in kwargs:
        return model._call_impl(*args, **kwargs)
    # The model adds all its results to the features that it is given.
    others = {name: value for name, value in kwargs.items() if name != WANTED}
    return {kwargs[WANTED]: model._call_impl(dict(args[0].items()), **others)[kwargs[WANTED]]}


@contextlib.contextmanager
def _with_our_patches() -> Iterator[None]:
    with without_shortcuts(), with_shape_caches(), with_padded_encoders():
        yield


@contextlib.contextmanager
def _probing() -> Iterator[list[tuple[Graph, Sequence[Any]]]]:
    _PROBE.found = []
    try:
        with contextlib.suppress(_Reached):
            yield _PROBE.found
    finally:
        _PROBE.found = None


def _take_graph(context: Context, graphs: weakref.WeakSet[Graph], module: fx.GraphModule, _: Any) -> Callable[..., Any]:
    require_faithful_trace()
    _PROBE.unguarded = Unguarded()
    graph = Graph(_own_copy(module), context)
    graphs.add(graph)

    def run(*inputs: Any) -> Any:
        if _PROBE.found is None:
            return graph(*inputs)
        _PROBE.found.append((graph, inputs))
        raise _Reached

    return run


def _own_copy(module: fx.GraphModule) -> fx.GraphModule:
    """It keeps of Dynamo's notes only each value's sizes, as numbers or as formulas, and one node gives each size."""
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    givers: dict[str, fx.Node] = {}
    for node in module.graph.nodes:
        if node.op == "call_module":
            raise Refusal(f"Dynamo cannot look into its {type(module.get_submodule(node.target)).__name__}")
        value = node.meta.get("example_value")
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        is_symbolic = isinstance(value, (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool))
        copy.meta = {"depends_on_values": is_symbolic and bool(free_unbacked_symbols(value))}
        copy.type = None
        if isinstance(value, torch.Tensor):
            copy.meta["sizes"] = [_formula(size) for size in value.shape]
            copy.meta["holds_fractions"] = value.is_floating_point()
        elif isinstance(value, torch.SymInt):
            size = copy.meta["size"] = _formula(value)
            copies[node] = size if isinstance(size, int) else givers.setdefault(size, copy)
    return fx.GraphModule(module, graph)


def _formula(size: Any) -> int | str:
    return int(size) if isinstance(size, int) or size.node.expr.is_number else str(size.node.expr)


@functools.cache
def _keep_fused_attention_out() -> None:
    """torch's own kernel for a whole encoder layer can be neither captured nor converted."""
    torch.backends.mha.get_fastpath_enabled = _uses_fused_attention


def _uses_fused_attention() -> bool:
    # TorchScript compiles this function too, and must not see the other branch.
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        return not torch.compiler.is_dynamo_compiling() and torch.backends.mha._is_fastpath_enabled
    return True
