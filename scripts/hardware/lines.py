"""`run` on the jobs of examples/faults: each has one planted fault, and a twin with the fix."""

import re
import sys
from pathlib import Path
from typing import Any

from hardware.common import ARGUMENTS, ROOT, Benchmark, Results, above_a_note, output
from hardware.jobs import Profiled

GAIN_TOLERANCE = 0.25


def command_of(source: Path, scratch: Path) -> list[str]:
    if source.suffix == ".py":
        return [sys.executable, str(source)]
    output("nvcc", "-O2", "-g", "-arch=native", str(source), "-o", str(scratch / source.stem))
    return [str(scratch / source.stem)]


def profiled(scratch: Path, name: str, command: list[str]) -> tuple[Any, float]:
    """The report, and the rate that the job printed. Each run compiles into caches of its own."""
    run = Profiled(scratch, name, "--", *command, TORCHINDUCTOR_CACHE_DIR=str(scratch / f"{name}.cache"))
    return run.report, float(run.output.split()[-2]) if run.process.returncode == 0 else float("nan")


def planted_lines(scratch: Path) -> Results:
    sources = sorted(source for source in (ROOT / "examples/faults").glob("*.*") if re.search(ARGUMENTS.faults, source.stem))
    right, close, predicted = 0, 0, 0
    for source in sources:
        lines, command = source.read_text().splitlines(), command_of(source, scratch)
        expected = lines[0].lstrip('"/ ').split(":")[0].split(" or ")
        guilty = [f"{source.name}:{number}" for number, line in enumerate(lines, 1) if line.endswith(" guilty")]
        (faulty, slow), (fixed, fast) = profiled(scratch, source.stem, command), profiled(scratch, f"{source.stem}-fixed", [*command, "--fixed"])
        first: dict[str, Any] = next((finding for finding in faulty["findings"] if finding["severity"] != "note"), {})
        place = next((f"{Path(at['file']).name}:{at.get('line')}" for at in first.get("locations", [])), None)
        is_right = first.get("id") in expected and place in guilty
        right += is_right
        if "speedup" in first:
            predicted += 1
            close += abs(first["speedup"] / (fast / slow) - 1) <= GAIN_TOLERANCE
        yield f"{source.stem}: {first.get('id')} at {place}, {'right' if is_right else 'WRONG'}; gain {first.get('speedup')} predicted, {fast / slow:.2f} measured"
        yield f"the twin of {source.stem} lacks its finding", sorted(set(above_a_note(fixed)) & set(expected)), []
    yield f"the first finding and its line are right for 90% of the jobs: {right} of {len(sources)}", right >= 0.9 * len(sources), True
    yield Benchmark(f"the predicted gain is within 25% for {close} of {predicted} jobs with one", "three in four", close >= 0.75 * predicted)
