//! Describes what `probe` measured: a line for each metric, and a matrix for the pairs of GPUs.

use std::collections::BTreeMap;
use std::iter::once;

use gpuwhy_diagnose::analysis::probe::wording;
use gpuwhy_diagnose::words;
use gpuwhy_evidence::{
    Api, DataRead, Evidence, FailureKind, Grade, Metric, PathKind, Probe, ProbedGpu, ProbedPair,
    Reading, TestResults,
};
use itertools::Itertools;

use crate::layout::{self, Lines, Row, Table};
use crate::pairs::{Cell, DIRECT_TITLE, Matrix, STAGED_TITLE};

/// Each metric with the label of its line, and the heading of its column.
const METRICS: [(Metric, &str, &str); 8] = [
    (Metric::PinnedUploadGbPerSecond, "Upload", "Up"),
    (Metric::PinnedDownloadGbPerSecond, "Download", "Down"),
    (Metric::PageableUploadGbPerSecond, "Pageable", "Page up"),
    (Metric::PageableDownloadGbPerSecond, "Pageable", "Page down"),
    (Metric::MemoryGbPerSecond, "Memory", "Memory"),
    (Metric::Fp32Tflops, "FP32", "FP32"),
    (Metric::Fp64Tflops, "FP64", "FP64"),
    (Metric::LaunchMicroseconds, "Launch", "Launch"),
];

/// A shorter read mostly measures the start of the threads, and the disk's own cache.
const MIN_READ_SECONDS: f64 = 0.25;
/// A label, and whether the copy goes straight from GPU to GPU rather than through the host.
const COPY_MODES: [(&str, bool); 2] = [("Direct", true), ("Staged", false)];

pub(crate) fn add_lines(lines: &mut Lines, probe: &Probe) {
    lines.add("Numbering", numbering(probe));
    lines.add("Start", [start_times(probe)]);
    lines.add("Not tried", missing_libraries(probe));
    for (metric, label, _) in METRICS {
        let direction = match metric {
            Metric::PageableUploadGbPerSecond => "up ",
            Metric::PageableDownloadGbPerSecond => "down ",
            _ => "",
        };
        let readings = probe.gpus.iter().map(|gpu| (gpu.label(), &gpu.tests));
        lines.add(label, grouped(metric, readings).iter().map(|text| format!("{direction}{text}")));
    }
    for (label, direct) in COPY_MODES {
        let all_results = probe.pairs.iter().map(|pair| {
            let route = if direct { wording::path(pair.route.path) } else { "through the host" };
            (route.to_owned(), results(pair, direct))
        });
        lines.add(label, grouped(Metric::PeerGbPerSecond, all_results.clone()));
        lines.add(label, grouped(Metric::PeerMicroseconds, all_results));
    }
    let verified =
        probe.all_results().map(|results| results.verified_bytes).fold(0, u64::saturating_add);
    if verified > 0 {
        let is_right = probe.all_results().all(|results| results.wrong.is_empty());
        let outcome = if is_right { "all right" } else { "some wrong" };
        let (size, time) = (words::bytes(verified), words::seconds(probe.seconds));
        lines.add("Verified", [format!("{size} of copies and results in {time}, {outcome}")]);
    }
    lines.add("Data", probe.data.iter().map(|data| describe_data_read(data, probe.gpus.len())));
}

fn results(pair: &ProbedPair, direct: bool) -> &TestResults {
    if direct { &pair.direct } else { &pair.staged }
}

/// One sentence for each group of readings with the same grade and expected value. A group's GPUs
/// or routes are named, unless it is the only group or the normal majority.
fn grouped<'a>(
    metric: Metric,
    all_results: impl Iterator<Item = (String, &'a TestResults)>,
) -> Vec<String> {
    let mut groups: BTreeMap<_, (Vec<String>, Vec<&Reading>)> = BTreeMap::new();
    for (name, results) in all_results {
        let Some(reading) = results.readings.get(&metric) else { continue };
        let expected = reading.reference.as_ref().map(|expected| &expected.name);
        let (names, readings) = groups.entry((reading.grade, expected)).or_default();
        names.push(name);
        readings.push(reading);
    }
    let total: usize = groups.values().map(|(names, _)| names.len()).sum();
    let sentences = groups.iter().map(|((grade, _), (names, readings))| {
        let text = format!("{}: {}", wording::readings(metric, readings), wording::grade(*grade));
        let is_usual =
            groups.len() == 1 || *grade == Some(Grade::Normal) && 2 * names.len() > total;
        if is_usual { text } else { format!("{text} ({})", words::list(names)) }
    });
    sentences.collect()
}

