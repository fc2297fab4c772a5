"""Counts a pass's arithmetic and the weights that it reads, and holds both against what this machine can do."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections import Counter
from collections.abc import Collection
from typing import Any, Callable

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.calls import memory_id, tensors_in
from tuner._runtime.backends.support.onednn_products import operators
from tuner._worker.facts import Limit
from tuner._worker.survey import dtype_name

# The peak is looked for in this many seconds. A model below this share of it needs no exact figure.
_PEAK_SECONDS = 1.0
_NEGLIGIBLE = 0.02
# A product of these sizes, with this many rows for each thread, is bound by arithmetic alone.
_WIDTH, _ROWS_A_THREAD = 1024, 256
# The weights' own size is read, since the caches may hold it. No cache holds this much.
_LEAST_BYTES, _MOST_BYTES = 1 << 20, 512 << 20
_UNCOUNTED = re.compile(".*(rnn|lstm|gru|attention|transformer|linear|conv|_mm).*")


def _of_convolution_backward(slopes: Tensor, given: Tensor, weight: Tensor, *settings: Any) -> float:
    """torch's own formula overcounts grouped convolutions."""
    is_transposed, wanted = settings[4], settings[-1]
    return 2.0 * (given if is_transposed else slopes).numel() * weight[0].numel() * sum(wanted[:2])


def _of_attention(query: Tensor, key: Tensor, *_: Any) -> float:
    return 4.0 * query.numel() * key.shape[-2]


_FORMULAS: dict[str, Callable[..., float]] = {
    "convolution_backward": _of_convolution_backward,
    "_scaled_dot_product_flash_attention_for_cpu": _of_attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda _, *given: 2 * _of_attention(*given),
}


class _Counter(TorchDispatchMode):
    def __init__(self, weights: Collection[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._weights, self.is_whole, self.read = weights, True, 0
        self.operations: Counter[torch.dtype] = Counter()
        self.sizes: dict[int, int] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, packet = func(*args, **kwargs or {}), func.overloadpacket
        if packet.__name__ in _FORMULAS:
            count = _FORMULAS[packet.__name__](*args)
        elif packet in flop_registry:
            count = flop_registry[packet](*args, **kwargs or {}, out_val=result)
        else:
            self.is_whole &= not _UNCOUNTED.fullmatch(packet.__name__)
            return result
        given = tensors_in(args)
        self.operations[given[0].dtype] += int(count)
        weights = {memory_id(each): each.nbytes for each in given if memory_id(each) in self._weights}
        self.read += sum(weights.values())
        self.sizes |= weights
        return result


def limit_of(
    run: Callable[[], None], clock: Callable[[], float], weights: Collection[int], threads: int
) -> Limit | None:
    """None if `run` has no products, or some that cannot be counted.

    The clock leaves out what is no part of the calls. `weights` are the ids of the models' memory.
    """
    with _Counter(weights) as counter:
        run()
    if not (counter.is_whole and sum(counter.operations.values())):
        return None
    seconds, dtype = _best_time(run, 0.2, clock), counter.operations.most_common(1)[0][0]
    operations = sum(counter.operations.values()) / seconds
    torch.set_num_threads(threads)
    with torch.no_grad():
        peak = _peak(dtype, threads, 0.0)
        if operations > _NEGLIGIBLE * peak:
            peak = _peak(dtype, threads, _PEAK_SECONDS)
        memory = torch.ones(min(_MOST_BYTES, max(_LEAST_BYTES, sum(counter.sizes.values()))) // 4)
        bandwidth = memory.nbytes / _best_time(memory.sum, 0.05)
    return Limit(dtype_name(dtype), operations, max(peak, operations), counter.read / seconds, bandwidth)


def _peak(dtype: torch.dtype, threads: int, seconds: float) -> float:
    """Of the faster of torch's own product and oneDNN's."""
    rows, weight = torch.ones(_ROWS_A_THREAD * threads, _WIDTH, dtype=dtype), torch.ones(_WIDTH, _WIDTH, dtype=dtype)
    # Without instructions for its dtype, one product of that size could take minutes.
    if _best_time(lambda: rows[:16] @ weight[:64].T, 0.0) > 1e-3:
        rows, weight = rows[:16], weight[:64]
    times = [_best_time(lambda: rows @ weight.T, seconds / 2)]
    with contextlib.suppress(Refusal, RuntimeError):
        packed = operators()._reorder_linear_weight(weight, len(rows))
        times.append(_best_time(lambda: operators()._linear_pointwise(rows, packed, None, "none", [], ""), seconds / 2))
    return 2 * len(rows) * weight.numel() / min(times)


def _best_time(run: Callable[[], Any], seconds: float, clock: Callable[[], float] = time.perf_counter) -> float:
    """Of two runs, and of as many more as begin within those seconds."""
    until, best, runs = time.perf_counter() + seconds, math.inf, 0
    while runs < 2 or time.perf_counter() < until:
        began = clock()
        run()
        best, runs = min(best, clock() - began), runs + 1
    return best
