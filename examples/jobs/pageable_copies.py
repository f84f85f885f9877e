"""transfer-bound: 256 MiB cross the bus for one addition. With the argument `pinned`, from pinned memory."""

import sys
import time

import torch

batch = torch.ones(64 << 20, pin_memory="pinned" in sys.argv)
end = time.time() + 4
while time.time() < end:
    batch.cuda().add_(1)
torch.cuda.synchronize()
