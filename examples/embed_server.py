"""An ordinary server of embeddings, which knows nothing of tune. It needs FastAPI, uvicorn and transformers.

docs/servers.md has the command that tunes it.
"""

from typing import Annotated

import torch
from fastapi import Body, FastAPI
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, model, app = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME), FastAPI()


@app.post("/embed")
def embed(text: Annotated[str, Body(embed=True)]) -> list[float]:
    with torch.no_grad():
        states = model(**tokenizer(text, return_tensors="pt")).last_hidden_state
    return torch.nn.functional.normalize(states.mean(1))[0].tolist()
