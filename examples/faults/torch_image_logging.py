"""cpu-bound: a grid of reconstructions is encoded as a PNG for TensorBoard at every step."""

import sys
import tempfile
import time

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

FIXED = "--fixed" in sys.argv
BATCH, PIXELS, WIDTH = 16384, 3 * 32 * 32, 4096
LOG_EVERY = 200 if FIXED else 1

with torch.device("cuda"):
    model = nn.Sequential(
        nn.Linear(PIXELS, WIDTH),
        *(nn.Sequential(nn.LayerNorm(WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)) for _ in range(4)),
        nn.Linear(WIDTH, PIXELS),
        nn.Sigmoid(),
    ).bfloat16()
    images = torch.rand(BATCH, PIXELS, dtype=torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def step(writer: SummaryWriter, number: int) -> None:
    restored = model(images + 0.1 * torch.randn_like(images))
    loss = nn.functional.mse_loss(restored, images)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if number % LOG_EVERY == 0:
        preview = restored[:48].detach().float().view(-1, 3, 32, 32)
        writer.add_images("restored", preview, number)  # guilty


with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:
    step(writer, 0)
    step(writer, 1)
    torch.cuda.synchronize()
    steps, start = 0, time.perf_counter()
    while time.perf_counter() - start < 5:
        step(writer, steps + 2)
        steps += 1
    torch.cuda.synchronize()
    print(f"{steps * BATCH / (time.perf_counter() - start):.1f} samples/s")
