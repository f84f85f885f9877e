"""`compare` on real jobs, and how often it errs on commands that need no GPU."""

import itertools
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from hardware.common import ARGUMENTS, GPUWHY, Benchmark, Results, at_once, built, example, helper, kept, output, sample

JOB = shlex.join(example("convolution"))
COMPUTING = shlex.join([sys.executable, "-S", "-c", "import sys; sum(range(int(sys.argv[1]) * 50_000))"])
WAITING = shlex.join([sys.executable, "-S", "-c", "import sys, time, random; time.sleep(int(sys.argv[1]) * 0.002 * random.gauss(1, 0.05))"])
# Takes its core for half of the time, in bursts of 2 s on average.
NEIGHBOUR = """
import random, time
rng = random.Random(1)
while True:
    until = time.monotonic() + rng.expovariate(0.5)
    while time.monotonic() < until:
        pass
    time.sleep(rng.expovariate(0.5))
"""
TRIES, TIMEOUT_SECONDS = 20, 60
# Amounts of GPU memory that differ by less count as equal.
EQUAL_MIB = 16


def compare(file: Path, *flags: str) -> tuple[dict[str, Any], Any]:
    """The findings above a note by their ids, and the comparison."""
    file = kept(file.parent, file.name)
    subprocess.run([GPUWHY, "compare", *flags, "--report", file], capture_output=True, check=False)
    report = json.loads(file.read_text())
    return {finding["id"]: finding for finding in report["findings"] if finding["severity"] != "note"}, report["comparison"]


def extra_mib(comparison: Any, name: str) -> list[float]:
    """How much more the second side needs, at each size."""
    return [metric["sides"][1]["difference"] for metric in comparison["figures"] if metric["name"] == name]


def explains_peak(comparison: Any, name: str) -> bool:
    """Whether that part of the memory accounts for the whole rise of the peak, at some size."""
    return any(abs(peak - part) <= EQUAL_MIB for peak, part in zip(extra_mib(comparison, "peak_mib"), extra_mib(comparison, name)))


def compare_module_loading(scratch: Path) -> Results:
    varied = ["--vary", "CUDA_MODULE_LOADING=LAZY,EAGER", "--vary", "SIZE=256,1024"]
    raised, comparison = compare(scratch / "module-loading.json", "--run", JOB + " {SIZE}", *varied, "--runs", "1", "--warmup", "0")
    verdicts = [(metric["name"], metric["sides"][1]["verdict"]) for metric in comparison["figures"] if metric["name"] in ("fixed_mib", "allocated_mib")]
    yield "only the fixed memory grows, at both sizes", verdicts, [("fixed_mib", "worse"), ("allocated_mib", "same")] * 2
    yield "EAGER's memory is a fixed cost", ("more-memory" in raised, explains_peak(comparison, "fixed_mib")), (True, True)
    yield "the variable is named, alone", raised.get("more-memory", {}).get("subjects"), ["CUDA_MODULE_LOADING"]
    yield "the output is the same", "output-differs" in raised, False


def compare_growth(scratch: Path) -> Results:
    commands = ["--run", JOB + " {SIZE} 20 0", "--run", JOB + " {SIZE} 20 4"]
    raised, comparison = compare(scratch / "growth.json", *commands, "--vary", "SIZE=512,1024", "--runs", "1", "--warmup", "0")
    small, large = extra_mib(comparison, "allocated_mib")
    yield "kept copies are the job's, and grow with the input", ("more-memory" in raised, explains_peak(comparison, "allocated_mib"), large > 2 * small), (True, True, True)


def compare_gpu_time(scratch: Path) -> Results:
    program = str(built(scratch, "steps"))
    same, longer = (["--run", f"{shlex.quote(program)} {steps}"] for steps in (500, 650))
    _, comparison = compare(scratch / "gpu-time.json", *same, *same, *longer, "--runs", "5", "--warmup", "0")
    verdicts = {metric["name"]: [side["verdict"] for side in metric["sides"][1:]] for metric in comparison["figures"]}
    change = next(metric["sides"][2]["change_percent"] for metric in comparison["figures"] if metric["name"] == "gpu_seconds")
    yield "30% more steps are about 30% more GPU time", 25 <= change <= 35, True
    yield "which is no verdict, since the work differs", verdicts["gpu_seconds"][1], "unclear"
    yield "the same command is worse in nothing", [name for name, sides in verdicts.items() if sides[0] == "worse"], []


