"""launch-bound: each kernel adds to 64 numbers."""

import time

import torch

values = torch.ones(64, device="cuda")


def step() -> None:
    for _ in range(1000):
        values.add_(1)
    torch.cuda.synchronize()


if __name__ == "__main__":
    end = time.time() + 4
    while time.time() < end:
        step()
