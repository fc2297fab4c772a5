"""torch.compile with Inductor."""

from __future__ import annotations

import os
import tempfile
import warnings
from typing import TYPE_CHECKING

from tuner._backends.interface import Backend, Source

if TYPE_CHECKING:
    from torch.nn import Module


def _prepare(source: Source) -> Module:
    import torch

    from tuner._backends.tensors import call, evaluating

    model, example = source.convert(source.model), source.example
    # Inductor can write the thread count into the code that it generates, so each layout gets its own cache.
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or f"{tempfile.gettempdir()}/torchinductor_{os.getuid()}"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(cache, f"{torch.get_num_threads()}-threads")
    if example is not None:
        # One eager call shows the dtype, which compiled code would hide.
        with evaluating(model), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call(model, example)
    if not model.training:
        from torch._inductor import config

        config.freezing = True
    model.compile()
    return model


BACKEND = Backend("compile", _prepare, trains=True, builds_graph=True, compiles=True)
