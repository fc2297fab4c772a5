"""Sentiment classification with an encoder of BERT-base's shape, with random weights."""

import torch
from torch import nn

from tuner._runtime.api import Workload
from tuner._worker.workloads.classifier import on_generated_data

_VOCABULARY, _TOKENS, _WIDTH, _HEADS, _LAYERS = 30522, 128, 768, 12, 12


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query_key_value, self.merge = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.feed_forward = nn.Sequential(nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH))
        self.attention_norm, self.output_norm = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        heads = self.query_key_value(states).reshape(-1, _TOKENS, 3, _HEADS, _WIDTH // _HEADS).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(heads[0], heads[1], heads[2])
        states = self.attention_norm(states + self.merge(attended.transpose(1, 2).flatten(2)))
        return self.output_norm(states + self.feed_forward(states))  # type: ignore[no-any-return]


class _Bert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(_VOCABULARY, _WIDTH)
        self.positions = nn.Parameter(torch.randn(_TOKENS, _WIDTH))
        self.encoder = nn.Sequential(nn.LayerNorm(_WIDTH), *(_Layer() for _ in range(_LAYERS)))
        self.head = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, 2))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.words(tokens) + self.positions)[:, 0])  # type: ignore[no-any-return]


def build(target: str, batch_size: int) -> Workload:
    return on_generated_data(_Bert(), target, lambda: torch.randint(_VOCABULARY, (batch_size, _TOKENS)), batch_size, 2)
