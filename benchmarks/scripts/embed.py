"""Embeds a text file with sentence-transformers, a few hundred lines at a time."""

import numpy as np
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
with open("train.txt") as file:
    lines = [line.strip() for line in file if len(line) > 20][:4096]
vectors = np.concatenate([model.encode(lines[start : start + 256]) for start in range(0, len(lines), 256)])
np.save("vectors.npy", vectors)
print("\n".join(f"value {value:.5f}" for value in vectors[::512, :32].ravel()))
