"""Keeps TorchScript from fusing those operators whose fused kernels compute differently from torch's own."""

from __future__ import annotations

from torch import fx

# Wherever IPEX is imported, it joins these to the addition or the layer before them. That norm is wrong for a row of
# equal numbers, and those activations lose their small results.
_FUSED_BADLY = ("layer_norm", "elu", "elu_", "mish")


def keep_unfused(piece: fx.GraphModule) -> None:
    """A view stands between each of them and its input."""
    for node in piece.graph.nodes:
        if getattr(node.target, "__name__", None) in _FUSED_BADLY:
            source = node.args[0] if node.args else node.kwargs["input"]
            assert isinstance(source, fx.Node)
            with piece.graph.inserting_before(node):
                node.replace_input_with(source, piece.graph.call_method("view_as", (source, source)))
    piece.recompile()