fn numbering(probe: &Probe) -> Option<String> {
    let differs = |gpu: &ProbedGpu| gpu.index.is_some_and(|index| index as usize != gpu.cuda_index);
    let order: Vec<_> = probe.gpus.iter().filter_map(|gpu| Some(gpu.index?.to_string())).collect();
    let text = format!("as in nvidia-smi; CUDA's order here is {}", order.join(", "));
    probe.gpus.iter().any(differs).then_some(text)
}

fn start_times(probe: &Probe) -> String {
    let of_gpus = probe.gpus.iter().flat_map(|gpu| once(&gpu.tests).chain(&gpu.libraries));
    let starts = once(&probe.driver).chain(of_gpus).flat_map(|results| &results.starts);
    let groups = layout::group(starts.map(|start| (&start.name, start)));
    let mut texts = groups.iter().map(|(name, starts)| {
        let seconds = starts.iter().map(|start| start.seconds);
        let time = wording::range(seconds, |time| format!("{time:.2}"));
        match starts.iter().filter_map(|start| start.memory_mib).max() {
            Some(mib) => format!("{name} {time} s and {mib} MiB"),
            None => format!("{name} {time} s"),
        }
    });
    texts.join(", ")
}

fn missing_libraries(probe: &Probe) -> Option<String> {
    let tried =
        || probe.gpus.iter().flat_map(|gpu| &gpu.libraries).flat_map(|results| &results.library);
    let is_missing = |api: &Api| tried().all(|library| library.api != *api);
    let names = words::list([Api::Cublas, Api::Curand, Api::Cudnn].into_iter().filter(is_missing));
    let has_working_gpu = probe.gpus.iter().any(|gpu| gpu.tests.passed());
    (has_working_gpu && !names.is_empty()).then(|| names + ", which this environment does not have")
}

fn describe_data_read(data: &DataRead, gpus: usize) -> String {
    let rates = |sharers: usize| {
        let rate = |amount: u64, unit: f64| {
            wording::number(amount as f64 / data.seconds / sharers as f64 / unit)
        };
        format!("{} MB/s and {} files/s", rate(data.bytes, 1e6), rate(data.files, 1.0))
    };
    let (size, files) = (words::bytes(data.bytes), words::count(data.files, "file"));
    let DataRead { path, readers, .. } = data;
    let (total, time) = (rates(1), words::seconds(data.seconds));
    let mut text =
        format!("{total} from {path} ({size} of {files} in {time}, by {readers} readers)");
    if gpus > 1 {
        text += &format!(". That is {} for each of {gpus} GPUs", rates(gpus));
    }
    if data.seconds < MIN_READ_SECONDS {
        text += ". That was too little data to rely on";
    }
    if data.cached_files > 0 {
        text += ". Its file system cannot bypass the page cache, so the disk may be slower";
    }
    if data.unreadable_files > 0 {
        text += &format!(". {} could not be read", words::count(data.unreadable_files, "file"));
    }
    text
}

fn cell_text(reading: Option<&Reading>, results: &TestResults) -> String {
    match (reading, &results.failure) {
        (Some(slow), _) if slow.grade == Some(Grade::Slow) => wording::number(slow.value) + "!",
        (Some(reading), _) => wording::number(reading.value),
        (None, Some(failure)) if failure.kind == FailureKind::Hang => "hung".to_owned(),
        (None, Some(_)) => "failed".to_owned(),
        (None, None) => "-".to_owned(),
    }
}

