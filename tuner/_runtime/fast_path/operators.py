"""Says which of a graph's nodes a backend may be trusted with. What is not known to be safe stays with torch."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from tuner._runtime.backends.support.shown import is_shown
from tuner._runtime.backends.support.uses import Operand, Use
from tuner._runtime.fast_path.rehearsal import Facts

# Only these of torch's kernels make a backend worth its while.
_HEAVY = re.compile(r"(add|b|badd)?mm|convolution|.*attention.*|_transformer_encoder_layer_fwd|mkldnn_rnn_layer")
# From finite numbers these can make one that is not, and a runtime's ReLU or maximum would then swallow it.
_PARTIAL = {"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "exp", "expm1", "reciprocal", "var", "std"}
# Of nothing but -inf, a softmax is NaN. The runtimes' maximum of it is the lowest finite number.
_UPSET_BY_MASKS = {"softmax.int", "log_softmax.int", "logsumexp", "max", "amax", "min", "amin"}
_UPSET_BY_MASKS |= {"adaptive_max_pool2d", "max_pool1d", "max_pool2d", "max_pool3d"}
_ROUNDINGS = {"floor", "ceil", "trunc", "round"}


def is_heavy(facts: Facts) -> bool:
    return any(map(_HEAVY.fullmatch, facts.names))


def is_light(facts: Facts) -> bool:
    """Whether it takes about as long as copying its tensors does."""
    if is_heavy(facts):
        return False
    is_elementwise = all(operator.is_view or torch.Tag.pointwise in operator.tags for operator in facts.operators)
    return is_elementwise or not any(dtype.is_floating_point for dtype in facts.dtypes) or _is_shown(facts)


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
    if not _is_shown(own):
        return f"it uses {node.name.rstrip('_0123456789')} in a form that the backend is not known to get right"
    # OpenVINO multiplies by the inverse, so that 41 / 41 is a little less than 1.
    if "div" in _used(own) and any(_is_rounding(facts[user]) for user in node.users):
        return "it rounds a quotient"
    return None


def lookup(node: fx.Node, facts: Facts) -> tuple[fx.Node, int] | None:
    """For a lookup whose indices can be checked beforehand: the node that gives them, and how many rows there are."""
    args: Any = node.args
    if facts.names != ["embedding"] or node.target is not torch.nn.functional.embedding or len(args) < 2:
        return None
    indices, rows = args[0], args[1].meta["sizes"][0]
    return (indices, rows) if isinstance(rows, int) and all(each.is_floating_point for each in facts.dtypes) else None


def may_leave_the_finite(facts: Facts, *, has_masks: bool) -> bool:
    """`has_masks` says that -inf is about."""
    if _is_masked_attention_with_weights(facts):
        return True
    return any(_is_partial(use) or (has_masks and use.overload in _UPSET_BY_MASKS) for use in facts.uses)


def _is_partial(use: Use) -> bool:
    if use.name == "div":
        return isinstance(use.arguments["other"], Operand) or not use.arguments["other"]
    if use.name == "pow":
        power = use.arguments["exponent"]
        return isinstance(power, Operand) or power < 0 or power % 1 != 0
    return use.name in _PARTIAL


def mentions_infinity(node: fx.Node) -> bool:
    return any(isinstance(each, float) and math.isinf(each) for each in (*node.args, *node.kwargs.values()))


def is_attention(facts: Facts) -> bool:
    return "scaled_dot_product_attention" in _used(facts) or _is_masked_attention_with_weights(facts)


def _is_masked_attention_with_weights(facts: Facts) -> bool:
    """Where `nn.MultiheadAttention` returns those, it is NaN for a row that may look at nothing."""
    return {"baddbmm", "softmax"} <= _used(facts)


def _used(facts: Facts) -> set[str]:
    return {use.name for use in facts.uses}


def _is_shown(facts: Facts) -> bool:
    return all(map(is_shown, facts.uses)) and (bool(facts.uses) or not facts.operators)


def _is_rounding(facts: Facts) -> bool:
    is_cast = "to" in _used(facts) and not any(each.is_floating_point or each is torch.bool for each in facts.dtypes)
    return is_cast or not _ROUNDINGS.isdisjoint(_used(facts))


def _depends_on_values(node: fx.Node) -> bool:
    return bool(node.meta.get("depends_on_values"))
