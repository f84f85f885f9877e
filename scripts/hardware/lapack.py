"""The decompositions of `blas` on a real GPU."""

import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from hardware.blas import BUNDLE, ENVIRONMENT, OPENBLAS, RSCRIPT, SCENARIOS, SIZE, calibrate, forced, never_slower, run
from hardware.common import TESTS, Benchmark, Results, kept, sample

ORDER = "3000"
LEVEL_3 = ("gemm", "symm", "hemm", "syrk", "herk", "syr2k", "her2k", "trmm", "trsm")
# For each input: the program, its verdicts for real and complex numbers, and how many routines must run on the GPU.
NETLIB = {"{}test.in": ("xlintst", (86, 110), (14, 13)), "sep.in": ("xeigtst", (11, 11), (5, 5)), "svd.in": ("xeigtst", (16, 16), (5, 5))}
# The speed-up of each whole call, and the call of CuPy's that does the same work.
NUMPY_GOALS = {"eigh": 10, "svd": 10, "svd(singular)": 4, "qr": 6, "lstsq": 5}
R_GOALS = {"eigen": 8, "svd": 8, "prcomp": 3, "lm.fit": 6, "qr": 20}
IN_CUPY = {"eigen": "eigh", "prcomp": "svd(tall)", "lm.fit": "lstsq"}
ROUTINES = "dpotrs dposv dgeqrf dorgqr dormqr dgels dgelsd dsyevd dsyevr dsyev dgesdd dgesvd dgeev sgeqrf ssyevd sgesdd zheevd zgesdd"


def blas_lapack(scratch: Path) -> Results:
    """The level-3 routines have their own tests. These would make millions of tiny calls of them."""
    libraries = f"{BUNDLE}/lib/reference:{ENVIRONMENT['LD_LIBRARY_PATH']}"
    for letter in sample("d", "sdcz"):
        disabled = ",".join(letter + name for name in LEVEL_3)
        for file, (program, verdicts, routines) in NETLIB.items():
            name, is_complex = file.format(letter), letter in "cz"
            command = ["sh", "-c", 'ulimit -s unlimited; exec "$0"', str(BUNDLE / "tests" / (program + letter))]
            text, on_gpu, reasons = forced(scratch, *command, given=(BUNDLE / "tests" / name).read_text(), GPUWHY_BLAS_DISABLE=disabled, LD_LIBRARY_PATH=libraries)
            failures = [line for line in text.splitlines() if "fail" in line or "ratio" in line and "=" in line]
            yield f"{letter} {name}: on the GPU {on_gpu}; on the CPU {reasons}"
            yield f"{program}{letter} on {name}", (text.count("passed"), failures[:9], len(on_gpu), "failed" in reasons), (verdicts[is_complex], [], routines[is_complex], False)


