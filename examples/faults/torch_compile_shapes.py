"""recompiling: torch.compile is told that shapes are static, and every batch has a new length."""

import itertools
import os
import random
import sys
import time

# One small kernel does not pay for starting a pool of compile workers.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
MAX_TOKENS, WIDTH, LAYERS = 16384, 4096, 8

torch._dynamo.config.recompile_limit = 256


@torch.compile(dynamic=FIXED)  # guilty
def swiglu(gate: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return nn.functional.silu(gate) * value


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        gate, value = self.gate(hidden), self.value(hidden)
        mixed = swiglu(gate, value)  # guilty
        return hidden + self.out(mixed)


with torch.device("cuda"):
    model = nn.Sequential(*(Block() for _ in range(LAYERS))).bfloat16().eval()
    embeddings = torch.randn(MAX_TOKENS, WIDTH, dtype=torch.bfloat16)
lengths = itertools.cycle(random.Random(0).sample(range(MAX_TOKENS - 2048, MAX_TOKENS, 8), 250))


@torch.no_grad()
def embed(length: int) -> torch.Tensor:
    return model(embeddings[:length])[-1].cpu()


embed(MAX_TOKENS)
tokens, start = 0, time.perf_counter()
while time.perf_counter() - start < 5:
    length = next(lengths)
    embed(length)
    tokens += length
torch.cuda.synchronize()
print(f"{tokens / (time.perf_counter() - start):.1f} tokens/s")
