//! The report as gauges, for node_exporter's textfile collector. Each has the command as a label,
//! so that the files of several commands can share a folder.

use std::collections::BTreeMap;

use gpuwhy_diagnose::analysis::environment;
use gpuwhy_diagnose::compare::Comparison;
use gpuwhy_diagnose::fleet::Fleet;
use gpuwhy_diagnose::{Rule, Severity, Unit};
use gpuwhy_evidence::{Evidence, Job, Metric, Probe};

use crate::Report;

const MIB: f64 = 1_048_576.0;

/// A metric's name without `gpuwhy_`, and its help.
type Family = (&'static str, &'static str);
type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Default)]
struct Gauges {
    command: String,
    /// A series may stand only once, so of several values the last counts.
    families: BTreeMap<Family, BTreeMap<String, f64>>,
}

impl Gauges {
    fn set(&mut self, family: Family, labels: Labels, value: impl Into<Option<f64>>) {
        let Some(value) = value.into().filter(|value| value.is_finite()) else { return };
        let label = |(name, text): &(&str, &str)| {
            format!(
                "{name}=\"{}\"",
                text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
            )
        };
        let all: Vec<String> =
            [("command", self.command.as_str())].iter().chain(labels).map(label).collect();
        self.families.entry(family).or_default().insert(all.join(","), value);
    }

    fn text(&self) -> String {
        let mut out = String::new();
        for ((name, help), series) in &self.families {
            out += &format!("# HELP gpuwhy_{name} {help}\n# TYPE gpuwhy_{name} gauge\n");
            out.extend(
                series.iter().map(|(labels, value)| format!("gpuwhy_{name}{{{labels}}} {value}\n")),
            );
        }
        out
    }
}

pub(crate) fn render(report: &Report) -> String {
    let mut gauges = Gauges { command: report.command.clone(), ..Gauges::default() };
    let driver =
        environment::driver(&report.evidence).filter(|_| report.other_snapshots.is_empty());
    let driver = driver.map(|own| own.value.to_string()).unwrap_or_default();
    let labels = [("version", report.tool_version.as_str()), ("driver", &driver)];
    gauges.set(("info", "The versions of gpuwhy and of the driver."), &labels, 1.0);
    let time = humantime::parse_rfc3339_weak(&report.time)
        .ok()
        .and_then(|own| own.duration_since(std::time::UNIX_EPOCH).ok());
    gauges.set(
        ("report_timestamp_seconds", "When the report was made."),
        &[],
        time.map(|own| own.as_secs_f64()),
    );
    for severity in [Severity::Error, Severity::Warning, Severity::Note] {
        let (name, all) =
            (severity.to_string(), report.findings.iter().filter(|own| own.severity == severity));
        gauges.set(
            ("findings", "How many findings there are."),
            &[("severity", &name)],
            all.clone().count() as f64,
        );
        for finding in all {
            let labels = [("id", finding.id.as_str()), ("severity", &name)];
            gauges.set(("finding", "It is 1 for each finding that was raised."), &labels, 1.0);
            gauges.set(
                ("finding_cost_seconds", "The time that a finding cost."),
                &labels,
                finding.cost_seconds,
            );
        }
    }
    for entry in &report.skipped {
        gauges.set(
            ("skipped", "It is 1 for each check that could not be made."),
            &[("check", &entry.check)],
            1.0,
        );
    }
    match (&report.comparison, &report.fleet) {
        (Some(found), _) => comparison(&mut gauges, found),
        (_, Some(found)) => fleet(&mut gauges, report, found),
        _ if report.other_snapshots.is_empty() => machine(&mut gauges, &report.evidence),
        _ => {}
    }
    gauges.text()
}

pub(crate) fn rules(rules: &[&Rule]) -> String {
    let mut gauges = Gauges { command: "rules".to_owned(), ..Gauges::default() };
    for rule in rules {
        gauges.set(
            ("rule_info", "What a finding's id means."),
            &[("id", rule.id.as_str()), ("title", rule.title)],
            1.0,
        );
    }
    gauges.text()
}

fn machine(gauges: &mut Gauges, evidence: &Evidence) {
    gauges.set(("gpus", "How many GPUs were seen."), &[], evidence.gpus.len() as f64);
    let cache = evidence.jit_cache().map(|own| own.size_bytes as f64);
    gauges.set(("jit_cache_bytes", "The size of the driver's JIT cache."), &[], cache);
    let mut files: BTreeMap<(String, &str), f64> = BTreeMap::new();
    for (arch, verdict) in evidence.binaries.iter().flat_map(|binary| &binary.verdicts) {
        *files.entry((arch.to_string(), verdict.name())).or_default() += 1.0;
    }
    for ((arch, verdict), count) in files {
        gauges.set(
            ("files", "How many files with GPU code have a verdict."),
            &[("arch", &arch), ("verdict", verdict)],
            count,
        );
    }
    for routine in evidence.blas.iter().flat_map(|blas| &blas.routines) {
        for (device, calls) in
            [("gpu", routine.gpu_calls), ("cpu", routine.calls.saturating_sub(routine.gpu_calls))]
        {
            gauges.set(
                ("blas_calls", "The job's BLAS calls."),
                &[("routine", &routine.name), ("device", device)],
                calls as f64,
            );
        }
    }
    evidence.job.iter().for_each(|own| job(gauges, own));
    evidence.probe.iter().for_each(|own| probe(gauges, own));
}

