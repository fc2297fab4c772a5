"""Has transformers' `generate` use a cache of a fixed size, so that one compiled graph serves every token."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch
from torch.nn import Module

# Sizes are rounded up to this, so that prompts of similar lengths share a graph.
_TOKENS_A_BLOCK = 128
# The names under which `generate` takes a cache. The first has replaced the others.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# With any of these, the program has chosen its own way to cache or to search.
_OWN_WAY = ("cache_implementation", "assistant_model", "prompt_lookup_num_tokens", "custom_generate")
# Any other tensor, such as embeddings or an image, may stand for tokens that the cache would have no room for.
_TOKEN_TENSORS = ("input_ids", "attention_mask", "decoder_input_ids")
# Whether `generate` has filled such a cache in this process.
was_used = False


@functools.cache
def enable() -> None:
    """The program may import transformers later, but puts every model that it loads into eval mode."""
    train = Module.train

    @functools.wraps(train)
    def train_and_patch(module: Module, mode: bool = True) -> Module:
        if "transformers.generation.utils" in sys.modules:
            _patch_generate()
        return train(module, mode)

    Module.train = train_and_patch  # type: ignore[method-assign,assignment]
    Module().eval()


@functools.cache
def _patch_generate() -> None:
    mixin = sys.modules["transformers.generation.utils"].GenerationMixin
    generate = mixin.generate
    is_renamed = "cache" in inspect.signature(mixin.prepare_inputs_for_generation).parameters
    name = "cache" if is_renamed else "past_key_values"

    @functools.wraps(generate)
    def with_static_cache(model: Any, *args: Any, **kwargs: Any) -> Any:
        global was_used
        if len(args) > 1 or (cache := _cache_for(model, args[0] if args else kwargs.get("input_ids"), kwargs)) is None:
            return generate(model, *args, **kwargs)
        try:
            return generate(model, *args, **kwargs, **{name: cache})
        finally:
            was_used = was_used or bool(cache.get_seq_length())

    mixin.generate = with_static_cache


def _cache_for(model: Any, tokens: Any, kwargs: dict[str, Any]) -> Any:
    def option(name: str) -> Any:
        configs = kwargs.get("generation_config"), model.generation_config
        values = [getattr(config, name, None) for config in configs]
        return kwargs.get(name, next((value for value in values if value is not None), None))

    is_plain = (option("num_beams") or 1) == 1 and option("use_cache") is not False
    is_plain &= not option("return_dict_in_generate") and all(option(name) is None for name in _OWN_WAY)
    is_plain &= all(name in _TOKEN_TENSORS for name, value in kwargs.items() if torch.is_tensor(value))
    # Versions of transformers differ in which of two lengths wins.
    is_plain &= kwargs.get("max_length") is None
    is_plain &= "max_new_tokens" in kwargs or getattr(kwargs.get("generation_config"), "max_new_tokens", 0) is not None
    is_able = getattr(model, "_can_compile_fullgraph", False) and kwargs.keys().isdisjoint(_CACHE_NAMES)
    if not (is_plain and is_able and option("max_new_tokens") and torch.is_tensor(tokens) and tokens.dim() == 2):
        return None
    config, length = model.config.get_text_config(decoder=True), tokens.shape[1]
    prompt = kwargs.get("decoder_input_ids", tokens[:, :1]).shape[1] + 1 if model.config.is_encoder_decoder else length
    size = -(-(prompt + option("max_new_tokens")) // _TOKENS_A_BLOCK) * _TOKENS_A_BLOCK
    cache = _cache_class(model.dtype)(config=config, max_cache_len=size)
    if model.config.is_encoder_decoder:
        across = _cache_class(model.dtype)(config=config, max_cache_len=length)
        return sys.modules["transformers"].EncoderDecoderCache(cache, across)
    return cache


@functools.cache
def _cache_class(dtype: torch.dtype) -> Any:
    base: Any = sys.modules["transformers"].StaticCache

    class StaticCache(base):  # type: ignore[misc]
        """It keeps the model's own dtype, so that the original can go on from where the fast path stopped."""

        def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return base.update(self, keys.to(dtype), values.to(dtype), *args, **kwargs)

    return StaticCache
