"""Runs `gpuwhy run --pid` on this process."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import IO, NamedTuple

START_SECONDS, REPORT_SECONDS = 30, 120
READY = re.compile(r"^gpuwhy: profiling process \d+ until it ends.*\n", re.MULTILINE)
MESSAGE = re.compile(r"^gpuwhy: (.*)\n", re.MULTILINE)
REASON = re.compile(r"^(?:gpuwhy|error): (.*)", re.MULTILINE)
PR_SET_PTRACER = 0x59616D61
# gpuwhy must not start before it may read this process, and that permission needs its process id.
GATE = ["/bin/sh", "-c", 'read -r go && exec "$@"', "gpuwhy"]


class Failure(Exception):
    """Why there is no profile, in words for the user."""


class Report(NamedTuple):
    page: str
    text: str
    messages: list[str]


class Profiler(contextlib.ExitStack):
    """Samples from its creation until `stop`. Closing it ends gpuwhy and removes its files."""

    def __init__(self, flags: list[str]) -> None:
        super().__init__()
        for flag in flags:
            if flag.partition("=")[0] in ("--pid", "--duration"):
                raise Failure(f"{flag} does not apply to a cell")
        try:
            self.start(flags)
            self.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def start(self, flags: list[str]) -> None:
        # Files without a name are gone even if the kernel is killed. Unlike pipes, they never fill up.
        self.cells, self.output = (self.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(2))
        self.cells.write(b"{}")
        folder = tempfile.mkdtemp(prefix="gpuwhy-cell-")
        self.callback(shutil.rmtree, folder, ignore_errors=True)
        self.page = Path(folder, "report.html")

        command = [executable(), "run", "--pid", str(os.getpid()), "--report", str(self.page)]
        command += ["--cells", f"/proc/self/fd/{self.cells.fileno()}", *flags]
        self.process = subprocess.Popen(
            GATE + command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self.output,
            stderr=self.output,
            pass_fds=[self.cells.fileno()],
            # ipykernel asks its children for colours.
            env={**os.environ, "NO_COLOR": "1"},
            # Jupyter interrupts the kernel's whole process group.
            start_new_session=True,
        )
        self.callback(self.kill)
        self.callback(allow_tracer, 0)
        allow_tracer(self.process.pid)
        assert self.process.stdin
        with self.process.stdin as gate:
            gate.write(b"\n")

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not READY.search(read(self.output)):
            if self.process.poll() is not None:
                raise self.failure()
            if time.monotonic() > deadline:
                raise Failure(f"gpuwhy did not start within {START_SECONDS} s")
            time.sleep(0.005)

    def stop(self, cells: dict[str, dict[str, str]]) -> Report:
        self.cells.seek(0)
        self.cells.write(json.dumps(cells).encode())
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(REPORT_SECONDS)
        except subprocess.TimeoutExpired:
            raise Failure(f"gpuwhy did not finish within {REPORT_SECONDS} s") from None
        if not self.page.exists():
            raise self.failure()
        printed = self.printed()
        text = MESSAGE.sub("", printed).strip("\n")
        return Report(self.page.read_text("utf-8", "replace"), text, MESSAGE.findall(printed))

    def printed(self) -> str:
        return READY.sub("", read(self.output))

    def failure(self) -> Failure:
        printed, status = self.printed(), self.process.returncode
        if message := REASON.search(printed):
            return Failure(message[1])
        ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        return Failure(printed.strip() or f"gpuwhy {ending}")

    def kill(self) -> None:
        self.process.kill()
        # One that is stuck in the driver outlives SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)


def executable() -> str:
    """The one that came with this package, since a kernel's environment is often not on its PATH."""
    packages = Path(__file__).parents[1]
    places = [
        str(file.locate())
        for distribution in importlib.metadata.distributions(name="gpuwhy", path=[str(packages)])
        for file in distribution.files or []
        if file.name == "gpuwhy"
    ]
    # `pip install --target` puts it in bin, and records another place.
    for place in [str(packages / "bin/gpuwhy"), *places, "gpuwhy"]:
        if found := shutil.which(place):
            return found
    raise Failure("the gpuwhy executable is neither beside its Python package nor on PATH")


def allow_tracer(pid: int) -> None:
    """Lets that process read this one under Yama, or none with 0. Without Yama it fails harmlessly."""
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))


def read(file: IO[bytes]) -> str:
    """Leaves the file's position alone, since gpuwhy writes there."""
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")