def compare_throughput(scratch: Path) -> Results:
    def judged(name: str, metric: str, *sides: str) -> tuple[list[str], list[str], Any]:
        """The verdicts on that metric, the code of the lines that got slower, and all metrics."""
        commands = [word for side in sides for word in ("--run", shlex.join(helper("training", *side.split())))]
        raised, comparison = compare(scratch / f"{name}.json", *commands, "--runs", "1", "--warmup", "0")
        verdicts = [side["verdict"] for found in comparison["figures"] if found["name"] == metric for side in found["sides"][1:]]
        return verdicts, [at["code"] for at in raised.get("slower", {}).get("locations", [])], comparison["figures"]

    verdicts, lines, metrics = judged("steps", "steps_per_second", "8192", "8192", "8192 python", "16384", "8192 dense")
    yield "by steps: the same job, one with a slow line, and a larger batch", (verdicts[0] != "worse", verdicts[1:3]), (True, ["worse", "unclear"])
    yield "that line is named, alone", [code.startswith("sum(") for code in lines], [True]
    slower = [found["subject"] for found in metrics if found["name"] == "kernel_microseconds" and found["sides"][-1]["verdict"] == "worse"]
    yield "the kernel with slower input is named, alone", ["indexFunc" in name for name in slower], [True]
    verdicts, lines, _ = judged("rate", "samples_per_second", "2048 rate", "16384 rate", "4096 rate python")
    yield "by a printed rate: a larger batch, and one with a slow line", (verdicts, [code[:4] for code in lines[:1]]), (["better", "worse"], ["sum("])


def judge_repeatedly(name: str, command: str, work: int, core: int) -> Results:
    """With the default number of runs. The commands have the same length, and no output."""
    pinned = ["taskset", "--cpu-list", str(core)]
    neighbour = subprocess.Popen([*pinned, sys.executable, "-c", NEIGHBOUR if "busy" in name else ""])
    walls: list[Any] = []
    slower, end = 0, time.monotonic() + TIMEOUT_SECONDS
    while len(walls) < TRIES and (ARGUMENTS.thorough or time.monotonic() < end):
        time_limit = sample(["--patience", "15s"], [])
        found = json.loads(output(*pinned, GPUWHY, "compare", "--json", *time_limit, "--run", f"{command} 100", "--run", f"{command} {work}"))
        slower += any(finding["id"] == "slower" for finding in found["findings"])
        walls.append(found["comparison"]["figures"][0]["sides"][1])
    neighbour.kill()
    neighbour.wait()
    change, runs = statistics.median(wall["change_percent"] for wall in walls), sorted(wall["runs"] for wall in walls)
    measured = f"slower in {slower} of {len(walls)}; median change {change:+.1f}%; {runs[0]} to {runs[-1]} runs, median {statistics.median(runs):.0f}"
    # These are error rates of a statistical test, so a healthy machine can miss them by chance.
    if work == 100:
        yield Benchmark(f"{name}, against itself: {measured}", "at most 1 in 20", 20 * slower <= len(walls))
    else:
        yield Benchmark(f"{name}, against more work: {measured}", "at least 19 in 20", 20 * slower >= 19 * len(walls))


def compare_errors(_: Path) -> Results:
    # The interpreter's start is not scaled, so 16% more work takes about 15% longer.
    cases = itertools.product([("computing", COMPUTING), ("waiting", WAITING), ("computing on a busy host", COMPUTING)], [100, 116])
    cores = sorted(os.sched_getaffinity(0), reverse=True)
    trials = [judge_repeatedly(name, command, work, core) for ((name, command), work), core in zip(cases, itertools.cycle(cores))]
    yield from at_once(*trials) if len(cores) > len(trials) else itertools.chain(*trials)
