"""`bake` and `cache` against a real driver."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from hardware.common import ARGUMENTS, GPUWHY, KERNELS, ROOT, Benchmark, Results, at_once, helper, output, report, sample


def timed(*command: str | Path, cache: Path, **variables: str) -> tuple[tuple[int, str], float]:
    since, environment = time.perf_counter(), os.environ | {"CUDA_CACHE_PATH": str(cache)} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return (done.returncode, done.stdout), time.perf_counter() - since


def entries(cache: Path) -> dict[Path, int]:
    return {entry.relative_to(cache): entry.stat().st_mtime_ns for entry in cache.glob("?/?/*")}


def without_jit(name: str, file: Path, launcher: list[str], *flags: str | Path) -> Results:
    """Bakes a file, warms a cache for it and moves that, and compares each start with a cold and a warm one."""
    cold, empty, warmed, imported, baked, bundle = (Path(f"{file}.{part}") for part in ("cold", "empty", "warmed", "imported", "baked", "tgz"))
    gpu, forbidden = report("check")["evidence"]["gpus"][0]["compute_capability"], {"CUDA_DISABLE_PTX_JIT": "1"}
    expected, cold_seconds = timed(*launcher, file, cache=cold)
    needs_jit = timed(*launcher, file, cache=empty, **forbidden)[0] != expected
    yield f"{name}: {cold_seconds:.2f} s cold, and needs JIT", (expected[0], needs_jit), (0, True)

    bake = [GPUWHY, "bake", file, "--gpu", gpu, "-o", baked, *flags]
    (status, _), bake_seconds = timed(*bake, cache=empty, CUDA_VISIBLE_DEVICES="")
    yield f"{name}: baked in {bake_seconds:.2f} s", (status, timed(*launcher, baked, cache=empty, **forbidden)[0], entries(empty)), (0, expected, {})
    (status, _), warm_seconds = timed(GPUWHY, "cache", "warm", file, cache=warmed)
    statuses = [status, timed(GPUWHY, "cache", "export", bundle, "--for", file, cache=warmed)[0][0]]
    statuses.append(timed(GPUWHY, "cache", "import", bundle, cache=imported)[0][0])
    for how, cache in ((f"warmed in {warm_seconds:.2f} s", warmed), ("imported", imported)):
        before = entries(cache)
        yield f"{name}: {how}", (statuses, timed(*launcher, file, cache=cache)[0], entries(cache)), ([0, 0, 0], expected, before)
    again = report("cache", "warm", str(file), CUDA_CACHE_PATH=str(cold))["evidence"]["cache"]
    yield f"{name}: a run's entries are recognised", [result["already_cached"] > 0 for result in again["warmed"]], [True]
    if name in ("Thrust", "cuRAND"):
        pairs = [(timed(*launcher, baked, cache=empty, **forbidden)[1], timed(*launcher, file, cache=cold)[1]) for _ in range(9)]
        ours, warm = (statistics.median(side) for side in zip(*pairs))
        yield Benchmark(f"{name}: starts in {ours:.3f} s baked, {warm:.3f} s warm", "at most 1.2 times the warm start", ours <= 1.2 * warm)
    if launcher and len(os.sched_getaffinity(0)) >= 16:
        # A shared machine's speed drifts, so the three take turns.
        commands: list[list[Any]] = [[*launcher, file], bake, [GPUWHY, "cache", "warm", file]]
        rounds = [[timed(*command, cache=Path(tempfile.mkdtemp(dir=file.parent)))[1] for command in commands] for _ in range(sample(0, 2))]
        rounds.append([cold_seconds, bake_seconds, warm_seconds])
        start, *quick = (statistics.median(column) for column in zip(*rounds))
        each = "; ".join(", ".join(f"{seconds:.2f}" for seconds in row) for row in rounds)
        measured = f"{name}: medians are {start:.2f} s cold, {quick[0]:.2f} s to bake, {quick[1]:.2f} s to warm ({each})"
        yield Benchmark(measured, "both in half the cold start", start / max(quick) >= 2)
    output("strip", str(baked))
    yield f"{name}: baked and stripped", timed(*launcher, baked, cache=empty, **forbidden)[0], expected


def baking(scratch: Path) -> Results:
    ptx, split = "-gencode=arch=compute_75,code=compute_75", ["-DSPLIT", "-rdc=true", "main.cu", "twice.cu"]
    builds = {
        "non-PIE with options": [ptx, "-maxrregcount=32", "-Xcompiler=-no-pie", "main.cu"],
        "-G": ["-arch=sm_75", "-G", "main.cu"],
        "-rdc": ["-arch=sm_75", *split],
        "-rdc, PTX only": [ptx, *split],
    }
    if report("check")["evidence"]["gpus"][0]["compute_capability"] == "sm_90":
        builds["sm_90a"] = ["-gencode=arch=compute_90a,code=compute_90a", "main.cu"]

    def build_and_try(name: str, program: Path) -> Results:
        subprocess.run(["nvcc", *builds[name], "-o", program], cwd=KERNELS, check=True)
        yield from without_jit(name, program, [])

    yield from at_once(*(build_and_try(name, scratch / f"needy{number}") for number, name in enumerate(builds)))


def thrust_baking(scratch: Path) -> Results:
    output("nvcc", "-gencode=arch=compute_75,code=compute_75", str(ROOT / "examples/jobs/ptx_only.cu"), "-o", str(scratch / "thrust"))
    yield from without_jit("Thrust", scratch / "thrust", [])


def curand_baking(scratch: Path) -> Results:
    driver = report("check")["evidence"]["driver"]["version"]["value"]
    flags = ["--ptxas", ARGUMENTS.ptxas] if ARGUMENTS.ptxas else ["--driver", driver]
    yield from without_jit("cuRAND", Path(shutil.copy(ARGUMENTS.curand, scratch)), helper("curand"), *flags)


def cache_sharing(scratch: Path) -> Results:
    """The driver must accept the index that gpuwhy writes, or it empties the cache."""
    programs, cache = [scratch / f"tiny{arch}" for arch in (75, 80, 86)], scratch / "shared"
    for program in programs:
        output("nvcc", f"-gencode=arch=compute_{program.name[-2:]},code=compute_{program.name[-2:]}", str(KERNELS / "main.cu"), "-o", str(program))
    environment = os.environ | {"CUDA_CACHE_PATH": str(cache)}
    both = [subprocess.Popen([GPUWHY, "cache", "warm", *programs[:2]], env=environment, stdout=subprocess.DEVNULL) for _ in range(2)]
    yield "two warms at once", ([warm.wait() for warm in both], len(entries(cache))), ([0, 0], 2)
    before = entries(cache)
    timed(programs[2], cache=cache)
    yield "the driver adds to a warmed cache", (before.items() <= entries(cache).items(), len(entries(cache))), (True, 3)
    builds = report("cache", "status", CUDA_CACHE_PATH=str(cache))["evidence"]["host"]["jit_cache"]["builds"]
    yield "status knows the driver's compiler", [(build["entries"], build["stale"]) for build in builds], [(3, False)]
    if os.getuid() == 0:
        volume, as_user = scratch / "volume", ["setpriv", "--reuid=1000", "--regid=1000", "--clear-groups", str(programs[0])]
        scratch.chmod(0o755)
        scratch.parent.chmod(0o755)
        output("install", "-d", "-m", "777", str(volume))
        timed(GPUWHY, "cache", "export", scratch / "all.tgz", cache=cache)
        timed(GPUWHY, "cache", "import", scratch / "all.tgz", cache=volume)
        yield "another user finds what root imported", timed(*as_user, cache=volume, CUDA_DISABLE_PTX_JIT="1")[0][0], 0
        (volume / "index").chmod(0o644)
        yield "a read-only index hides the entries", timed(*as_user, cache=volume, CUDA_DISABLE_PTX_JIT="1")[0][0], 1
