"""How much `run` slows a job."""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
from pathlib import Path

from hardware.common import ARGUMENTS, GPUWHY, ROOT, Benchmark, Results, helper, output, sample
from hardware.jobs import Profiled

# Works for a turn whenever it is told to, and says how long a step took.
WORKER = """
import os, pkgutil, sys, time
step = pkgutil.resolve_name(sys.argv[1])
step()
# Cores differ in speed, so all copies take their turns on the same one.
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
print(0, flush=True)
for line in sys.stdin:
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < float(line):
        step()
        steps += 1
    print((time.perf_counter() - start) / steps, flush=True)
"""


def overhead(scratch: Path, job: str, pairs: int, rounds: int, turn: float, goal: float) -> Results:
    """Copies of a job take turns, half of them under gpuwhy. Those that wait are stopped, with their gpuwhy."""
    command = [sys.executable, "-c", WORKER, job]
    pipe = subprocess.PIPE
    workers = [
        subprocess.Popen([*prefix, *command], cwd=ROOT / "examples/jobs", stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0, process_group=0)
        for pair in range(pairs)
        for prefix in ([], [GPUWHY, "run", "--report", f"{scratch}/{pair}.json", "--"])
    ]

    def begin(worker: subprocess.Popen[bytes], seconds: float) -> None:
        assert worker.stdin
        os.killpg(worker.pid, signal.SIGCONT)
        worker.stdin.write(f"{seconds}\n".encode())

    def end(worker: subprocess.Popen[bytes]) -> float:
        assert worker.stdout
        seconds = float(worker.stdout.readline())
        os.killpg(worker.pid, signal.SIGSTOP)
        return seconds

    for worker in workers:
        end(worker)
    # They warm up in turns too. Side by side each would launch slowly, and so be traced as a slow job is.
    for worker in workers:
        begin(worker, 1)
        end(worker)
    times: list[list[float]] = [[] for _ in workers]
    for number in range(rounds):
        for position in random.Random(number).sample(range(len(workers)), len(workers)):
            begin(workers[position], turn)
            times[position].append(end(workers[position]))
    for worker in workers:
        os.killpg(worker.pid, signal.SIGCONT)
    for worker in workers:
        worker.communicate()
    # Processes differ among themselves, so each counts as one measurement. A median would hide the cost of the tracing windows.
    plain, profiled = ([statistics.mean(steps) for steps in times[side::2]] for side in (0, 1))
    base = statistics.mean(plain)
    error = ((statistics.variance(plain) + statistics.variance(profiled)) / pairs) ** 0.5
    turns = statistics.stdev(seconds for steps in times[::2] for seconds in steps)
    # Shows that tracing windows did open during the turns.
    jobs = [json.loads(report.read_text())["evidence"]["job"] for report in scratch.glob("*.json")]
    traced = statistics.mean(evidence["steady"]["traced"]["kernels"] for evidence in jobs)
    slowdown = statistics.mean(profiled) / base - 1
    measured = (
        f"{job}: {base * 1e3:.2f} ms a step, {slowdown:+.1%} under gpuwhy, standard error {error / base:.1%} "
        f"({pairs} processes a side, {rounds} turns of {turn} s each; turns without it vary by {turns / base:.1%}; "
        f"{traced:.0f} kernels traced in each steady state)"
    )
    yield Benchmark(measured, f"at most {goal:.0%}", slowdown <= goal)


def tiny_kernels_overhead(scratch: Path) -> Results:
    yield from overhead(scratch, "tiny_kernels:step", 8, sample(10, 30), 0.2, goal=0.03)


def resnet50_overhead(scratch: Path) -> Results:
    yield from overhead(scratch, "resnet50:step", 3, sample(8, 20), 0.6, goal=0.01)


def allocations_overhead(scratch: Path) -> Results:
    for step in ["step", "step_with_a_pool"]:
        yield from overhead(scratch, f"allocations:{step}", 4, sample(15, 30), 0.2, goal=0.03)


def accounted_overhead(scratch: Path) -> Results:
    """With everything traced, the time that is left as the job's own should be its time without gpuwhy."""
    for step in ["launches", "reads", "training", "graph"]:
        plain = float(output(*helper("small_operations", step)))
        run = Profiled(scratch, f"all of {step}", "--trace=full", "--window=nvtx:steps", *helper("small_operations", step))
        own_share = 1 - run.job["steady"]["overhead_seconds"] / run.job["steady"]["seconds"]
        slowdown = float(run.output) / plain
        measured = f"{step}: {plain * 1e3:.2f} ms a step, {slowdown - 1:+.0%} traced, and {slowdown * own_share - 1:+.0%} without the time that is put down to tracing"
        yield Benchmark(measured, "within 10%", abs(slowdown * own_share - 1) <= 0.1)


def peers_overhead(_: Path) -> Results:
    for job in ["resnet50", "tiny_kernels"]:
        variables = os.environ | {"PYTHONPATH": str(ROOT / "examples/jobs")}
        run = subprocess.run(helper("peers", job, str(ARGUMENTS.py_spy)), env=variables, stdout=subprocess.PIPE, text=True, check=True)
        yield f"{job}: {run.stdout.strip()}"
