"""The operators, and the forms of their arguments, that the capturing backends compute as torch does.

tests/worker/test_conformance.py runs each on the real runtimes, after `rewrites.py`, and fails for one that it does not
run. An entry is an overload of ATen's. In brackets are the optional arguments that it may be given, and the tensors
that need not be fp32.
"""

from __future__ import annotations

import math
import re
from typing import Any, Callable

import torch
from torch import fx

from tuner._runtime.backends.interface import Refusal
from tuner._runtime.backends.support.uses import Use, exported_uses

_LAYERS = """
    addmm(alpha,beta)  baddbmm(alpha,beta)  bmm  conv1d(bias,dilation,groups,padding,stride)
    conv1d.padding(bias,dilation,groups,padding)  conv2d(bias,dilation,groups,padding,stride)
    conv2d.padding(bias,dilation,groups,padding)  conv3d(bias,dilation,groups,padding,stride)
    conv_transpose1d(bias,output_padding,padding,stride)
    conv_transpose2d.input(bias,dilation,groups,output_padding,padding,stride)
    conv_transpose3d.input(bias,output_padding,padding,stride)  einsum  embedding(indices:int)  gru.input  linear(bias)
    lstm.input  matmul  mm  outer  scaled_dot_product_attention(attn_mask,attn_mask:bool,enable_gqa,is_causal,scale)
"""
_REDUCTIONS = """
    all(self:bool)  all.dim(keepdim,self:bool)  amax(dim,keepdim)  amin(dim,keepdim)  any(self:bool)
    any.dim(keepdim,self:bool)  batch_norm  cumsum(dtype,self:bool)  group_norm(bias,eps,weight)  instance_norm
    layer_norm(bias,eps,weight)  linalg_norm(dim,keepdim)  linalg_vector_norm(dim,keepdim,ord)  log_softmax.int
    logsumexp(keepdim)  max  max.other  mean  mean.dim(keepdim)  min  min.other  rms_norm(eps,weight)
    softmax.int(dtype)  std(unbiased)  std.correction(correction,dim,keepdim)  std.dim(keepdim,unbiased)  sum
    sum.dim_IntList(dtype,keepdim,self:bool)  var(unbiased)  var.correction(correction,dim,keepdim)
    var.dim(keepdim,unbiased)
"""
_IMAGES = """
    adaptive_avg_pool1d  adaptive_avg_pool2d  adaptive_avg_pool3d  adaptive_max_pool2d
    avg_pool1d(count_include_pad,padding,stride)  avg_pool2d(ceil_mode,count_include_pad,padding,stride)
    avg_pool3d(stride)  channel_shuffle  im2col  max_pool1d(ceil_mode,dilation,padding,stride)
    max_pool2d(ceil_mode,dilation,padding,stride)  max_pool3d(padding,stride)  pad(mode,value)  pixel_shuffle
    pixel_unshuffle  upsample_bicubic2d.vec  upsample_bilinear2d.vec  upsample_linear1d.vec  upsample_nearest1d.vec
    upsample_nearest2d.vec  upsample_nearest3d.vec  upsample_trilinear3d.vec
"""
_MOVES = """
    alias(self:bool)  arange(dtype)  arange.start(dtype)  broadcast_to  cat(dim,tensors:bool)  chunk(dim)
    clone(self:bool)  concat(dim)  contiguous(self:bool)  copy  detach(self:bool)  dropout  expand(self:bool)
    expand_as(other:bool,self:bool)  feature_dropout  fill.Scalar  flatten.using_ints(end_dim,self:bool,start_dim)
    flip(self:bool)  full(dtype)  full_like  index.Tensor(indices:int)  index_select(index:int)  lift_fresh  movedim.int
    narrow  new_full  new_ones(dtype,self:bool,self:int)  new_zeros(dtype,self:bool)  numpy_T  ones(dtype)
    ones_like(dtype,self:bool,self:int)  permute(self:bool)  repeat(self:bool)  repeat_interleave.self_int(dim)
    reshape(self:bool)  reshape_as  roll(dims)  select.int(self:bool,self:int)
    slice.Tensor(dim,end,self:bool,start,step)  split.Tensor(dim)  split_with_sizes(dim)  squeeze
    squeeze.dim(self:bool)  squeeze.dims  stack(dim,tensors:bool,tensors:int)  swapaxes  t  tile
    to.dtype(dtype,self:bool,self:half,self:int)  transpose.int(self:bool)  tril(diagonal,self:bool)
    triu(diagonal,self:bool)  type_as(self:bool)  unbind.int(dim)  unflatten.int  unsqueeze(self:bool)  view(self:bool)
    view_as  zero  zeros(dtype)  zeros_like(dtype,self:bool)
"""
_ELEMENTS = """
    abs  add.Tensor(alpha,other:bool)  addcmul(value)  and.Tensor(other:bool,self:bool)  atan  bitwise_not(self:bool)
    ceil  celu(alpha)  clamp(max,min)  clamp.Tensor(max,min)  clamp_max  clamp_min  clip(max)  cos  div.Tensor(self:int)
    elu(alpha)  eq.Scalar(self:bool)  eq.Tensor(other:bool,self:bool)  erf  exp  expm1  floor  ge.Scalar  ge.Tensor
    gelu(approximate)  glu  gt.Scalar  gt.Tensor  hardsigmoid  hardswish  hardtanh(max_val,min_val)  isnan  le.Scalar
    le.Tensor  leaky_relu(negative_slope)  lerp.Scalar  log  log10  log1p  log2  log_sigmoid
    logical_and(other:bool,self:bool)  logical_not(self:bool)  logical_or(other:bool,self:bool)  lt.Scalar  lt.Tensor
    masked_fill.Scalar(mask:bool)  maximum  minimum  mish  mul.Tensor(other:bool,other:int,self:bool,self:int)
    ne.Scalar  ne.Tensor  neg  or.Tensor(other:bool,self:bool)  pow.Scalar  pow.Tensor_Scalar
    pow.Tensor_Tensor(exponent:int)  prelu  reciprocal  relu  relu6  round  rsqrt  rsub.Scalar(alpha)  selu  sigmoid
    sign  silu  sin  softplus(beta,threshold)  sqrt  square  sub.Tensor(alpha,other:int,self:int)  tan  tanh  trunc
    where.Scalar(condition:bool)  where.ScalarOther(condition:bool)  where.ScalarSelf(condition:bool)
    where.self(condition:bool)  xor.Tensor(other:bool,self:bool)
"""
FORMS = {
    overload: frozenset(re.findall(r"[\w:]+", options))
    for overload, options in re.findall(r"([\w.]+)(\S*)", _LAYERS + _REDUCTIONS + _IMAGES + _MOVES + _ELEMENTS)
}


