"""The private names of torch's that the fast path needs. A torch without one runs its models unchanged."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Iterable

import torch

_OLDEST = "2.8"
FOR_ANY_GUARD = (
    "torch.nn:Module._call_impl",
    "torch.nn:Module._compiled_call_impl",
    "torch.nn.modules.module:_has_any_global_hook",
    "torch.autograd.forward_ad:_current_level",
    "torch:_C.TensorBase",
    "torch:_C._are_functorch_transforms_active",
    "torch:_C._autograd._top_saved_tensors_default_hooks",
    "torch:_C._autograd._profiler_enabled",
    "torch:_C._dynamo.eval_frame._FrameAction",
    "torch:_C._dynamo.eval_frame._FrameExecStrategy",
    "torch:_C._dynamo.eval_frame.set_code_exec_strategy",
    "torch:_C._get_tracing_state",
    "torch:_C._has_storage",
    "torch:_C._len_torch_dispatch_stack",
    "torch:_C._storage_Use_Count",
)
# Looking for these imports Dynamo.
FOR_CAPTURE = (
    "torch:_C._dynamo.eval_frame.reset_code",
    "torch.backends.mha:_is_fastpath_enabled",
    "torch._dynamo:maybe_mark_dynamic",
    "torch._dynamo:run",
    "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase.inline_user_function_return",
    "torch._dynamo.variables:UserFunctionVariable",
    "torch._dynamo.side_effects:SideEffects._get_modified_vars",
    "torch._dynamo.variables.base:AttributeMutationExisting",
    "torch._dynamo.variables.base:ValueMutationExisting",
    "torch._dynamo.guards:GuardBuilder.SEQUENCE_LENGTH",
    "torch._dynamo.source:GetItemSource",
    "torch._dynamo.variables:TensorVariable",
    "torch._dynamo.variables.lists:SizeVariable",
    "torch._dynamo.variables.builder:VariableBuilder.wrap_listlike",
    "torch._dynamo.variables.builder:VariableBuilder.wrap_symint",
    "torch._dynamo.variables.builder:get_static_address_type",
    "torch._dynamo.variables.functions:WrapperUserFunctionVariable",
    "torch._dynamo.variables.user_defined:UserDefinedObjectVariable._supported_random_functions",
    "torch._guards:TracingContext.get_traced_code",
    "torch.fx.experimental.symbolic_shapes:free_unbacked_symbols",
    "torch.fx.graph_module:_format_import_block",
)


@functools.cache
def lacking() -> str | None:
    """Why no model can be changed under this torch, if none can."""
    if torch.__version__ < _OLDEST and not torch.__version__.startswith(_OLDEST):
        return f"the fast path needs torch {_OLDEST} or later, and this is {torch.__version__}"
    return _first_missing(FOR_ANY_GUARD)


@functools.cache
def lacking_for_capture() -> str | None:
    return _first_missing(FOR_CAPTURE)


def _first_missing(names: Iterable[str]) -> str | None:
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return f"torch {torch.__version__} lacks {name.replace(':', '.')}, which the fast path needs"
    return None
