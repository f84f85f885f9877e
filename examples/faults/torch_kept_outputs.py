"""memory-growing: the logits of every step stay on the GPU, for an accuracy at the end of the epoch."""

import sys
import time

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
BATCH, WIDTH, CLASSES = 16384, 4096, 1024

with torch.device("cuda"):
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(7)),
        nn.Linear(WIDTH, CLASSES),
    ).bfloat16()
    features = torch.randn(BATCH, WIDTH, dtype=torch.bfloat16)
    labels = torch.randint(CLASSES, (BATCH,))
    correct = torch.zeros((), dtype=torch.long)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
epoch_logits: list[torch.Tensor] = []


def step() -> None:
    logits = model(features)  # guilty
    loss = nn.functional.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if FIXED:
        correct.add_((logits.argmax(dim=1) == labels).sum())
    else:
        epoch_logits.append(logits.detach())  # guilty


step()
step()
torch.cuda.synchronize()
steps, start = 0, time.perf_counter()
while time.perf_counter() - start < 8:
    step()
    steps += 1
torch.cuda.synchronize()
print(f"{steps * BATCH / (time.perf_counter() - start):.1f} samples/s")
