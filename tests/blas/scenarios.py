"""scenarios.py NAME: runs the function of that name, which does something awkward around a BLAS call.

Each checks its products with einsum, which uses no BLAS.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np

SIZE = int(os.environ.get("SIZE", "40"))
warnings.simplefilter("error", RuntimeWarning)


def multiply(seed=0, size=SIZE):
    a, b, x = (np.random.default_rng(seed + i).random((size, size)) for i in range(3))
    product = a @ b
    assert np.allclose(np.einsum("ij,j", product, x[0]), np.einsum("ij,j", a, np.einsum("ij,j", b, x[0])), 1e-11)
    return product


def once():
    multiply()


def numpy_algebra():
    a, b = np.random.default_rng(2026).random((2, SIZE, SIZE))
    for kind in (np.float32, np.float64, np.complex128):
        left, right = a.astype(kind), np.asfortranarray(b, kind)
        assert np.allclose(left @ right, np.einsum("ij,jk", a, b), 1e-5)
    positive = a.T @ a + np.eye(SIZE)
    lower = np.linalg.cholesky(positive)
    assert np.allclose(np.einsum("ij,kj", lower, lower), np.einsum("ji,jk", a, a) + np.eye(SIZE))
    assert np.allclose(np.einsum("ij,jk", a, np.linalg.solve(a, b)), b)
    assert np.isclose(np.linalg.slogdet(positive)[1], 2 * np.log(np.diag(lower)).sum())


def scipy_algebra():
    from scipy import linalg

    a, b = np.random.default_rng(2026).random((2, SIZE, SIZE))
    assert np.allclose(np.einsum("ij,jk", a, linalg.lu_solve(linalg.lu_factor(a), b)), b)
    upper = np.triu(a) + SIZE * np.eye(SIZE)
    assert np.allclose(np.einsum("ij,jk", upper, linalg.blas.dtrsm(1, upper, b)), b)


def singular():
    from scipy.linalg import lapack

    a = np.eye(SIZE)
    a[30, 30] = 0
    assert lapack.dgetrf(a)[-1] == lapack.dpotrf(a)[-1] == 31
    multiply()


def not_finite():
    from scipy.linalg import lapack

    for factorise, kind in ((lapack.sgetrf, np.float32), (lapack.dgetrf, np.float64)):
        a = np.eye(SIZE, dtype=kind) + 1 / SIZE
        a[0, 0] = np.finfo(kind).max
        assert np.isfinite(factorise(a)[0]).all()
        for value in (np.nan, -np.inf):
            a[SIZE // 2, SIZE - 1] = value
            assert not np.isfinite(factorise(a)[0][-1, -1])


def numpy_decompositions():
    a = np.random.default_rng(2026).standard_normal((SIZE, SIZE // 2))
    symmetric = np.einsum("ji,jk", a, a)
    values, vectors = np.linalg.eigh(symmetric)
    assert np.allclose(np.einsum("ij,j,kj", vectors, values, vectors), symmetric)
    assert np.allclose(np.einsum("ij,j,jk", *np.linalg.svd(a, full_matrices=False)), a)
    assert np.allclose(np.einsum("ij,jk", *np.linalg.qr(a, "complete")), a)
    assert np.allclose(np.linalg.lstsq(a, a.sum(1), rcond=None)[0], 1)
    assert np.allclose(np.sort(np.linalg.eig(symmetric)[0]), values)


def large_copies():
    """The first call starts the GPU, after which gpuwhy does the copies."""
    np.linalg.qr(np.eye(9) + 1, "r")
    real = np.random.default_rng(2026).standard_normal((60000, 20))
    for a in (real, real + 1j * real[::-1]):
        # NumPy copies a matrix in Fortran's order without strides.
        assert np.array_equal(np.linalg.qr(a, "raw")[0], np.linalg.qr(np.asfortranarray(a), "raw")[0])


def keeps_small_singular_values():
    """As well as the CPU does, which is to a few epsilons of the largest."""
    random = np.random.default_rng(2026)
    u, v = (np.linalg.qr(random.standard_normal((SIZE, SIZE)))[0] for _ in range(2))
    for values in (np.logspace(0, -3, SIZE), np.logspace(0, -14, SIZE), np.repeat([1.0, 0], SIZE // 2)):
        a = np.einsum("ij,j,kj", u, values, v, optimize=SIZE > 99)
        left, found, right = np.linalg.svd(a)
        assert np.abs(found - values).max() < 100 * np.finfo(float).eps
        assert np.abs(np.einsum("ij,j,jk", left, found, right, optimize=SIZE > 99) - a).max() < 1e-14


def balances():
    a, scales = np.random.default_rng(2026).standard_normal((SIZE, SIZE)), np.logspace(0, 12, SIZE)
    plain, scaled = (np.sort(np.abs(np.linalg.eigvals(matrix))) for matrix in (a, a * scales[:, None] / scales))
    assert np.abs(plain - scaled).max() < 1e-11


def fails_as_on_the_cpu():
    from scipy.linalg import lapack

    a = np.random.default_rng(2026).standard_normal((SIZE, SIZE))
    assert np.allclose(np.linalg.svd(a * 1e-300, compute_uv=False)[0], 1e-300 * np.linalg.svd(a, compute_uv=False)[0], atol=0)
    a[:, 7] = 0
    assert lapack.dgels(a, a[:, :1])[-1] == 8
    a[9, 3] = np.nan
    with contextlib.suppress(np.linalg.LinAlgError):
        raise AssertionError(np.linalg.svd(a))
    assert np.isnan(np.linalg.qr(a, "r")).any()


def warns():
    """Prints what NumPy warns of in each product."""
    for kind in (np.float32, np.float64, np.complex128):
        large = np.finfo(kind).max
        for first, second in [(1, 1), (large, 2), (np.inf, 0), (np.inf, 1), (np.nan, 1)][: 3 if kind == np.complex128 else 5]:
            a, b = np.ones((2, SIZE, SIZE), kind)
            a[5, 7], b[7, 3] = first, second
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                a @ b
            print(kind.__name__, first, second, [str(warning.message) for warning in caught])


def outlasts_the_start():
    """Calls the dgemm of one.so. It lets the mock's CUDA start after three calls, and goes on until that has computed."""
    ctypes.CDLL("./one.so")
    size, one, (a, product) = np.array(256), np.array(1.0), np.ones((2, 256, 256))
    pointers = [ctypes.c_void_p(value.ctypes.data) for value in (size, size, size, one, a, size, a, size, one, product, size)]
    log = Path(os.environ["FAKE_GPU_LOG"])
    log.write_text("")
    for count in range(1, 200):
        ctypes.CDLL(None).dgemm_(b"N", b"N", *pointers)
        assert (product == 1 + 256 * count).all()
        if count == 3:
            Path("started").touch()
        if "first" in log.read_text():
            break


