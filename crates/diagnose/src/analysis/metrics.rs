//! The figures that can be set side by side, and how to read them from evidence.

use gpuwhy_evidence::{Evidence, Measure, Metric, ProbedPair, Quote, Run};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::analysis::probe::wording;
use crate::analysis::{job, topology};
use crate::words;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Seconds,
    Microseconds,
    Mib,
    GbPerSecond,
    Tflops,
    #[default]
    #[serde(other)]
    Unknown,
}

impl Unit {
    /// 1 where more is worse, and -1 where less is.
    pub fn harm(self) -> f64 {
        if matches!(self, Self::GbPerSecond | Self::Tflops) { -1.0 } else { 1.0 }
    }

    pub fn symbol(self) -> &'static str {
        match self {
            Self::Seconds => "s",
            Self::Microseconds => "µs",
            Self::Mib => "MiB",
            Self::GbPerSecond => "GB/s",
            Self::Tflops => "TFLOPS",
            Self::Unknown => "",
        }
    }

    /// With three digits, which is enough to show a change of one per cent.
    pub fn number(self, value: f64) -> String {
        let limits = [99.95, 9.995, 0.9995].into_iter().filter(|limit| value.abs() < *limit);
        let decimals = if self == Self::Mib || value == 0.0 { 0 } else { limits.count() };
        format!("{value:.decimals$}")
    }

    pub fn show(self, value: f64) -> String {
        format!("{} {}", self.number(value), self.symbol())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Weight {
    /// It is worse when it is significantly so, and over the threshold.
    Decides,
    /// It is one of several parts, so that chance has many tries. Its whole interval must be over.
    Part,
    /// The same, but it only explains another figure, and raises no more than a note.
    Detail,
}

#[derive(PartialEq)]
pub(crate) struct Quantity {
    pub key: &'static str,
    pub title: &'static str,
    pub unit: Unit,
    pub weight: Weight,
    /// The share by which two single measurements can differ with nothing wrong.
    pub noise: f64,
    /// A smaller difference never counts.
    pub floor: f64,
}

const JOB_NOISE: f64 = 0.2;
pub(crate) const TEST_NOISE: f64 = 0.1;
/// Two probes of one H100 on a shared host read 41.5 and 52.8 GB/s.
const COPY_NOISE: f64 = 0.3;
/// Latencies, pageable copies and disks depend on what else the host is doing.
pub(crate) const HOST_NOISE: f64 = 0.5;

const fn time(key: &'static str, title: &'static str, weight: Weight) -> Quantity {
    Quantity { key, title, unit: Unit::Seconds, weight, noise: JOB_NOISE, floor: 0.002 }
}

const fn memory(key: &'static str, title: &'static str, weight: Weight) -> Quantity {
    Quantity { key, title, unit: Unit::Mib, weight, noise: 0.0, floor: 16.0 }
}

const fn test(key: &'static str, title: &'static str, unit: Unit, noise: f64) -> Quantity {
    let floor = if matches!(unit, Unit::Microseconds) { 5.0 } else { 0.0 };
    Quantity { key, title, unit, weight: Weight::Decides, noise, floor }
}

const fn rate(key: &'static str, title: &'static str, noise: f64) -> Quantity {
    test(key, title, Unit::GbPerSecond, noise)
}

pub(crate) static WALL: Quantity = time("wall_seconds", "wall time", Weight::Decides);
pub(crate) static START_UP: Quantity = time("start_up_seconds", "start-up", Weight::Part);
pub(crate) static JIT: Quantity = time("jit_seconds", "JIT compilation", Weight::Part);
pub(crate) static GPU_TIME: Quantity = time("gpu_seconds", "GPU time", Weight::Part);
pub(crate) static KERNEL: Quantity = Quantity {
    unit: Unit::Microseconds,
    floor: 1.0,
    ..time("kernel_microseconds", "kernel", Weight::Detail)
};
pub(crate) static NEW_KERNEL: Quantity = time("new_kernel_seconds", "new kernel", Weight::Detail);
pub(crate) static PEAK: Quantity = memory("peak_mib", "GPU memory", Weight::Decides);
pub(crate) static FIXED: Quantity = memory("fixed_mib", "fixed GPU memory", Weight::Detail);
pub(crate) static ALLOCATED: Quantity =
    memory("allocated_mib", "allocated GPU memory", Weight::Detail);
pub(crate) static PROCESS: Quantity = memory("process_mib", "GPU memory of", Weight::Decides);
static IN_USE: Quantity = memory("used_mib", "memory in use on a busy GPU", Weight::Detail);
/// It is sampled, and a short peak can be missed.
pub(crate) static HOST: Quantity = Quantity {
    noise: HOST_NOISE,
    floor: 64.0,
    ..memory("host_peak_mib", "host memory", Weight::Part)
};
static BLAS: Quantity = time("blas_seconds", "BLAS call", Weight::Decides);
static DATA: Quantity = rate("data_gb_per_second", "reading data", HOST_NOISE);
static DIRECT: Quantity = rate("direct_gb_per_second", "direct peer copy", TEST_NOISE);
static STAGED: Quantity = rate("staged_gb_per_second", "staged peer copy", COPY_NOISE);
static OF_GPUS: [(Metric, Quantity); 8] = {
    use Metric::*;
    use Unit::{Microseconds, Tflops};
    [
        (PinnedUploadGbPerSecond, rate("pinned_upload_gb_per_second", "pinned upload", COPY_NOISE)),
        (
            PinnedDownloadGbPerSecond,
            rate("pinned_download_gb_per_second", "pinned download", COPY_NOISE),
        ),
        (
            PageableUploadGbPerSecond,
            rate("pageable_upload_gb_per_second", "pageable upload", HOST_NOISE),
        ),
        (
            PageableDownloadGbPerSecond,
            rate("pageable_download_gb_per_second", "pageable download", HOST_NOISE),
        ),
        (MemoryGbPerSecond, rate("memory_gb_per_second", "memory bandwidth", TEST_NOISE)),
        (Fp32Tflops, test("fp32_tflops", "FP32", Tflops, TEST_NOISE)),
        (Fp64Tflops, test("fp64_tflops", "FP64", Tflops, TEST_NOISE)),
        (
            LaunchMicroseconds,
            test("launch_microseconds", "launch latency", Microseconds, HOST_NOISE),
        ),
    ]
};

/// One side's values of one figure.
pub(crate) struct Reading {
    pub quantity: &'static Quantity,
    /// The kernel, process or call.
    pub subject: Option<String>,
    /// The GPU or the pair, which is the side's worst.
    pub place: Option<String>,
    /// One for each run.
    pub values: Vec<f64>,
    pub quote: Option<Quote>,
}

impl Reading {
    fn new(quantity: &'static Quantity, values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let values: Vec<f64> =
            values.into_iter().filter(|value| (0.0..1e15).contains(value)).collect();
        let reading = Self { quantity, subject: None, place: None, values, quote: None };
        (!reading.values.is_empty()).then_some(reading)
    }

    fn of(self, subject: &str) -> Self {
        Self { subject: Some(subject.to_owned()), ..self }
    }

    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.quantity.key == other.quantity.key && self.subject == other.subject
    }
}

