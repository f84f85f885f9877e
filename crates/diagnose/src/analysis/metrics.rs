//! The metrics that `compare` and `fleet` compare, and how to read them from evidence.

use gpuwhy_evidence::{
    Evidence, ExitStatus, Gpu, Measure, Metric, ProbedPair, Quote, RateUnit, Run,
};

use crate::analysis::probe::wording;
use crate::analysis::{Unit, command, grouped, job, topology};
use crate::words;

/// How strictly a change in a metric is tested.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// Worse when the change is significant and its estimate is over the threshold.
    Primary,
    /// One of many parts of a job. Testing many metrics inflates false positives, so the whole
    /// confidence interval must be over the threshold.
    Part,
    /// Tested like a part, but it only explains another metric, and raises at most a note.
    Detail,
}

#[derive(PartialEq)]
pub(crate) struct MetricSpec {
    pub key: &'static str,
    pub title: &'static str,
    pub unit: Unit,
    pub role: Role,
    /// The share by which two single measurements can differ with nothing wrong.
    pub noise: f64,
    /// A smaller difference never counts.
    pub floor: f64,
}

const JOB_NOISE: f64 = 0.2;
/// Tracing windows cover a small part of a job, and may miss its slow or fast stretches.
const ESTIMATE_NOISE: f64 = 0.3;
pub(crate) const TEST_NOISE: f64 = 0.1;
/// Two probes of one H100 on a shared host read 41.5 and 52.8 GB/s.
const COPY_NOISE: f64 = 0.3;
/// Latencies, pageable copies and disks depend on what else the host is doing.
pub(crate) const HOST_NOISE: f64 = 0.5;

const fn time(key: &'static str, title: &'static str, role: Role) -> MetricSpec {
    MetricSpec { key, title, unit: Unit::Seconds, role, noise: JOB_NOISE, floor: 0.002 }
}

const fn memory(key: &'static str, title: &'static str, role: Role) -> MetricSpec {
    MetricSpec { key, title, unit: Unit::Mib, role, noise: 0.0, floor: 16.0 }
}

const fn rate(key: &'static str, title: &'static str, noise: f64) -> MetricSpec {
    MetricSpec { key, title, unit: Unit::GbPerSecond, role: Role::Primary, noise, floor: 0.0 }
}

/// The title ends with the unit of work, in the plural.
const fn throughput(key: &'static str, title: &'static str) -> MetricSpec {
    MetricSpec { unit: Unit::PerSecond, ..rate(key, title, JOB_NOISE) }
}

const fn probed(metric: Metric, key: &'static str, noise: f64) -> (Metric, MetricSpec) {
    let (title, unit) = (wording::name(metric), wording::unit(metric));
    let floor = if matches!(unit, Unit::Microseconds) { 5.0 } else { 0.0 };
    (metric, MetricSpec { key, title, unit, role: Role::Primary, noise, floor })
}

