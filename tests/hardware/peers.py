"""usage: peers.py JOB PY_SPY. Prints how much other profilers slow a step of examples/jobs, each in turns with none."""

import contextlib
import importlib
import os
import signal
import subprocess
import sys
import time

import torch

step = importlib.import_module(sys.argv[1]).step


@contextlib.contextmanager
def py_spy(*flags):
    command = [sys.argv[2], "record", "--pid", str(os.getpid()), "--output", os.devnull, "--format", "raw", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as sampler:
        sampler.stdout.readline()
        yield
        sampler.send_signal(signal.SIGINT)
        sampler.communicate()


def seconds_per_step(context, seconds=0.6):
    with context:
        start, steps = time.perf_counter(), 0
        while time.perf_counter() - start < seconds:
            step()
            steps += 1
        return (time.perf_counter() - start) / steps


def slowdown(make, turns):
    pairs = [(seconds_per_step(contextlib.nullcontext()), seconds_per_step(make())) for _ in range(turns)]
    return sum(under for _, under in pairs) / sum(plain for plain, _ in pairs) - 1


step()
seconds_per_step(contextlib.nullcontext())
print(f"py-spy {slowdown(py_spy, 3):+.1%}, py-spy --nonblocking {slowdown(lambda: py_spy('--nonblocking'), 3):+.1%},", end=" ")
# It comes last, and once, since it leaves later launches slower.
print(f"torch.profiler with stacks {slowdown(lambda: torch.profiler.profile(with_stack=True), 1):+.1%}")