def starts_nothing():
    multiply()
    with open("/proc/self/maps") as maps:
        files = maps.read()
    assert "libgpuwhy_blas" in files and "memfd" not in files and len(os.listdir("/proc/self/task")) == 1


def rounds_both_ways():
    libm, products = ctypes.CDLL("libm.so.6"), []
    for mode in {"x86_64": (0x400, 0x800), "aarch64": (0x800000, 0x400000)}[os.uname().machine]:
        libm.fesetround(mode)
        products.append(multiply())
    libm.fesetround(0)
    assert (products[0] < products[1]).all()
    multiply()


def reuses_standard_error():
    os.close(2)
    with open("data", "w+") as data:
        assert data.fileno() == 2
        multiply()
        assert os.path.getsize("data") == 0


def changes_folder():
    os.makedirs("inner", exist_ok=True)
    os.chdir("inner")
    multiply()


def loads_another_lapack_later():
    """The extension is linked to a LAPACK with 64-bit integers under the usual names."""
    extension = ctypes.CDLL("./extension.so")
    ctypes.CDLL(sys.argv[2], ctypes.RTLD_GLOBAL)
    assert extension.pivots_are_wide()


def forks():
    multiply()
    if (child := os.fork()) == 0:
        multiply(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    multiply(2)


def threads():
    alone = [multiply(seed) for seed in range(8)]
    together = [None] * 8

    def work(seed):
        together[seed] = multiply(seed)

    started = [threading.Thread(target=work, args=[seed]) for seed in range(8)]
    [thread.start() for thread in started]
    [thread.join() for thread in started]
    assert all(np.array_equal(one, other) for one, other in zip(alone, together))


def reuses_descriptors():
    multiply()
    os.closerange(3, 256)
    pipes = [os.pipe2(os.O_NONBLOCK) for _ in range(8)]
    multiply(1)
    for reader, writer in pipes:
        os.write(writer, b"data")
        assert os.read(reader, 99) == b"data"


def closes_streams():
    os.closerange(0, 3)
    multiply()
    assert os.open(os.devnull, os.O_RDONLY) == 0


def leaves_no_trace():
    multiply()
    with open("/proc/self/maps") as maps:
        assert "libcu" not in maps.read()
    try:
        raise AssertionError(os.waitpid(-1, os.WNOHANG))
    except ChildProcessError:
        pass


def takes_signals():
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    for seed in range(5):
        multiply(seed)
    signal.setitimer(signal.ITIMER_REAL, 0)


def idles():
    """Runs the second argument between two calls."""
    multiply()
    subprocess.run(sys.argv[2], shell=True, check=True)
    multiply(1)


def uses_pytorch():
    multiply()
    import torch

    if (child := os.fork()) == 0:
        os._exit(0 if torch.ones(9, device="cuda").sum().item() == 9 else 1)
    assert os.waitpid(child, 0)[1] == 0
    ones = torch.ones(99, 99, device="cuda")
    driver, contexts = ctypes.CDLL("libcuda.so.1"), [ctypes.c_void_p(), ctypes.c_void_p()]
    for context in contexts:
        driver.cuCtxGetCurrent(ctypes.byref(context))
        multiply(1)
        assert (ones @ ones)[0, 0].item() == 99
    assert contexts[0].value == contexts[1].value


def fills_the_gpu():
    import torch

    multiply()
    time.sleep(2.5)
    filler = torch.empty(torch.cuda.mem_get_info()[0] - (100 << 20), dtype=torch.uint8, device="cuda")
    multiply(1)
    del filler
    torch.cuda.empty_cache()
    multiply(2)


globals()[sys.argv[1]]()
