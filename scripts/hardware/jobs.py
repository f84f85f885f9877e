"""`run` on real jobs."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from hardware.common import ARGUMENTS, GPUWHY, ROOT, Check, Results, built, example, helper, kept, output, report

FOUR_GIB = r"\b4(\.0+)? GiB"


class Profiled:
    """A job under `gpuwhy run`, which starts at once."""

    def __init__(self, scratch: Path, name: str, *arguments: str | Path, **variables: str) -> None:
        self.name, self.file = name, kept(scratch, f"{name.replace(' ', '-')}.json")
        self.recording = self.file.with_suffix(".jsonl.gz")
        command = [GPUWHY, "run", "--report", self.file, "--record", self.recording, *arguments]
        self.process = subprocess.Popen(
            command, cwd=scratch, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
        )

    @cached_property
    def report(self) -> Any:
        self.output, errors = self.process.communicate(timeout=300)
        self.file.with_suffix(".txt").write_text(errors)
        return json.loads(self.file.read_text())

    @property
    def job(self) -> Any:
        return self.report["evidence"]["job"]

    def replay_differences(self) -> list[str]:
        live, replayed = self.report, report("explain", str(self.recording))
        return [key for key in ("findings", "skipped", "evidence") if replayed[key] != live[key]]

    def finds(self, first: str | None, names: str = "", status: int = 0, where: Callable[[Any], bool] = lambda _: True) -> Check:
        """`first` is the id of the first finding above a note. `names` is a pattern for a file, size or term that its
        summary must contain, and `where` a condition on `evidence.job`."""
        found = [finding for finding in self.report["findings"] if finding["severity"] != "note"]
        summary = found[0]["summary"] if found else ""
        actual = {
            "first": found[0]["id"] if found else None,
            "summary": names if re.search(names, summary) else summary,
            "status": self.process.returncode,
            "evidence fits": where(self.job),
            "times add up": abs(sum(self.job["time"].values()) - self.job["wall_seconds"]) < 1e-6,
            "replay differs in": self.replay_differences(),
        }
        expected: dict[str, object] = {"first": first, "summary": names, "status": status, "evidence fits": True, "times add up": True, "replay differs in": []}
        return f"run {self.name}: {first or 'nothing'}", actual, expected


def one_thread_computes(job: Any) -> bool:
    host = job["steady"]["host"]
    return bool(host["worker_cpu_share"] <= host["main_cpu_share"] and host["cpu_cores"] < 1.5)


def two_workers_compute(job: Any) -> bool:
    host = job["steady"]["host"]
    return bool(host["worker_cpu_share"] > host["main_cpu_share"] and 1.5 <= host["busy_workers"] < 2.5)


def meets_one_other_process(job: Any) -> bool:
    return any(len(gpu["other_processes"]) == 1 and gpu["others_seconds"] > 0 for gpu in job["gpus"])


def two_processes_compete(job: Any) -> bool:
    return any(gpu["own_rivalry_seconds"] > 0 and gpu["own_rivals"] <= 2 for gpu in job["gpus"])


def cold(scratch: Path, name: str, *arguments: str | Path, **variables: str) -> Profiled:
    return Profiled(scratch, name, *arguments, CUDA_CACHE_PATH=str(scratch / name), **variables)


def imports(_: Path) -> Results:
    """Each later job then starts from compiled Python."""
    yield output(sys.executable, "-c", "import torch, torchvision, jax; print('PyTorch', torch.__version__, 'and JAX', jax.__version__)").strip()


def programs(scratch: Path) -> Results:
    """The groups that need the machine to themselves then do not wait for nvcc."""
    for name in ("launches", "steps", "bandwidth", "link"):
        yield f"{name}.cu is built", built(scratch, name).exists(), True


def cold_compile(scratch: Path) -> Results:
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"), "TRITON_CACHE_DIR": str(scratch / "triton")}
    yield Profiled(scratch, "cold torch.compile", *example("cold_compile"), **caches).finds("slow-start", "torch.compile")


def ptx_starts(scratch: Path) -> Results:
    output("nvcc", "-gencode=arch=compute_75,code=compute_75", str(ROOT / "examples/jobs/ptx_only.cu"), "-o", str(scratch / "ptx_only"))
    ptx = [
        cold(scratch, "PTX only", "./ptx_only"),
        cold(scratch, "PTX only by sampling", "--trace=off", "./ptx_only"),
        cold(scratch, "PTX only without a cache", "./ptx_only", CUDA_CACHE_DISABLE="1"),
        cold(scratch, "PTX only by sampling without a cache", "--trace=off", "./ptx_only", CUDA_CACHE_DISABLE="1"),
        cold(scratch, "PTX only with a small cache", "./ptx_only", CUDA_CACHE_MAXSIZE="100000"),
    ]
    yield from (job.finds("jit-required", "ptx_only") for job in ptx)
    yield "the small cache is named", ptx[-1].report["findings"][1]["id"], "jit-cache-too-small"


def curand_starts(scratch: Path) -> Results:
    command = helper("curand", str(ARGUMENTS.curand))
    interrupted, sampled = cold(scratch, "cuRAND interrupted", "timeout", "5", *command), cold(scratch, "cuRAND by sampling", "--trace=off", *command)
    first = cold(scratch, "cuRAND", *command)
    yield first.finds("jit-required", "libcurand.so.10")
    yield sampled.finds("jit-required", "libcurand.so.10")
    yield interrupted.finds("jit-required", "libcurand.so.10", status=124)
    for job in (first, sampled):
        warm = Profiled(scratch, f"{job.name} warm", *command, CUDA_CACHE_PATH=str(scratch / job.name))
        yield warm.finds(None)
        measured, difference = job.job["time"]["jit_seconds"], job.job["wall_seconds"] - warm.job["wall_seconds"]
        yield f"{job.name}: JIT {measured:.2f} s, cold minus warm {difference:.2f} s", abs(measured / difference - 1) < 0.05, True


def starved(scratch: Path) -> Results:
    """These hardly use the GPU, and so run side by side."""
    loader = Profiled(scratch, "slow loader", *example("slow_loader"))
    workers = Profiled(scratch, "slow workers", *example("slow_loader", "2"))
    reads = Profiled(scratch, "slow reads", *example("slow_reads"))
    cpu_only = Profiled(scratch, "CPU only", *example("cpu_only"))
    torchrun = Profiled(scratch, "torchrun", sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *example("slow_loader", "1")[1:])
    yield loader.finds("cpu-bound", where=one_thread_computes)
    yield workers.finds("cpu-bound", where=two_workers_compute)
    yield reads.finds("io-bound", r"\.samples")
    yield cpu_only.finds("gpu-idle", where=lambda job: not job["gpus"])
    yield torchrun.finds("cpu-bound")
    ranks = [(process.get("rank"), process["gpus"]) for process in torchrun.job["processes"] if process["gpus"]]
    yield "torchrun's ranks and their GPUs", ranks, [(0, [0]), (1, [0])]


def launch_shape(scratch: Path) -> Results:
    job = Profiled(scratch, "launch shape", "--trace=full", built(scratch, "shape"))
    kernel, expected = job.job["kernels"][0], json.loads(job.output)
    yield "a kernel's shape is the runtime's", {key: kernel["longest_launch"][key] for key in expected}, expected
    yield "every launch is traced", (kernel["traced_launches"], job.job["tracing"]["lost_records"]), (50, 0)


def workloads(scratch: Path) -> Results:
    yield Profiled(scratch, "ResNet-50", *example("resnet50")).finds(None)
    yield Profiled(scratch, "matrix product", *example("matrix_product", "3")).finds(None)
    yield Profiled(scratch, "pageable copies", *example("pageable_copies")).finds("transfer-bound", "pageable")
    yield Profiled(scratch, "pinned copies", *example("pageable_copies", "pinned")).finds("transfer-bound", "pinned")
    yield Profiled(scratch, "tiny kernels", *example("tiny_kernels")).finds("launch-bound")


def attached_lines(scratch: Path) -> Results:
    with subprocess.Popen([sys.executable, "-c", "import resnet50, time\nwhile True:\n    resnet50.step()\n    print(flush=True)\n    time.sleep(0.1)"], cwd=ROOT / "examples/jobs", stdout=subprocess.PIPE) as other:
        assert other.stdout and other.stdout.readline()
        yield Profiled(scratch, "a running job that sleeps", "--pid", str(other.pid), "--duration=3").finds("gpu-idle", "<string>:5")
        other.kill()
    script = "import time, torch, resnet50\ntime.sleep(1)\nwith torch.cuda.nvtx.range('train'):\n    for _ in range(40): resnet50.step()\ntime.sleep(1)\nresnet50.step()"
    ranged = Profiled(scratch, "an NVTX range", "--window=nvtx:train", sys.executable, "-c", script, PYTHONPATH=str(ROOT / "examples/jobs"))
    steps = ranged.job["steps"]["per_second"] * ranged.job["steady"]["seconds"]
    yield f"an NVTX range of 40 steps has {steps:.1f}", (ranged.job.get("window"), abs(steps - 40) <= 2), ("nvtx:train", True)


def out_of_memory(scratch: Path) -> Results:
    yield Profiled(scratch, "out of memory", *example("out_of_memory")).finds("out-of-memory", FOUR_GIB, status=1)
    limited = Profiled(scratch, "out of addresses", "prlimit", f"--as={40 << 30}", *example("out_of_memory"))
    yield limited.finds("address-space-limited", FOUR_GIB, status=1)


def frameworks(scratch: Path) -> Results:
    yield Profiled(scratch, "tiny JAX steps", *helper("jax_steps")).finds("launch-bound")
    yield Profiled(scratch, "text generation", *helper("generation")).finds("launch-bound")


def sharing(scratch: Path) -> Results:
    with subprocess.Popen(example("matrix_product", "60"), stdout=subprocess.PIPE) as other:
        assert other.stdout and other.stdout.readline()
        yield Profiled(scratch, "a running job", "--pid", str(other.pid), "--duration=2").finds(None)
        yield Profiled(scratch, "beside another job", *example("matrix_product")).finds("gpu-shared", where=meets_one_other_process)
        other.kill()
    one = shlex.join(example("matrix_product", "5"))
    yield Profiled(scratch, "two in one job", "sh", "-c", f"{one} & {one}; wait").finds("gpu-shared", where=two_processes_compete)


def profilers(scratch: Path) -> Results:
    graphs = Profiled(scratch, "graphs and a late profiler", *helper("graphs_and_profiler", "late"))
    early = Profiled(scratch, "a profiler first", *helper("graphs_and_profiler", "first"))
    memory = Profiled(scratch, "memory", *helper("memory"))
    yield graphs.name, ("profiler" in graphs.job["tracing"].get("fallback", ""), graphs.process.returncode), (True, 0)
    node = graphs.job["kernels"][0]["mean_microseconds"]
    yield f"a graph's node takes {node:.1f} us", node < 3, True
    yield early.name, ("profiler" in early.job["tracing"].get("fallback", ""), early.process.returncode), (True, 0)
    split = memory.job["memory"]
    yield f"memory: {split.get('fixed_mib')} MiB fixed", abs(split.get("allocated_mib", 0) - int(memory.output)) <= 16, True


def endings(scratch: Path) -> Results:
    interrupted, orphaned = (Profiled(scratch, name, *example("matrix_product", "3")) for name in ("Ctrl-C", "gpuwhy killed"))
    assert interrupted.process.stdout and interrupted.process.stdout.readline() and orphaned.process.stdout and orphaned.process.stdout.readline()
    time.sleep(1)
    os.killpg(interrupted.process.pid, signal.SIGINT)
    orphaned.process.kill()
    since = time.time()
    yield interrupted.name, (bool(interrupted.job["kernels"]), interrupted.process.returncode), (True, 130)
    errors = orphaned.process.communicate()[1]
    yield orphaned.name, (errors, time.time() - since > 1), ("", True)


def handover(scratch: Path) -> Results:
    """Whichever CUPTI is in use, a later profiler must see of every thread what it sees without gpuwhy."""
    build = ["nvcc", "-arch=native", str(ROOT / "tests/hardware/launches.cu"), "-ldl", "-o"]
    if ARGUMENTS.runtime_11:
        runtime = ARGUMENTS.runtime_11
        linking = f"-Xlinker={runtime},-rpath={runtime.parent},--defsym=__cudaGetKernel=0,--defsym=__cudaLaunchKernel=0"
        subprocess.run([*build, scratch / "launches-11", "-DOLD_RUNTIME", "-cudart=none", linking], check=True)
    for cupti in [None, *ARGUMENTS.cupti]:
        program = scratch / "launches-11" if cupti and ".so.11" in cupti.name else built(scratch, "launches")
        variables = {"LD_PRELOAD": str(cupti)} if cupti else {}
        unwatched: dict[str, str] = {}
        for threads, pause, seconds in (("1", "0", "3"), ("4", "0", "1"), ("4", "200", "3"), ("4", "0", "0")):
            name = f"{f'{cupti.parent.name} {cupti.name}' if cupti else 'default CUPTI'}, {threads} threads, {pause} us apart, for {seconds} s"
            job = Profiled(scratch, name, program, threads, pause, seconds, **variables)
            tracing = job.job["tracing"]
            if threads not in unwatched:
                preloaded = os.environ | (variables or {"LD_PRELOAD": tracing["cupti"]})
                unwatched[threads] = subprocess.check_output([program, threads, "0", "0"], env=preloaded, text=True)
            yield f"{name}: {job.output.strip()}", ("profiler" in tracing.get("fallback", ""), job.output), (True, unwatched[threads])
            if threads == "1":
                yield job.finds("launch-bound")
