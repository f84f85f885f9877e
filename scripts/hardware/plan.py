"""Which groups may run at the same time. The overlap keeps a whole run short."""

from collections.abc import Callable
from pathlib import Path

from hardware import blas, compare, failures, fleet, jit, jobs, kernels, lapack, lines, machine, overhead, probe, ranks, reading
from hardware.common import ARGUMENTS, Results

Group = Callable[[Path], Results]


class Steps:
    def __init__(self, *steps: "Group | Steps") -> None:
        self.steps = steps

    def groups(self) -> list[Group]:
        return [group for step in self.steps for group in (step.groups() if isinstance(step, Steps) else [step])]


class InTurn(Steps):
    pass


class Together(Steps):
    pass


# curand_starts compares wall times, so it runs early: many CUDA contexts starting at once would add a second.
FIRST = Together(machine.agreement, machine.pasted, machine.planted_faults, jobs.imports, jobs.curand_starts)
# Their findings depend on a GPU that is nearly idle.
QUIET = Together(jobs.starved, blas.blas_killed)
# They only compile and start short programs, and can run beside any of these.
LIGHT = Together(InTurn(machine.verdicts, jit.baking, jobs.programs), jit.cache_sharing, InTurn(jobs.ptx_starts, jobs.launch_shape))
# They use the GPU, and do not mind that others do.
TOLERANT = Together(blas.blas_netlib, blas.blas_results, lapack.blas_decomposition_results, blas.blas_harmless, jobs.endings, compare.compare_module_loading, compare.compare_growth, jobs.cold_compile)
# Each needs the GPU to itself, and a few cores. A context that only compiles does not disturb the first.
BUSY = InTurn(jobs.workloads, jobs.frameworks)
EXCLUSIVE = InTurn(jobs.sharing, jobs.attached_lines, jobs.profilers, jobs.handover, jobs.out_of_memory, compare.compare_gpu_time, compare.compare_throughput, probe.probe_two_contexts, probe.probe_manners, blas.blas_alone_on_the_gpu, overhead.resnet50_overhead)
WITHOUT_GPU = Together(reading.explain_speed, reading.trace_speed, reading.scan_speed, fleet.fleet_speed, ranks.join_speed, compare.compare_errors)
# Each needs the whole machine.
ALONE = InTurn(reading.check_speed, overhead.tiny_kernels_overhead, probe.probe_ten_runs, blas.blas_overhead, blas.blas_nvblas, blas.blas_programs, blas.blas_never_slower)

PLAN = InTurn(
    Together(InTurn(FIRST, QUIET, TOLERANT), LIGHT),
    Together(BUSY, jit.curand_baking, jit.thrust_baking),
    Together(EXCLUSIVE, WITHOUT_GPU),
    ALONE,
)
# They need the whole machine for minutes, so they run only when they are named, or with --thorough.
LONG = InTurn(lapack.blas_lapack, lapack.blas_numpy_tests, lapack.blas_decompositions, lapack.blas_first_run, lapack.blas_decompositions_never_slower, failures.logged_failures, ranks.gloo_ranks, ranks.nccl_ranks, ranks.attached_gloo_ranks, ranks.attached_nccl_ranks, lines.planted_lines, kernels.planted_kernels, kernels.fast_launches, overhead.allocations_overhead, overhead.accounted_overhead, overhead.peers_overhead)


def missing_flag(group: Group) -> str | None:
    if group.__name__.startswith("blas_") and not ARGUMENTS.r_bundle:
        return "--r-bundle"
    if group is overhead.peers_overhead and not ARGUMENTS.py_spy:
        return "--py-spy"
    return "--curand" if group.__name__.startswith("curand_") and not ARGUMENTS.curand else None
