//! What `probe` measured: a line for each figure, and a matrix for the pairs.

use gpuwhy_diagnose::analysis::probe::wording;
use gpuwhy_diagnose::words;
use gpuwhy_evidence::{
    Api, DataRead, Evidence, FailureKind, Figure, Grade, Metric, PathKind, Probe, ProbedGpu,
    ProbedPair, Start, Trial,
};

use crate::pairs::{Cell, Matrix};
use crate::table::{self, Row, Table};

/// Each figure's label, and its heading in the table.
const FIGURES: [(Metric, &str, &str); 8] = [
    (Metric::PinnedUploadGbPerSecond, "Upload", "Up"),
    (Metric::PinnedDownloadGbPerSecond, "Download", "Down"),
    (Metric::PageableUploadGbPerSecond, "Pageable", "Page up"),
    (Metric::PageableDownloadGbPerSecond, "Pageable", "Page down"),
    (Metric::MemoryGbPerSecond, "Memory", "Memory"),
    (Metric::Fp32Tflops, "FP32", "FP32"),
    (Metric::Fp64Tflops, "FP64", "FP64"),
    (Metric::LaunchMicroseconds, "Launch", "Launch"),
];

/// Starting the readers, and a disk's own cache, would decide a shorter measurement.
const LEAST_READING_SECONDS: f64 = 0.25;
const WAYS: [(&str, bool); 2] = [("Direct", true), ("Staged", false)];

pub(crate) fn is_label(text: &str) -> bool {
    FIGURES.iter().any(|(_, label, _)| *label == text)
        || WAYS.iter().any(|(label, _)| *label == text)
}

pub(crate) fn lines(evidence: &Evidence) -> Vec<(&'static str, String)> {
    let Some(probe) = &evidence.probe else { return Vec::new() };
    let mut lines = vec![
        ("Numbering", numbering(probe)),
        ("Start", starts(probe)),
        ("Not tried", missing(probe)),
    ];
    for (metric, label, _) in FIGURES {
        let way = match metric {
            Metric::PageableUploadGbPerSecond => "up ",
            Metric::PageableDownloadGbPerSecond => "down ",
            _ => "",
        };
        let all = probe
            .gpus
            .iter()
            .filter_map(|gpu| Some((gpu.label(), gpu.tests.figures.get(&metric)?)));
        lines.extend(
            alike(metric, all.collect()).into_iter().map(|text| (label, format!("{way}{text}"))),
        );
    }
    for (label, direct) in WAYS {
        for metric in [Metric::PeerGbPerSecond, Metric::PeerMicroseconds] {
            let all = probe.pairs.iter().filter_map(|pair| {
                let way = if direct { wording::path(pair.route.path) } else { "through the host" };
                Some((way.to_owned(), trial(pair, direct).figures.get(&metric)?))
            });
            lines.extend(alike(metric, all.collect()).into_iter().map(|text| (label, text)));
        }
    }
    let verified = probe.trials().fold(0, |sum: u64, own| sum.saturating_add(own.verified_bytes));
    if verified > 0 {
        let outcome =
            if probe.trials().all(|own| own.wrong.is_empty()) { "all right" } else { "some wrong" };
        let time = words::seconds(probe.seconds);
        lines.push((
            "Verified",
            format!("{} of copies and results in {time}, {outcome}", words::bytes(verified)),
        ));
    }
    lines.extend(probe.data.iter().map(|data| ("Data", reading(data, probe.gpus.len()))));
    lines
}

fn trial(pair: &ProbedPair, direct: bool) -> &Trial {
    if direct { &pair.direct } else { &pair.staged }
}

