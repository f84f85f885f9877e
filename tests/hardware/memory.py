"""Prints what PyTorch's allocator holds, in MiB."""

import time

import torch

tensors = [torch.ones(1 << 28, device="cuda") for _ in range(3)]
time.sleep(1)
print(torch.cuda.memory_reserved() >> 20)
