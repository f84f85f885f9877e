"""launch-bound: channels are calibrated one at a time, with kernels shorter than the calls that launch them."""

import sys
import time

import cupy as cp
import numpy as np

FIXED = "--fixed" in sys.argv
CHANNELS, SAMPLES = 1024, 600_000

random = np.random.default_rng(0)
gains = cp.asarray(random.random((CHANNELS, 1), dtype=np.float32))
offsets = cp.asarray(random.random((CHANNELS, 1), dtype=np.float32))
signals = gains * cp.asarray(random.random(SAMPLES, dtype=np.float32))
calibrated = cp.empty_like(signals)


def step() -> None:
    if FIXED:
        calibrated[:] = cp.tanh((signals - offsets) * gains)
    else:
        for channel in range(CHANNELS):
            calibrated[channel] = cp.tanh((signals[channel] - offsets[channel]) * gains[channel])  # guilty
    cp.cuda.Device().synchronize()


step()
step()
steps, start = 0, time.perf_counter()
while time.perf_counter() - start < 5:
    step()
    steps += 1
print(f"{steps * CHANNELS / (time.perf_counter() - start):.1f} channels/s")
