"""gpu-idle: the script picks a device, but never moves the model to it."""

import sys
import time

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
BATCH, WIDTH = 8192, 2048

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(6)), nn.Linear(WIDTH, 10))
if FIXED:
    model.to(device)
model.eval()
features = torch.randn(BATCH, WIDTH).to(next(model.parameters()).device)


@torch.inference_mode()
def step() -> torch.Tensor:
    scores = model(features)  # guilty
    return scores.argmax(dim=1).cpu()


step()
step()
steps, start = 0, time.perf_counter()
while time.perf_counter() - start < 5:
    step()
    steps += 1
print(f"{steps * BATCH / (time.perf_counter() - start):.1f} samples/s")
