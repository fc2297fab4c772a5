"""Says which of a graph's nodes a backend may be trusted with. What is not known to be safe stays with torch."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from tuner._runtime.fast_path.rehearsal import Facts

# Only these make a backend worth its while.
_HEAVY = re.compile(r"(add|b|badd)?mm|convolution|.*attention.*|_transformer_encoder_layer_fwd|mkldnn_rnn_layer")
# Beside those, and beside views and element-wise operators, these neither raise nor branch on a value.
_PLAIN = re.compile(
    r"(native_|_native_)?(batch|layer|group)_norm.*|_fused_rms_norm|(_safe|_log)?_softmax|_?(adaptive_)?(avg|max)_pool.*"
    r"|upsample_.*|.*_pad(_nd|[123]d)|(new_)?(empty|zeros|ones|full)(_like)?|scalar_tensor|arange|fill_?|zero_|copy_"
    r"|_to_copy|clone|_unsafe_view|cat|stack|repeat|roll|flip|tri[lu]_?|pixel_(un)?shuffle|channel_shuffle|im2col"
    r"|sum|mean|var|std|var_mean|amax|amin|max|min|any|all|cumsum|linalg_vector_norm|_weight_norm_interface"
    r"|(hardswish|hardsigmoid|hardtanh|gelu|silu|mish|elu|leaky_relu|masked_fill|squeeze|unsqueeze|transpose|t)_?"
    r"|glu|_prelu_kernel|softplus|unsafe_split"
)
# From finite numbers these can make one that is not, and a runtime's ReLU or maximum would then swallow it.
_PARTIAL = re.compile(r"(log(2|10|1p|it)?|r?sqrt|a(cos|sin|cosh|tanh)|exp(2|m1)?|reciprocal|fmod|remainder|xlogy)_?")
_ATTENTION = re.compile(r".*attention.*|_safe_softmax")


def is_heavy(facts: Facts) -> bool:
    return any(map(_HEAVY.fullmatch, facts.names))


def is_light(facts: Facts) -> bool:
    """Whether it takes about as long as copying its tensors does."""
    return not is_heavy(facts) and (not any(dtype.is_floating_point for dtype in facts.dtypes) or _is_known(facts))


def obstacle(node: fx.Node, facts: Mapping[fx.Node, Facts], *, captures: bool) -> str | None:
    """Why torch must run this node, if it must."""
    own = facts[node]
    dtypes = {dtype for each in (node, *node.all_input_nodes) for dtype in facts[each].dtypes}
    if own.is_in_own_mode:
        return "it sets a gradient or autocast mode of its own"
    if node.op == "get_attr" or not own.dtypes or any(map(_depends_on_values, (node, *node.all_input_nodes))):
        return "its shapes or numbers depend on a tensor's values"
    if not all(dtype.is_floating_point or dtype is torch.bool for dtype in dtypes) and not lookup(node, own):
        return "it computes with integers or complex numbers"
    if not captures:
        return None
    if other := {dtype for dtype in dtypes if dtype.is_floating_point} - {torch.float32}:
        return f"it computes in {str(other.pop()).removeprefix('torch.')}"
    if own.is_random:
        return "it draws random numbers"
    return None if _is_known(own) or own.names == ["embedding"] else f"it uses {node.name.rstrip('_0123456789')}"


def lookup(node: fx.Node, facts: Facts) -> tuple[fx.Node, int] | None:
    """For a lookup whose indices can be checked beforehand: the node that gives them, and how many rows there are."""
    args: Any = node.args
    if facts.names == ["embedding"] and node.target is torch.nn.functional.embedding and len(args) > 1:
        indices, rows = args[0], args[1].meta["sizes"][0]
    elif facts.names == ["index_copy_"] and len(args) == 4 and isinstance(args[1], int):
        indices, rows = args[2], args[0].meta["sizes"][args[1]]
    else:
        return None
    return (indices, rows) if isinstance(rows, int) and all(each.is_floating_point for each in facts.dtypes) else None


def may_leave_the_finite(node: fx.Node, facts: Facts, *, has_masks: bool) -> bool:
    """`has_masks` says that -inf is about, of which a whole row makes a softmax NaN."""
    last = node.args[-1] if node.args else None
    for name in facts.names if issubclass(facts.kind, torch.Tensor) and not is_heavy(facts) else ():
        divides = name in ("div", "div_") and len(facts.names) == 1 and not (isinstance(last, (int, float)) and last)
        takes_root = name in ("pow", "pow_") and not (isinstance(last, (int, float)) and last >= 0 and last % 1 == 0)
        if _PARTIAL.fullmatch(name) or divides or takes_root or (has_masks and name.endswith("softmax")):
            return True
    return False


def mentions_infinity(node: fx.Node) -> bool:
    return any(isinstance(each, float) and math.isinf(each) for each in (*node.args, *node.kwargs.values()))


def is_attention(facts: Facts) -> bool:
    return any(map(_ATTENTION.fullmatch, facts.names))


def _is_known(facts: Facts) -> bool:
    return all(
        operator.is_view or torch.Tag.pointwise in operator.tags or _PLAIN.fullmatch(name) or _HEAVY.fullmatch(name)
        for operator, name in zip(facts.operators, facts.names)
    )


def _depends_on_values(node: fx.Node) -> bool:
    return bool(node.meta.get("depends_on_values"))
