//! What a `blas` command saw and did.

use gpuwhy_diagnose::words::{self, count, dimensions, seconds};
use gpuwhy_evidence::{
    Blas, BlasAction, BlasCalibration, BlasCurve, BlasLibrary, BlasPoint, BlasRoutine, CpuReason,
    Evidence,
};

use crate::table::{self, Row, Table};

pub(crate) fn heading(evidence: &Evidence) -> Option<String> {
    let job = evidence.blas.as_ref()?.job.as_ref()?;
    Some(crate::job::heading_of(&job.command, &words::exit_status(job.exit_status), job.seconds))
}

pub(crate) fn lines(evidence: &Evidence) -> Vec<(&'static str, String)> {
    let mut lines = Vec::new();
    if let Some(found) = &evidence.nvblas {
        let preload = found.preload.as_ref().filter(|_| evidence.blas.is_none());
        let preload = preload.map(|entry| format!("preloaded by {}", entry.source));
        let file = found.file.as_ref().map(|file| format!("configured in {file}"));
        lines.push(("NVBLAS", words::joined([preload, file])));
    }
    let Some(blas) = &evidence.blas else { return lines };
    lines.extend(blas.libraries.iter().map(|own| ("CPU BLAS", library(own))));
    lines.extend(blas.gpu.as_ref().map(|gpu| {
        let started = seconds(gpu.start_seconds);
        (
            "GPU BLAS",
            format!("{} on GPU {} ({}), started in {started}", gpu.cublas, gpu.device, gpu.name),
        )
    }));
    lines.extend(words::distinct(&blas.problems).into_iter().map(|text| ("Problem", text)));
    lines.extend(blas.calibrations.iter().map(|own| ("Stored", own.file.clone())));
    if let Some(installed) = &blas.installation {
        let folder = &installed.folder;
        lines.push(("Library", installed.library.clone()));
        lines.push(("Launchers", format!("{}, in {folder}/bin", installed.launchers.join(", "))));
        let rstudio =
            format!("add rsession-path={folder}/bin/rsession to /etc/rstudio/rserver.conf");
        lines.push(("RStudio", rstudio));
    }
    lines
}

fn library(own: &BlasLibrary) -> String {
    let release = own
        .configuration
        .as_ref()
        .map(|text| text.split(' ').take(2).collect::<Vec<_>>().join(" "));
    let costs = |is_calibrated| {
        if is_calibrated { "calibrated" } else { "not calibrated, so cautious defaults apply" }
    };
    words::joined([
        Some(own.path.clone()),
        release,
        own.kernels.as_ref().map(|name| format!("{name} kernels")),
        own.threads.map(|threads| count(threads, "thread")),
        own.calibrated.map(costs).map(str::to_owned),
    ])
}

/// With three digits, since a call may take anything from nanoseconds to minutes.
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
    let mut tables = Vec::new();
    if !blas.routines.is_empty() {
        let headings =
            vec!["Routine", "Calls", "On GPU", "GPU time", "CPU time", "Largest m x n x k"];
        tables.push(Table {
            title: None,
            headings: table::headings(headings),
            rows: blas.routines.iter().map(routine).collect(),
        });
    }
    tables.extend(blas.calibrations.iter().map(crossovers));
    tables.extend(blas.curves.iter().map(curve));
    tables
}

fn routine(own: &BlasRoutine) -> Row {
    let cells = vec![
        own.name.clone(),
        own.calls.to_string(),
        own.gpu_calls.to_string(),
        cell((own.gpu_calls > 0).then(|| time(own.gpu_seconds))),
        cell((own.cpu_seconds() > 0.0).then(|| time(own.cpu_seconds()))),
        cell(own.largest.map(dimensions)),
    ];
    let smallest = own.smallest.filter(|_| own.smallest != own.largest);
    let smallest = smallest.map(|size| format!("the smallest was {}", dimensions(size)));
    let reasons = own
        .on_cpu
        .iter()
        .map(|calls| format!("{} on the CPU: {}", calls.calls, reason(calls.reason)));
    Row { cells, details: smallest.into_iter().chain(reasons).collect() }
}

fn reason(reason: CpuReason) -> &'static str {
    match reason {
        CpuReason::TooSmall => "too small to gain from the GPU",
        CpuReason::StartUp => "the saving had not yet paid for starting CUDA",
        CpuReason::NoGpu => "no GPU could be used",
        CpuReason::NoCusolver => "cuSOLVER could not be used",
        CpuReason::NoRoom => "too little free memory, on the GPU or for a copy on the host",
        CpuReason::Failed => "the GPU failed",
        CpuReason::Forked => "made in a forked child",
        CpuReason::Disabled => "turned off by a setting or by nvblas.conf",
        CpuReason::Invalid => "invalid arguments, for the CPU's library to report",
        CpuReason::Singular => {
            "singular, not finite or not positive definite, for the CPU's library to report"
        }
        CpuReason::Precision => "a variable or the rounding mode could change the result",
        CpuReason::Unknown => "for a reason that this release does not know",
    }
}

