"""Calls each decomposition through the preloaded library and directly, and compares everything in memory.

decompositions.py LIBRARY PATTERN SIZES [ROUTINE...], as for compare.py. Padding and outputs start as NaN, so an
element that only one side writes is found. Vectors are compared without their signs.
"""

import ctypes
import itertools
import os
import sys

import numpy as np
from compare import TYPES, matrix

# The flags, and then the other arguments in Fortran's order. A capital is a matrix and its leading dimension.
ROUTINES = {
    "geqrf": ((), "m n A tau work"),
    "orgqr": ((), "long short k Q tau work"),
    "ormqr": (("LR", "NT"), "m n k V tau C work"),
    "gels": (("NT",), "m n k A B work"),
    "gelsd": ((), "m n k LOW B s rcond count work rwork iwork"),
    "syevd": (("VN", "UL"), "m H w work rwork lrwork iwork liwork"),
    "syev": (("VN", "Ul"), "m H w work rwork"),
    "syevr": (("VN", "AVI", "UL"), "m H low high first last zero count w Z support work rwork lrwork iwork liwork"),
    "gesdd": (("NSOA",), "m n A s U VT work rwork iwork"),
    "gesvd": (("NSOA", "NSOA"), "m n A s U VT work rwork"),
    "geev": (("NV", "NV"), "m G wr wi VL VR work rwork"),
}
COMPLEX_NAMES = {"orgqr": "ungqr", "ormqr": "unmqr", "syevd": "heevd", "syev": "heev", "syevr": "heevr"}


def unwritten(kind, rows, columns):
    return np.full((rows + 3, columns), np.nan, kind, order="F")


