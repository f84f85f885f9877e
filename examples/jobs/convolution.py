"""Convolves a picture whose size is given, and prints a checksum. A job for `gpuwhy compare`.

usage: convolution.py SIZE [STEPS] [KEPT_COPIES]
"""

import sys
import time

import torch

given = [int(word) for word in sys.argv[1:]]
size, steps, copies = given + [512, 200, 0][len(given) :]
torch.manual_seed(0)
layer = torch.nn.Conv2d(64, 64, 3, padding=1).cuda()
picture = torch.rand(1, 64, size, size, device="cuda")
kept = [picture.clone() for _ in range(copies)]
with torch.no_grad():
    for _ in range(steps):
        result = layer(picture).relu()
print(f"{result.sum().item():.8g}")
# Memory is sampled, so it must stand still for a moment.
time.sleep(0.5)