fn job(gauges: &mut Gauges, job: &Job) {
    gauges.set(("job_wall_seconds", "How long the job was watched."), &[], job.wall_seconds);
    gauges.set(
        ("job_failed", "It is 1 if the job did not exit with 0."),
        &[],
        f64::from(job.has_failed()),
    );
    for part in &crate::job::PARTS {
        let name = part.name.to_lowercase().replace(' ', "_");
        gauges.set(
            ("job_part_seconds", "Where the job's time went."),
            &[("part", &name)],
            (part.seconds)(&job.time),
        );
    }
    let memory = &job.memory;
    for (part, mib) in [
        ("peak", memory.peak_mib),
        ("fixed", memory.fixed_mib),
        ("allocated", memory.allocated_mib),
    ] {
        gauges.set(
            ("job_gpu_memory_bytes", "The job's GPU memory."),
            &[("part", part)],
            mib.map(|mib| mib as f64 * MIB),
        );
    }
}

fn probe(gauges: &mut Gauges, probe: &Probe) {
    const RATE: Family = ("probe_bytes_per_second", "A GPU's bandwidth.");
    const ARITHMETIC: Family = ("probe_flops", "A GPU's floating-point operations in a second.");
    let figures = [
        (Metric::PinnedUploadGbPerSecond, RATE, "pinned_upload", 1e9),
        (Metric::PinnedDownloadGbPerSecond, RATE, "pinned_download", 1e9),
        (Metric::PageableUploadGbPerSecond, RATE, "pageable_upload", 1e9),
        (Metric::PageableDownloadGbPerSecond, RATE, "pageable_download", 1e9),
        (Metric::MemoryGbPerSecond, RATE, "memory", 1e9),
        (Metric::Fp32Tflops, ARITHMETIC, "fp32", 1e12),
        (Metric::Fp64Tflops, ARITHMETIC, "fp64", 1e12),
        (Metric::LaunchMicroseconds, ("probe_latency_seconds", "A GPU's latency."), "launch", 1e-6),
    ];
    let number = |gpu: &gpuwhy_evidence::ProbedGpu| match gpu.index.filter(|_| !gpu.partial) {
        Some(index) => index.to_string(),
        None => format!("cuda{}", gpu.cuda_index),
    };
    for gpu in &probe.gpus {
        for (metric, family, test, scale) in figures {
            gauges.set(
                family,
                &[("gpu", &number(gpu)), ("test", test)],
                gpu.tests.value(metric).map(|own| own * scale),
            );
        }
    }
    for (pair, [from, to]) in
        probe.pairs.iter().filter_map(|pair| Some((pair, probe.ends(pair)?.map(number))))
    {
        for (way, trial) in [("direct", &pair.direct), ("staged", &pair.staged)] {
            let rate = trial.value(Metric::PeerGbPerSecond).map(|own| own * 1e9);
            gauges.set(
                ("probe_peer_bytes_per_second", "The bandwidth between two GPUs."),
                &[("from", &from), ("to", &to), ("way", way)],
                rate,
            );
        }
    }
}

fn comparison(gauges: &mut Gauges, comparison: &Comparison) {
    for figure in comparison.figures.iter().filter(|own| own.unit != Unit::Unknown) {
        for own in &figure.sides {
            let labels = [
                ("figure", figure.name.as_str()),
                ("subject", figure.subject.as_deref().unwrap_or_default()),
                ("side", &own.side),
            ];
            let ratio = own.change_percent.map(|percent| 1.0 + percent / 100.0);
            gauges.set(("compare_ratio", "A side's figure over its baseline's."), &labels, ratio);
        }
    }
}

fn fleet(gauges: &mut Gauges, report: &Report, fleet: &Fleet) {
    for (state, count) in
        [("answered", fleet.answered())].into_iter().chain(crate::fleet::counts(fleet))
    {
        gauges.set(
            ("fleet_nodes", "How many nodes are in a state. The odd ones also answered."),
            &[("state", state)],
            count as f64,
        );
    }
    for finding in report.findings.iter().filter(|own| own.severity > Severity::Note) {
        for node in &finding.subjects {
            let labels = [
                ("node", node.as_str()),
                ("id", &finding.id),
                ("severity", &finding.severity.to_string()),
            ];
            gauges.set(
                ("fleet_finding", "It is 1 for each warning or error of a node."),
                &labels,
                1.0,
            );
        }
    }
}
