"""Notices when the weights are no longer the ones that a backend took a copy of."""

from __future__ import annotations

import ctypes
import functools
import operator
import re
import sys
import weakref
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable

import torch

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.calls import memory_id

# A model or a layer whose weights change more often than this would spend its time being prepared.
_MOST_PREPARATIONS = 8
# The ways to a tensor's memory that do not count a write in its version. NumPy and DLPack go through them too.
_DOORS = ("numpy", "data_ptr", "untyped_storage", "__dlpack__")
# Batch norms and collectives do not count theirs either, but they write all of a tensor.
_SAMPLED_BYTES = 64
# How a zip archive and a safetensors file begin.
_CHECKPOINT = re.compile(rb'PK\x03\x04|.{8}\{"', re.DOTALL)
_Base: Any = torch.Tensor.__mro__[1]
_address, _storage_of = _Base.data_ptr, _Base.untyped_storage
_OF_TENSORS = vars(torch.Tensor)
_watched_doors: list[Any] = []
_version = operator.attrgetter("_version")


class Preparations:
    """Counts how often one thing is prepared. Coming back to it after a conversion does not count."""

    def __init__(self) -> None:
        self._count = 0
        self._unfinished: str | None = None

    def begin(self, key: str | None = None) -> None:
        """`key` stands for the weights. Raises `Refusal`."""
        if key is None or key != self._unfinished:
            self._count, self._unfinished = self._count + 1, key
        if self._count > _MOST_PREPARATIONS:
            raise Refusal("its weights keep changing")

    def end(self) -> None:
        self._unfinished = None


class _Memory:
    """The storage of one or more frozen weights."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self.weights: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self.watches: weakref.WeakSet[Watch | Doorbell] = weakref.WeakSet()

    def has_other_holders(self) -> bool:
        """Whether an array or another tensor lies on it, through which it can be written at any time."""
        return bool(torch._C._storage_Use_Count(self.storage._cdata) > len(self.weights) + 1)


_MEMORIES: weakref.WeakValueDictionary[int, _Memory] = weakref.WeakValueDictionary()


class Watch:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        _watch_doors()
        self._weights = list(weights)
        self._addresses, self._strides = list(map(_address, weights)), list(map(_Base.stride, weights))
        self._versioned = [weight for weight in weights if not weight.is_inference()]
        self._versions = list(map(_version, self._versioned))
        self._windows = [_bytes_of(weight, _SAMPLED_BYTES) for weight in weights]
        self._sample = b"".join(self._windows)
        self._checksums: dict[_Memory, list[tuple[torch.Tensor, int]]] = {}
        self.checksums = [zlib.crc32(_bytes_of(weight)) for weight in weights]
        for weight, checksum in zip(weights, self.checksums):
            storage = _storage_of(weight)
            memory = _MEMORIES.setdefault(storage._cdata, _Memory(storage))
            memory.weights[id(weight)] = weight
            memory.watches.add(self)
            self._checksums.setdefault(memory, []).append((weight, checksum))
        self._unguarded = _without_doors(list(self._checksums))
        # What may have been written to since the last call, with nothing to show for it.
        self.open = self._unguarded | {memory for memory in self._checksums if memory.has_other_holders()}

    def is_current(self) -> bool:
        return not self.changed(self._weights)

    def changed(self, weights: Sequence[torch.Tensor]) -> bool:
        _watch_doors()
        return (
            len(weights) != len(self._weights)
            or not all(map(operator.is_, weights, self._weights))
            # Before the windows, which point into memory that a moved tensor has given up.
            or list(map(_address, weights)) != self._addresses
            or list(map(_version, self._versioned)) != self._versions
            or b"".join(self._windows) != self._sample
            or (bool(self.open) and self._contents_differ())
        )

    def _contents_differ(self) -> bool:
        for memory in list(self.open):
            if memory not in self._unguarded and not memory.has_other_holders():
                self.open.discard(memory)
            if any(zlib.crc32(_bytes_of(weight)) != checksum for weight, checksum in self._checksums[memory]):
                self.open.add(memory)
                return True
        return list(map(_Base.stride, self._weights)) != self._strides


class Doorbell:
    """Tells whether a tensor's memory has been reached in a way that could write to it without a trace."""

    def __init__(self, tensor: torch.Tensor) -> None:
        _watch_doors()
        storage = _storage_of(tensor)
        self._memory = _MEMORIES.setdefault(storage._cdata, _Memory(storage))
        self._memory.watches.add(self)
        self.open: set[_Memory] = set()

    def has_rung(self) -> bool:
        _watch_doors()
        return bool(self.open)