def is_shown(use: Use) -> bool:
    if use.overload not in FORMS or not use.options <= FORMS[use.overload]:
        return False
    if any(each.dtype.is_floating_point and each.dtype is not torch.float32 for each in use.results):
        return False
    return all(holds(use) for names, holds in _CONDITIONS.items() if use.name in names.split())


def require_shown(graph: fx.Graph) -> None:
    """Of an exported graph, whose integers and flags are not looked at. Raises `Refusal`."""
    for use in exported_uses(graph):
        has_fractions = any(each.dtype.is_floating_point for each in (*use.operands, *use.results))
        if use.results and has_fractions and not is_shown(use):
            raise Refusal(f"it uses {use.name} in a form that the backend is not known to compute as torch does")


def _rank(use: Use) -> int:
    return len(use.operands[0].shape)


def _has_batch(use: Use) -> bool:
    """Such an operator's name ends in the number of its other dimensions, as in conv2d."""
    return _rank(use) == int(use.name[-2]) + 2


def _counts_no_padding_past_the_edge(use: Use) -> bool:
    given = use.arguments
    return not (given["ceil_mode"] and given["count_include_pad"] and any(given["padding"]))


def _has_exact_factors(use: Use) -> bool:
    """With any other factor, torch's own kernels place the samples in different ways."""
    return all(factor in (0.5, 1, 2, 4, 8) for factor in use.arguments["scale_factors"] or ())


def _has_known_ratio(use: Use) -> bool:
    """OpenVINO's quotient of two sizes may be one bit off, and then picks other elements."""
    sizes = (*use.operands[0].shape[2:], *use.results[0].shape[2:])
    return bool(use.arguments["scale_factors"]) or all(isinstance(size, int) for size in sizes)


def _has_plain_weights(use: Use) -> bool:
    """An LSTM with projections has more."""
    given = use.arguments
    layers = given["num_layers"] * (2 if given["bidirectional"] else 1)
    return bool(len(given["params"]) == layers * (4 if given["has_biases"] else 2))


def _has(name: str, holds: Callable[[Any], Any]) -> Callable[[Use], bool]:
    return lambda use: bool(holds(use.arguments[name]))


_NEAREST = "upsample_nearest1d upsample_nearest2d upsample_nearest3d"
_SMOOTH = "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"
_GLOBAL_POOLS = "adaptive_avg_pool1d adaptive_avg_pool3d adaptive_max_pool2d"
_POOLS = f"avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d adaptive_avg_pool2d {_GLOBAL_POOLS}"
_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
# What must hold of the arguments' values.
_CONDITIONS: dict[str, Callable[[Use], bool]] = {
    f"{_CONVOLUTIONS} {_POOLS}": _has_batch,
    _GLOBAL_POOLS: _has("output_size", lambda sizes: set(sizes) == {1}),
    "avg_pool2d": _counts_no_padding_past_the_edge,
    f"{_NEAREST} {_SMOOTH}": _has_exact_factors,
    _NEAREST: _has_known_ratio,
    # For a single sample, OpenVINO takes the first element and not the middle.
    _SMOOTH: lambda use: 1 not in use.results[0].shape[2:],
    "scaled_dot_product_attention": lambda use: (
        {len(each.shape) for each in use.operands[:3]} in ({3}, {4}) and not {"attn_mask", "is_causal"} <= use.options
    ),
    "lstm gru": _has_plain_weights,
    "dropout feature_dropout": lambda use: not (use.arguments["train"] and use.arguments["p"]),
    "batch_norm": _has("training", lambda is_on: not is_on),
    "instance_norm": _has("running_mean", lambda mean: mean is None),
    "layer_norm group_norm instance_norm rms_norm": _has("eps", lambda eps: eps is None or eps > 0),
    "amax amin": _has("dim", bool),
    "linalg_vector_norm": _has("ord", lambda order: order in (0, 1, 2, 3, math.inf)),
    "linalg_norm": _has("dim", lambda dims: dims and len(dims) == 1),
    "chunk": lambda use: isinstance(use.operands[0].shape[use.arguments["dim"]], int),
}
