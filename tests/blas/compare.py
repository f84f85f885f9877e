"""Calls each routine through the preloaded library and directly, and compares everything in memory.

compare.py LIBRARY PATTERN SIZES [ROUTINE...], where PATTERN is a name such as `{}_` or `scipy_{}_64_`
and SIZES is `m,n,k`. Padding, unused triangles, unit diagonals and a result under beta = 0 hold NaN.
With COMPARE_ON_GPU=N, every Nth matrix is given to the preloaded library in the GPU's memory.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import sys

import numpy as np

TYPES = {"s": np.float32, "d": np.float64, "c": np.complex64, "z": np.complex128}
FLAGS = {
    "gemm": ("NtC", "nTC"),
    "symm": ("Lr", "Ul"),
    "hemm": ("LR", "UL"),
    "syrk": ("UL", "NT"),
    "herk": ("UL", "NC"),
    "syr2k": ("UL", "NT"),
    "her2k": ("UL", "NC"),
    "trmm": ("LR", "UL", "NTC", "NU"),
    "trsm": ("LR", "UL", "NTC", "NU"),
    "getrf": (),
    "getrs": ("NT",),
    "gesv": (),
    "potrf": ("UL",),
    "potri": ("UL",),
    "gecon": ("1oI",),
    "potrs": ("UL",),
    "posv": ("UL",),
}
ON_GPU = int(os.environ.get("COMPARE_ON_GPU", "0"))
RANDOM = np.random.default_rng(2026)


class Work:
    """A workspace, whose contents mean nothing afterwards."""

    def __init__(self, words):
        self.values = np.zeros(words)
        self.ctypes = self.values.ctypes


def routines():
    for family in FLAGS:
        letters = "cz" if family.startswith("he") else "sd" if family == "gecon" else "sdcz"
        yield from (letter + family for letter in letters)


def matrix(kind, rows, columns, triangle=None, dominant=False):
    values = RANDOM.uniform(-1, 1, (rows, columns)).astype(kind)
    if np.iscomplexobj(values):
        values.imag = RANDOM.uniform(-1, 1, (rows, columns))
    if dominant:
        values /= 4 * max(rows, columns)
        np.fill_diagonal(values, 1.5)
    if triangle:
        below = np.tri(rows, k=-1, dtype=bool)
        values[below if triangle == "U" else below.T] = np.nan
    padded = np.full((rows + 3, columns), np.nan, kind, order="F")
    padded[:rows] = values
    return padded


def shuffled(kind, rows, columns):
    values = matrix(kind, rows, columns, dominant=True)
    values[:rows] = values[RANDOM.permutation(rows)]
    return values


def operands(name, flags, beta, sizes, integer):
    """In Fortran's order. A matrix stands for itself and its leading dimension."""
    kind, family, (m, n, k) = TYPES[name[0]], name[1:], sizes
    flag = [letter.upper() for letter in flags]
    real = np.finfo(kind).dtype.type
    alpha = real(0.7) if family == "herk" or kind == real else kind(0.7 - 0.4j)
    beta = real(beta) if family in ("herk", "her2k") or kind == real else kind(beta * (1 + 0.5j))

    def transposed(how, rows, columns):
        return matrix(kind, rows, columns) if how == "N" else matrix(kind, columns, rows)

    def result(*shape):
        return matrix(kind, *shape) * kind(1 if beta else np.nan)

    pivots, info = np.full(m + 1, -7, integer), np.full(2, -7, integer)
    if family == "gemm":
        return [m, n, k, alpha, transposed(flag[0], m, k), transposed(flag[1], k, n), beta, result(m, n)]
    if family[2:] in ("rk", "r2k"):
        inputs = [transposed(flag[1], n, k) for _ in range(1 + ("2" in family))]
        return [n, k, alpha, *inputs, beta, result(n, n, flag[0])]
    if family[2:] in ("mm", "sm"):
        order = m if flag[0] == "L" else n
        square = matrix(kind, order, order, flag[1], dominant=family.startswith("tr"))
        if not family.startswith("tr"):
            return [m, n, alpha, square, matrix(kind, m, n), beta, result(m, n)]
        if flag[3] == "U":
            np.fill_diagonal(square, np.nan)
        return [m, n, alpha, square, matrix(kind, m, n)]
    if family == "getrf":
        return [m, n, shuffled(kind, m, n), pivots, info]
    if family == "gesv":
        return [m, n, shuffled(kind, m, m), pivots, matrix(kind, m, n), info]
    if family == "gecon":
        factors = matrix(kind, m, m, dominant=True) * kind(3)
        np.fill_diagonal(factors, RANDOM.uniform(0.5, 2, m))
        return [m, factors, real(7), real(-1), Work(4 * m), Work(m), info]
    if family == "getrs":
        pivots[:m] = RANDOM.integers(np.arange(1, m + 1), m + 1)
        return [m, n, matrix(kind, m, m, dominant=True), pivots, matrix(kind, m, n), info]
    if family in ("potrs", "posv"):
        return [m, n, matrix(kind, m, m, flag[0], dominant=True), matrix(kind, m, n), info]
    return [n, matrix(kind, n, n, flag[0], dominant=True), info]


