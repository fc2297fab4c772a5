"""Runs a graph once, on copies, and notes what each of its nodes really does."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.calls import is_ordinary
from tuner._runtime.backends.support.sandbox import Sandbox, copy_of
from tuner._runtime.backends.support.uses import Use, use_of

# It stands for the storage that a tensor lies in.
Memory = Hashable
# Each of these is one operator, which need not be computed twice.
_SINGLE = (
    *(functional.linear, functional.scaled_dot_product_attention, torch.conv1d, torch.conv2d, torch.conv3d),
    *(functional.batch_norm, functional.layer_norm, functional.relu, functional.gelu, operator.iadd),
)


@dataclass(frozen=True)
class Facts:
    """What one node did."""

    # The kernels that torch ran; and the operators that the node is written in, which a converter is given.
    operators: list[Any]
    uses: list[Use]
    # The class of its value, and the dtypes of the tensors in that value.
    kind: type
    dtypes: frozenset[torch.dtype]
    # If the value is one tensor: its dimensions from the outermost in memory to the innermost.
    layout: tuple[int, ...]
    needs_gradient: bool
    # The memory that its value lies in, and the memory that it wrote to.
    memory: frozenset[Memory]
    written: frozenset[Memory]
    is_random: bool
    # It opens, closes or lies within a block that the model runs in a gradient or autocast mode of its own.
    is_in_own_mode: bool

    @property
    def names(self) -> list[str]:
        return [each.overloadpacket.__name__ for each in self.operators]


@dataclass(frozen=True)
class Rehearsal:
    module: fx.GraphModule
    facts: dict[fx.Node, Facts]
    outputs: Sequence[Any]

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    @functools.cached_property
    def written(self) -> frozenset[Memory]:
        return frozenset(memory for facts in self.facts.values() for memory in facts.written)

    @property
    def is_random(self) -> bool:
        return any(facts.is_random for facts in self.facts.values())

    @property
    def writes_to_inputs(self) -> bool:
        return any(self.facts[node].memory & self.written for node in self.graph.find_nodes(op="placeholder"))


def rehearse(module: fx.GraphModule, copies: Sequence[Any], borrowed: Sequence[torch.Tensor] = ()) -> Rehearsal:
    """Those of the inputs that are `borrowed` are no copies, and a write to one raises `ReadOnly` instead."""
    forms, interpreter = list(map(_form, _tensors(copies))), _Interpreter(module, borrowed)
    rehearsal = Rehearsal(module, interpreter.facts, interpreter.run(*copies))
    interpreter.let_go()
    if list(map(_form, _tensors(copies))) != forms:
        raise Refusal("it gives one of its inputs or weights other memory or another shape")
    if any(node.op == "get_attr" and facts.memory & rehearsal.written for node, facts in rehearsal.facts.items()):
        raise Refusal("it writes to a tensor that Dynamo has made part of its graph")
    return rehearsal


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, borrowed: Sequence[torch.Tensor]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.facts: dict[fx.Node, Facts] = {}
        self._sandbox, self._modes = Sandbox(read_only=borrowed), _modes()

    def let_go(self) -> None:
        """What is left would count as another way to write to a weight that was borrowed."""
        self.env, self.args_iter, self._sandbox.seen = {}, iter(()), []

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return copy_of(super().get_attr(target, args, kwargs))

    def run_node(self, n: fx.Node) -> Any:
        sandbox, modes_before = self._sandbox, _modes()
        draws_before, sandbox.seen = sandbox.draws, []
        with sandbox:
            value = super().run_node(n)
        seen, tensors = list(sandbox.seen), _tensors(value)
        if not all(map(is_ordinary, tensors)):
            raise Refusal("it works on tensors that are not dense ones on the CPU")
        given = frozenset(memory for each in n.all_input_nodes for memory in self.facts[each].memory)
        # An operator's own temporaries do not count.
        written = _memory(_tensors([changed for _, changed in seen])) & given
        is_random, is_in_own_mode = sandbox.draws > draws_before, not modes_before == _modes() == self._modes
        is_repeatable = n.op.startswith("call_") and tensors and not (is_random or is_in_own_mode)
        self.facts[n] = Facts(
            operators=[each for each, _ in seen],
            uses=self._uses_of(n, value, written) if is_repeatable else [],
            kind=type(value),
            dtypes=frozenset(tensor.dtype for tensor in tensors),
            layout=_layout(value) if isinstance(value, torch.Tensor) else (),
            needs_gradient=any(tensor.requires_grad for tensor in tensors),
            memory=_memory(tensors),
            written=written,
            is_random=is_random,
            is_in_own_mode=is_in_own_mode,
        )
        return value

    def _uses_of(self, node: fx.Node, value: Any, written: frozenset[Memory]) -> list[Use]:
        """It runs the node again, on copies of what it writes to."""
        given = {each: self.env[each] for each in node.all_input_nodes}
        if node.target not in _SINGLE:
            given.update({each: copy_of(own) for each, own in given.items() if self.facts[each].memory & written})
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
        sizes = {id(own): each.meta["sizes"] for each, own in given.items() if "sizes" in each.meta}
        listener = _Listener(value if node.target in _SINGLE else None)
        with torch.inference_mode(), listener:
            again = getattr(self, node.op)(node.target, args, kwargs)
        if "sizes" in node.meta:
            sizes[id(again)] = node.meta["sizes"]
        return [use_of(*heard, sizes) for heard in listener.heard]


class _Listener(TorchDispatchMode):
    """In inference mode it hears operators before torch takes them apart, as an export does."""

    def __init__(self, known: torch.Tensor | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._known = known
        self.heard: list[tuple[Any, Any, Any, Any]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {}) if self._known is None else self._known
        self.heard.append((func, args, kwargs or {}, result))
        return result


def _modes() -> tuple[Any, ...]:
    casts = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    # A block that switches autocast off must count though it is off already, since a backend may switch it on.
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), casts, depth


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _memory(tensors: Sequence[torch.Tensor]) -> frozenset[Memory]:
    return frozenset(StorageWeakRef(tensor.untyped_storage()) for tensor in tensors)


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return _memory([tensor]), tensor.shape, tensor.stride(), tensor.requires_grad


def _layout(tensor: torch.Tensor) -> tuple[int, ...]:
    dimensions = range(tensor.dim())
    is_plain = tensor.is_contiguous() or 0 in tensor.stride()
    return tuple(dimensions if is_plain else sorted(dimensions, key=lambda dim: -tensor.stride()[dim]))
