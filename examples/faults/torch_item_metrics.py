"""sync-bound: per-class accuracy is counted with two .item() calls for each sample."""

import sys
import time

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
BATCH, FRAMES, WIDTH, CLASSES = 1024, 16, 4096, 100

with torch.device("cuda"):
    encoder = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(6))).bfloat16()
    head = nn.Linear(WIDTH, CLASSES).bfloat16()
    clips = torch.randn(BATCH, FRAMES, WIDTH, dtype=torch.bfloat16)
    labels = torch.randint(CLASSES, (BATCH,))
    correct_on_gpu = torch.zeros(CLASSES, dtype=torch.long)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.01)
correct = [0] * CLASSES


def update_accuracy(logits: torch.Tensor) -> None:
    hits = (logits.argmax(dim=1) == labels).long()
    if FIXED:
        correct_on_gpu.index_add_(0, labels, hits)
    else:
        for label, hit in zip(labels, hits):
            correct[label.item()] += hit.item()  # guilty


def step() -> None:
    logits = head(encoder(clips).mean(dim=1))
    loss = nn.functional.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    update_accuracy(logits.detach())


step()
step()
torch.cuda.synchronize()
steps, start = 0, time.perf_counter()
while time.perf_counter() - start < 5:
    step()
    steps += 1
torch.cuda.synchronize()
print(f"{steps * BATCH / (time.perf_counter() - start):.1f} samples/s")
