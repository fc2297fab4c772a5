"""An ordinary model server, which knows nothing of tune. It needs FastAPI and uvicorn.

cd examples
tune --serve 'http://127.0.0.1:{port}/score' --requests requests.jsonl --max-p99 200ms \\
    -- uvicorn server:app --port '{port}'
"""

from typing import Annotated

import torch
from fastapi import Body, FastAPI
from torch import nn

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(256, 4, 1024)
model = nn.Sequential(nn.Embedding(256, 256), nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)).eval()
app = FastAPI()


@app.post("/score")
def score(text: Annotated[str, Body(embed=True)]) -> list[float]:
    with torch.no_grad():
        return model(torch.tensor(list(text.encode()))[:, None]).mean((0, 1))[:8].tolist()
