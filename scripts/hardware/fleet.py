"""`fleet` on the generated reports of a large cluster. It needs no GPU."""

import copy
import itertools
import json
import random
import subprocess
from pathlib import Path
from typing import Any

from hardware.common import GPUWHY, TESTS, Benchmark, Results
from hardware.reading import measure

PROBED = TESTS / "fixtures/probe-report-1.json"
NODES, GPUS, NOISE = 10_000, 8, 0.02


def eight_gpus() -> Any:
    """A real report of one GPU, widened to eight with their bridges and all their pairs."""
    report = json.loads(PROBED.read_text())
    evidence, probe = report["evidence"], report["evidence"]["probe"]
    report["findings"] = []
    addresses = [f"0000:{16 * (index + 1):02x}:00.0" for index in range(GPUS)]
    evidence["gpus"] = [copy.deepcopy(evidence["gpus"][0]) | {"index": index, "address": address} for index, address in enumerate(addresses)]
    probe["gpus"] = [copy.deepcopy(probe["gpus"][0]) | {"index": index, "cuda_index": index, "address": address} for index, address in enumerate(addresses)]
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


def fleet_speed(scratch: Path) -> Results:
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
        findings: list[Any] = json.loads(subprocess.run([GPUWHY, "fleet", "--json", *arguments], capture_output=True, check=False).stdout)["findings"]
        return findings

    folder, stream = scratch / "reports", scratch / "stream"
    folder.mkdir()
    files = [folder / f"gpu{number:05}.json" for number in range(NODES)]
    for file in files:
        file.write_text(template % (f'"{file.stem}"', *(f"{value * rng.gauss(1, NOISE):.3f}" for value in usual)))
    yield f"{NODES} healthy nodes with {NOISE:.0%} noise on every figure raise nothing", judge(str(folder)), []
    planted = rng.sample(files, 70)
    for number, file in enumerate(planted):
        faulty = json.loads(file.read_text())
        plant(faulty, number % 7)
        file.write_text(json.dumps(faulty, indent=2))
    found = {node for finding in judge(str(folder)) if finding["id"] == "odd-node" for node in finding["subjects"]}
    wanted = {file.stem for file in planted}
    yield f"the {len(wanted)} planted nodes, of seven kinds, are named and no other", sorted(found ^ wanted), []
    with stream.open("w") as lines:
        lines.writelines(f"[pod/gpuwhy-{file.stem}/gpuwhy] {json.dumps(json.loads(file.read_text()), separators=(',', ':'))}\n" for file in files)
    piped = ["sh", "-c", 'exec "$0" fleet - < "$1"', GPUWHY, str(stream)]
    for form, command, size in (("a folder", [GPUWHY, "fleet", str(folder)], sum(file.stat().st_size for file in files)), ("a stream", piped, stream.stat().st_size)):
        seconds, peak = measure(scratch, command, 3)
        yield f"{form} needs {peak:.0f} MB, under 500", peak < 500, True
        yield Benchmark(f"{form} of {size / 1e6:.0f} MB takes {seconds:.2f} s", "under 5 s", seconds < 5)
