"""Switches torch's fused update on for the length of each step, so that checkpoints do not record it."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

FUSABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad)


def fuse(optimizer: Optimizer) -> None:
    if type(optimizer) not in FUSABLE:
        return
    switched: list[dict[str, Any]] = []

    def switch_on() -> None:
        switched.extend(group for group in optimizer.param_groups if _can_fuse(optimizer, group))
        for group in switched:
            group["fused"] = True

    def switch_off(*_: object) -> None:
        while switched:
            switched.pop()["fused"] = None

    def before_step(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return switch_on()

        def then_switch_on() -> Any:
            loss = closure()
            switch_on()
            return loss

        return args[:1], {"closure": then_switch_on}

    optimizer.register_step_pre_hook(before_step)
    optimizer.register_step_post_hook(switch_off)
    # A step that raised has not switched it off.
    optimizer.register_state_dict_pre_hook(switch_off)


def _can_fuse(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """The fused kernels walk memory in order, and silently mix up tensors whose layouts differ.

    They also need all state to exist, so the first step is not fused.
    """
    if group.get("fused") is not None or group.get("foreach") or group.get("differentiable") or group.get("capturable"):
        return False
    is_stateless = type(optimizer) is torch.optim.SGD and not group["momentum"]
    for weight in group["params"]:
        if (gradient := weight.grad) is None:
            continue
        state = optimizer.state.get(weight, {})
        if gradient.is_sparse or weight.dtype is not torch.float32 or not (state or is_stateless):
            return False
        beside = [gradient, *(value for name, value in state.items() if name != "step")]
        if not weight.is_contiguous() or not all(tensor is not None and tensor.is_contiguous() for tensor in beside):
            return False
    return True
