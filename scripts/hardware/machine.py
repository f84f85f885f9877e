"""`check`, `explain` and `scan` against a real machine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from hardware.common import GPUWHY, KERNELS, Results, above_a_note, alarms, output, report


def agreement(_: Path) -> Results:
    evidence = report("check")["evidence"]
    columns = "name,uuid,compute_cap,memory.total,pcie.link.gen.max,pcie.link.width.current,persistence_mode,clocks.max.sm,driver_version,pci.bus_id"
    rows = output("nvidia-smi", f"--query-gpu={columns}", "--format=csv,noheader,nounits").splitlines()
    yield "number of GPUs", len(evidence["gpus"]), len(rows)
    for gpu, row in zip(evidence["gpus"], rows):
        capability = gpu["compute_capability"].removeprefix("sm_")
        ours = [
            gpu["name"],
            gpu["uuid"],
            f"{capability[:-1]}.{capability[-1]}",
            gpu["usage"]["memory_total_mib"],
            gpu["link"]["max_generation"],
            gpu["link"]["lanes"],
            "Enabled" if gpu["persistence"] else "Disabled",
            gpu["clocks"]["max_sm_mhz"],
            evidence["driver"]["version"]["value"],
            "0000" + gpu["address"].upper(),
        ]
        for column, our, their in zip(columns.split(","), ours, row.split(", ")):
            yield f"GPU {gpu['index']} {column}", str(our), their


def pasted(scratch: Path) -> Results:
    names = [gpu["name"] for gpu in report("check")["evidence"]["gpus"]]
    for options in ([], ["-L"], ["-q"], ["-q", "-x"], ["--query-gpu=index,name,driver_version", "--format=csv"]):
        paste = scratch / "paste.txt"
        paste.write_text(output("nvidia-smi", *options))
        seen = [gpu["name"] for gpu in report("explain", str(paste))["evidence"]["gpus"]]
        yield f"explain nvidia-smi {' '.join(options)[:20]}", (seen, alarms("explain", str(paste))), (names, [])


def planted_faults(scratch: Path) -> Results:
    yield "healthy machine", alarms("check"), []
    yield "CUDA_VISIBLE_DEVICES empty", alarms("check", CUDA_VISIBLE_DEVICES=""), ["gpu-not-visible"]
    yield "CUDA_VISIBLE_DEVICES=99", alarms("check", CUDA_VISIBLE_DEVICES="99"), ["gpu-not-visible"]
    yield "CUDA_CACHE_DISABLE=1", alarms("check", CUDA_CACHE_DISABLE="1"), ["jit-cache-disabled"]
    limited = subprocess.run(["prlimit", f"--as={4 << 30}", GPUWHY, "check", "--json"], capture_output=True, check=False)
    yield "ulimit -v", above_a_note(json.loads(limited.stdout)), ["address-space-limited"]
    stubs = Path(shutil.which("nvcc") or sys.exit("nvcc is not on the PATH")).resolve().parents[1] / "lib64/stubs"
    shutil.copy(stubs / "libcuda.so", scratch / "libcuda.so.1")
    for name, folder in (("stubs folder first", stubs), ("stub copied as libcuda.so.1", scratch)):
        path = f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"
        yield name, alarms("check", LD_LIBRARY_PATH=path), ["stub-library"]


def verdicts(scratch: Path) -> Results:
    """Each verdict against what the program does, with JIT compilation allowed and forbidden."""
    installed = report("check")["evidence"]["gpus"][0]["compute_capability"].removeprefix("sm_")
    other = "75" if installed != "75" else "80"
    single, split = ["main.cu"], ["-DSPLIT", "-rdc=true", "main.cu", "twice.cu"]

    def code(virtual: str, real: str) -> str:
        return f"-gencode=arch=compute_{virtual},code={real}"

    builds = {
        "native": [code(installed, f"sm_{installed}"), *single],
        "PTX only": [code("75", "compute_75"), *single],
        "another architecture only": [code(other, f"sm_{other}"), *single],
        "another architecture and its PTX": [f"-arch=sm_{other}", *single],
        "newer PTX only": [code("120", "compute_120"), *single],
        "sm_90a": [code("90a", "sm_90a"), *single],
        "sm_90a PTX": [code("90a", "compute_90a"), *single],
        "sm_100f": [code("100f", "sm_100f"), *single],
        "-rdc, native": [f"-arch=sm_{installed}", *split],
        "-rdc, another architecture and its PTX": [f"-arch=sm_{other}", *split],
        "-rdc, PTX only": [code("75", "compute_75"), *split],
        "-rdc, another architecture only": [code(other, f"sm_{other}"), *split],
    }
    programs = {name: str(scratch / f"program{number}") for number, name in enumerate(builds)}
    for compiler in [subprocess.Popen(["nvcc", *builds[name], "-o", path], cwd=KERNELS) for name, path in programs.items()]:
        compiler.wait()
    meaning = {(True, True): "native", (True, False): "jit", (False, False): "fails"}
    for name, path in programs.items():
        with_jit, without_jit = (
            subprocess.run([path], env=os.environ | {"CUDA_DISABLE_PTX_JIT": flag, "CUDA_CACHE_DISABLE": "1"}, check=False).returncode == 0
            for flag in "01"
        )
        verdict = next(b for b in report("scan", path)["evidence"]["binaries"] if b["path"] == path)["verdicts"][f"sm_{installed}"]
        yield f"scan {name}: {verdict}", verdict, meaning.get((with_jit, without_jit))
    yield "scan of this Python environment", alarms("scan", sys.prefix), []
