"""The benchmarks of `compare` and `fleet`, for scripts/benchmark."""

import copy
import itertools
import json
import multiprocessing
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

PROBED = Path(__file__).parents[1] / "tests/fixtures/probe-report-1.json"
TRIES, BURST_SECONDS = 20, 2
NODES, GPUS, NOISE = 10_000, 8, 0.02
Measure = Callable[[list[str], int], tuple[float, float]]


def compare(gpuwhy: str) -> None:
    """With the default number of runs. The commands have the same length, and no output."""
    computing = shlex.join([sys.executable, "-S", "-c", "import sys; sum(range(int(sys.argv[1]) * 50_000))"])
    jittery = shlex.join([sys.executable, "-S", "-c", "import sys, time, random; time.sleep(int(sys.argv[1]) * 0.002 * random.gauss(1, 0.05))"])
    judge_repeatedly(gpuwhy, "computing", computing)
    judge_repeatedly(gpuwhy, "waiting, with 5% noise", jittery)
    # They share a seed, and so come and go together.
    neighbours = [multiprocessing.Process(target=compute_in_bursts, daemon=True) for _ in os.sched_getaffinity(0)]
    for neighbour in neighbours:
        neighbour.start()
    judge_repeatedly(gpuwhy, "computing, beside bursts on every core", computing)
    for neighbour in neighbours:
        neighbour.terminate()


def compute_in_bursts() -> None:
    rng, until = random.Random(1), time.monotonic()
    while True:
        until += rng.expovariate(1 / BURST_SECONDS)
        while time.monotonic() < until:
            pass
        until += rng.expovariate(1 / BURST_SECONDS)
        time.sleep(max(0, until - time.monotonic()))


def judge_repeatedly(gpuwhy: str, name: str, command: str) -> None:
    # The interpreter's start is not scaled, so a little more than 15% of the work is added.
    for label, work in (("itself", 100), ("15% slower", 116)):
        slower, changes, runs = 0, [], []
        for _ in range(TRIES):
            run = subprocess.run([gpuwhy, "compare", "--json", "--run", f"{command} 100", "--run", f"{command} {work}"], capture_output=True, check=True)
            report = json.loads(run.stdout)
            slower += any(own["id"] == "slower" for own in report["findings"])
            wall = report["comparison"]["figures"][0]["sides"][1]
            changes.append(wall["change_percent"])
            runs.append(wall["runs"])
        print(f"{name}, against {label}: slower in {slower} of {TRIES}; median change {median(changes):+.1f}%; {min(runs)} to {max(runs)} runs, median {median(runs):.0f}", flush=True)


def eight_gpus() -> Any:
    """A real report of one GPU, widened to eight with their bridges and all their pairs."""
    report = json.loads(PROBED.read_text())
    evidence, probe = report["evidence"], report["evidence"]["probe"]
    report["findings"] = []
    addresses = [f"0000:{16 * (index + 1):02x}:00.0" for index in range(GPUS)]
    evidence["gpus"] = [copy.deepcopy(evidence["gpus"][0]) | {"index": index, "address": own} for index, own in enumerate(addresses)]
    probe["gpus"] = [copy.deepcopy(probe["gpus"][0]) | {"index": index, "cuda_index": index, "address": own} for index, own in enumerate(addresses)]
    quote = {"source": "/sys/bus/pci/devices", "text": "ACS control register 0x0000"}
    evidence["pci"] = [
        {"address": f"0000:{16 * (index + 1) - depth:02x}:00.0", "kind": "bridge", "secondary_bus": 16 * (index + 1) - depth + 1, "acs_control": {"value": 0, "quote": quote}, "quote": quote}
        for index in range(GPUS)
        for depth in (1, 2, 3)
    ]

    def trial(rate: float) -> Any:
        bandwidth = {"value": rate, "reference": {"name": "18 NVLinks", "value": 450.0}, "siblings": rate, "grade": "normal"}
        return {"figures": {"peer_gb_per_second": bandwidth, "peer_microseconds": {"value": 2.5, "grade": "normal"}}, "verified_bytes": 1 << 28}

    probe["pairs"] = [
        {"from_cuda_index": a, "to_cuda_index": b, "route": {"path": "nvlink", "nvlinks": 18}, "peer_access": True, "direct": trial(370), "staged": trial(40)}
        for a, b in itertools.permutations(range(GPUS), 2)
    ]
    return report


