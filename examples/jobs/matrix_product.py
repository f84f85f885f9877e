"""Healthy. Two at once are gpu-shared. The argument is the number of seconds."""

import sys
import time

import torch

matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
(matrix @ matrix).sum().item()
print("working", flush=True)
end = time.time() + (float(sys.argv[1]) if sys.argv[1:] else 4)
while time.time() < end:
    for _ in range(10):
        matrix @ matrix
    torch.cuda.synchronize()
