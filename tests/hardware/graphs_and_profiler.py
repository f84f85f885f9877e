"""Captures and replays graphs while gpuwhy's tracing windows open and close, then starts a profiler, which must see every kernel."""

import sys
import time

import torch


def profile(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profiler.events())


if "first" in sys.argv:
    sys.exit(profile(lambda: torch.ones(64, device="cuda")) != 1)

values = torch.zeros(64, device="cuda")
end = time.time() + 5
while time.time() < end:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(50):
            values.add_(1)
    values.zero_()
    for _ in range(2000):
        graph.replay()
    assert values[0].item() == 100_000
if "late" in sys.argv:
    seen = [profile(lambda: [values.add_(1) for _ in range(100)]), profile(graph.replay)]
    assert seen == [100, 50], seen
