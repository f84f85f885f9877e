"""Repeats a step of small operations for a second, and prints how long one took. The argument names the step."""

import os
import sys
import time

import torch

with torch.device("cuda"):
    values = torch.ones(64)
    layer = torch.nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    inputs = torch.randn(2, 16, 128)
graph = torch.cuda.CUDAGraph()


def launches() -> None:
    for _ in range(1000):
        values.add_(1)


def reads() -> None:
    for _ in range(300):
        values[0].item()


def training() -> None:
    layer(layer(inputs)).sum().backward()


with torch.cuda.graph(graph):
    launches()
step = {"launches": launches, "reads": reads, "training": training, "graph": graph.replay}[sys.argv[1]]
step()
# Cores differ in speed.
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
with torch.cuda.nvtx.range("steps"):
    steps, start = 0, time.perf_counter()
    while time.perf_counter() - start < 1:
        step()
        torch.cuda.synchronize()
        steps += 1
    print((time.perf_counter() - start) / steps)
