"""A click-through model in the shape of DIEN: embeddings, a GRU over the history, attention, and a second GRU."""

import torch
from torch import nn

from tuner._runtime.api import Workload
from tuner._worker.workloads.classifier import on_generated_data

_USERS, _ITEMS, _HISTORY, _WIDTH = 100_000, 100_000, 50, 36


class _Dien(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(_USERS, _WIDTH), nn.Embedding(_ITEMS, _WIDTH)
        self.extract, self.evolve = nn.GRU(_WIDTH, _WIDTH, batch_first=True), nn.GRU(_WIDTH, _WIDTH, batch_first=True)
        self.attend = nn.Linear(_WIDTH, _WIDTH)
        self.head = nn.Sequential(
            nn.Linear(4 * _WIDTH, 200), nn.ReLU(), nn.Linear(200, 80), nn.ReLU(), nn.Linear(80, 2)
        )

    def forward(self, user: torch.Tensor, history: torch.Tensor, candidate: torch.Tensor) -> torch.Tensor:
        seen, offered = self.items(history), self.items(candidate)
        interests = self.extract(seen)[0]
        relevance = torch.softmax(interests @ self.attend(offered).unsqueeze(2), dim=1)
        interest = self.evolve(interests * relevance)[0][:, -1]
        features = torch.cat([self.users(user), offered, seen.mean(1), interest], dim=1)
        return self.head(features)  # type: ignore[no-any-return]


def build(target: str, batch_size: int) -> Workload:
    def generate() -> tuple[torch.Tensor, ...]:
        history = torch.randint(_ITEMS, (batch_size, _HISTORY))
        return torch.randint(_USERS, (batch_size,)), history, torch.randint(_ITEMS, (batch_size,))

    return on_generated_data(_Dien(), target, generate, batch_size, 2)
