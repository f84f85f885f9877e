"""sync-bound: a solver reads its residual back to the host after every short sweep."""

import os
import sys
import time

os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.25"

import jax
import jax.numpy as jnp

FIXED = "--fixed" in sys.argv
SIZE, MAX_SWEEPS, TOLERANCE = 4608, 200, 1e-9
CHECK_EVERY = MAX_SWEEPS if FIXED else 1


@jax.jit
def sweep(field: jax.Array) -> tuple[jax.Array, jax.Array]:
    padded = jnp.pad(field, 1)
    relaxed = 0.25 * (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:])
    return relaxed, jnp.max(jnp.abs(relaxed - field))


def solve(field: jax.Array) -> int:
    for sweeps in range(1, MAX_SWEEPS + 1):
        field, residual = sweep(field)
        if sweeps % CHECK_EVERY == 0 and float(residual) < TOLERANCE:  # guilty
            break
    return sweeps


initial = jnp.ones((SIZE, SIZE), jnp.float32)
solve(initial)
total, start = 0, time.perf_counter()
while time.perf_counter() - start < 5:
    total += solve(initial)
print(f"{total / (time.perf_counter() - start):.1f} sweeps/s")
