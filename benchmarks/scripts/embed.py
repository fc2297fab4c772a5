"""Embeds a text file with sentence-transformers, a few hundred lines at a time."""

import numpy as np
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
with open("train.txt") as file:
    lines = [line.strip() for line in file if len(line) > 20][:2048]
vectors = np.concatenate([model.encode(lines[start : start + 128]) for start in range(0, len(lines), 128)])
np.save("vectors.npy", vectors)
print("\n".join(f"value {value:.5f}" for value in vectors[::256, :32].ravel()))