/// One sentence for the figures that share a yardstick and a grade. They are named if others differ.
fn alike(metric: Metric, all: Vec<(String, &Figure)>) -> Vec<String> {
    let kind =
        |figure: &Figure| (figure.grade, figure.reference.as_ref().map(|own| own.name.clone()));
    let mut kinds: Vec<_> = all.iter().map(|(_, figure)| kind(figure)).collect();
    kinds.sort();
    kinds.dedup();
    let sentence = |wanted: &(Option<Grade>, Option<String>)| {
        let (names, figures): (Vec<&String>, Vec<&Figure>) = all
            .iter()
            .filter(|(_, figure)| kind(figure) == *wanted)
            .map(|(name, figure)| (name, *figure))
            .unzip();
        let is_most = wanted.0 == Some(Grade::Normal) && 2 * names.len() > all.len();
        let whose = if kinds.len() == 1 || is_most {
            String::new()
        } else {
            format!(" ({})", words::list(names))
        };
        format!("{}: {}{whose}", wording::figures(metric, &figures), wording::grade(wanted.0))
    };
    kinds.iter().map(sentence).collect()
}

fn numbering(probe: &Probe) -> String {
    let is_same = |gpu: &ProbedGpu| gpu.index.is_none_or(|index| index as usize == gpu.cuda_index);
    if probe.gpus.iter().all(is_same) {
        return String::new();
    }
    let order: Vec<String> =
        probe.gpus.iter().filter_map(|gpu| Some(gpu.index?.to_string())).collect();
    format!("as in nvidia-smi; CUDA's order here is {}", order.join(", "))
}

fn starts(probe: &Probe) -> String {
    let of_gpus =
        probe.gpus.iter().flat_map(|gpu| std::iter::once(&gpu.tests).chain(&gpu.libraries));
    let all: Vec<&Start> =
        std::iter::once(&probe.driver).chain(of_gpus).flat_map(|own| &own.starts).collect();
    let describe = |name: String| {
        let named = || all.iter().filter(|start| start.name == name);
        let time =
            wording::range(named().map(|start| start.seconds), |seconds| format!("{seconds:.2}"));
        let memory = named().filter_map(|start| start.memory_mib).max();
        format!(
            "{name} {time} s{}",
            memory.map(|mib| format!(" and {mib} MiB")).unwrap_or_default()
        )
    };
    words::distinct(all.iter().map(|start| &start.name))
        .into_iter()
        .map(describe)
        .collect::<Vec<_>>()
        .join(", ")
}

fn missing(probe: &Probe) -> String {
    let tried =
        || probe.gpus.iter().flat_map(|gpu| &gpu.libraries).filter_map(|own| own.library.as_ref());
    let absent = [Api::Cublas, Api::Curand, Api::Cudnn]
        .into_iter()
        .filter(|api| tried().all(|own| own.api != *api));
    match words::list(absent.filter(|_| probe.gpus.iter().any(|gpu| gpu.tests.is_sound()))) {
        names if names.is_empty() => names,
        names => format!("{names}, which this environment does not have"),
    }
}

