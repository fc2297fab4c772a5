"""Hands a piece to the converter, for a runtime outside torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable

import torch
from torch.package.importer import sys_importer

from tuner._runtime.backends.interface import Source
from tuner._runtime.backends.support.conversions import converted, in_converter
from tuner._runtime.backends.support.piece_export import convert_piece

# Given the exported program, the shapes with -1 for a free dimension, the calibration batches and a folder to fill.
Convert = Callable[[Any, list[list[int]], list[Any], Path], None]


def folder_for(source: Source, convert: Convert, versions: Any) -> Path:
    """That of the converted piece. Raises `Converting` if there is none yet."""
    dtypes = [tensor.dtype for tensor in source.example]
    parts = source.frozen.key, source.piece.code, source.shapes, _calibration(source), dtypes, convert.__module__
    return converted((parts, versions), convert_piece, lambda: _job(source, convert), source.frozen.is_current)


def convert_into(source: Source, convert: Convert, folder: Path) -> None:
    in_converter(convert_piece, _job(source, convert), folder)


def _calibration(source: Source) -> list[Any]:
    return (source.calibration or [source.example]) if source.dtype == "int8" else []


def _job(source: Source, convert: Convert) -> dict[str, Any]:
    code = source.piece.graph.python_code("self")
    return {
        "code": torch.fx.graph_module._format_import_block(code.globals, sys_importer) + code.src,
        "constants": source.piece.state_dict(),
        "shapes": source.shapes,
        "calibration": _calibration(source),
        "example": source.example,
        "convert": convert,
    }
