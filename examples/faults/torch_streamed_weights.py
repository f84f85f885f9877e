"""transfer-bound: weights that would fit on the GPU are kept on the host, and copied at every step."""

import sys
import time

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
TOKENS, WIDTH, LAYERS = 24576, 4096, 16
OFFLOAD = not FIXED


class OffloadedLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        weight = torch.randn(WIDTH, WIDTH, dtype=torch.bfloat16, device="cuda") * (2 / WIDTH) ** 0.5
        self.weight = weight.cpu() if OFFLOAD else weight

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        weight = self.weight.to(hidden.device)  # guilty
        return nn.functional.linear(hidden, weight).relu_()


model = nn.Sequential(*(OffloadedLayer() for _ in range(LAYERS)))
tokens = torch.randn(TOKENS, WIDTH, dtype=torch.bfloat16, device="cuda")


@torch.inference_mode()
def step() -> torch.Tensor:
    return model(tokens)[-1].cpu()


step()
step()
torch.cuda.synchronize()
steps, start = 0, time.perf_counter()
while time.perf_counter() - start < 5:
    step()
    steps += 1
torch.cuda.synchronize()
print(f"{steps * TOKENS / (time.perf_counter() - start):.1f} tokens/s")
