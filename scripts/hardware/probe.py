"""`probe` against an independent program, and beside a job."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from hardware.common import ARGUMENTS, GPUWHY, Benchmark, Results, above_a_note, built

BANDWIDTHS = ["pinned_upload", "pinned_download", "pageable_upload", "pageable_download", "memory"]


def probe(name: str, *flags: str, **variables: str) -> tuple[int, Any]:
    done = subprocess.run([GPUWHY, "probe", "--json", *flags], env=os.environ | variables, capture_output=True, text=True, check=False)
    if ARGUMENTS.keep:
        (ARGUMENTS.keep / f"probe-{name}.json").write_text(done.stdout)
    return done.returncode, json.loads(done.stdout or sys.exit(done.stderr))


def probe_ten_runs(scratch: Path) -> Results:
    """They take turns with a program that measures the same through the CUDA runtime, by the CPU's clock."""
    program = built(scratch, "bandwidth")
    times, outcomes, ours, theirs = [], [], [], []
    for turn in range(10):
        started = time.perf_counter()
        status, report = probe(str(turn))
        times.append(time.perf_counter() - started)
        gpu = report["evidence"]["probe"]["gpus"][0]
        outcomes.append((status, above_a_note(report), sum("grade" in metric for metric in gpu["tests"]["figures"].values()), sum("starts" in library and "failure" not in library for library in gpu.get("libraries", []))))
        ours.append([gpu["tests"]["figures"][f"{name}_gb_per_second"]["value"] for name in BANDWIDTHS])
        theirs.append([float(word) for word in subprocess.check_output(program).split()])
    yield "ten runs test and judge everything, and raise nothing above a note", outcomes, [(0, [], 8, 3)] * 10
    yield Benchmark(f"a run takes {min(times):.2f} to {max(times):.2f} s, {statistics.median(times):.2f} s in the median", "under 5 s", max(times) < 5)
    for name, probed, independent in zip(BANDWIDTHS, zip(*ours), zip(*theirs)):
        difference = statistics.median(probed) / statistics.median(independent) - 1
        sides = " against ".join(f"{statistics.median(side):.1f} ({min(side):.1f} to {max(side):.1f})" for side in (probed, independent))
        measured, agrees = f"{name}: {sides} GB/s, {difference:+.1%}", abs(difference) <= 0.05
        # One CPU core makes a pageable copy. On shared cores its rate moves by a fifth from one second to the next, in
        # both programs, so their medians need not agree on a healthy machine.
        yield Benchmark(measured, "within 5%", agrees) if name.startswith("pageable") else (measured, agrees, True)


def probe_two_contexts(_: Path) -> Results:
    status, report = probe("two-contexts", GPUWHY_TEST_TWO_CONTEXTS="1", CUDA_VISIBLE_DEVICES="0")
    trials = [pair[way] for pair in report["evidence"]["probe"]["pairs"] for way in ("direct", "staged")]
    yield "; ".join(str(values) for values in ({name: figure["value"] for name, figure in trial.get("figures", {}).items()} for trial in trials))
    outcomes = [(trial["verified_bytes"] > 100e6, trial.get("wrong"), trial.get("failure")) for trial in trials]
    yield "both kinds of copy arrive right in both directions", (status, above_a_note(report), outcomes), (0, [], [(True, None, None)] * 4)


def probe_manners(scratch: Path) -> Results:
    yield "no visible GPU is no success", probe("hidden", CUDA_VISIBLE_DEVICES="")[0], 2
    hog = "import sys, torch; x = torch.empty(torch.cuda.mem_get_info()[0] - (2 << 30), dtype=torch.int8, device='cuda'); print(flush=True); sys.stdin.read(); assert x[:9].fill_(1).sum() == 9"
    with subprocess.Popen([sys.executable, "-c", hog], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout
        job.stdout.readline()
        status, report = probe("busy", CUDA_VISIBLE_DEVICES="0")
        yield "a GPU in use is left alone", (status, report["evidence"]["probe"]["gpus"][0]["tests"]["verified_bytes"]), (2, 0)
        (scratch / "data").write_bytes(os.urandom(64 << 20))
        status, report = probe("included", "--include-busy", "--data", str(scratch / "data"))
        found = report["evidence"]["probe"]
        yield "when asked, it fits in 2 GiB beside the job", (status, above_a_note(report), len(found["gpus"][0]["tests"]["figures"])), (0, [], 8)
        yield "the data is read", found["data"]["bytes"], 64 << 20
    yield "the job is unharmed", job.returncode, 0
