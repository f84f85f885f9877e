//! Describes what a `blas` command saw and did.

use std::iter::repeat;

use gpuwhy_diagnose::words::{self, count, dimensions, seconds};
use gpuwhy_evidence::{
    Blas, BlasAction, BlasCalibration, BlasCurve, BlasGpu, BlasInstallation, BlasLibrary,
    BlasPoint, BlasRoutine, CpuReason, Evidence,
};
use itertools::Itertools;

use crate::layout::{Lines, Row, Table};

pub(crate) fn heading(evidence: &Evidence) -> Option<String> {
    let job = evidence.blas.as_ref()?.job.as_ref()?;
    Some(crate::job::heading_of(&job.command, &words::exit_status(job.exit_status), job.seconds))
}

pub(crate) fn add_lines(lines: &mut Lines, evidence: &Evidence) {
    if let Some(nvblas) = &evidence.nvblas {
        let preload = nvblas.preload.as_ref().filter(|_| evidence.blas.is_none());
        let preload = preload.map(|entry| format!("preloaded by {}", entry.source));
        let file = nvblas.file.as_ref().map(|file| format!("configured in {file}"));
        lines.add("NVBLAS", [words::joined([preload, file])]);
    }
    let Some(blas) = &evidence.blas else { return };
    lines.add("CPU BLAS", blas.libraries.iter().map(describe_library));
    if let Some(BlasGpu { name, device, other_devices, cublas, start_seconds }) = &blas.gpu {
        let time = seconds(*start_seconds);
        lines.add("GPU BLAS", [format!("{cublas} on GPU {device} ({name}), started in {time}")]);
        let others = words::list(other_devices.iter().map(|number| format!("GPU {number}")));
        lines.add(
            "Spread",
            other_devices.first().map(|_| format!("large products also use {others}")),
        );
    }
    lines.add("Problem", words::distinct(&blas.problems));
    lines.add("Stored", blas.calibrations.iter().map(|calibration| calibration.file.clone()));
    if let Some(BlasInstallation { folder, library, launchers }) = &blas.installation {
        lines.add("Library", [library.clone()]);
        lines.add("Launchers", [format!("{}, in {folder}/bin", launchers.join(", "))]);
        let setting = format!("rsession-path={folder}/bin/rsession");
        lines.add("RStudio", [format!("add {setting} to /etc/rstudio/rserver.conf")]);
    }
}

fn describe_library(library: &BlasLibrary) -> String {
    let name_and_version = |text: &str| text.split(' ').take(2).join(" ");
    let calibration = |is_calibrated| {
        if is_calibrated { "calibrated" } else { "not calibrated" }
    };
    words::joined([
        Some(library.path.clone()),
        library.configuration.as_deref().map(name_and_version),
        library.kernels.as_ref().map(|name| format!("{name} kernels")),
        library.threads.map(|threads| count(threads, "thread")),
        library.calibrated.map(calibration).map(str::to_owned),
    ])
}

/// A duration with three digits, since a call may take anything from nanoseconds to minutes.
fn time(seconds: f64) -> String {
    let units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")];
    let (size, unit) =
        units.into_iter().find(|(size, _)| seconds >= 0.9995 * size).unwrap_or((1e-9, "ns"));
    let value = seconds / size;
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {unit}")
}

fn cell(value: Option<String>) -> String {
    value.unwrap_or_else(|| "-".to_owned())
}

pub(crate) fn tables(evidence: &Evidence) -> Vec<Table> {
    let Some(blas) = &evidence.blas else { return Vec::new() };
    let headings = ["Routine", "Calls", "On GPU", "GPU time", "CPU time", "Largest m x n x k"];
    let rows: Vec<Row> = blas.routines.iter().map(routine_row).collect();
    let mut tables = Vec::from_iter((!rows.is_empty()).then(|| Table::new(None, &headings, rows)));
    tables.extend(blas.calibrations.iter().map(crossover_table));
    tables.extend(blas.curves.iter().map(curve_table));
    tables
}

