"""allocation-bound: memory is taken from the driver and given back, a hundred times a step."""

import time

from cupy.cuda import runtime


def step() -> None:
    for _ in range(100):
        runtime.free(runtime.malloc(4 << 20))


def step_with_a_pool() -> None:
    for _ in range(1000):
        runtime.freeAsync(runtime.mallocAsync(4 << 20, 0), 0)


if __name__ == "__main__":
    end = time.time() + 4
    while time.time() < end:
        step()