pub(crate) static WALL: MetricSpec = time("wall_seconds", "wall time", Role::Primary);
pub(crate) static START_UP: MetricSpec = time("start_up_seconds", "start-up", Role::Part);
pub(crate) static JIT: MetricSpec = time("jit_seconds", "JIT compilation", Role::Part);
pub(crate) static GPU_TIME: MetricSpec = time("gpu_seconds", "GPU time", Role::Part);
pub(crate) static KERNEL: MetricSpec = MetricSpec {
    unit: Unit::Microseconds,
    floor: 1.0,
    ..time("kernel_microseconds", "kernel", Role::Detail)
};
pub(crate) static NEW_KERNEL: MetricSpec = time("new_kernel_seconds", "new kernel", Role::Detail);
pub(crate) static LINE: MetricSpec = MetricSpec {
    unit: Unit::Microseconds,
    floor: 0.0,
    ..time("line_microseconds", "line", Role::Detail)
};
/// In order of preference. Iterations come last, since they depend on the batch size.
pub(crate) static PRINTED: [(RateUnit, MetricSpec); 6] = [
    (RateUnit::Samples, throughput("samples_per_second", "throughput in samples")),
    (RateUnit::Images, throughput("images_per_second", "throughput in images")),
    (RateUnit::Tokens, throughput("tokens_per_second", "throughput in tokens")),
    (RateUnit::Frames, throughput("frames_per_second", "throughput in frames")),
    (RateUnit::Requests, throughput("requests_per_second", "throughput in requests")),
    (RateUnit::Iterations, throughput("iterations_per_second", "throughput in iterations")),
];
pub(crate) static STEPS: MetricSpec = throughput("steps_per_second", "throughput in steps");
pub(crate) static ESTIMATED_STEPS: MetricSpec = MetricSpec {
    noise: ESTIMATE_NOISE,
    ..throughput("steps_per_second", "estimated throughput in steps")
};
pub(crate) static PEAK: MetricSpec = memory("peak_mib", "GPU memory", Role::Primary);
pub(crate) static FIXED: MetricSpec = memory("fixed_mib", "fixed GPU memory", Role::Detail);
pub(crate) static ALLOCATED: MetricSpec =
    memory("allocated_mib", "allocated GPU memory", Role::Detail);
pub(crate) static PROCESS: MetricSpec = memory("process_mib", "GPU memory of", Role::Primary);
static IN_USE: MetricSpec = memory("used_mib", "memory in use on a busy GPU", Role::Detail);
/// Noisy, because it is sampled and a short peak can be missed.
pub(crate) static HOST: MetricSpec = MetricSpec {
    noise: HOST_NOISE,
    floor: 64.0,
    ..memory("host_peak_mib", "host memory", Role::Part)
};
static BLAS: MetricSpec = time("blas_seconds", "BLAS call", Role::Primary);
static DATA: MetricSpec = rate("data_gb_per_second", "reading data", HOST_NOISE);
static DIRECT: MetricSpec = rate("direct_gb_per_second", "direct peer copy", TEST_NOISE);
static STAGED: MetricSpec = rate("staged_gb_per_second", "staged peer copy", COPY_NOISE);
static OF_GPUS: [(Metric, MetricSpec); 8] = [
    probed(Metric::PinnedUploadGbPerSecond, "pinned_upload_gb_per_second", COPY_NOISE),
    probed(Metric::PinnedDownloadGbPerSecond, "pinned_download_gb_per_second", COPY_NOISE),
    probed(Metric::PageableUploadGbPerSecond, "pageable_upload_gb_per_second", HOST_NOISE),
    probed(Metric::PageableDownloadGbPerSecond, "pageable_download_gb_per_second", HOST_NOISE),
    probed(Metric::MemoryGbPerSecond, "memory_gb_per_second", TEST_NOISE),
    probed(Metric::Fp32Tflops, "fp32_tflops", TEST_NOISE),
    probed(Metric::Fp64Tflops, "fp64_tflops", TEST_NOISE),
    probed(Metric::LaunchMicroseconds, "launch_microseconds", HOST_NOISE),
];

/// One side's or one node's values of one metric.
#[derive(Clone)]
pub(crate) struct Samples {
    pub metric: &'static MetricSpec,
    /// The kernel, process or call.
    pub subject: Option<String>,
    /// The GPU or pair that was measured: the worst that the machine has.
    pub place: Option<String>,
    /// One for each run.
    pub values: Vec<f64>,
    pub quote: Option<Quote>,
}

impl Samples {
    pub(crate) fn new(
        metric: &'static MetricSpec,
        values: impl IntoIterator<Item = f64>,
    ) -> Option<Self> {
        let values: Vec<f64> =
            values.into_iter().filter(|value| (0.0..1e15).contains(value)).collect();
        let samples = Self { metric, subject: None, place: None, values, quote: None };
        (!samples.values.is_empty()).then_some(samples)
    }

    pub(crate) fn of(self, subject: &str) -> Self {
        Self { subject: Some(subject.to_owned()), ..self }
    }