fn routine_row(routine: &BlasRoutine) -> Row {
    let cells = vec![
        routine.name.clone(),
        routine.calls.to_string(),
        routine.gpu_calls.to_string(),
        cell((routine.gpu_calls > 0).then(|| time(routine.gpu_seconds))),
        cell((routine.cpu_seconds() > 0.0).then(|| time(routine.cpu_seconds()))),
        cell(routine.largest.map(dimensions)),
    ];
    let smallest = routine.smallest.filter(|_| routine.smallest != routine.largest);
    let smallest = smallest.map(|size| format!("the smallest was {}", dimensions(size)));
    let reasons = routine.on_cpu.iter();
    let reasons = reasons.map(|cpu| format!("{} on the CPU: {}", cpu.calls, reason(cpu.reason)));
    Row { cells, details: smallest.into_iter().chain(reasons).collect() }
}

fn reason(reason: CpuReason) -> &'static str {
    match reason {
        CpuReason::TooSmall => "too small to gain from the GPU",
        CpuReason::StartUp => "CUDA had not started yet",
        CpuReason::NoGpu => "no GPU could be used",
        CpuReason::NoCusolver => "cuSOLVER could not be used",
        CpuReason::NoRoom => "too little free memory, on the GPU or for a copy on the host",
        CpuReason::Failed => "the GPU failed",
        CpuReason::Forked => "made in a forked child",
        CpuReason::Disabled => "turned off by a setting or by nvblas.conf",
        CpuReason::Invalid => "invalid arguments, for the CPU's library to report",
        CpuReason::Singular => "near singular, indefinite, not finite or of extreme scale",
        CpuReason::Precision => "a variable or the rounding mode could change the result",
        CpuReason::Unsupported => "a form of the call that the GPU lacks",
        CpuReason::Busy => "the GPU was busy with the calls of other threads",
        CpuReason::Unknown => "for a reason that this release does not know",
    }
}

/// A row for each family of routines, such as gemm, and a column for each precision.
fn crossover_table(BlasCalibration { library, crossovers, .. }: &BlasCalibration) -> Table {
    let families = words::distinct(crossovers.iter().filter_map(|entry| entry.routine.get(1..)));
    let row = |family: &String| {
        let size = |precision: char| {
            let entry =
                crossovers.iter().find(|entry| entry.routine == format!("{precision}{family}"));
            cell(entry.map(|entry| entry.size.map_or("never".to_owned(), |size| size.to_string())))
        };
        Row::new(family.clone(), ['s', 'd', 'c', 'z'].map(size))
    };
    let title = format!("Square calls go to the GPU from these sizes, for {library}");
    Table::new(Some(title), &["Routine", "s", "d", "c", "z"], families.iter().map(row).collect())
}

fn curve_table(curve: &BlasCurve) -> Table {
    let has_nvblas = curve.points.iter().any(|point| point.nvblas_seconds.is_some());
    let row = |point: &BlasPoint| {
        let nvblas = [point.nvblas_default_seconds, point.nvblas_seconds];
        let mut cells = vec![time(point.cpu_seconds)];
        cells.extend(nvblas.iter().filter(|_| has_nvblas).map(|seconds| cell(seconds.map(time))));
        cells.push(time(point.gpuwhy_seconds));
        cells.push(if point.on_gpu { "GPU" } else { "CPU" }.to_owned());
        cells.push(cell(point.forced_seconds.map(time)));
        Row::new(dimensions(point.dimensions), cells)
    };
    let nvblas: &[&str] = if has_nvblas { &["NVBLAS", "Its best"] } else { &[] };
    let headings = [&["m x n x k", "CPU"], nvblas, &["gpuwhy", "On", "Forced"]].concat();
    let crossover = curve.crossover.map(|size| format!(": the GPU wins from size {size}"));
    let title = format!("{}, {}{}", curve.routine, curve.shape, crossover.unwrap_or_default());
    Table::new(Some(title), &headings, curve.points.iter().map(row).collect())
}

