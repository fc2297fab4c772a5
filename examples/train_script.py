"""An ordinary training script, which knows nothing of tune.

tune --steps -- python examples/train_script.py --epochs 90
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=1)
epochs = parser.parse_args().epochs

data = DataLoader(TensorDataset(torch.randn(2048, 3, 64, 64), torch.randint(10, (2048,))), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(64 * 15 * 15, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

for epoch in range(epochs):
    for images, labels in data:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