def blas_numpy_tests(scratch: Path) -> Results:
    """NumPy leaves its slow tests out by default. They make a million tiny calls, which take the GPU minutes."""
    text, on_gpu, reasons = forced(scratch, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", sample("not slow", ""), "--pyargs", "numpy.linalg")
    yield f"NumPy's tests: {text.splitlines()[-1]}; on the GPU {on_gpu}; on the CPU {reasons}"
    yield "NumPy's linalg tests", (" passed" in text, {"dsyevd", "dgesdd", "dgeqrf", "dgelsd", "dgeev", "zheevd"} - set(on_gpu), "failed" in reasons), (True, set(), False)


def blas_decomposition_results(scratch: Path) -> Results:
    for sizes in ("150,131,20", "70,260,90"):
        text, _, reasons = forced(scratch, sys.executable, str(TESTS / "blas/decompositions.py"), OPENBLAS, "{}_", sizes, OPENBLAS_NUM_THREADS="1")
        yield f"every decomposition agrees with OpenBLAS at {sizes}", (text, set(reasons)), ("208\n", {"unsupported"})
    models = ["env", "-C", str(scratch), RSCRIPT, str(TESTS / "blas/models.R"), "200"]
    subprocess.run(models, env=ENVIRONMENT, check=True)
    text, on_gpu, reasons = forced(scratch, *models)
    yield "R's models agree with those on the CPU", (text, on_gpu.get("dqrdc2"), reasons), ("", 3, {"singular": 5, "unsupported": 1})
    text, on_gpu, _ = forced(scratch, *SCENARIOS, "keeps_small_singular_values", SIZE="1000")
    yield "small singular values are kept", (text, on_gpu.get("dgesdd")), ("", 3)
    yield "a badly scaled matrix's eigenvalues are accurate", forced(scratch, *SCENARIOS, "balances", SIZE="200"), ("", {"dgeev": 2}, {})
    yield "what fails on the CPU fails the same way", forced(scratch, *SCENARIOS, "fails_as_on_the_cpu", SIZE="300"), ("", {"dgesdd": 1}, {"singular": 4})


def times_in(text: str) -> dict[str, list[float]]:
    return {name: [*map(float, seconds)] for name, *seconds in map(str.split, text.splitlines())}


def plainly(*job: str) -> tuple[dict[str, list[float]], float]:
    """Each call's times without gpuwhy, and the whole job's."""
    started = time.perf_counter()
    return times_in(subprocess.check_output(job, env=ENVIRONMENT, text=True)), time.perf_counter() - started


def uncalibrated(scratch: Path, *job: str) -> tuple[dict[str, list[float]], float]:
    started, log = time.perf_counter(), kept(scratch, "decompositions.log")
    text, _ = run(scratch, "run", "--", *job, GPUWHY_BLAS_CALIBRATIONS=str(scratch / "none"), GPUWHY_BLAS_TRACE="1", GPUWHY_BLAS_LOG=str(log))
    log.write_text("".join(re.findall(r".*(?:\[gpu\]|start-up).*\n", log.read_text())))
    return times_in(text), time.perf_counter() - started


def blas_decompositions(scratch: Path) -> Results:
    numpy, r = [sys.executable, str(TESTS / "blas/linalg.py"), ORDER], [RSCRIPT, str(TESTS / "blas/statistics.R"), ORDER]
    cusolver = plainly(*numpy, "2", "cupy")[0]
    for language, job, goals in [("NumPy", numpy, NUMPY_GOALS), ("R", r, R_GOALS)]:
        on_cpu, ours = plainly(*job, sample("1", "2"))[0], uncalibrated(scratch, *job, "5")[0]
        for name, seconds in ours.items():
            cpu, gpu, reference = min(on_cpu[name]), statistics.median(seconds[-3:]), cusolver.get(IN_CUPY.get(name, name))
            text = f"{language}'s {name}: {cpu:.3f} to {gpu:.3f} s, {cpu / gpu:.1f} times"
            text += f"; {gpu / min(reference):.2f} times cuSOLVER's {min(reference):.3f} s" if reference else ""
            yield Benchmark(text, f"{goals[name]} times", cpu / gpu >= goals[name]) if name in goals else text


def blas_first_run(scratch: Path) -> Results:
    for script, size, share in [("statistics.R", ORDER, 1 / 5), ("algebra.R", SIZE, 2 / 3)]:
        job = [RSCRIPT, str(TESTS / "blas" / script), size, "1"]
        on_cpu, whole_on_cpu = plainly(*job)
        for how, unset in [("blas run", []), ("a launcher", ["env", "-u", "GPUWHY_BLAS_RECORD"])]:
            ours, whole = uncalibrated(scratch, *unset, *job)
            before, after = (sum(seconds for [seconds] in times.values()) for times in (on_cpu, ours))
            text = f"{script} under {how}: its calls take {after:.2f} s of {before:.2f}, or {after / before:.2f}, and the job {whole:.1f} s of {whole_on_cpu:.1f}"
            yield Benchmark(text, f"at most {share:.2f}", after <= share * before)


def blas_decompositions_never_slower(scratch: Path) -> Results:
    sizes = sample("40,200,600", "8,140,300,600,20000")
    yield from never_slower(scratch, ROUTINES, sizes, GPUWHY_BLAS_CALIBRATIONS=str(scratch / "none"), WARM_UP="4")
    yield from calibrate(scratch)
    yield from never_slower(scratch, ROUTINES, sizes, "--reproducible")