fn reading(data: &DataRead, gpus: usize) -> String {
    let rates = |share: usize| {
        let per_second = |amount: u64| amount as f64 / data.seconds / share as f64;
        format!(
            "{} MB/s and {} files/s",
            wording::number(per_second(data.bytes) / 1e6),
            wording::number(per_second(data.files))
        )
    };
    let mut text = format!(
        "{} from {} ({} of {} in {}, by {} readers)",
        rates(1),
        data.path,
        words::bytes(data.bytes),
        words::count(data.files, "file"),
        words::seconds(data.seconds),
        data.readers
    );
    if gpus > 1 {
        text += &format!(". That is {} for each of {gpus} GPUs", rates(gpus));
    }
    if data.seconds < LEAST_READING_SECONDS {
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

fn cell(trial: &Trial, metric: Metric) -> String {
    match (trial.figures.get(&metric), trial.failure.as_ref().map(|failure| failure.kind)) {
        (None, Some(FailureKind::Hang)) => "hung".to_owned(),
        (None, Some(_)) => "failed".to_owned(),
        (None, None) => "-".to_owned(),
        (Some(figure), _) => {
            wording::number(figure.value) + if figure.grade == Some(Grade::Slow) { "!" } else { "" }
        }
    }
}

fn rate(pair: &ProbedPair, direct: bool) -> String {
    let trial = trial(pair, direct);
    match &trial.failure {
        _ if direct && pair.peer_access == Some(false) => "none".to_owned(),
        _ if !trial.wrong.is_empty() => "wrong".to_owned(),
        Some(_) => {
            cell(&Trial { failure: trial.failure.clone(), ..Trial::default() }, Metric::Unknown)
        }
        None => cell(trial, Metric::PeerGbPerSecond),
    }
}

fn path(pair: &ProbedPair) -> String {
    match pair.route.path {
        PathKind::Nvlink => {
            pair.route.nvlinks.map_or("NVLink".to_owned(), |count| format!("NV{count}"))
        }
        PathKind::Switch => "switch".to_owned(),
        PathKind::HostBridge => "host".to_owned(),
        PathKind::AcrossSockets => "sockets".to_owned(),
        PathKind::Unknown => "?".to_owned(),
    }
}

/// In nvidia-smi's order.
fn ordered(probe: &Probe) -> Vec<&ProbedGpu> {
    let mut gpus: Vec<&ProbedGpu> = probe.gpus.iter().collect();
    gpus.sort_by_key(|gpu| (gpu.index, gpu.cuda_index));
    gpus
}

fn matrix(probe: &Probe, title: &str, show: impl Fn(&ProbedPair) -> Cell) -> Matrix {
    let gpus = ordered(probe);
    let between = |from: &ProbedGpu, to: &ProbedGpu| {
        let ends = (from.cuda_index, to.cuda_index);
        let pair = probe.pairs.iter().find(|own| (own.from_cuda_index, own.to_cuda_index) == ends);
        pair.map_or(Cell::plain("."), &show)
    };
    let number = |gpu: &ProbedGpu| gpu.index.map_or(gpu.cuda_index, |index| index as usize);
    Matrix {
        title: title.to_owned(),
        gpus: gpus.iter().map(|gpu| (number(gpu).to_string(), gpu.label())).collect(),
        cells: gpus.iter().map(|from| gpus.iter().map(|to| between(from, to)).collect()).collect(),
    }
}

/// Each GPU's figures, and the paths between them.
pub(crate) fn tables(evidence: &Evidence) -> Vec<Table> {
    let Some(probe) = evidence.probe.as_ref().filter(|probe| probe.gpus.len() > 1) else {
        return Vec::new();
    };
    let row = |gpu: &ProbedGpu| Row {
        cells: [gpu.label()]
            .into_iter()
            .chain(FIGURES.map(|(metric, ..)| cell(&gpu.tests, metric)))
            .collect(),
        details: Vec::new(),
    };
    let each_gpu = (!probe.tested_nothing()).then(|| Table {
        title: Some(
            "In GB/s, TFLOPS and µs. A ! marks what is slow, and a - what was not tested."
                .to_owned(),
        ),
        headings: table::headings([""].into_iter().chain(FIGURES.map(|(.., heading)| heading))),
        rows: ordered(probe).into_iter().map(row).collect(),
    });
    let title = "Paths: NVLinks, a PCIe switch, the host bridge, or across sockets";
    each_gpu
        .into_iter()
        .chain([matrix(probe, title, |pair| Cell::plain(path(pair))).into_table()])
        .collect()
}

/// Of each way of copying that was tried.
pub(crate) fn rates(evidence: &Evidence) -> Vec<Matrix> {
    let Some(probe) = &evidence.probe else { return Vec::new() };
    let ways = [
        ("Direct copies from row to column, in GB/s", true),
        ("Copies staged through the host, in GB/s", false),
    ];
    let was_tried = |(_, direct): &(&str, bool)| {
        probe.pairs.iter().any(|pair| !["-", "none"].contains(&rate(pair, *direct).as_str()))
    };
    let of_way = |(title, direct)| {
        matrix(probe, title, |pair| {
            let own = trial(pair, direct);
            let figure = own.figures.get(&Metric::PeerGbPerSecond);
            let is_slow = figure.is_some_and(|figure| figure.grade == Some(Grade::Slow));
            Cell {
                text: rate(pair, direct),
                rate: figure.map(|figure| figure.value),
                is_faulty: is_slow || !own.wrong.is_empty() || own.failure.is_some(),
            }
        })
    };
    ways.into_iter().filter(was_tried).map(of_way).collect()
}
