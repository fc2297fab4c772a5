"""Intel's extension, eager."""

from __future__ import annotations

import functools
import importlib
import os
import types
from typing import Any

from tuner._runtime.backends.interface import Backend, Observed, Source
from tuner._runtime.base.imports import hidden


def import_ipex() -> Any:
    # The import otherwise starts a compile worker, which takes a core during the measurement.
    os.environ.setdefault("TORCH_WARM_POOL", "0")
    # It also spends seconds loading transformers, which only a model that has already imported it can need.
    with hidden("transformers"):
        ipex = importlib.import_module("intel_extension_for_pytorch")
    _keep_index_errors()
    return ipex


@functools.cache
def _keep_index_errors() -> None:
    """IPEX replaces the kernel of all embeddings, and raises a RuntimeError for an unknown index."""
    import torch
    from torch.jit._builtins import _register_builtin

    look_up = torch.embedding

    def embedding(*args: Any, **kwargs: Any) -> Any:
        try:
            return look_up(*args, **kwargs)
        except RuntimeError as error:
            if "out of DATA bounds" in str(error):
                raise IndexError("index out of range in self") from None
            raise

    _register_builtin(embedding, "aten::embedding")
    torch.embedding = embedding


def optimized(source: Source) -> Any:
    """In training, IPEX's packed and split weights would replace the user's, so it gives only its kernels."""
    from tuner._runtime.backends.support.layers import REDUCED, in_dtype, use_channels_last

    ipex, piece = import_ipex(), source.piece
    use_channels_last(piece)
    if not source.live:
        with hidden("transformers"):
            piece = ipex.optimize(piece, dtype=REDUCED.get(source.dtype), inplace=True)
    return in_dtype(piece, source.dtype)


def _fuse_update(optimizer: Any) -> None:
    """IPEX has fused updates for SGD, Adam and Adagrad, which keep torch's state."""
    import torch

    updates = import_ipex().optim._optimizer_utils.OPTIMIZER_FUSED_STEP_MAPPING_CPU
    if type(optimizer) not in updates or any(g.get("decoupled_weight_decay") for g in optimizer.param_groups):
        return
    hooked = torch.optim.Optimizer.profile_hook_step(updates[type(optimizer)])

    def step(self: Any, closure: Any = None) -> Any:
        # A learning-rate scheduler that was made earlier looks for these two marks.
        self._opt_called = True
        return hooked(self, closure)

    vars(step).update(_wrapped_by_lr_sched=True)
    optimizer.params_attr, optimizer.fused, optimizer.step = {}, True, types.MethodType(step, optimizer)


def ran_ipex(observed: Observed) -> bool:
    return observed.ran("torch_ipex::", "ipex::", "ipex_prepack::")


BACKEND = Backend(
    "ipex",
    optimized,
    ran_ipex,
    import_ipex,
    trains=True,
    prepare_optimizer=_fuse_update,
    needs_ipex=True,
    packs_weights=True,
    chooses_memory_format=True,
)
