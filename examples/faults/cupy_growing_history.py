"""slowing-down: a covariance is computed anew from all rows so far, so each step takes longer than the last."""

import sys
import time

import cupy as cp
import numpy as np

FIXED = "--fixed" in sys.argv
BATCH, CHANNELS, FEATURES, MAX_STEPS = 4096, 8192, 1024, 512

random = np.random.default_rng(0)
readings = cp.asarray(random.random((BATCH, CHANNELS), dtype=np.float32) - 0.5)
mixing = cp.asarray(random.random((CHANNELS, CHANNELS), dtype=np.float32) - 0.5)
projection = cp.asarray(random.random((CHANNELS, FEATURES), dtype=np.float32) - 0.5)
history = cp.zeros((MAX_STEPS * BATCH, FEATURES), dtype=cp.float32)
scatter = cp.zeros((FEATURES, FEATURES), dtype=cp.float32)


def step(number: int) -> float:
    features = cp.tanh(readings @ mixing) @ projection
    rows = (number + 1) * BATCH
    if FIXED:
        cp.add(scatter, features.T @ features, out=scatter)
        covariance = scatter / rows
    else:
        history[rows - BATCH : rows] = features
        covariance = history[:rows].T @ history[:rows] / rows  # guilty
    return float(covariance[0, 0])


step(0)
step(1)
steps, start = 0, time.perf_counter()
while time.perf_counter() - start < 8:
    step(steps + 2)
    steps += 1
print(f"{steps * BATCH / (time.perf_counter() - start):.1f} samples/s")
