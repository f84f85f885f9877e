//! The report as gauges, for node_exporter's textfile collector. Each has the command as a label,
//! so that the files of several commands can share a folder.

use std::collections::BTreeMap;

use gpuwhy_diagnose::analysis::environment;
use gpuwhy_diagnose::compare::Comparison;
use gpuwhy_diagnose::fleet::Fleet;
use gpuwhy_diagnose::{Rule, Severity, Unit};
use gpuwhy_evidence::{Evidence, Job, Metric, Probe};
use itertools::Itertools;

use crate::Report;

/// A metric's name after `gpuwhy_`, and its help text. docs/monitoring.md lists them all.
type Gauge = (&'static str, &'static str);

const INFO: Gauge = ("info", "The versions of gpuwhy and of the driver.");
const TIMESTAMP: Gauge = ("report_timestamp_seconds", "When the report was made.");
const FINDINGS: Gauge = ("findings", "How many findings there are.");
const FINDING: Gauge = ("finding", "It is 1 for each finding that was raised.");
const FINDING_COST: Gauge = ("finding_cost_seconds", "The time that a finding cost.");
const SKIPPED: Gauge = ("skipped", "It is 1 for each check that could not be made.");
const RULE_INFO: Gauge = ("rule_info", "What a finding's id means.");
const GPUS: Gauge = ("gpus", "How many GPUs were seen.");
const JIT_CACHE: Gauge = ("jit_cache_bytes", "The size of the driver's JIT cache.");
const FILES: Gauge = ("files", "How many files with GPU code have a verdict.");
const BLAS_CALLS: Gauge = ("blas_calls", "The job's BLAS calls.");
const JOB_WALL: Gauge = ("job_wall_seconds", "How long the job was profiled.");
const JOB_FAILED: Gauge = ("job_failed", "It is 1 if the job did not exit with 0.");
const JOB_PART: Gauge = ("job_part_seconds", "Where the job's time went.");
const JOB_MEMORY: Gauge = ("job_gpu_memory_bytes", "The job's GPU memory.");
const BANDWIDTH: Gauge = ("probe_bytes_per_second", "A GPU's bandwidth.");
const FLOPS: Gauge = ("probe_flops", "A GPU's floating-point operations in a second.");
const LATENCY: Gauge = ("probe_latency_seconds", "A GPU's latency.");
const PEER_BANDWIDTH: Gauge = ("probe_peer_bytes_per_second", "The bandwidth between two GPUs.");
const RATIO: Gauge = ("compare_ratio", "A side's value divided by its baseline's.");
const NODES: Gauge = ("fleet_nodes", "How many nodes are in a state. The odd ones also answered.");
const NODE_FINDING: Gauge = ("fleet_finding", "It is 1 for each warning or error of a node.");

struct Gauges<'a> {
    command: &'a str,
    /// The values by their labels. Prometheus refuses a repeated series, so the last value wins.
    series: BTreeMap<Gauge, BTreeMap<String, f64>>,
}

impl Gauges<'_> {
    fn set(&mut self, gauge: Gauge, labels: &[(&str, &str)], value: impl Into<Option<f64>>) {
        let Some(value) = value.into().filter(|value| value.is_finite()) else { return };
        let label = |(name, text): &(&str, &str)| {
            let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            format!("{name}=\"{escaped}\"")
        };
        let all: Vec<_> = [("command", self.command)].iter().chain(labels).map(label).collect();
        self.series.entry(gauge).or_default().insert(all.join(","), value);
    }

    fn text(&self) -> String {
        let mut out = String::new();
        for ((name, help), series) in &self.series {
            out += &format!("# HELP gpuwhy_{name} {help}\n# TYPE gpuwhy_{name} gauge\n");
            for (labels, value) in series {
                out += &format!("gpuwhy_{name}{{{labels}}} {value}\n");
            }
        }
        out
    }
}

pub(crate) fn render(report: &Report) -> String {
    let mut gauges = Gauges { command: &report.command, series: BTreeMap::new() };
    let is_one_machine = report.other_snapshots.is_empty();
    let driver = environment::driver(&report.evidence).filter(|_| is_one_machine);
    let driver = driver.map(|fact| fact.value.to_string()).unwrap_or_default();
    gauges.set(INFO, &[("version", &report.tool_version), ("driver", &driver)], 1.0);
    let time = humantime::parse_rfc3339_weak(&report.time).ok();
    let time = time.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    gauges.set(TIMESTAMP, &[], time.map(|time| time.as_secs_f64()));
    for severity in [Severity::Error, Severity::Warning, Severity::Note] {
        let name = severity.to_string();
        let findings = report.findings.iter().filter(|finding| finding.severity == severity);
        gauges.set(FINDINGS, &[("severity", &name)], findings.clone().count() as f64);
        for finding in findings {
            let labels = [("id", finding.id.as_str()), ("severity", &name)];
            gauges.set(FINDING, &labels, 1.0);
            gauges.set(FINDING_COST, &labels, finding.cost_seconds);
        }
    }
    report.skipped.iter().for_each(|entry| gauges.set(SKIPPED, &[("check", &entry.check)], 1.0));
    match (&report.comparison, &report.fleet) {
        (Some(compared), _) => comparison(&mut gauges, compared),
        (_, Some(nodes)) => fleet(&mut gauges, report, nodes),
        _ if is_one_machine => machine(&mut gauges, &report.evidence),
        _ => {}
    }
    gauges.text()
}