fn worst<T>(
    quantity: &'static Quantity,
    all: impl Iterator<Item = (T, f64)>,
    place: impl Fn(T) -> Option<String>,
) -> Option<Reading> {
    let harm = quantity.unit.harm();
    let (which, value) = all.max_by(|(_, a), (_, b)| (harm * a).total_cmp(&(harm * b)))?;
    Some(Reading { place: place(which), ..Reading::new(quantity, [value])? })
}

/// What `probe` or a pasted benchmark measured. A machine is as slow as its slowest part.
pub(crate) fn of_hardware(evidence: &Evidence) -> Vec<Reading> {
    let mut all = Vec::new();
    if let Some(probe) = &evidence.probe {
        let idle = || probe.gpus.iter().filter(|gpu| gpu.busy.is_none() && !gpu.partial);
        all.extend(OF_GPUS.iter().filter_map(|(metric, quantity)| {
            let values = idle().filter_map(|gpu| Some((gpu, gpu.tests.value(*metric)?)));
            worst(quantity, values, |gpu| Some(gpu.label()))
        }));
        let place = |pair: &ProbedPair| {
            let [from, to] = probe.ends(pair)?;
            Some(format!("{} to {}, {}", from.label(), to.label(), wording::path(pair.route.path)))
        };
        let pairs = || probe.pairs.iter().filter(|_| idle().count() == probe.gpus.len());
        let rate = Metric::PeerGbPerSecond;
        let direct = pairs().filter_map(|pair| Some((pair, pair.direct.value(rate)?)));
        let staged = pairs().filter_map(|pair| Some((pair, pair.staged.value(rate)?)));
        all.extend(
            [worst(&DIRECT, direct, place), worst(&STAGED, staged, place)].into_iter().flatten(),
        );
        let data = probe.data.as_ref().filter(|data| data.cached_files == 0 && data.seconds > 0.25);
        all.extend(Reading::new(&DATA, data.map(|own| own.bytes as f64 / own.seconds / 1e9)));
        return all;
    }
    for (measure, quantity) in
        [(Measure::DirectGbPerSecond, &DIRECT), (Measure::StagedGbPerSecond, &STAGED)]
    {
        let cells = topology::measured(evidence, measure).filter(|cell| cell.from != cell.to);
        all.extend(worst(quantity, cells.map(|cell| (cell, cell.value)), |cell| {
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
    let whole = job::watched(evidence).filter(|job| job.has_succeeded());
    let of_blas = (evidence.blas.iter().filter_map(|blas| blas.job.as_ref()))
        .filter(|job| job.exit_status == Some(gpuwhy_evidence::ExitStatus::Code(0)))
        .map(|job| Run { wall_seconds: job.seconds, ..Run::default() });
    whole.map(Run::of).into_iter().chain(of_blas).collect()
}

fn of_runs(runs: &[Run]) -> Vec<Reading> {
    type Figure = fn(&Run) -> Option<f64>;
    let figures: [(&Quantity, Figure); 8] = [
        (&WALL, |run| Some(run.wall_seconds).filter(|seconds| *seconds > 0.0)),
        (&START_UP, |run| run.start_up_seconds),
        (&JIT, |run| run.jit_seconds),
        (&GPU_TIME, |run| run.gpu_seconds),
        (&PEAK, |run| Some(run.peak_mib? as f64)),
        (&FIXED, |run| Some(run.fixed_mib? as f64)),
        (&ALLOCATED, |run| Some(run.allocated_mib? as f64)),
        (&HOST, |run| Some(run.host_peak_mib? as f64)),
    ];
    let read =
        |(quantity, figure)| Reading::new(quantity, runs.iter().filter_map::<_, Figure>(figure));
    let mut all: Vec<Reading> = figures.into_iter().filter_map(read).collect();
    let kernels = || runs.iter().flat_map(|run| &run.kernels);
    for name in words::distinct(kernels().map(|kernel| &kernel.name)) {
        let named = || kernels().filter(|kernel| kernel.name == name);
        let each = Reading::new(&KERNEL, named().map(|kernel| kernel.mean_microseconds));
        let total = Reading::new(&NEW_KERNEL, named().map(|kernel| kernel.seconds));
        let is_usual = |own: &Reading| 2 * own.values.len() > runs.len();
        all.extend([each, total].into_iter().flatten().filter(is_usual).map(|own| own.of(&name)));
    }
    all
}

/// `python` for `/opt/bin/python3.12`, also as Windows and a table cut short show it.
pub(crate) fn program_name(path: &str) -> &str {
    let name = path.rsplit(['/', '\\']).next().unwrap_or_default().trim_end_matches(".exe");
    name.trim_matches(|c: char| c.is_ascii_digit() || c == '.')
}

/// What nvidia-smi showed at one moment. On a live machine those are other people's jobs.
fn of_pasted_memory(evidence: &Evidence) -> Vec<Reading> {
    let gpus = || evidence.gpus.iter().filter(|_| evidence.host.is_none());
    let processes = || {
        gpus().flat_map(|gpu| gpu.processes.iter().map(move |own| (gpu, own))).filter_map(
            |(gpu, own)| Some((gpu, program_name(own.name.as_ref()?), own.memory_mib? as f64)),
        )
    };
    let largest = |name: String| {
        let named = processes().filter(|(_, own, _)| *own == name);
        let (gpu, _, mib) = named.max_by(|a, b| a.2.total_cmp(&b.2))?;
        let quote = Quote::new(&gpu.quote.source, format!("{name} holds {mib} MiB"));
        Some(Reading { quote: Some(quote), ..Reading::new(&PROCESS, [mib])?.of(&name) })
    };
    let names = words::distinct(processes().map(|(_, name, _)| name));
    let busy = gpus().filter(|gpu| gpu.processes.is_empty()).filter_map(|gpu| {
        let usage = gpu.usage.as_ref().filter(|usage| usage.utilization_percent > Some(0))?;
        Some((gpu, usage.memory_used_mib? as f64))
    });
    let in_use = worst(&IN_USE, busy, |gpu| Some(gpu.label()));
    names.into_iter().filter_map(largest).chain(in_use).collect()
}

/// `beside_pastes` also gives a job's memory under its program's name, as nvidia-smi lists it.
pub(crate) fn of(evidence: &Evidence, beside_pastes: bool) -> Vec<Reading> {
    let runs = runs(evidence);
    let mut all = of_runs(&runs);
    let alone = job::on_gpu(evidence).filter(|job| beside_pastes && job.gpus.len() == 1);
    if let Some(program) = alone
        .and_then(|_| crate::analysis::command::of(evidence, evidence.command().cloned())?.program)
    {
        let peaks = runs.iter().filter_map(|run| Some(run.peak_mib? as f64));
        all.extend(Reading::new(&PROCESS, peaks).map(|own| own.of(program_name(&program))));
    }
    all.extend(of_pasted_memory(evidence));
    all.extend(of_hardware(evidence));
    for curve in evidence.blas.iter().flat_map(|blas| &blas.curves) {
        all.extend(curve.points.last().and_then(|point| {
            let call = format!("{} {}", curve.routine, words::dimensions(point.dimensions));
            Some(Reading::new(&BLAS, [point.gpuwhy_seconds])?.of(&call))
        }));
    }
    all
}