def _without_doors(memories: list[_Memory]) -> set[_Memory]:
    """Memory that another process or NumPy owns, or whose tensors have no version, must be compared at every call."""
    borrowed = [memory for memory in memories if not memory.storage.resizable()]
    files = _mapped_checkpoints() if borrowed else []
    found = {memory for memory in borrowed if not any(memory.storage.data_ptr() in file for file in files)}
    found.update(memory for memory in memories if memory.storage.is_shared())
    return found | {memory for memory in memories if any(map(_Base.is_inference, memory.weights.values()))}


def _mapped_checkpoints() -> list[range]:
    """safetensors and `torch.load` map a checkpoint privately, and nothing else holds that memory."""
    found = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, offset, _, inode, *_ = line.split()
        if access == b"rw-p" and inode != b"0" and not int(offset, 16):
            start, end = (int(each, 16) for each in span.split(b"-"))
            if _CHECKPOINT.match(ctypes.string_at(start, 10)):
                found.append(range(start, end))
    return found


def _bytes_of(tensor: torch.Tensor, most: int | None = None) -> Any:
    """A view of the memory that the tensor spans, or of that many bytes in its middle."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    spanned = (last + 1) * tensor.element_size() if tensor.numel() else 0
    size = min(most or spanned, spanned)
    return memoryview((ctypes.c_char * size).from_address(_address(tensor) + (spanned - size) // 2))


def _watch_doors() -> None:
    """Another library may replace a door at any time, as importing IPEX does. Anything may have passed meanwhile."""
    if list(map(_OF_TENSORS.get, _DOORS)) == _watched_doors:
        return
    _watch_other_doors()
    for name in (name for name in _DOORS if _OF_TENSORS.get(name) not in _watched_doors):
        door = _noting(getattr(torch.Tensor, name))
        # Pickle finds it by this name.
        door.__module__, door.__qualname__ = "torch", f"Tensor.{name}"
        setattr(torch.Tensor, name, door)
    _watched_doors[:] = map(_OF_TENSORS.get, _DOORS)
    for memory in list(_MEMORIES.values()):
        for watch in list(memory.watches):
            watch.open.add(memory)


@functools.cache
def _watch_other_doors() -> None:
    data: Any = vars(_Base)["data"]
    torch.Tensor.data = property(_noting(data.__get__), _noting(data.__set__))  # type: ignore[assignment]
    vars(torch)["to_dlpack"] = torch.utils.dlpack.to_dlpack = _noting(torch.utils.dlpack.to_dlpack)
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(_after_update)


def _after_update(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A fused update does not count its writes."""
    for group in optimizer.param_groups if not torch.compiler.is_dynamo_compiling() and _MEMORIES else ():
        for weight in group["params"]:
            _open(weight)


def _noting(door: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(door)
    def noted(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            _open(tensor)
        return door(tensor, *args, **kwargs)

    # The program's own Dynamo would compile it into a call of itself.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(noted.__code__, skip)  # type: ignore[attr-defined]
    return noted


def _open(tensor: torch.Tensor) -> None:
    if torch._C._has_storage(tensor) and (memory := _MEMORIES.get(memory_id(tensor))):
        for watch in list(memory.watches):
            watch.open.add(memory)
