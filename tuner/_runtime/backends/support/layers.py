"""Rewrites a piece of a graph: its constant weights as stock layers, its memory format, and its precision."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import fx, nn
from torch.nn import functional

REDUCED = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_IMAGE_CONVOLUTIONS = (torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d)
# Autocast casts these modules' weights at every call.
_CAST_BY_AUTOCAST = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _linear(weight: torch.Tensor, bias: torch.Tensor | None = None) -> nn.Module:
    return _holding(nn.Linear(weight.shape[1], len(weight), device="meta"), weight=weight, bias=bias)


def _convolution(
    weight: torch.Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> nn.Module:
    cls: Any = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}[weight.dim()]
    channels = weight.shape[1] * groups, len(weight)
    layer = cls(*channels, tuple(weight.shape[2:]), stride, padding, dilation, groups, device="meta")
    return _holding(layer, weight=weight, bias=bias)


def _batch_norm(mean: Any, variance: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    if training or weight is None or bias is None:
        return None
    layer = nn.BatchNorm2d(len(mean), eps)
    layer.running_mean, layer.running_var = mean, variance
    return _holding(layer, weight=weight, bias=bias)


def _holding(layer: nn.Module, **weights: torch.Tensor | None) -> nn.Module:
    for name, weight in weights.items():
        setattr(layer, name, None if weight is None else nn.Parameter(weight, requires_grad=False))
    return layer.eval()


def _maker_for(node: fx.Node) -> Callable[..., nn.Module | None] | None:
    if node.target is functional.linear:
        return _linear
    if node.target in (torch.conv1d, torch.conv2d, torch.conv3d):
        return _convolution
    return _batch_norm if node.target is functional.batch_norm and len(node.meta["sizes"]) == 4 else None


def use_stock_layers(piece: fx.GraphModule) -> None:
    """IPEX and the packing of weights know layers, and not functions."""
    for node in list(piece.graph.nodes):
        _transpose_addmm(piece, node)
    for node in list(piece.graph.nodes):
        make, settings = _maker_for(node), (node.args[1:], dict(node.kwargs))
        if not make or not node.args or any(each.op != "get_attr" for each in nodes_in(settings)):
            continue
        args, kwargs = fx.node.map_arg(settings, lambda each: getattr(piece, str(each.target)))
        try:
            layer = make(*args, **kwargs)
        # The function takes more forms than the layer does, such as a weight with one dimension.
        except (TypeError, ValueError, IndexError):
            continue
        if layer is not None:
            piece.add_submodule(f"layer_{node.name}", layer)
            node.op, node.target, node.args, node.kwargs = "call_module", f"layer_{node.name}", node.args[:1], {}
    for node in list(piece.graph.nodes):
        if node.op == "get_attr" and not node.users:
            delattr(piece, node.target)
            piece.graph.erase_node(node)
    piece.recompile()


def _transpose_addmm(piece: fx.GraphModule, node: fx.Node) -> None:
    """GPT-2's layers are linear ones with the weight transposed."""
    if node.target is not torch.addmm or node.kwargs:
        return
    bias, rows, weight = node.args
    assert isinstance(bias, fx.Node) and isinstance(weight, fx.Node)
    if bias.op == weight.op == "get_attr" and len(weight.users) == 1 and len(bias.meta["sizes"]) == 1:
        setattr(piece, str(weight.target), getattr(piece, str(weight.target)).t().contiguous())
        node.target, node.args = functional.linear, (rows, weight, bias)


def nodes_in(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(arguments, found.append)
    return found


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=_FORMATS[tensor.dim()]) if tensor.dim() in _FORMATS else tensor


def use_channels_last(piece: fx.GraphModule) -> None:
    """Weights that are inputs keep their layout: checkpoints and fused optimizers rely on it."""
    for node in list(piece.graph.nodes):
        layer = piece.get_submodule(node.target) if node.op == "call_module" else None
        if isinstance(layer, (nn.Conv2d, nn.Conv3d)):
            _holding(layer, weight=channels_last(layer.weight))
        if isinstance(layer, (nn.Conv2d, nn.Conv3d)) or node.target in _IMAGE_CONVOLUTIONS:
            memory_format = _FORMATS.get(len(node.meta["sizes"]))
            if memory_format and node.args:
                with piece.graph.inserting_before(node):
                    image = piece.graph.call_method("contiguous", node.args[:1], {"memory_format": memory_format})
                node.update_arg(0, image)
    allow_any_layout(piece)


def allow_any_layout(piece: fx.GraphModule) -> None:
    """`view` needs the layout that the model was written for. `reshape` does not, but may copy, and so lose a write."""
    for node in piece.graph.find_nodes(op="call_method", target="view"):
        changes_dtype = any(isinstance(each, torch.dtype) for each in (*node.args, *node.kwargs.values()))
        if not changes_dtype and not node.meta["is_written_later"]:
            node.target = "reshape"
    piece.recompile()


class _Autocast(nn.Module):
    def __init__(self, piece: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.piece, self.dtype, self.training = piece, dtype, False

    def forward(self, *tensors: torch.Tensor) -> Any:
        # A cached cast would be traced as a constant, and would outlive an optimizer's step.
        with torch.autocast("cpu", self.dtype, cache_enabled=False):
            return self.piece(*tensors)


def in_dtype(piece: fx.GraphModule, dtype: str) -> nn.Module:
    if dtype not in REDUCED:
        return piece
    for node in piece.graph.find_nodes(op="call_function", target=functional.multi_head_attention_forward):
        for name in [each.target for each in node.all_input_nodes if each.op == "get_attr" and len(each.users) == 1]:
            if getattr(piece, name).dtype == torch.float32:
                setattr(piece, name, getattr(piece, name).to(REDUCED[dtype]))
    for layer in piece.modules():
        if type(layer) in _CAST_BY_AUTOCAST and layer.weight.dtype == torch.float32:
            _holding(layer, **{name: each.detach().to(REDUCED[dtype]) for name, each in layer.named_parameters()})
    return _Autocast(piece, REDUCED[dtype])
