"""Times routines through the preloaded library and directly, in turns, at every combination of sizes.

grid.py LIBRARY SIZES ROUTINE... prints the routine, its sizes, the direct time and the ratio of the medians.
A ratio above 1.05 is followed by a second one from five times as many turns, since noise does not repeat.
"""

import ctypes
import itertools
import statistics
import sys
import time

import numpy as np

TYPES = {"s": np.float32, "d": np.float64, "z": np.complex128}
# Flags, then m, n and k, the factors 1 and 0, matrices by their sizes, pivots, work and info.
ARGUMENTS = {
    "gemm": "N N m n k 1 mk kn 0 mn",
    "syrk": "U T n k 1 kn 0 nn",
    "symm": "L U m n 1 mm mn 0 mn",
    "trsm": "L U N N m n 1 mm mn",
    "getrf": "m n mn pivots info",
    "gesv": "m n mm pivots mn info",
    "potrf": "U n nn info",
    "potri": "U n nn info",
    "gecon": "O n nn 1 0 work work info",
}
# The squares of 8192 take the CPU seconds, and are timed by `blas bench`.
MAX_WORK = 4e10
SECONDS = 0.04
BUFFERS = [np.zeros(8192 * 8192) for _ in range(3)]


def prepare(name, sizes):
    """Matrices this close to the identity can be worked on in place again and again."""
    kind, buffers, values = TYPES[name[0]], iter(BUFFERS), []
    for word in ARGUMENTS[name[1:]].split():
        if word.isupper():
            values.append(np.array(word, "S"))
        elif word.isdigit():
            values.append(np.array(int(word), kind))
        elif len(word) == 1:
            values.append(np.array(sizes[word]))
        elif len(word) == 2:
            rows, columns = sizes[word[0]], sizes[word[1]]
            matrix = next(buffers).view(kind)[: rows * columns].reshape(columns, rows)
            matrix.fill(0 if name[1:] == "potri" else 1e-9)
            np.fill_diagonal(matrix, 1)
            values += [matrix, np.array(rows)]
        else:
            values.append(np.zeros(4 * max(sizes.values())))
    return values


def time_alternately(functions, pointers, effort):
    times, end = [[], []], time.perf_counter() + effort * SECONDS
    while len(times[0]) < 3 * effort or time.perf_counter() < end:
        for side in (0, 1) if len(times[0]) % 2 else (1, 0):
            started = time.perf_counter()
            functions[side](*pointers)
            times[side].append(time.perf_counter() - started)
    direct, preloaded = map(statistics.median, times)
    return direct, preloaded / direct


def main():
    library, sizes, *names = sys.argv[1:]
    for name in names:
        functions = [ctypes.CDLL(file)[f"{name}_"] for file in (library, None)]
        letters = [word for word in ARGUMENTS[name[1:]].split() if word in ("m", "n", "k")]
        for chosen in itertools.product(map(int, sizes.split(",")), repeat=len(letters)):
            m, n, k = (dict(zip(letters, chosen)).get(letter, chosen[0]) for letter in "mnk")
            if m * n * (min(m, n) if name[1:] == "getrf" else k) > MAX_WORK or name[1:] == "gesv" and m**3 > MAX_WORK:
                continue
            values = prepare(name, {"m": m, "n": n, "k": k})
            pointers = [ctypes.c_void_p(value.ctypes.data) for value in values] + [ctypes.c_size_t(1)] * 4
            functions[1](*pointers)
            direct, ratio = time_alternately(functions, pointers, 1)
            again = [f"{time_alternately(functions, pointers, 5)[1]:.3f}"] if ratio > 1.05 else []
            print(name, ",".join(map(str, chosen)), f"{direct:.3g}", f"{ratio:.3f}", *again, flush=True)


main()
