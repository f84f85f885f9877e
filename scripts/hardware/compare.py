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

from hardware.common import ARGUMENTS, GPUWHY, Results, at_once, built, example, kept, output, sample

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
TRIES, PATIENCE_SECONDS = 20, 60


def compare(file: Path, *flags: str) -> tuple[dict[str, Any], Any]:
    """The findings above a note by their ids, and the comparison."""
    file = kept(file.parent, file.name)
    subprocess.run([GPUWHY, "compare", *flags, "--report", file], capture_output=True, check=False)
    report = json.loads(file.read_text())
    return {own["id"]: own for own in report["findings"] if own["severity"] != "note"}, report["comparison"]


def compare_module_loading(scratch: Path) -> Results:
    varied = ["--vary", "CUDA_MODULE_LOADING=LAZY,EAGER", "--vary", "SIZE=256,1024"]
    raised, comparison = compare(scratch / "module-loading.json", "--run", JOB + " {SIZE}", *varied, "--runs", "1", "--warmup", "0")
    found = raised.get("more-memory", {"summary": "", "subjects": []})
    verdicts = [(own["name"], own["sides"][1]["verdict"]) for own in comparison["figures"] if own["name"] in ("fixed_mib", "allocated_mib")]
    yield "only the fixed memory grows, at both sizes", verdicts, [("fixed_mib", "worse"), ("allocated_mib", "same")] * 2
    yield "EAGER's memory is called a fixed cost", ["is a fixed cost" in found["summary"], "whatever the input" in found["summary"]], [True, True]
    yield "the variable is named, alone", found["subjects"], ["CUDA_MODULE_LOADING"]
    yield "the output is the same", "output-differs" in raised, False


def compare_growth(scratch: Path) -> Results:
    commands = ["--run", JOB + " {SIZE} 20 0", "--run", JOB + " {SIZE} 20 4"]
    raised, _ = compare(scratch / "growth.json", *commands, "--vary", "SIZE=512,1024", "--runs", "1", "--warmup", "0")
    summary = raised.get("more-memory", {"summary": ""})["summary"]
    yield "kept copies are the job's, and grow with the input", ["allocated by the job" in summary, "grows with the input" in summary], [True, True]


def compare_gpu_time(scratch: Path) -> Results:
    program = str(built(scratch, "steps"))
    same, longer = (["--run", f"{shlex.quote(program)} {steps}"] for steps in (500, 650))
    _, comparison = compare(scratch / "gpu-time.json", *same, *same, *longer, "--runs", "5", "--warmup", "0")
    verdicts = {own["name"]: [side["verdict"] for side in own["sides"][1:]] for own in comparison["figures"]}
    change = next(own["sides"][2]["change_percent"] for own in comparison["figures"] if own["name"] == "gpu_seconds")
    yield "30% more steps are about 30% more GPU time", 25 <= change <= 35, True
    yield "which is no verdict, since the work differs", verdicts["gpu_seconds"][1], "unclear"
    yield "the same command is worse in nothing", [name for name, own in verdicts.items() if own[0] == "worse"], []


def judge_repeatedly(name: str, command: str, work: int, core: int) -> Results:
    """With the default number of runs. The commands have the same length, and no output."""
    pinned = ["taskset", "--cpu-list", str(core)]
    neighbour = subprocess.Popen([*pinned, sys.executable, "-c", NEIGHBOUR if "busy" in name else ""])
    walls: list[Any] = []
    slower, end = 0, time.monotonic() + PATIENCE_SECONDS
    while len(walls) < TRIES and (ARGUMENTS.thorough or time.monotonic() < end):
        patience = sample(["--patience", "15s"], [])
        found = json.loads(output(*pinned, GPUWHY, "compare", "--json", *patience, "--run", f"{command} 100", "--run", f"{command} {work}"))
        slower += any(own["id"] == "slower" for own in found["findings"])
        walls.append(found["comparison"]["figures"][0]["sides"][1])
    neighbour.kill()
    neighbour.wait()
    change, runs = statistics.median(wall["change_percent"] for wall in walls), sorted(wall["runs"] for wall in walls)
    against = "itself" if work == 100 else "more work"
    yield f"{name}, against {against}: slower in {slower} of {len(walls)}; median change {change:+.1f}%; {runs[0]} to {runs[-1]} runs, median {statistics.median(runs):.0f}"


def compare_errors(_: Path) -> Results:
    # The interpreter's start is not scaled, so 16% more work takes about 15% longer.
    cases = itertools.product([("computing", COMPUTING), ("waiting", WAITING), ("computing on a busy host", COMPUTING)], [100, 116])
    cores = sorted(os.sched_getaffinity(0), reverse=True)
    trials = [judge_repeatedly(name, command, work, core) for ((name, command), work), core in zip(cases, itertools.cycle(cores))]
    yield from at_once(*trials) if len(cores) > len(trials) else itertools.chain(*trials)