    pub(crate) fn is_same_metric(&self, other: &Self) -> bool {
        self.metric.key == other.metric.key && self.subject == other.subject
    }
}

fn worst<T>(
    metric: &'static MetricSpec,
    all: impl Iterator<Item = (T, f64)>,
    place: impl Fn(T) -> Option<String>,
) -> Option<Samples> {
    let sign = metric.unit.worse_sign();
    let (which, value) = all.max_by(|(_, a), (_, b)| (sign * a).total_cmp(&(sign * b)))?;
    Some(Samples { place: place(which), ..Samples::new(metric, [value])? })
}

/// What `probe` or a pasted benchmark measured. A machine is as slow as its slowest part.
pub(crate) fn of_hardware(evidence: &Evidence) -> Vec<Samples> {
    let mut all = Vec::new();
    if let Some(probe) = &evidence.probe {
        let idle = || probe.gpus.iter().filter(|gpu| gpu.busy.is_none() && !gpu.partial);
        all.extend(OF_GPUS.iter().filter_map(|(probed, metric)| {
            let values = idle().filter_map(|gpu| Some((gpu, gpu.tests.value(*probed)?)));
            worst(metric, values, |gpu| Some(gpu.label()))
        }));
        let place = |pair: &ProbedPair| {
            let [from, to] = probe.gpus_of(pair)?;
            Some(format!("{} to {}, {}", from.label(), to.label(), wording::path(pair.route.path)))
        };
        let pairs = || probe.pairs.iter().filter(|_| idle().count() == probe.gpus.len());
        let rate = Metric::PeerGbPerSecond;
        let direct = pairs().filter_map(|pair| Some((pair, pair.direct.value(rate)?)));
        let staged = pairs().filter_map(|pair| Some((pair, pair.staged.value(rate)?)));
        all.extend(worst(&DIRECT, direct, place));
        all.extend(worst(&STAGED, staged, place));
        let data = probe.data.as_ref().filter(|data| data.cached_files == 0 && data.seconds > 0.25);
        all.extend(Samples::new(&DATA, data.map(|data| data.bytes as f64 / data.seconds / 1e9)));
        return all;
    }
    let pasted = [(Measure::DirectGbPerSecond, &DIRECT), (Measure::StagedGbPerSecond, &STAGED)];
    for (measure, metric) in pasted {
        let cells = topology::measured(evidence, measure).filter(|cell| cell.from != cell.to);
        all.extend(worst(metric, cells.map(|cell| (cell, cell.value)), |cell| {
            Some(format!("GPU {} to GPU {}", cell.from, cell.to))
        }));
    }
    all
}

/// The runs that count. One that failed, was stopped or ran elsewhere is never among them.
pub(crate) fn runs(evidence: &Evidence) -> Vec<Run> {
    if let Some(repeats) = &evidence.repeats {
        return if repeats.failure.is_some() { Vec::new() } else { repeats.runs.clone() };
    }
    let whole = job::profiled(evidence).filter(|job| job.has_succeeded());
    let of_blas = (evidence.blas.iter().filter_map(|blas| blas.job.as_ref()))
        .filter(|job| job.exit_status == Some(ExitStatus::Code(0)))
        .map(|job| Run { wall_seconds: job.seconds, ..Run::default() });
    whole.map(Run::of).into_iter().chain(of_blas).collect()
}

