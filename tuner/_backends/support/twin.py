"""The copy of a model that a backend may change, while the user's own stays as it is."""

from __future__ import annotations

import copy
import types
from typing import Any, Callable

import torch
from torch import nn

REDUCED = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Autocast casts these modules' weights at every call, and no others'.
_CAST_BY_AUTOCAST = (nn.Linear, nn.Conv1d, nn.ConvTranspose1d, nn.MultiheadAttention, *_CONVOLUTIONS)


def twin_of(model: nn.Module, weights: Callable[[torch.Tensor], torch.Tensor] | None = None) -> nn.Module:
    """New modules with the same attributes and buffers. `weights` makes their parameters, or they are shared."""
    modules: dict[int, nn.Module] = {}
    parameters: dict[int, Any] = {}

    def parameter(old: Any) -> Any:
        if weights and old is not None and id(old) not in parameters:
            parameters[id(old)] = nn.Parameter(weights(old.detach()), requires_grad=False)
        return parameters.get(id(old), old)

    def module(old: Any) -> Any:
        # A scripted module lives in C++, where this copy would not separate it.
        if old is None or isinstance(old, torch.jit.ScriptModule):
            return old
        if id(old) not in modules:
            new = modules[id(old)] = object.__new__(type(old))
            state = vars(new)
            # Module's own registries, of hooks for one, are dicts that must not be shared.
            state.update({name: copy.copy(v) if name in REGISTRIES else v for name, v in vars(old).items()})
            state.pop("_compiled_call_impl", None)
            state["_parameters"] = {name: parameter(each) for name, each in old._parameters.items()}
            state["_modules"] = {name: module(each) for name, each in old._modules.items()}
        return modules[id(old)]

    twin: nn.Module = module(model)
    for state in map(vars, modules.values()):
        for name, value in state.items():
            if isinstance(value, types.MethodType) and id(value.__self__) in modules:
                state[name] = types.MethodType(value.__func__, modules[id(value.__self__)])
    return twin


REGISTRIES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set)))


def own_modules(twin: nn.Module) -> list[Any]:
    return [module for module in twin.modules() if not isinstance(module, torch.jit.ScriptModule)]


def is_plain(module: Any, *classes: type[nn.Module]) -> bool:
    """Whether the module computes as one of these classes does, from a weight that is a parameter."""
    has_weight = any(weight is not None for weight in module._parameters.values())
    return has_weight and "forward" not in vars(module) and any(type(module).forward is cls.forward for cls in classes)


def _change_weights(module: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    for name, weight in module._parameters.items():
        if weight is not None:
            module._parameters[name] = nn.Parameter(change(weight.detach()), requires_grad=False)


def use_linear_layers(twin: nn.Module) -> None:
    """GPT-2's Conv1D is a Linear with its weight transposed, which no backend would otherwise know."""
    for parent in own_modules(twin):
        for name, child in parent._modules.items():
            if type(child).__name__ == "Conv1D" and type(child).__module__.startswith("transformers."):
                linear = parent._modules[name] = nn.Linear(len(child.weight), child.nf, device="meta").eval()
                linear.weight = nn.Parameter(child.weight.detach().t().contiguous(), requires_grad=False)
                linear.bias = child.bias


def cast_weights(twin: nn.Module, dtype: torch.dtype) -> None:
    for module in own_modules(twin):
        if is_plain(module, *_CAST_BY_AUTOCAST):
            _change_weights(module, lambda weight: weight.to(dtype) if weight.dtype == torch.float32 else weight)


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=_FORMATS[tensor.dim()]) if tensor.dim() in _FORMATS else tensor


def use_channels_last(twin: nn.Module, *, live: bool) -> None:
    """Live weights keep their layout: checkpoints, `view` and fused optimizers rely on it."""
    for module in own_modules(twin):
        if is_plain(module, *_CONVOLUTIONS):
            module.register_forward_pre_hook(_convert_input)
            if not live:
                _change_weights(module, channels_last)


def _convert_input(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    # Dynamo in torch 2.8 cannot trace bool() of a tuple, and would end its graph at every convolution.
    is_batch = len(args) > 0 and args[0].dim() == len(module.kernel_size) + 2
    return (channels_last(args[0]), *args[1:]) if is_batch else args


class _Autocast(nn.Module):
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype, self.training = model, dtype, model.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A cached cast would be traced as a constant, and would outlive an optimizer's step.
        with torch.autocast("cpu", self.dtype, cache_enabled=False):
            return self.model(*args, **kwargs)


def in_dtype(twin: nn.Module, dtype: str, *, live: bool) -> nn.Module:
    if dtype not in REDUCED:
        return twin
    if not live:
        cast_weights(twin, REDUCED[dtype])
    return _Autocast(twin, REDUCED[dtype])
