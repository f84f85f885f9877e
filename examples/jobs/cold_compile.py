"""slow-start: torch.compile with an empty cache, before a few seconds of work."""

import time

import torch

layers = [layer for _ in range(3) for layer in (torch.nn.Linear(4096, 4096), torch.nn.LayerNorm(4096), torch.nn.GELU())]
model = torch.compile(torch.nn.Sequential(*layers).cuda())
batch = torch.randn(8192, 4096, device="cuda")
model(batch).sum().backward()
end = time.time() + 3
while time.time() < end:
    model(batch).sum().backward()
    torch.cuda.synchronize()
