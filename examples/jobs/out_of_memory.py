"""out-of-memory: every result is kept."""

import torch

history = []
while True:
    history.append(torch.ones(1 << 30, device="cuda"))