pub(crate) fn rules(rules: &[&Rule]) -> String {
    let mut gauges = Gauges { command: "rules", series: BTreeMap::new() };
    for rule in rules {
        gauges.set(RULE_INFO, &[("id", rule.id.as_str()), ("title", rule.title)], 1.0);
    }
    gauges.text()
}

fn machine(gauges: &mut Gauges, evidence: &Evidence) {
    gauges.set(GPUS, &[], evidence.gpus.len() as f64);
    gauges.set(JIT_CACHE, &[], evidence.jit_cache().map(|cache| cache.size_bytes as f64));
    let verdicts = evidence.binaries.iter().flat_map(|binary| &binary.verdicts);
    for ((arch, verdict), count) in verdicts.counts_by(|(arch, verdict)| (arch, verdict.name())) {
        gauges.set(FILES, &[("arch", &arch.to_string()), ("verdict", verdict)], count as f64);
    }
    for routine in evidence.blas.iter().flat_map(|blas| &blas.routines) {
        let cpu_calls = routine.calls.saturating_sub(routine.gpu_calls);
        for (device, calls) in [("gpu", routine.gpu_calls), ("cpu", cpu_calls)] {
            gauges.set(BLAS_CALLS, &[("routine", &routine.name), ("device", device)], calls as f64);
        }
    }
    evidence.job.iter().for_each(|profiled| job(gauges, profiled));
    evidence.probe.iter().for_each(|probed| probe(gauges, probed));
}

fn job(gauges: &mut Gauges, job: &Job) {
    gauges.set(JOB_WALL, &[], job.wall_seconds);
    gauges.set(JOB_FAILED, &[], f64::from(job.has_failed()));
    for part in &crate::job::PARTS {
        let name = part.name.to_lowercase().replace(' ', "_");
        gauges.set(JOB_PART, &[("part", &name)], (part.seconds)(&job.time));
    }
    let bytes = |mib: Option<u64>| mib.map(|mib| mib as f64 * 1024.0 * 1024.0);
    gauges.set(JOB_MEMORY, &[("part", "peak")], bytes(job.memory.peak_mib));
    gauges.set(JOB_MEMORY, &[("part", "fixed")], bytes(job.memory.fixed_mib));
    gauges.set(JOB_MEMORY, &[("part", "allocated")], bytes(job.memory.allocated_mib));
}

fn probe(gauges: &mut Gauges, probe: &Probe) {
    let tests = [
        (Metric::PinnedUploadGbPerSecond, BANDWIDTH, "pinned_upload", 1e9),
        (Metric::PinnedDownloadGbPerSecond, BANDWIDTH, "pinned_download", 1e9),
        (Metric::PageableUploadGbPerSecond, BANDWIDTH, "pageable_upload", 1e9),
        (Metric::PageableDownloadGbPerSecond, BANDWIDTH, "pageable_download", 1e9),
        (Metric::MemoryGbPerSecond, BANDWIDTH, "memory", 1e9),
        (Metric::Fp32Tflops, FLOPS, "fp32", 1e12),
        (Metric::Fp64Tflops, FLOPS, "fp64", 1e12),
        (Metric::LaunchMicroseconds, LATENCY, "launch", 1e-6),
    ];
    let number = |gpu: &gpuwhy_evidence::ProbedGpu| match gpu.index.filter(|_| !gpu.partial) {
        Some(index) => index.to_string(),
        None => format!("cuda{}", gpu.cuda_index),
    };
    for gpu in &probe.gpus {
        for (metric, gauge, test, scale) in tests {
            let value = gpu.tests.value(metric).map(|value| value * scale);
            gauges.set(gauge, &[("gpu", &number(gpu)), ("test", test)], value);
        }
    }
    for pair in &probe.pairs {
        let Some([from, to]) = probe.gpus_of(pair).map(|gpus| gpus.map(number)) else { continue };
        for (way, results) in [("direct", &pair.direct), ("staged", &pair.staged)] {
            let rate = results.value(Metric::PeerGbPerSecond).map(|rate| rate * 1e9);
            gauges.set(PEER_BANDWIDTH, &[("from", &from), ("to", &to), ("way", way)], rate);
        }
    }
}

fn comparison(gauges: &mut Gauges, comparison: &Comparison) {
    for metric in comparison.metrics.iter().filter(|metric| metric.unit != Unit::Unknown) {
        let (name, subject) = (metric.name.as_str(), metric.subject.as_deref().unwrap_or_default());
        for side in &metric.sides {
            let labels = [("figure", name), ("subject", subject), ("side", &side.side)];
            gauges.set(RATIO, &labels, side.change_percent.map(|percent| 1.0 + percent / 100.0));
        }
    }
}

fn fleet(gauges: &mut Gauges, report: &Report, fleet: &Fleet) {
    gauges.set(NODES, &[("state", "answered")], fleet.answered() as f64);
    for (state, count) in crate::fleet::counts(fleet) {
        gauges.set(NODES, &[("state", state)], count as f64);
    }
    for finding in report.findings.iter().filter(|finding| finding.severity > Severity::Note) {
        let (id, severity) = (finding.id.as_str(), finding.severity.to_string());
        for node in &finding.subjects {
            gauges.set(NODE_FINDING, &[("node", node), ("id", id), ("severity", &severity)], 1.0);
        }
    }
}
