use crate::analysis::probe::wording;
use crate::analysis::statistics::upper_median;
use crate::rules::prelude::*;
use gpuwhy_evidence::{Grade, Measure, Metric, Probe};

pub(crate) const RULE: Rule = Rule {
    id: FindingId::GpuUnderperforms,
    title: "A GPU is much slower than it should be",
    detects: "A figure of `probe` that is far below what the hardware should give, or below what the machine's other GPUs of that model give. One that is low, but no lower than on some healthy machines, is called weak and is a note. Also a GPU whose upload bandwidth in nvbandwidth is under 60% of the median of three or more of its model.",
    matters: "A job on several GPUs waits for the slowest at every step.",
    example: Example::Pasted(
        "memcpy CE CPU(row) -> GPU(column) bandwidth (GB/s)\n      0      1      2      3\n0 25.10  25.08   6.21  25.11",
    ),
    fix: "Check that GPU's PCIe link while a job runs on it, and whether the test used the memory of another CPU socket.\n$ nvidia-smi -q | gpuwhy explain -",
    sources: &[sources::NVIDIA_SMI],
    causes: &[],
    check,
};

/// Half the lanes, or one generation less, gives 50%. The far socket's memory gives more than this.
const SLOW_SHARE: f64 = 0.6;

fn check(evidence: &Evidence) -> Option<Draft> {
    let slow = by_probe(evidence, Grade::Slow);
    slow.or_else(|| by_uploads(evidence)).or_else(|| by_probe(evidence, Grade::Weak))
}

fn advice(evidence: &Evidence, metric: Metric) -> &'static str {
    match metric {
        Metric::Fp32Tflops | Metric::Fp64Tflops | Metric::MemoryGbPerSecond => {
            "Look for locked clocks, and for a job that this user cannot see. If there is neither, reboot; if it stays slow, tell the vendor.\n$ nvidia-smi -q -d CLOCK,PERFORMANCE,POWER"
        }
        Metric::PinnedUploadGbPerSecond | Metric::PinnedDownloadGbPerSecond
            if evidence.in_virtual_machine() =>
        {
            "The link may be shared with other guests, or this guest's memory may be on a far socket. If it is so on a second run, ask the provider."
        }
        Metric::PinnedUploadGbPerSecond | Metric::PinnedDownloadGbPerSecond => {
            "Look for a narrower link between the GPU's slot and the CPU, and for other traffic on it. Then reseat the card and its riser.\n$ sudo lspci -vv | grep -E '^[0-9a-f]|LnkSta:'"
        }
        _ => "This figure depends on the CPU. Run it again when the machine is idle.",
    }
}

fn by_probe(evidence: &Evidence, grade: Grade) -> Option<Draft> {
    let all = probe::gpus(evidence).flat_map(|gpu| {
        gpu.tests.figures.iter().map(move |(metric, figure)| (gpu, *metric, figure))
    });
    let graded: Vec<_> = all.filter(|(.., figure)| figure.grade == Some(grade)).collect();
    let &(first, metric, figure) = graded.first()?;
    let describe = |metric, figure| {
        format!("{} {}", wording::name(metric), wording::figures(metric, &[figure]))
    };
    let gpus = words::distinct(graded.iter().map(|(gpu, ..)| gpu.label()));
    let (verb, whose) = match gpus.len() {
        1 => ("is", String::new()),
        _ => ("are", format!("on {}, ", first.label())),
    };
    let summary = format!(
        "{} {verb} {}: {whose}{}",
        words::list(&gpus),
        wording::grade(Some(grade)),
        describe(metric, figure)
    );
    let quotes = graded.iter().skip(1).map(|(gpu, metric, figure)| {
        Quote::new(Probe::SOURCE, format!("{}: {}", gpu.label(), describe(*metric, figure)))
    });
    let (severity, confidence) =
        if grade == Grade::Slow { (Warning, Likely) } else { (Note, Possible) };
    Some(
        Draft::new(severity, confidence, summary)
            .subjects(gpus)
            .quotes(quotes)
            .fix(advice(evidence, metric))
            .cite(sources::BEST_PRACTICES),
    )
}

fn by_uploads(evidence: &Evidence) -> Option<Draft> {
    (words::distinct(evidence.gpus.iter().filter_map(|gpu| gpu.name.as_ref())).len() <= 1)
        .then_some(())?;
    let uploads = || topology::measured(evidence, Measure::UploadGbPerSecond);
    // Each GPU is judged by its best CPU node.
    let mut best: Vec<_> = uploads()
        .filter(|cell| uploads().all(|other| other.to != cell.to || other.value <= cell.value))
        .collect();
    best.sort_by(|a, b| a.value.total_cmp(&b.value));
    let median = upper_median(best.iter().map(|cell| cell.value)).filter(|_| best.len() >= 3)?;
    best.retain(|cell| cell.value < median * SLOW_SHARE);
    let summary = format!(
        "copies to GPU {} run at {} GB/s, against {median} GB/s to the other GPUs",
        best.first()?.to,
        best.first()?.value
    );
    let draft = Draft::new(Warning, Likely, summary)
        .subjects(best.iter().map(|cell| format!("GPU {}", cell.to)));
    Some(draft.quotes(best.iter().map(|cell| cell.quote.clone())))
}
