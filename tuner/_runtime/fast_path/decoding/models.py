"""Finds the OpenVINO models for one form of call: in the cache, with the export, or by making them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, Callable

from tuner._runtime.backends import openvino
from tuner._runtime.backends.support import cache
from tuner._runtime.backends.support.conversions import converted, in_converter, waited_for
from tuner._runtime.backends.support.openvino_int8 import LEFT
from tuner._runtime.base.agreement import WORDS, Agreement
from tuner._runtime.fast_path.context import Context
from tuner._runtime.fast_path.decoding import stock
from tuner._runtime.fast_path.decoding.convert import convert, narrow_to_int8
from tuner._runtime.fast_path.decoding.runtime import Runtime
from tuner._runtime.fast_path.decoding.step import Form
from tuner._runtime.fast_path.decoding.words import Word, tables_along, tokens_in
from tuner._runtime.fast_path.judged import judged_earlier, most_lost, newly_judged, split
from tuner._runtime.fast_path.task import agreement_of, expected_by_row

Texts = Sequence[Sequence[Word]]


class Models:
    def __init__(self, model: Any, form: Form, context: Context, is_current: Callable[[], bool]) -> None:
        self._model, self._form, self._context, self._is_current = model, form, context, is_current
        self.key = cache.key("decoding", stock.described(model), form, sys.modules["transformers"].__version__)
        # An encoder takes as long as its arithmetic does, so smaller weights would only cost it accuracy.
        self._dtype = "fp32" if context.options.dtype == "int8" and not form.cache_name else context.options.dtype

    def judged(self, write_texts: Callable[[], Texts]) -> Runtime | None:
        """With the int8 weights that were judged by their words. None leaves the model to the tolerance."""
        context = self._context
        if self._dtype != "int8" or context.int8_folder is None:
            return None
        if not context.judges:
            return judged_earlier(context, self.key, self._load)

        def make(folder: Path) -> tuple[Runtime, Agreement] | None:
            if (parts := split([(text, tokens_in(text)) for text in write_texts() if text])) is None:
                return None
            runtime = self._least_widened(waited_for(self._exact), folder, parts[0])
            return runtime, agreement_of(WORDS, *tables_along(parts[1], runtime))

        return newly_judged(context, self.key, make)

    def converted(self) -> Runtime:
        if self._dtype != "int8":
            return self._load(self._exact())
        parts = self.key, openvino.load().__version__, metadata.version("nncf")
        return self._load(converted(parts, narrow_to_int8, lambda: {"exact": self._exact(), "left": 0}, lambda: True))

    def _exact(self) -> Path:
        def job() -> dict[str, Any]:
            return {"model": stock.without_hooks(self._model), "form": self._form}

        return converted((self.key, openvino.load().__version__), convert, job, self._is_current)

    def _load(self, folder: Path) -> Runtime:
        return Runtime(folder, self._dtype)

    def _least_widened(self, exact: Path, folder: Path, texts: Texts) -> Runtime:
        """Leaves more and more of the weights as they are, until the words agree."""
        for left in LEFT:
            # The last runtime may still have its files mapped, and writing to those would crash it.
            for file in list(folder.iterdir()):
                file.unlink()
            in_converter(narrow_to_int8, {"exact": exact, "left": left}, folder)
            runtime = self._load(folder)
            if 1 - expected_by_row(WORDS, *tables_along(texts, runtime)).mean() <= most_lost(WORDS):
                break
        return runtime