def inputs(family, kind, flags, sizes, integer):
    """A function for each argument, since most routines need few of them."""
    m, n, k = sizes
    real, short, long = np.finfo(kind).dtype.type, min(m, n), max(m, n)
    k = min(k, short)

    def reflectors(rows, columns):
        vectors = matrix(kind, rows, columns)
        vectors[:, k:] = np.nan
        taus.extend(2 / (1 + np.linalg.norm(vectors[column + 1 : rows, column]) ** 2) for column in range(k))
        return vectors

    def of_low_rank():
        values = unwritten(kind, m, n)
        values[:m] = np.einsum("ij,jk", matrix(kind, m, short // 2)[:m], matrix(kind, short // 2, n)[:-3])
        return values

    def spread(triangle):
        """Its eigenvalues are far apart, so that their vectors are well determined."""
        values = matrix(kind, m, m, triangle) / kind(m)
        np.fill_diagonal(values, np.arange(m) - 2.5 + (9j if triangle and np.iscomplexobj(values) else 0))
        return values

    def graded():
        values = matrix(kind, m, n) / kind(long)
        np.fill_diagonal(values, np.arange(short) + short)
        return values

    def right_hand_sides():
        values, rows = unwritten(kind, long, k), n if flags and flags[0] != "N" else m
        values[:rows] = matrix(kind, rows, k)[:rows]
        return values

    taus = []
    numbers = {"m": m, "n": n, "k": k, "long": long, "short": short, "first": 2, "last": m - 1, "count": -7}
    reals = {"rcond": 1e-4, "low": 0, "high": 7, "zero": 0}
    return {
        **{name: lambda value=value: np.array(value, integer) for name, value in numbers.items()},
        **{name: lambda value=value: np.array(value, real) for name, value in reals.items()},
        **{name: lambda: np.full(long + 1, np.nan, real) for name in ("s", "w", "wi")},
        **{name: lambda: unwritten(kind, long, long) for name in ("U", "VT", "Z", "VL", "VR")},
        "wr": lambda: np.full(m + 1, np.nan, kind),
        "tau": lambda: np.array(taus or [np.nan] * (short + 1), kind),
        "support": lambda: np.full(2 * m + 1, -7, integer),
        "A": graded if family.startswith("ges") else lambda: matrix(kind, m, n),
        "B": right_hand_sides,
        "C": lambda: matrix(kind, m, n),
        "G": lambda: spread(None),
        "H": lambda: spread(flags[-1].upper()),
        "LOW": of_low_rank,
        "Q": lambda: reflectors(long, short),
        "V": lambda: reflectors(m if flags[0] == "L" else n, k),
    }


def call(function, flags, names, given, kind, integer):
    """Queries the workspaces first, as programs do. Returns the arguments, with `info` and the best lwork."""
    arrays, lengths = {name: value.copy(order="F") for name, value in given.items()}, dict.fromkeys(("work", "rwork", "iwork"), -1)
    for _ in range(2):
        spare = 9 * max(value.size for value in given.values())
        kinds = {"work": kind, "rwork": np.finfo(kind).dtype, "iwork": integer}
        spaces = {name: np.zeros(max(length, spare), kinds[name]) for name, length in lengths.items()}
        info, words = np.array(-7, integer), []
        for name in names:
            if name in spaces:
                words += [spaces[name], *([np.array(lengths[name], integer)] if name == "work" else [])]
            elif name in ("lrwork", "liwork"):
                words.append(np.array(lengths[name[1:]], integer))
            else:
                words += [arrays[name], *([np.array(len(arrays[name]), integer)] if name.isupper() else [])]
        pointers = [ctypes.c_void_p(word.ctypes.data) for word in [*words, info]]
        function(*(letter.encode() for letter in flags), *pointers, *(ctypes.c_size_t(1) for _ in flags))
        queried, lengths = lengths, {name: int(space[0].real) for name, space in spaces.items()}
    return arrays | {"info": info, "lwork": np.array(queried["work"])}


def comparable(family, flags, arrays, sizes):
    """Drops what LAPACK leaves undefined or destroys, and the signs."""
    (m, n, _), job = sizes, "".join(flags)
    short, values = min(m, n), dict(arrays)
    if family in ("geqrf", "orgqr", "ormqr", "gels"):
        return values
    if family == "gelsd":
        # Rows below the solution mean nothing unless the rank is full.
        return values | {"B": values["B"][:n], "LOW": values["LOW"][m:]}
    if family == "geev":
        order = np.argsort(values["wr"][:m].real)
        values = {"wr": values["wr"][order], "VL": values["VL"][:, order], "VR": values["VR"][:, order], "G": values["G"][m:], "info": values["info"]}
    elif family.startswith("sy"):
        count = values.get("count", m)
        values |= {"w": values["w"][:count], "H": values["H"][0 if job[0] == "V" and family != "syevr" else m :]}
        if family == "syevr":
            values |= {"Z": values["Z"][:, :count], "support": values["support"][2 * m :]}
    else:
        keeps_left = job[0] == "O" and (family == "gesvd" or m >= n)
        values["A"] = values["A"][:, :short] if keeps_left else values["A"][: short if "O" in job else 0]
        values |= {"U": values["U"][:, :short], "VT": values["VT"][:short], "padding": arrays["A"][m:]}
        values |= {f"{name} is written": np.isnan(arrays[name]).astype(int) for name in ("U", "VT")}
    return {name: np.abs(value) if name.isupper() else value for name, value in values.items()}


def compare(library, pattern, sizes, letter, family):
    kind, is_complex = TYPES[letter], letter in "cz"
    symbol = pattern.format(letter + (COMPLEX_NAMES.get(family, family) if is_complex else family))
    # Otherwise its own calls of the BLAS would go through the preloaded library.
    direct, preloaded = ctypes.CDLL(library, os.RTLD_DEEPBIND)[symbol], ctypes.CDLL(None)[symbol]
    integer = np.int64 if "64" in pattern or "blas64" in library else np.int32
    choices, names = ROUTINES[family]
    names = [name for name in names.split() if name not in (["wi"] if is_complex else ["rwork", "lrwork"])]
    cases = [flags for flags in itertools.product(*(letters.replace("T", "C") if is_complex else letters for letters in choices)) if flags != ("O", "O")]
    for flags in cases:
        makers = inputs(family, kind, flags, sizes, integer)
        given = {name: makers[name]() for name in names if name in makers}
        ours, theirs = (comparable(family, flags, call(function, flags, names, given, kind, integer), sizes) for function in (preloaded, direct))
        for name, expected in theirs.items():
            used = ~np.isnan(expected)
            assert np.array_equal(used, ~np.isnan(ours[name])), (symbol, flags, name, "NaN")
            error = np.abs(ours[name][used] - expected[used]).max(initial=0) / np.finfo(kind).eps
            assert error <= 40 * max(sizes) * np.abs(expected[used]).max(initial=0), (symbol, flags, name, error)
    return len(cases)


def main():
    library, pattern, sizes, *names = sys.argv[1:]
    sizes = [int(size) for size in sizes.split(",")]
    routines = [(name[0], name[1:]) for name in names] or itertools.product(TYPES, ROUTINES)
    print(sum(compare(library, pattern, sizes, letter, family) for letter, family in routines))


main()
