"""Makes, from a real input, others that a backend has not seen."""

from __future__ import annotations

import torch

from tuner._runtime.backends.support.calls import Call


def shuffled(call: Call) -> Call:
    """Much the same values in other places, so that it is still the sort of input that the model is meant for."""
    return call.copied(_shuffled)


def scaled(call: Call) -> Call:
    """Shuffled and halved. Even a model with random weights answers this differently."""
    return call.copied(lambda tensor: _shuffled(tensor) / 2 if _is_signal(tensor) else _shuffled(tensor))


def _is_signal(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and not _is_mask(tensor)


def _is_mask(tensor: torch.Tensor) -> bool:
    return not tensor.is_complex() and bool(((tensor == 0) | (tensor == 1)).all())


def _shuffled(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() == 0:
        return tensor.clone()
    moved = tensor.roll(1, 0)
    if tensor.dim() == 1:
        return moved
    if not _is_mask(tensor):
        if not tensor.is_floating_point():
            # Two tokens change places. The padding stays where the mask has it.
            moved[..., 1:3] = moved[..., 1:3].flip(-1)
            return moved
        # Each sample gets the second half of another's features.
        half = tensor.shape[-1] // 2
        moved[..., half:] = (tensor if len(tensor) > 1 else tensor.flip(-1))[..., half:]
        return moved
    if (moved.all() or not moved.any()) and moved.shape[-1] > 1:
        # With nothing masked, a backend that drops the mask would pass. Models differ in which value masks.
        moved[0, ..., -max(1, moved.shape[-1] // 4) :] = not moved.any()
    return moved
