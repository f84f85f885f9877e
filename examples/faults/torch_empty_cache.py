"""allocation-bound: empty_cache() after every step frees memory that the next step allocates again."""

import sys
import time

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
BATCH, WIDTH, LAYERS = 32768, 1024, 28

with torch.device("cuda"):
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(LAYERS)),
        nn.Linear(WIDTH, 16),
    ).bfloat16()
    features = torch.randn(BATCH, WIDTH, dtype=torch.bfloat16)
    labels = torch.randint(16, (BATCH,))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def step() -> None:
    loss = nn.functional.cross_entropy(model(features), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if not FIXED:
        torch.cuda.empty_cache()  # guilty


step()
step()
torch.cuda.synchronize()
steps, start = 0, time.perf_counter()
while time.perf_counter() - start < 5:
    step()
    steps += 1
torch.cuda.synchronize()
print(f"{steps * BATCH / (time.perf_counter() - start):.1f} samples/s")
