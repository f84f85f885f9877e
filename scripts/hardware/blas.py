"""`blas` on a real GPU."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from hardware.common import ARGUMENTS, GPUWHY, TESTS, Benchmark, Results, at_once, built, kept, sample

BUNDLE: Path = ARGUMENTS.r_bundle or Path()
OPENBLAS = str(BUNDLE / "lib/libopenblas.so.0")
SCENARIOS = [sys.executable, str(TESTS / "blas/scenarios.py")]
SIZE = "6144"
RSCRIPT = str(BUNDLE / "bin/Rscript")
TOOLKIT = str(Path(shutil.which("nvcc") or "").resolve().parent.parent)
CPU_FLAGS = Path("/proc/cpuinfo").read_text().split()
# An OpenBLAS that is older than the CPU falls back to generic kernels, which would flatter the GPU fourfold.
CORE_TYPE = next(({"OPENBLAS_CORETYPE": name} for flag, name in [("avx512vl", "SkylakeX"), ("avx2", "Haswell")] if flag in CPU_FLAGS), {})
ENVIRONMENT = CORE_TYPE | os.environ | {"LD_LIBRARY_PATH": f"{BUNDLE}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}"}
# For each operation: the routine inside it, whether the goal is for the whole operation or the routine, and the speed-up.
GOALS = {
    "a@b": ("dgemm", True, 8),
    "%*%": ("dgemm", True, 3),
    "solve": ("dgesv", True, 3),
    "crossprod": ("dsyrk", False, 5),
    "determinant": ("dgetrf", False, 5),
    "chol": ("dpotrf", False, 5),
}
ALL_SHAPES = [
    ("dgemm", "4,40,200,500,1200,8192"),
    ("sgemm zgemm", "64,600,4096"),
    ("dsyrk dsymm dtrsm dgetrf dgesv dpotrf dpotri dgecon", "16,200,500,1000,2000,8192"),
]
SOME_SHAPES = [
    ("dgemm", "40,500,2000"),
    ("sgemm zgemm", "64,600"),
    ("dsyrk dsymm dtrsm dgetrf dgesv dpotrf dpotri dgecon", "200,500,1000"),
]


def run(scratch: Path, *words: str, given: str = "", **variables: str) -> tuple[str, Any]:
    """The job's output, and the evidence. A job that fails has its error output instead."""
    environment = ENVIRONMENT | {"GPUWHY_BLAS_CALIBRATIONS": str(scratch.parent / "calibrations")} | variables
    file = Path(tempfile.mkdtemp(dir=scratch), "blas.json")
    done = subprocess.run([GPUWHY, "--report", str(file), "blas", *words], input=given, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        print(done.stdout[-1500:], done.stderr[:3000], file=sys.stderr)
    return "failed" if done.returncode else done.stdout, json.loads(file.read_text())["evidence"]["blas"]


def forced(scratch: Path, *command: str, given: str = "", **variables: str) -> tuple[str, dict[str, int], dict[str, int]]:
    """The output, each routine's GPU calls, and the CPU's calls by reason."""
    text, blas = run(scratch, "run", "--offload", "always", "--", *command, given=given, **variables)
    reasons: dict[str, int] = {}
    for calls in (calls for routine in blas["routines"] for calls in routine["on_cpu"]):
        reasons[calls["reason"]] = reasons.get(calls["reason"], 0) + calls["calls"]
    return text, {routine["name"]: routine["gpu_calls"] for routine in blas["routines"] if routine["gpu_calls"]}, reasons


def calibrate(scratch: Path, library: str = OPENBLAS) -> Results:
    started = time.perf_counter()
    calibration = run(scratch, "calibrate", "--library", library)[1]["calibrations"][0]
    if not calibration["was_current"]:
        seconds = time.perf_counter() - started
        yield Benchmark(f"calibrating {len(calibration['crossovers'])} routines of {Path(library).name} took {seconds:.1f} s", "under 20 s", seconds < 20)


def blas_netlib(scratch: Path) -> Results:
    text, on_gpu, reasons = forced(scratch, str(BUNDLE / "bin/blas3-tests"))
    yield f"level 3: {sum(on_gpu.values())} calls on the GPU; on the CPU {reasons}"
    yield "the eight level-3 programs", (text.count("ok "), len(on_gpu), set(reasons)), (8, 30, {"too-small", "invalid"})


def blas_results(scratch: Path) -> Results:
    compare = [sys.executable, str(TESTS / "blas/compare.py"), OPENBLAS, "{}_"]

    def agree(sizes: str, every: str, memory: str) -> Results:
        text, on_gpu, reasons = forced(scratch, *compare, sizes, COMPARE_EVERY=every, GPUWHY_BLAS_MEMORY_MIB=memory, OPENBLAS_NUM_THREADS="1")
        yield f"every routine agrees with OpenBLAS at {sizes}, in {memory} MiB", (text.strip().isdigit(), len(on_gpu) >= 30, set(reasons) - {"no-room"}), (True, True, set())

    yield from at_once(agree("601,530,300", "1", "9999"), agree("70,60,9000", "5", "9999"), agree("700,300,500", "5", "2"))
    text, on_gpu, reasons = forced(scratch, *compare, "300,300,300", "sgemm", "dgemm", NVIDIA_TF32_OVERRIDE="1")
    yield "TF32 is never used", (text, on_gpu, reasons), ("36\n", {"dgemm": 18}, {"precision": 18})
    lost = forced(scratch, *SCENARIOS, "not_finite", SIZE="300")
    for every in "12":
        text, on_gpu, reasons = forced(scratch, *compare, "130,90,70", "dgemm", "zherk", "strsm", "ctrmm", "dsyr2k", COMPARE_ON_GPU=every, GPUWHY_BLAS_CUDA=TOOLKIT)
        yield f"matrices in the GPU's memory, one in {every}", (text, sum(on_gpu.values()), reasons), ("82\n", 82, {})
    (scratch / "twice.conf").write_text("NVBLAS_GPU_LIST 0 0\n")
    text, blas = run(scratch, "run", "--offload", "always", "--", *compare, "601,530,300", COMPARE_EVERY="3", NVBLAS_CONFIG_FILE=str(scratch / "twice.conf"), OPENBLAS_NUM_THREADS="1")
    yield "calls that are spread over one GPU named twice", (text.strip().isdigit(), blas["gpu"]["other_devices"], [row["name"] for row in blas["routines"] if row["on_cpu"]]), (True, [0], [])
    on_cpu = subprocess.check_output([*SCENARIOS, "warns"], text=True)
    yield "NumPy warns as it does on the CPU", forced(scratch, *SCENARIOS, "warns"), (on_cpu, {"sgemm": 5, "dgemm": 5, "zgemm": 3}, {})
    yield "a NaN is left to the CPU's LAPACK", lost, ("", {"sgetrf": 1, "dgetrf": 1}, {"singular": 4})


def blas_harmless(scratch: Path) -> Results:
    scenarios: list[tuple[list[str], dict[str, int], dict[str, int]]] = [
        (["forks"], {"dgemm": 2}, {"forked": 1}),
        (["threads"], {"dgemm": 16}, {}),
        (["uses_pytorch"], {"dgemm": 3}, {}),
    ]
    for words, expected, why in scenarios:
        yield f"a program that {words[0]}", forced(scratch, *SCENARIOS, *words, SIZE="3000"), ("", expected, why)
    yield "CUDA_VISIBLE_DEVICES is obeyed", forced(scratch, *SCENARIOS, "once", CUDA_VISIBLE_DEVICES=""), ("", {}, {"no-gpu": 1})


def blas_alone_on_the_gpu(scratch: Path) -> Results:
    yield "a program that fills the GPU", forced(scratch, *SCENARIOS, "fills_the_gpu", SIZE="3000"), ("", {"dgemm": 2}, {"no-room": 1})
    used = "nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits"
    text, on_gpu, _ = forced(scratch, *SCENARIOS, "idles", f"{used}; sleep 3; {used}; sleep 3; {used}", SIZE="6000", GPUWHY_BLAS_IDLE_SECONDS="4")
    busy, resting, gone = map(int, text.split())
    yield f"GPU memory in MiB: {busy} after a call, {resting} when idle, {gone} when the process has ended"
    yield "memory is given back when idle", (busy - resting > 800, gone < 50, on_gpu), (True, True, {"dgemm": 2})


def blas_killed(scratch: Path) -> Results:
    """It kills every GPU process of `blas`, so no other group may have one meanwhile."""
    kill = "(sleep 0.$(shuf -i 1-9 -n 1); pkill -9 -x gpuwhy-blas) &"
    loop = f"import os, sys; sys.argv[1:] = ['{OPENBLAS}', '{{}}_', '1500,1500,1500', 'dgesv', 'dtrsm']; import numpy as np; np.ones((9, 9)) @ np.ones((9, 9)).T.copy(); os.system('{kill}'); import runpy; runpy.run_path('{TESTS}/blas/compare.py', run_name='__main__')"
    yield "results are right when the GPU process is killed", forced(scratch, sys.executable, "-c", loop)[0], "25\n"


def blas_overhead(scratch: Path) -> Results:
    library = run(scratch, "install", str(scratch / "installed"))[1]["installation"]["library"]
    preloads = [{}, {"LD_PRELOAD": library}]
    times: list[list[float]] = [[], []]
    for turn in range(600):
        started = time.perf_counter()
        os.waitpid(os.posix_spawn("/bin/true", ["true"], preloads[turn % 2]), 0)
        times[turn % 2].append(time.perf_counter() - started)
    statuses = [subprocess.check_output(["/bin/cat", "/proc/self/status"], env=preload, text=True) for preload in preloads]
    plain, loaded = (int(status.split("VmHWM:")[1].split()[0]) for status in statuses)
    added = 1e3 * (statistics.median(times[1]) - statistics.median(times[0]))
    yield f"preloading adds {loaded - plain} KiB, under 2 MB", loaded - plain < 1950, True
    yield Benchmark(f"preloading adds {added:.2f} ms", "under 2 ms", added < 2)
    program = str(scratch / "small_calls")
    subprocess.run(["cc", "-O2", "-o", program, str(TESTS / "hardware/small_calls.c"), str(BUNDLE / "lib/libblas.so.3"), "-Wl,--allow-shlib-undefined"], check=True)
    for how, unset in [("under a launcher", ["env", "-u", "GPUWHY_BLAS_RECORD"]), ("under blas run", [])]:
        text = run(scratch, "run", "--", *unset, program)[0]
        yield Benchmark(f"a small call {how} takes {text}ns more", "at most 50 ns", max(map(int, text.split())) <= 50)


def blas_nvblas(scratch: Path) -> Results:
    yield from calibrate(scratch)
    text, blas = run(scratch, "bench", "--library", OPENBLAS, "--sizes", sample("2048,4096,8192", "128,256,512,1024,2048,4096,8192"))
    kept(scratch, "nvblas.txt").write_text(text)
    yield f"the CPU runs OpenBLAS's {blas['libraries'][0]['kernels']} kernels", "blas-unoptimized" in text, False
    points = blas["curves"][0]["points"]
    up, down, both = map(float, subprocess.check_output(built(scratch, "link")).split())
    for point in points:
        times = [1e3 * point[f"{side}_seconds"] for side in ("cpu", "nvblas_default", "nvblas", "gpuwhy")]
        yield "dgemm at {}: CPU {:.2f} ms, NVBLAS {:.2f} by default and {:.2f} at best, gpuwhy {:.2f}".format(point["size"], *times)
        if point["size"] >= 2048:
            yield Benchmark(f"dgemm at {point['size']} is {times[2] / times[3]:.1f} times as fast as NVBLAS", "5 times", times[2] >= 5 * times[3])
    matrix, took = 8 * 8192**2, points[-1]["gpuwhy_seconds"]
    floor = max(2 * matrix / up, 3 * matrix / both)
    yield f"link in GB/s: {up / 1e9:.1f} up, {down / 1e9:.1f} down, {both / 1e9:.1f} both; the uploads alone take {2e3 * matrix / up:.1f} ms"
    yield Benchmark(f"at 8192 it takes {took / floor:.2f} times the link's {1e3 * floor:.1f} ms", "at most 1.5 times", took <= 1.5 * floor)


def operations(scratch: Path, flags: list[str], repeats: tuple[int, int], **variables: str) -> dict[str, tuple[list[float], list[float]]]:
    """For each operation, the times of the whole and of the routine inside it. The repeats are NumPy's and R's."""
    found = {}
    jobs = [sys.executable, str(TESTS / "blas/product.py")], [RSCRIPT, str(TESTS / "blas/algebra.R")]
    for job, times in zip(jobs, repeats):
        log = scratch / "trace.log"
        log.unlink(missing_ok=True)
        text, _ = run(scratch, "run", *flags, "--", *job, SIZE, str(times), GPUWHY_BLAS_TRACE="1", GPUWHY_BLAS_LOG=str(log), **variables)
        for name, *whole in map(str.split, text.splitlines()):
            inside = re.findall(rf"{GOALS[name][0]}\[...\]: m={SIZE}, n={SIZE}, k={SIZE}, (\S+) s", log.read_text())
            found[name] = ([*map(float, whole)], [*map(float, inside)])
    return found


def blas_programs(scratch: Path) -> Results:
    yield from calibrate(scratch)
    on_cpu, ours = operations(scratch, ["--offload", "never"], (2, 2)), operations(scratch, [], (sample(12, 5), 5))
    for name, (_, is_whole, least) in GOALS.items():
        cpu, gpu = [min(times) for times in on_cpu[name]], [statistics.median(times[-3:]) for times in ours[name]]
        yield f"{name}: whole {cpu[0]:.3f} to {gpu[0]:.3f} s, routine {cpu[1]:.3f} to {gpu[1]:.3f} s, first call {ours[name][0][0]:.3f} s"
        gain = cpu[not is_whole] / gpu[not is_whole]
        yield Benchmark(f"{name} gains {gain:.1f} times", f"{least} times", gain >= least)


def blas_never_slower(scratch: Path) -> Results:
    yield from calibrate(scratch)
    for routines, sizes in sample(SOME_SHAPES, ALL_SHAPES):
        yield from never_slower(scratch, routines, sizes, "--reproducible")


def never_slower(scratch: Path, routines: str, sizes: str, *flags: str, **variables: str) -> Results:
    text, _ = run(scratch, "run", *flags, "--", sys.executable, str(TESTS / "blas/grid.py"), OPENBLAS, sizes, *routines.split(), **variables)
    if ARGUMENTS.keep:
        (ARGUMENTS.keep / f"grid-{routines.split()[0]}{''.join(flags)}.txt").write_text(text)
    rows = [line.split() for line in text.splitlines()]
    ratios = [float(row[3]) for row in rows]
    yield f"{len(rows)} shapes: {sum(ratio < 0.8 for ratio in ratios)} gain a fifth or more, {sum(len(row) > 4 for row in rows)} were timed again"
    slower = [" ".join(row) for row in rows if float(row[-1]) > 1.05]
    yield Benchmark(f"shapes of {routines} that are 5% slower than without gpuwhy: {slower or 'none'}", "none", not slower)