fn crossovers(calibration: &BlasCalibration) -> Table {
    let all = &calibration.crossovers;
    let families = words::distinct(all.iter().filter_map(|own| own.routine.get(1..)));
    let row = |family: String| {
        let size = |letter: char| {
            let own = all.iter().find(|own| own.routine == format!("{letter}{family}"));
            cell(own.map(|own| own.size.map_or("never".to_owned(), |size| size.to_string())))
        };
        let sizes = ['s', 'd', 'c', 'z'].map(size);
        Row { cells: [family].into_iter().chain(sizes).collect(), details: Vec::new() }
    };
    Table {
        title: Some(format!(
            "Square calls go to the GPU from these sizes, for {}",
            calibration.library
        )),
        headings: table::headings(["Routine", "s", "d", "c", "z"]),
        rows: families.into_iter().map(row).collect(),
    }
}

fn curve(curve: &BlasCurve) -> Table {
    let has_nvblas = curve.points.iter().any(|point| point.nvblas_seconds.is_some());
    let row = |point: &BlasPoint| {
        let nvblas =
            [point.nvblas_default_seconds, point.nvblas_seconds].map(|own| cell(own.map(time)));
        let mut cells = vec![dimensions(point.dimensions), time(point.cpu_seconds)];
        cells.extend(nvblas.into_iter().filter(|_| has_nvblas));
        cells.push(time(point.gpuwhy_seconds));
        cells.push(if point.on_gpu { "GPU" } else { "CPU" }.to_owned());
        cells.push(cell(point.forced_seconds.map(time)));
        Row { cells, details: Vec::new() }
    };
    let mut headings = vec!["m x n x k", "CPU"];
    headings.extend(["NVBLAS", "Its best"].into_iter().filter(|_| has_nvblas));
    headings.extend(["gpuwhy", "On", "Forced"]);
    let crossover = curve.crossover.map(|size| format!(": the GPU wins from size {size}"));
    Table {
        title: Some(format!("{}, {}{}", curve.routine, curve.shape, crossover.unwrap_or_default())),
        headings: table::headings(headings),
        rows: curve.points.iter().map(row).collect(),
    }
}

fn uncalibrated(evidence: &Evidence) -> Vec<&BlasLibrary> {
    let usable = |blas: &&Blas| {
        blas.gpu.is_some() || !evidence.gpus.is_empty() && blas.on_cpu(CpuReason::NoGpu).0 == 0
    };
    let libraries = evidence.blas.iter().filter(usable).flat_map(|blas| &blas.libraries);
    libraries.filter(|own| own.calibrated == Some(false)).collect()
}

pub(crate) fn conclusion(evidence: &Evidence) -> Option<String> {
    let blas = evidence.blas.as_ref()?;
    let mut sentence = match blas.action {
        BlasAction::Run => of_job(evidence, blas)?,
        BlasAction::Bench => of_bench(blas),
        BlasAction::Calibrate => match blas.calibrations.iter().filter(|own| !own.was_current).count() {
            0 if blas.calibrations.is_empty() => "Nothing was calibrated.".to_owned(),
            0 => "What is stored still applies; --force measures again.".to_owned(),
            new => format!("Calibrated {}.", count(new, "library")),
        },
        BlasAction::Install => "Installed. Put the launchers first on the path, and run `gpuwhy blas calibrate` once where there is a GPU.".to_owned(),
        BlasAction::Unknown => return None,
    };
    if !uncalibrated(evidence).is_empty() {
        sentence += " With a calibration, more calls can go to the GPU:";
    }
    Some(sentence)
}

fn of_job(evidence: &Evidence, blas: &Blas) -> Option<String> {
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

fn of_bench(blas: &Blas) -> String {
    let gain = |point: &BlasPoint| point.cpu_seconds / point.gpuwhy_seconds;
    let all = blas.curves.iter().flat_map(|curve| curve.points.iter().map(move |own| (curve, own)));
    match all.filter(|(_, own)| own.on_gpu).max_by(|(_, a), (_, b)| gain(a).total_cmp(&gain(b))) {
        Some((curve, point)) => {
            let nvblas = point.nvblas_seconds.map(|best| {
                format!(
                    ", and {:.1} times as fast as NVBLAS at its best",
                    best / point.gpuwhy_seconds
                )
            });
            let (name, size) = (&curve.routine, dimensions(point.dimensions));
            format!(
                "gpuwhy's {name} at {size} is {:.1} times as fast as the CPU{}.",
                gain(point),
                nvblas.unwrap_or_default()
            )
        }
        None if blas.gpu.is_none() => "No GPU was used, so only the CPU was timed.".to_owned(),
        None => "gpuwhy kept all of these calls on the CPU.".to_owned(),
    }
}

pub(crate) fn next_command(evidence: &Evidence) -> Option<String> {
    if let Some(installed) = &evidence.blas.as_ref()?.installation {
        return Some(format!("export PATH={}/bin:\"$PATH\"", words::shell(&installed.folder)));
    }
    let flag = |own: &&BlasLibrary| format!(" --library {}", words::path_argument(&own.path));
    let flags: String = uncalibrated(evidence).iter().map(flag).collect();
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
