"""Lets Dynamo capture nn.TransformerEncoder with the values that it really gives at padded positions.

In inference it drops the padding by way of nested tensors, and puts zeros there afterwards. A graph cannot hold nested
tensors, so torch takes another way while it is being captured, which leaves other numbers at those positions.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import UserFunctionVariable

from tuner._runtime.backends.interface import Refusal

_TORCHS_FORWARD = nn.TransformerEncoder.forward
_PLAIN = (
    *(nn.ModuleList, nn.TransformerEncoderLayer, nn.MultiheadAttention, nn.LayerNorm, nn.Dropout, nn.ReLU, nn.GELU),
    *(nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear),
)


def with_padded_encoders() -> AbstractContextManager[Any]:
    inline: Any = InstructionTranslatorBase.inline_user_function_return

    def inline_ours(tx: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        code = function.get_code() if isinstance(function, UserFunctionVariable) else None
        if code is _TORCHS_FORWARD.__code__ and tx.f_code is not _forward.__code__:
            function = UserFunctionVariable(_forward)
        elif code is _refuse.__code__:
            raise Refusal("its nn.TransformerEncoder hands nested tensors to other code than torch's")
        return inline(tx, function, *args, **kwargs)

    return mock.patch.object(InstructionTranslatorBase, "inline_user_function_return", inline_ours)


def _forward(self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Any:
    padding = src_key_padding_mask
    if padding is None or mask is not None or not _may_nest(self, src):
        return _TORCHS_FORWARD(self, src, mask, padding, is_causal)
    if is_causal or padding.dtype is not torch.bool or not self.mask_check or not _is_plain(self.layers):
        _refuse()
    # torch raises for a batch without a token. A graph that fails leaves the call to it.
    torch._assert_async(~padding.all())
    # It nests only a batch whose padding is all at the ends of its rows.
    is_dropped = (padding & (padding[:, :-1] <= padding[:, 1:]).all()).unsqueeze(-1)
    hidden = src.masked_fill(is_dropped, 0)
    for layer in self.layers:
        hidden = layer(hidden, src_key_padding_mask=padding)
    hidden = hidden.masked_fill(is_dropped, 0)
    return hidden if self.norm is None else self.norm(hidden)


def _may_nest(encoder: Any, src: Tensor) -> bool:
    first = encoder.layers[0]
    if first.training or src.dim() != 3 or not getattr(encoder, "use_nested_tensor", False):
        return False
    has_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in (src, *first.parameters()))
    return torch.backends.mha._is_fastpath_enabled and not has_gradients


def _is_plain(module: Any) -> bool:
    """Anything else could tell nested tensors from padded ones."""
    if type(module) not in _PLAIN or module.training or module._forward_hooks or module._forward_pre_hooks:
        return False
    return all(_is_plain(each) for each in module._modules.values())


def _refuse() -> None:
    """An exception that is raised within a trace would count as the model's own."""
