"""The checks of `gpuwhy compare` for scripts/hardware-test."""

import json
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Result = tuple[str, object, object]
JOB = shlex.join([sys.executable, str(Path(__file__).resolve().parents[1] / "examples/jobs/convolution.py")])


class Compare:
    def __init__(self, gpuwhy: str, keep: Path | None) -> None:
        self.gpuwhy, self.keep = gpuwhy, keep

    def groups(self) -> list[Callable[[Path], Iterator[Result]]]:
        return [self.compare_module_loading, self.compare_growth, self.compare_gpu_time]

    def compare(self, file: Path, *flags: str) -> tuple[dict[str, Any], Any]:
        """The findings above a note by their ids, and the comparison."""
        file = (self.keep or file.parent) / file.name
        subprocess.run([self.gpuwhy, "compare", *flags, "--report", file], stderr=subprocess.DEVNULL, check=False)
        report = json.loads(file.read_text())
        return {own["id"]: own for own in report["findings"] if own["severity"] != "note"}, report["comparison"]

    def compare_module_loading(self, scratch: Path) -> Iterator[Result]:
        varied = ["--vary", "CUDA_MODULE_LOADING=LAZY,EAGER", "--vary", "SIZE=256,1024"]
        alarms, comparison = self.compare(scratch / "module-loading.json", "--run", JOB + " {SIZE}", *varied, "--runs", "1")
        found = alarms.get("more-memory", {"summary": "", "subjects": []})
        verdicts = [(own["name"], own["sides"][1]["verdict"]) for own in comparison["figures"] if own["name"] in ("fixed_mib", "allocated_mib")]
        yield "only the fixed memory grows, at both sizes", verdicts, [("fixed_mib", "worse"), ("allocated_mib", "same")] * 2
        yield "EAGER's memory is called a fixed cost", ["is a fixed cost" in found["summary"], "whatever the input" in found["summary"]], [True, True]
        yield "the variable is named, alone", found["subjects"], ["CUDA_MODULE_LOADING"]
        yield "the output is the same", "output-differs" in alarms, False

    def compare_growth(self, scratch: Path) -> Iterator[Result]:
        commands = ["--run", JOB + " {SIZE} 20 0", "--run", JOB + " {SIZE} 20 4"]
        alarms, _ = self.compare(scratch / "growth.json", *commands, "--vary", "SIZE=512,1024", "--runs", "1", "--warmup", "0")
        summary = alarms.get("more-memory", {"summary": ""})["summary"]
        yield "kept copies are the job's, and grow with the input", ["allocated by the job" in summary, "grows with the input" in summary], [True, True]

    def compare_gpu_time(self, scratch: Path) -> Iterator[Result]:
        same, longer = (["--run", f"{JOB} 1024 {steps}"] for steps in (1000, 1300))
        _, comparison = self.compare(scratch / "gpu-time.json", *same, *same, *longer, "--runs", "5", "--warmup", "0")
        verdicts = {own["name"]: [side["verdict"] for side in own["sides"][1:]] for own in comparison["figures"]}
        yield "30% more steps are more GPU time", verdicts["gpu_seconds"][1], "worse"
        yield "the same command is worse in nothing", [name for name, own in verdicts.items() if own[0] == "worse"], []