@functools.cache
def driver():
    library, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert not (library.cuInit(0) or library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or library.cuCtxSetCurrent(context))
    return library


@contextlib.contextmanager
def on_gpu(array):
    address, host, size, stream = ctypes.c_void_p(), ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes), ctypes.c_void_p()
    assert not (driver().cuMemAlloc_v2(ctypes.byref(address), size) or driver().cuMemcpyHtoDAsync_v2(address, host, size, stream))
    yield address
    assert not (driver().cuMemcpyDtoHAsync_v2(host, address, size, stream) or driver().cuCtxSynchronize() or driver().cuMemFree_v2(address))


def call(function, flags, values, every_on_gpu=0):
    arrays = []
    for value in values:
        array = value if isinstance(value, Work) else np.array(value, order="F")
        arrays += [array, np.array(len(array))] if np.ndim(array) == 2 else [array]
    with contextlib.ExitStack() as stack:
        moved = [array for array in arrays if np.ndim(array) == 2][::every_on_gpu] if every_on_gpu else []
        pointers = [stack.enter_context(on_gpu(array)) if any(array is other for other in moved) else ctypes.c_void_p(array.ctypes.data) for array in arrays]
        function(*(letter.encode() for letter in flags), *pointers, *(ctypes.c_size_t(1) for _ in flags))
    return [array for array in arrays if not isinstance(array, Work)]


def compare(library, pattern, sizes, name, every=1):
    symbol = pattern.format(name)
    direct, preloaded = ctypes.CDLL(library)[symbol], ctypes.CDLL(None)[symbol]
    integer = np.int64 if "64" in pattern or "blas64" in library else np.int32
    betas = [1.3, 0] if name[1:3] in ("sy", "he") or name[1:] == "gemm" else [0]
    tolerance = 1e-12 if name[0] in "dz" else 3e-5
    cases = list(itertools.product(itertools.product(*FLAGS[name[1:]]), betas))[::every]
    for flags, beta in cases:
        values = operands(name, flags, beta, sizes, integer)
        for ours, theirs in zip(call(preloaded, flags, values, ON_GPU), call(direct, flags, values)):
            used = ~np.isnan(theirs)
            assert np.array_equal(used, ~np.isnan(ours)), (name, flags, beta, "NaN")
            error = np.abs(ours[used] - theirs[used]).max(initial=0)
            assert error <= tolerance * np.abs(theirs[used]).max(initial=0), (name, flags, beta, error)
    return len(cases)


def main():
    library, pattern, sizes, *names = sys.argv[1:]
    sizes = [int(size) for size in sizes.split(",")]
    if ON_GPU:
        driver()
    every = int(os.environ.get("COMPARE_EVERY", "1"))
    print(sum(compare(library, pattern, sizes, name, every) for name in names or routines()))


if __name__ == "__main__":
    main()