def plant(report: Any, kind: int) -> None:
    evidence = report["evidence"]
    if kind == 0:
        evidence["driver"] = {"version": {"value": "570.124.06"}}
    elif kind == 1:
        evidence["environment"]["NCCL_P2P_DISABLE"] = {"value": "1"}
    elif kind == 2:
        evidence["probe"]["gpus"][3]["tests"]["figures"]["fp32_tflops"]["value"] *= 0.8
    elif kind == 3:
        evidence["probe"]["gpus"][5]["tests"]["figures"]["pinned_upload_gb_per_second"]["value"] *= 0.5
    elif kind == 4:
        evidence["probe"]["pairs"][17]["direct"]["figures"]["peer_gb_per_second"]["value"] *= 0.7
    elif kind == 5:
        evidence["gpus"].pop()
    else:
        report["findings"] = [{"id": "ecc-errors", "severity": "error", "summary": "GPU 2 has had errors"}]


def fleet(gpuwhy: str, measure: Measure) -> None:
    report, rng = eight_gpus(), random.Random(1)
    probe = report["evidence"]["probe"]
    trials = [gpu["tests"] for gpu in probe["gpus"]] + [pair[way] for pair in probe["pairs"] for way in ("direct", "staged")]
    figures = [figure for trial in trials for figure in trial["figures"].values()]
    usual = [figure["value"] for figure in figures]
    # Writing indented JSON is slow, so one text is filled in for each node.
    for figure in figures:
        figure["value"] = "@"
    template = json.dumps(report | {"node": "@"}, indent=2).replace("%", "%%").replace('"@"', "%s")

    def judge(*arguments: str) -> list[Any]:
        findings: list[Any] = json.loads(subprocess.run([gpuwhy, "fleet", "--json", *arguments], capture_output=True, check=False).stdout)["findings"]
        return findings

    with tempfile.TemporaryDirectory() as name:
        folder, stream = Path(name, "reports"), Path(name, "stream")
        folder.mkdir()
        files = [folder / f"gpu{number:05}.json" for number in range(NODES)]
        for file in files:
            file.write_text(template % (f'"{file.stem}"', *(f"{value * rng.gauss(1, NOISE):.3f}" for value in usual)))
        print(f"{NODES} healthy nodes with {NOISE:.0%} noise on every figure: {len(judge(str(folder)))} findings")
        planted = rng.sample(files, 70)
        for number, file in enumerate(planted):
            own = json.loads(file.read_text())
            plant(own, number % 7)
            file.write_text(json.dumps(own, indent=2))
        found = {node for own in judge(str(folder)) if own["id"] == "odd-node" for node in own["subjects"]}
        wanted = {file.stem for file in planted}
        print(f"{len(found & wanted)} of {len(wanted)} planted nodes found, of seven kinds; {len(found - wanted)} others named")
        with stream.open("w") as lines:
            lines.writelines(f"[pod/gpuwhy-{file.stem}/gpuwhy] {json.dumps(json.loads(file.read_text()), separators=(',', ':'))}\n" for file in files)
        subprocess.run(["sync"], check=True)
        piped = ["sh", "-c", 'exec "$0" fleet - < "$1"', gpuwhy, str(stream)]
        for form, command, size in (("a folder", [gpuwhy, "fleet", str(folder)], sum(file.stat().st_size for file in files)), ("a stream", piped, stream.stat().st_size)):
            seconds, peak = measure(command, 3)
            print(f"{form} of {size / 1e6:.0f} MB: {seconds:.2f} s, {peak:.0f} MB")
