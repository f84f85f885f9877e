"""linalg.py ORDER REPEATS [cupy]: prints the times of NumPy's decompositions, and stops at a wrong result.

With `cupy` it times cuSOLVER instead, from host memory to host memory.
"""

import sys
import time

import numpy as np

order, repeats = map(int, sys.argv[1:3])
random = np.random.default_rng(2026)
square, tall, small = (random.standard_normal(shape) for shape in [(order, order), (20 * order, order // 5), (2 * order // 3,) * 2])
y, x = random.standard_normal(20 * order), random.standard_normal(order)
singular = square.copy()
singular[:, -1] = singular[:, 0]


def through_cupy(name, *arrays, **options):
    import cupy

    results = getattr(cupy.linalg, name)(*map(cupy.asarray, arrays), **options)
    return [cupy.asnumpy(result, order="A") for result in results]


def timed(label, name, arrays, sides, **options):
    seconds = []
    for _ in range(repeats):
        results = None
        started = time.perf_counter()
        results = through_cupy(name, *arrays, **options) if sys.argv[3:] else getattr(np.linalg, name)(*arrays, **options)
        seconds.append(time.perf_counter() - started)
    left, right = sides(arrays[0], *results)
    assert np.linalg.norm(left - right) < 1e-10 * np.linalg.norm(right), label
    print(label, *seconds, flush=True)


def of_svd(a, u, s, vt):
    return a @ x[: len(s)], u @ (s * (vt @ x[: len(s)]))


timed("eigh", "eigh", [square + square.T], lambda a, w, v: (a @ (v @ x), v @ (w * x)))
timed("svd", "svd", [square], of_svd)
timed("svd(singular)", "svd", [singular], of_svd)
timed("svd(tall)", "svd", [tall], of_svd, full_matrices=False)
timed("qr", "qr", [square], lambda a, q, r: (a @ x, q @ (r @ x)))
timed("lstsq", "lstsq", [tall, y], lambda a, solution, *_: (a.T @ (a @ solution), a.T @ y), rcond=None)
timed("eig", "eig", [small], lambda a, w, v: (a @ v[:, 0], w[0] * v[:, 0]))