fn rate_cell(pair: &ProbedPair, direct: bool) -> Cell {
    let results = results(pair, direct);
    let reading = results.readings.get(&Metric::PeerGbPerSecond);
    let text = if direct && pair.peer_access == Some(false) {
        "none".to_owned()
    } else if results.wrong.is_empty() {
        cell_text(reading.filter(|_| results.failure.is_none()), results)
    } else {
        "wrong".to_owned()
    };
    let is_slow = reading.is_some_and(|reading| reading.grade == Some(Grade::Slow));
    let is_faulty = is_slow || !results.wrong.is_empty() || results.failure.is_some();
    Cell { text, rate: reading.map(|reading| reading.value), is_faulty }
}

fn path(pair: &ProbedPair) -> String {
    match pair.route.path {
        PathKind::Nvlink if let Some(count) = pair.route.nvlinks => format!("NV{count}"),
        PathKind::Nvlink => "NVLink".to_owned(),
        PathKind::Switch => "switch".to_owned(),
        PathKind::HostBridge => "host".to_owned(),
        PathKind::AcrossSockets => "sockets".to_owned(),
        PathKind::Unknown => "?".to_owned(),
    }
}

/// In nvidia-smi's order.
fn ordered(probe: &Probe) -> Vec<&ProbedGpu> {
    probe.gpus.iter().sorted_by_key(|gpu| (gpu.index, gpu.cuda_index)).collect()
}

fn matrix(probe: &Probe, title: &str, show: impl Fn(&ProbedPair) -> Cell) -> Matrix {
    let gpus = ordered(probe);
    let between = |from: &ProbedGpu, to: &ProbedGpu| {
        let ends = (from.cuda_index, to.cuda_index);
        let is_between = |pair: &&ProbedPair| (pair.from_cuda_index, pair.to_cuda_index) == ends;
        probe.pairs.iter().find(is_between).map_or(Cell::plain("."), &show)
    };
    let number = |gpu: &ProbedGpu| gpu.index.map_or(gpu.cuda_index, |index| index as usize);
    Matrix {
        title: title.to_owned(),
        gpus: gpus.iter().map(|gpu| (number(gpu).to_string(), gpu.label())).collect(),
        cells: gpus.iter().map(|from| gpus.iter().map(|to| between(from, to)).collect()).collect(),
    }
}

/// For several GPUs: a table of their readings, and one of the paths between them.
pub(crate) fn tables(evidence: &Evidence) -> Vec<Table> {
    let Some(probe) = evidence.probe.as_ref().filter(|probe| probe.gpus.len() > 1) else {
        return Vec::new();
    };
    let row = |gpu: &ProbedGpu| {
        let cells =
            METRICS.map(|(metric, ..)| cell_text(gpu.tests.readings.get(&metric), &gpu.tests));
        Row::new(gpu.label(), cells)
    };
    let title = "In GB/s, TFLOPS and µs. A ! marks what is slow, and a - what was not tested.";
    let headings: Vec<&str> = once("").chain(METRICS.map(|(.., heading)| heading)).collect();
    let rows = ordered(probe).into_iter().map(row).collect();
    let readings = Table::new(Some(title.into()), &headings, rows);
    let title = "Paths: NVLinks, a PCIe switch, the host bridge, or across sockets";
    let paths = matrix(probe, title, |pair| Cell::plain(path(pair))).into_table();
    if probe.tested_nothing() { vec![paths] } else { vec![readings, paths] }
}

/// A matrix for direct copies and one for staged copies, each only if it was tried.
pub(crate) fn rates(evidence: &Evidence) -> Vec<Matrix> {
    let Some(probe) = &evidence.probe else { return Vec::new() };
    let of_mode = |(title, direct)| {
        let was_tried = |pair| !["-", "none"].contains(&rate_cell(pair, direct).text.as_str());
        let is_shown = probe.pairs.iter().any(was_tried);
        is_shown.then(|| matrix(probe, title, |pair| rate_cell(pair, direct)))
    };
    [(DIRECT_TITLE, true), (STAGED_TITLE, false)].into_iter().filter_map(of_mode).collect()
}
