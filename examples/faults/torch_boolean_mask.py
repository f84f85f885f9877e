"""sync-bound: each layer skips padding with a boolean mask, whose count the host has to wait for."""

import sys
import time

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
BATCH, LENGTH, WIDTH, LAYERS = 24, 128, 2048, 48


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def update(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.down(self.up(hidden).relu_())

    def forward(self, hidden: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        if FIXED:
            return hidden.addcmul_(self.update(hidden), real.unsqueeze(-1))
        hidden[real] += self.update(hidden[real])  # guilty
        return hidden


with torch.device("cuda"):
    blocks = nn.ModuleList(Block() for _ in range(LAYERS)).bfloat16().eval()
    embeddings = torch.randn(BATCH, LENGTH, WIDTH, dtype=torch.bfloat16)
    attention_mask = torch.arange(LENGTH) < torch.randint(LENGTH - 8, LENGTH + 1, (BATCH, 1))


@torch.inference_mode()
def step() -> torch.Tensor:
    hidden = embeddings.clone()
    for block in blocks:
        hidden = block(hidden, attention_mask)
    return hidden[:, 0]


step()
step()
torch.cuda.synchronize()
steps, start = 0, time.perf_counter()
while time.perf_counter() - start < 5:
    step()
    steps += 1
torch.cuda.synchronize()
print(f"{steps * BATCH / (time.perf_counter() - start):.1f} sequences/s")