fn of_runs(runs: &[Run]) -> Vec<Samples> {
    type Getter = fn(&Run) -> Option<f64>;
    let getters: [(&MetricSpec, Getter); 8] = [
        (&WALL, |run| Some(run.wall_seconds).filter(|seconds| *seconds > 0.0)),
        (&START_UP, |run| run.start_up_seconds),
        (&JIT, |run| run.jit_seconds),
        (&GPU_TIME, |run| run.gpu_seconds),
        (&PEAK, |run| Some(run.peak_mib? as f64)),
        (&FIXED, |run| Some(run.fixed_mib? as f64)),
        (&ALLOCATED, |run| Some(run.allocated_mib? as f64)),
        (&HOST, |run| Some(run.host_peak_mib? as f64)),
    ];
    let read = |(metric, get)| Samples::new(metric, runs.iter().filter_map::<_, Getter>(get));
    let mut all: Vec<Samples> = getters.into_iter().filter_map(read).collect();
    for alike in grouped(runs.iter().flat_map(|run| &run.kernels), |kernel| &kernel.name) {
        let each = Samples::new(&KERNEL, alike.iter().map(|kernel| kernel.mean_microseconds));
        let total = Samples::new(&NEW_KERNEL, alike.iter().map(|kernel| kernel.seconds));
        // A kernel counts only if most runs list it.
        let is_usual = |samples: &Samples| 2 * samples.values.len() > runs.len();
        let both = [each, total].into_iter().flatten();
        all.extend(both.filter(is_usual).map(|samples| samples.of(&alike[0].name)));
    }
    all
}

/// `python` for `/opt/bin/python3.12`, also as Windows and a table cut short show it.
pub(crate) fn program_name(path: &str) -> &str {
    let name = path.rsplit(['/', '\\']).next().unwrap_or_default().trim_end_matches(".exe");
    name.trim_matches(|c: char| c.is_ascii_digit() || c == '.')
}

/// Memory in pasted nvidia-smi output. On a live machine it would be other people's jobs.
fn of_pasted_memory(evidence: &Evidence) -> Vec<Samples> {
    let gpus = || evidence.gpus.iter().filter(|_| !evidence.is_live());
    let all = gpus().flat_map(|gpu| gpu.processes.iter().map(move |process| (gpu, process)));
    let processes = all.filter_map(|(gpu, process)| {
        Some((gpu, program_name(process.name.as_ref()?), process.memory_mib? as f64))
    });
    let largest = |alike: Vec<(&Gpu, &str, f64)>| {
        let (gpu, name, mib) = alike.into_iter().max_by(|a, b| a.2.total_cmp(&b.2))?;
        let quote = Quote::new(&gpu.quote.source, format!("{name} holds {mib} MiB"));
        Some(Samples { quote: Some(quote), ..Samples::new(&PROCESS, [mib])?.of(name) })
    };
    let busy = gpus().filter(|gpu| gpu.processes.is_empty()).filter_map(|gpu| {
        let usage = gpu.usage.as_ref().filter(|usage| usage.utilization_percent > Some(0))?;
        Some((gpu, usage.memory_used_mib? as f64))
    });
    let in_use = worst(&IN_USE, busy, |gpu| Some(gpu.label()));
    grouped(processes, |(_, name, _)| *name).into_iter().filter_map(largest).chain(in_use).collect()
}

/// Every metric in the evidence. With `beside_pastes`, a job's memory is also listed under its
/// program's name, so that it can be compared with a process in pasted nvidia-smi output.
pub(crate) fn of(evidence: &Evidence, beside_pastes: bool) -> Vec<Samples> {
    let runs = runs(evidence);
    let mut all = of_runs(&runs);
    let alone = job::on_gpu(evidence).filter(|job| beside_pastes && job.gpus.len() == 1);
    let command = alone.and_then(|_| command::of(evidence, evidence.command().cloned()));
    if let Some(program) = command.and_then(|command| command.program) {
        let peaks = runs.iter().filter_map(|run| Some(run.peak_mib? as f64));
        all.extend(Samples::new(&PROCESS, peaks).map(|samples| samples.of(program_name(&program))));
    }
    all.extend(of_pasted_memory(evidence));
    all.extend(of_hardware(evidence));
    for curve in evidence.blas.iter().flat_map(|blas| &blas.curves) {
        let Some(point) = curve.points.last() else { continue };
        let call = format!("{} {}", curve.routine, words::dimensions(point.dimensions));
        all.extend(Samples::new(&BLAS, [point.gpuwhy_seconds]).map(|samples| samples.of(&call)));
    }
    all
}