/// The CPU libraries that are worth calibrating. Without a usable GPU, none is.
fn uncalibrated(evidence: &Evidence) -> impl Iterator<Item = &BlasLibrary> {
    let has_gpu = |blas: &&Blas| {
        blas.gpu.is_some() || !evidence.gpus.is_empty() && blas.on_cpu(CpuReason::NoGpu).0 == 0
    };
    let libraries = evidence.blas.iter().filter(has_gpu).flat_map(|blas| &blas.libraries);
    libraries.filter(|library| library.calibrated == Some(false))
}

pub(crate) fn conclusion(evidence: &Evidence) -> Option<String> {
    let blas = evidence.blas.as_ref()?;
    let mut sentence = match blas.action {
        BlasAction::Run => run_conclusion(evidence, blas)?,
        BlasAction::Bench => bench_conclusion(blas),
        BlasAction::Calibrate => {
            match blas.calibrations.iter().filter(|stored| !stored.was_current).count() {
                0 if blas.calibrations.is_empty() => "Nothing was calibrated.".to_owned(),
                0 => "What is stored still applies; --force measures again.".to_owned(),
                new => format!("Calibrated {}.", count(new, "library")),
            }
        }
        BlasAction::Install => "Installed. Put the launchers first on the path:".to_owned(),
        BlasAction::Unknown => return None,
    };
    if uncalibrated(evidence).next().is_some() {
        sentence += " With a calibration, medium-sized calls go to the GPU sooner:";
    }
    Some(sentence)
}

fn run_conclusion(evidence: &Evidence, blas: &Blas) -> Option<String> {
    if blas.calls() == 0 {
        return Some("No call reached the GPU BLAS.".to_owned());
    }
    let absent =
        if blas.gpu.is_none() && evidence.gpus.is_empty() { " No GPU was found." } else { "" };
    Some(format!(
        "{} of {} ran on the GPU. All calls together took {}, in a job of {}.{absent}",
        blas.gpu_calls(),
        count(blas.calls(), "call"),
        seconds(blas.seconds()),
        seconds(blas.job.as_ref()?.seconds)
    ))
}

fn bench_conclusion(blas: &Blas) -> String {
    let speedup = |point: &BlasPoint| point.cpu_seconds / point.gpuwhy_seconds;
    let points =
        blas.curves.iter().flat_map(|curve| curve.points.iter().zip(repeat(&curve.routine)));
    let on_gpu = points.filter(|(point, _)| point.on_gpu);
    let Some((best, routine)) = on_gpu.max_by(|a, b| speedup(a.0).total_cmp(&speedup(b.0))) else {
        return match blas.gpu {
            None => "No GPU was used, so only the CPU was timed.".to_owned(),
            Some(_) => "gpuwhy kept all of these calls on the CPU.".to_owned(),
        };
    };
    let (size, gain) = (dimensions(best.dimensions), speedup(best));
    let mut text = format!("gpuwhy's {routine} at {size} is {gain:.1} times as fast as the CPU");
    if let Some(gain) = best.nvblas_seconds.map(|seconds| seconds / best.gpuwhy_seconds) {
        text += &format!(", and {gain:.1} times as fast as NVBLAS at its best");
    }
    text + "."
}

pub(crate) fn next_command(evidence: &Evidence) -> Option<String> {
    if let Some(installed) = &evidence.blas.as_ref()?.installation {
        return Some(format!("export PATH={}/bin:\"$PATH\"", words::shell(&installed.folder)));
    }
    let paths = uncalibrated(evidence).map(|library| words::path_argument(&library.path));
    let flags: String = paths.map(|path| format!(" --library {path}")).collect();
    (!flags.is_empty()).then(|| format!("gpuwhy blas calibrate{flags}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_time_has_three_digits() {
        let all = [3.2e-8, 0.000_999_7, 0.004_05, 0.0451, 2.157, 130.0].map(super::time).join(", ");
        assert_eq!(all, "32.0 ns, 1.00 ms, 4.05 ms, 45.1 ms, 2.16 s, 130 s");
    }
}
