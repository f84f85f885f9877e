"""io-bound: each sample is a small read that the page cache cannot serve. Run it on a disk, not in memory."""

import mmap
import os
import random
import tempfile
import time

import torch

SAMPLE, COUNT = 16384, 4096
weights = torch.randn(SAMPLE, 1024, device="cuda")
with tempfile.NamedTemporaryFile(dir=".", suffix=".samples") as file:
    file.write(os.urandom(SAMPLE * COUNT))
    file.flush()
    os.fsync(file.fileno())
    samples = os.open(file.name, os.O_RDONLY | os.O_DIRECT)
    batch = memoryview(mmap.mmap(-1, 64 * SAMPLE))
    end = time.time() + 5
    while time.time() < end:
        for start in range(0, len(batch), SAMPLE):
            os.preadv(samples, [batch[start : start + SAMPLE]], random.randrange(COUNT) * SAMPLE)
        torch.frombuffer(batch, dtype=torch.uint8).view(64, SAMPLE).cuda().float() @ weights
