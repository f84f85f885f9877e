"""recompiling: cudnn.benchmark is on and every batch has a new width, so cuDNN tunes at every step."""

import itertools
import random
import sys
import time

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
BATCH, BANDS, MAX_FRAMES, CHANNELS = 8, 32, 4096, 128

torch.backends.cudnn.benchmark = True  # guilty
with torch.device("cuda"):
    model = nn.Sequential(
        nn.Conv2d(8, CHANNELS, 3, padding=1),
        *(nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)) for _ in range(16)),
    ).to(torch.bfloat16, memory_format=torch.channels_last)
    recordings = torch.randn(BATCH, 8, BANDS, MAX_FRAMES, dtype=torch.bfloat16)
lengths = itertools.cycle(random.Random(0).sample(range(MAX_FRAMES - 400, MAX_FRAMES), 400))


@torch.inference_mode()
def step() -> torch.Tensor:
    frames = next(lengths)
    batch = recordings[..., :frames]
    if FIXED:
        batch = nn.functional.pad(batch, (0, MAX_FRAMES - frames))
    batch = batch.contiguous(memory_format=torch.channels_last)
    features = model(batch)  # guilty
    return features[..., :frames].mean(dim=(2, 3)).cpu()


step()
step()
torch.cuda.synchronize()
steps, start = 0, time.perf_counter()
while time.perf_counter() - start < 5:
    step()
    steps += 1
torch.cuda.synchronize()
print(f"{steps * BATCH / (time.perf_counter() - start):.1f} recordings/s")
