"""Lets a graph run an extra time with no effect on the program."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.calls import memory_id, tensors_in

# Any other operator may do what cannot be undone, as a collective or a program's own operator does.
_HARMLESS = ("aten", "prims", "prim", "mkldnn", "mkl", "quantized", "torchvision", "torch_ipex", "inductor")
_DRAWS = {"rand": "uniform_", "rand_like": "uniform_", "randn": "normal_", "randn_like": "normal_"}
# They are marked as random for their dropout, which they do not have on a CPU.
_NOT_RANDOM = ("_scaled_dot_product_flash_attention_for_cpu", "mkldnn_rnn_layer")


class ReadOnly(Exception):
    """An operator was about to write to memory that is the program's."""


class Sandbox(TorchDispatchMode):
    """It acts on this thread alone. Random numbers come from a generator of its own, and are the same in each."""

    def __init__(self, read_only: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = torch.Generator().manual_seed(0)
        self._read_only = set(map(memory_id, read_only))
        self.draws = 0
        # Each operator that ran, with the arguments that it writes to.
        self.seen: list[tuple[Any, list[Any]]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.namespace not in _HARMLESS:
            raise Refusal(f"it calls {func.namespace}::{name}, which cannot safely be run twice")
        given = dict(zip((argument.name for argument in func._schema.arguments), args), **kwargs)
        changed = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
        # Batch norm's schema does not own up to this.
        if "batch_norm" in name and given.get("training"):
            changed += ["running_mean", "running_var"]
        written = [given.get(argument) for argument in changed]
        if written and not self._read_only.isdisjoint(map(memory_id, tensors_in(written))):
            raise ReadOnly
        self.seen.append((func, written))
        if torch.Tag.nondeterministic_seeded not in func.tags or name in _NOT_RANDOM:
            return func(*args, **kwargs)
        self.draws += 1
        return self._draw(func, name, args, kwargs)

    def _draw(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Numbers are drawn in the order of the indices, so that they do not depend on a tensor's layout."""
        own = {**kwargs, "generator": self._generator}
        if name == "native_dropout":
            values, chance, is_on = args
            kept = torch.empty(values.shape).bernoulli_(1 - chance if is_on else 1, generator=self._generator).bool()
            return values * kept / (1 - chance if is_on and chance < 1 else 1), kept
        if name in _DRAWS:
            options = {key: value for key, value in kwargs.items() if key != "generator"}
            empty = (torch.empty_like if name.endswith("_like") else torch.empty)(*args, **options)
            return empty.copy_(getattr(torch.empty(empty.shape), _DRAWS[name])(generator=self._generator))
        if name.endswith("_"):
            return args[0].copy_(func(args[0].contiguous(), *args[1:], **own))
        try:
            return func.overloadpacket(*(each.contiguous() if torch.is_tensor(each) else each for each in args), **own)
        except RuntimeError as error:
            raise Refusal(f"it draws random numbers with {name}, which cannot be repeated for a check") from error


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """What is made in inference mode cannot be used outside it, and a sandbox there sees only composite operators."""
    needs_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(needs_gradients):
        yield


def copy_of(value: Any) -> Any:
    """A copy that can be written to, and from which no gradient or hook reaches the original."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad and torch.is_grad_enabled())
