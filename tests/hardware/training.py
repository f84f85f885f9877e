"""Trains for two seconds. The arguments are the batch size, and any of `rate`, `python` and `dense`.

`rate` prints the samples a second. `python` adds a slow line to each step, and `dense` gives one kernel slower input.
"""

import sys
import time

import torch

batch, options = int(sys.argv[1]), sys.argv[2:]
with torch.device("cuda"):
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))).bfloat16()
    inputs = torch.randn(batch, 4096, dtype=torch.bfloat16)
    counts = torch.zeros(1 << 20)
    words = torch.randint(4096 if "dense" in options else len(counts), (1 << 26,))
    ones = torch.ones(len(words))


def step() -> None:
    model(inputs).square().mean().backward()
    counts.index_add_(0, words, ones)
    torch.cuda.synchronize()
    if "python" in options:
        sum(number * number for number in range(200_000))


step()
steps, start = 0, time.perf_counter()
while time.perf_counter() - start < 2:
    step()
    steps += 1
if "rate" in options:
    print(f"{steps * batch / (time.perf_counter() - start):.1f} samples/s", file=sys.stderr)
