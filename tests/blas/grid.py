"""Times routines through the preloaded library and directly, in turns, at every combination of sizes.

grid.py LIBRARY SIZES ROUTINE... prints the routine, its sizes, the direct time and the ratio of the medians.
A ratio above 1.05 is followed by a second one from five times as many turns, since noise does not repeat.
WARM_UP is the number of calls before the timing, from which an uncalibrated gpuwhy learns.
"""

import ctypes
import functools
import itertools
import os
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
    "potrs": "U m n mm mn info",
    "posv": "U m n mm mn info",
    "geqrf": "m n mn out work length info",
    "orgqr": "m n n mn twos work length info",
    "ormqr": "L T m k n mn twos mk work length info",
    "gels": "N m n one mn lo work length info",
    "gelsd": "m n one mn lo out 0 count work length work info",
    "syevd": "V U n nn out work length work length info",
    "heevd": "V U n nn out work length work length work length info",
    "syev": "N U n nn out work length info",
    "syevr": "V A L n nn 0 0 one one 0 count out nn out work length work length info",
    "gesdd": "S m n mn out ms sn work length rwork work info",
    "gesvd": "N N m n mn out oo oo work length info",
    "geev": "N V n nn out out oo nn work length info",
}
# These get a random matrix, anew for each call.
DECOMPOSITIONS = ("geqrf", "gels", "gelsd", "syevd", "heevd", "syev", "syevr", "gesdd", "gesvd", "geev")
# The squares of 8192 take the CPU seconds, and are timed by `blas bench`.
MAX_WORK = 4e10
MAX_DECOMPOSITION_WORK = 2e9
LENGTH = 1 << 24
SECONDS = 0.04
BUFFERS = [np.zeros(8192 * 8192) for _ in range(3)]
WORKSPACES = [np.zeros(2 * LENGTH) for _ in range(3)]
RANDOM = np.random.default_rng(2026).standard_normal(LENGTH)


def prepare(name, sizes):
    """Matrices this close to the identity can be worked on in place again and again."""
    kind, buffers, values = TYPES[name[0]], iter(BUFFERS), []
    m, n, workspaces = sizes["m"], sizes["n"], iter(WORKSPACES)
    sizes |= {"o": 1, "s": min(m, n), "l": max(m, n), "one": 1, "length": LENGTH}
    for word in ARGUMENTS[name[1:]].split():
        if word == "rwork" and name[0] != "z":
            continue
        if word.isupper():
            values.append(np.array(word, "S"))
        elif word.isdigit():
            values.append(np.array(int(word), kind))
        elif word in sizes:
            values.append(np.array(sizes[word]))
        elif len(word) == 2:
            rows, columns = sizes[word[0]], sizes[word[1]]
            matrix = np.zeros((1, 1), kind) if word == "oo" else next(buffers).view(kind)[: rows * columns].reshape(columns, rows)
            matrix.fill(0 if name[1:] == "potri" else 1e-9)
            np.fill_diagonal(matrix, 1)
            values += [matrix, np.array(rows)]
        else:
            values.append(next(workspaces) if word.endswith("work") else np.full(4 * max(m, n), 2.0 * (word == "twos")))
    return values


def refresh(name, values):
    if name[1:] in (*DECOMPOSITIONS, "orgqr"):
        first = next(value for value in values if value.ndim == 2).view(np.finfo(TYPES[name[0]]).dtype)
        first.ravel()[:] = 1e-9 if name[1:] == "orgqr" else RANDOM[: first.size]


def is_skipped(name, m, n, k):
    if name[1:] in (*DECOMPOSITIONS, "orgqr", "ormqr"):
        work = m * n * (k if name[1:] == "ormqr" else min(m, n))
        return work > MAX_DECOMPOSITION_WORK or m * max(n, k if name[1:] == "ormqr" else 1) > LENGTH / 2 or name[1:3] == "or" and n > m
    order = m if name[1:] in ("gesv", "posv", "potrs") else 0
    return m * n * (min(m, n) if name[1:] == "getrf" else k) > MAX_WORK or order**3 > MAX_WORK


def time_alternately(functions, pointers, before, effort):
    times, end = [[], []], time.perf_counter() + effort * SECONDS
    while len(times[0]) < 3 * effort or time.perf_counter() < end:
        for side in (0, 1) if len(times[0]) % 2 else (1, 0):
            before()
            started = time.perf_counter()
            functions[side](*pointers)
            times[side].append(time.perf_counter() - started)
    direct, preloaded = map(statistics.median, times)
    return direct, preloaded / direct


def main():
    library, sizes, *names = sys.argv[1:]
    # Otherwise its own calls of the BLAS would go through the preloaded library.
    direct_library = ctypes.CDLL(library, os.RTLD_DEEPBIND)
    for name in names:
        functions = [direct_library[f"{name}_"], ctypes.CDLL(None)[f"{name}_"]]
        letters = [letter for letter in "mnk" if letter in ARGUMENTS[name[1:]].split()]
        for chosen in itertools.product(map(int, sizes.split(",")), repeat=len(letters)):
            m, n, k = (dict(zip(letters, chosen)).get(letter, chosen[0]) for letter in "mnk")
            if is_skipped(name, m, n, k):
                continue
            values = prepare(name, {"m": m, "n": n, "k": k})
            pointers = [ctypes.c_void_p(value.ctypes.data) for value in values] + [ctypes.c_size_t(1)] * 4
            before = functools.partial(refresh, name, values)
            for _ in range(int(os.environ.get("WARM_UP", "1"))):
                before()
                functions[1](*pointers)
            direct, ratio = time_alternately(functions, pointers, before, 1)
            again = [f"{time_alternately(functions, pointers, before, 5)[1]:.3f}"] if ratio > 1.05 else []
            print(name, ",".join(map(str, chosen)), f"{direct:.3g}", f"{ratio:.3f}", *again, flush=True)


main()
