use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::GpuUnderperforms,
    title: "A GPU is much slower than it should be",
    detects: "A result of `probe` that is far below what the hardware should give, or below what the machine's other GPUs of that model give. One that is low, but no lower than on some healthy machines, is called weak and is a note. Also a GPU whose upload bandwidth in nvbandwidth is under 60% of the median of three or more of its model.",
    matters: "A job on several GPUs waits for the slowest at every step.",
    example: Pasted(
        "memcpy CE CPU(row) -> GPU(column) bandwidth (GB/s)\n      0      1      2      3\n0 25.10  25.08   6.21  25.11",
    ),
    fix: "Check that GPU's PCIe link while a job runs on it, and whether the test used the memory of another CPU socket.\n$ nvidia-smi -q | gpuwhy explain -",
    sources: &[sources::NVIDIA_SMI],
    check: Check::Single(check),
};

/// Half the lanes or one PCIe generation less gives 50%, and the other socket's memory over 60%.
const SLOW_SHARE: f64 = 0.6;

fn check(evidence: &Evidence) -> Option<Draft> {
    let slow = by_probe(evidence, Grade::Slow);
    slow.or_else(|| by_uploads(evidence)).or_else(|| by_probe(evidence, Grade::Weak))
}

fn advice(evidence: &Evidence, metric: Metric) -> &'static str {
    let is_copy =
        matches!(metric, Metric::PinnedUploadGbPerSecond | Metric::PinnedDownloadGbPerSecond);
    match metric {
        Metric::Fp32Tflops | Metric::Fp64Tflops | Metric::MemoryGbPerSecond => {
            "Look for locked clocks, and for a job that this user cannot see. If there is neither, reboot; if it stays slow, tell the vendor.\n$ nvidia-smi -q -d CLOCK,PERFORMANCE,POWER"
        }
        _ if is_copy && evidence.in_virtual_machine() => {
            "The link may be shared with other guests, or this guest's memory may be on a far socket. If it is so on a second run, ask the provider."
        }
        _ if is_copy => {
            "Look for a narrower link between the GPU's slot and the CPU, and for other traffic on it. Then reseat the card and its riser.\n$ sudo lspci -vv | grep -E '^[0-9a-f]|LnkSta:'"
        }
        _ => "This result depends on the CPU. Run it again when the machine is idle.",
    }
}

fn by_probe(evidence: &Evidence, grade: Grade) -> Option<Draft> {
    let all = probe::gpus(evidence).flat_map(|gpu| {
        gpu.tests.readings.iter().map(move |(metric, result)| (gpu, *metric, result))
    });
    let graded: Vec<_> = all.filter(|(.., result)| result.grade == Some(grade)).collect();
    let &(first, metric, result) = graded.first()?;
    let gpus = words::distinct(graded.iter().map(|(gpu, ..)| gpu.label()));
    let (verb, whose) = match gpus.len() {
        1 => ("is", String::new()),
        _ => ("are", format!("on {}, ", first.label())),
    };
    let (grade_name, result) = (wording::grade(Some(grade)), wording::named(metric, result));
    let summary = format!("{} {verb} {grade_name}: {whose}{result}", words::list(&gpus));
    let quotes = graded.iter().skip(1).map(|(gpu, metric, result)| {
        Quote::new(Probe::SOURCE, format!("{}: {}", gpu.label(), wording::named(*metric, result)))
    });
    let (severity, confidence) =
        if grade == Grade::Slow { (Warning, Likely) } else { (Note, Possible) };
    let draft = Draft::new(severity, confidence, summary).subjects(gpus);
    Some(draft.quotes(quotes).fix(advice(evidence, metric)).cite(sources::BEST_PRACTICES))
}

/// Pasted nvbandwidth output, if all GPUs are of one model.
fn by_uploads(evidence: &Evidence) -> Option<Draft> {
    if words::distinct(evidence.gpus.iter().filter_map(|gpu| gpu.name.as_ref())).len() > 1 {
        return None;
    }
    let uploads = topology::measured(evidence, Measure::UploadGbPerSecond);
    // Each GPU is judged once, by its best CPU node.
    let fastest_first = uploads.sorted_by(|a, b| b.value.total_cmp(&a.value));
    let mut best = fastest_first.unique_by(|cell| cell.to).collect_vec();
    best.sort_by(|a, b| a.value.total_cmp(&b.value));
    let median = upper_median(best.iter().map(|cell| cell.value)).filter(|_| best.len() >= 3)?;
    best.retain(|cell| cell.value < median * SLOW_SHARE);
    let Measurement { to, value, .. } = best.first()?;
    let summary =
        format!("copies to GPU {to} run at {value} GB/s, against {median} GB/s to the other GPUs");
    let gpus = best.iter().map(|cell| format!("GPU {}", cell.to));
    Some(Draft::new(Warning, Likely, summary).subjects(gpus).quotes(&best))
}
