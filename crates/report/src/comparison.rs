//! Builds and describes the report of `compare`. A side is one of the things being compared.

use gpuwhy_diagnose::analysis::probe::wording::range;
use gpuwhy_diagnose::compare::{
    self, Change, ComparedMetric, Comparison, Difference, Hashed, Measured, Side,
};
use gpuwhy_diagnose::{Severity, Unit, words};
use gpuwhy_evidence::Evidence;
use gpuwhy_evidence::redact::MASK;
use itertools::Itertools;

use crate::Report;
use crate::layout::{self, Lines, Row, Table};

const MAX_DIFFERENCES: usize = 40;
const MAX_VALUE_CHARS: usize = 200;
const MASKED_HINT: &str = "(run it again with --identify to see what is masked)";

impl Report {
    pub fn of_comparison(sides: Vec<Side>, threshold_percent: Option<f64>) -> Self {
        let (comparison, diagnosis) = compare::compare(&sides, threshold_percent);
        let mut snapshots = sides.into_iter().map(|side| side.evidence);
        let mut report = Self {
            findings: diagnosis.findings,
            evidence: snapshots.next().unwrap_or_default(),
            other_snapshots: snapshots.collect(),
            comparison: Some(comparison),
            ..Self::empty("compare")
        };
        report.add_skipped(diagnosis.skipped);
        report
    }

    /// Makes a side of each snapshot. The sides of a saved comparison keep their names.
    pub fn into_sides(self, name: &str) -> Vec<Side> {
        let is_single = self.other_snapshots.is_empty();
        let side = |(index, evidence): (usize, &Evidence)| {
            let saved = self.comparison.as_ref().and_then(|saved| saved.sides.get(index));
            let (name, node) = match saved {
                Some(saved) => (saved.name.clone(), saved.node.clone()),
                None if is_single => (name.to_owned(), self.node.clone()),
                None => (format!("{name}, snapshot {}", index + 1), None),
            };
            let alone = Self::new(&self.command, vec![evidence.clone()]);
            let findings = if is_single { self.findings.clone() } else { alone.findings };
            Side { name, node, evidence: alone.evidence, findings, skipped: alone.skipped }
        };
        self.snapshots().enumerate().map(side).collect()
    }
}

/// Each side's label and name, and the last output of a run that failed.
pub(crate) fn sides(report: &Report, comparison: &Comparison) -> Lines {
    let mut lines = Lines::default();
    for (side, evidence) in comparison.sides.iter().zip(report.snapshots()) {
        let role = match &side.untimed {
            Some(reason) => format!(" (not measured: {reason})"),
            None if side.baseline.is_none() => " (baseline)".to_owned(),
            None => String::new(),
        };
        lines.add(&side.label, [format!("{}{role}", side.name)]);
        let failure = evidence.repeats.iter().flat_map(|repeats| &repeats.failure);
        let output = failure.flat_map(|run| &run.last_lines);
        let hint = output.clone().any(|line| line.contains(MASK)).then(|| MASKED_HINT.to_owned());
        let output = output.map(|line| words::shortened(line, MAX_VALUE_CHARS));
        lines.add(&format!("{} said", side.label), output.chain(hint));
    }
    lines
}

/// The change from the baseline: in percent, or in the metric's unit if there is no percentage.
pub(crate) fn change(unit: Unit, side: &Measured) -> String {
    match (side.change_percent, side.difference) {
        (Some(percent), _) => words::change(percent),
        (None, Some(difference)) if difference > 0.0 => format!("+{}", unit.show(difference)),
        (None, difference) => difference.map(|value| unit.show(value)).unwrap_or_default(),
    }
}

pub(crate) fn verdict(side: &Measured) -> &'static str {
    match side.verdict {
        Some(Change::Worse) => "worse",
        Some(Change::Better) => "better",
        Some(Change::Unclear) => "unclear",
        Some(Change::Same) | None => "",
    }
}

/// Leaves out the metrics that are zero on every side, and host memory unless it changed.
pub(crate) fn shown_metrics(comparison: &Comparison) -> impl Iterator<Item = &ComparedMetric> {
    comparison.metrics.iter().filter(|metric| {
        metric.sides.iter().any(|side| match metric.name.as_str() {
            "host_peak_mib" => matches!(side.verdict, Some(Change::Worse | Change::Better)),
            _ => side.median >= 0.0005,
        })
    })
}

fn side_row(unit: Unit, side: &Measured) -> Row {
    let cells = vec![
        format!("  {}", side.side),
        unit.show(side.median),
        side.interval.map(|ends| range(ends, |end| unit.number(end))).unwrap_or_default(),
        change(unit, side),
        side.change_interval_percent.map(|ends| range(ends, words::change)).unwrap_or_default(),
        verdict(side).to_owned(),
    ];
    let is_worse = side.verdict == Some(Change::Worse);
    Row { cells, details: side.place.iter().filter(|_| is_worse).cloned().collect() }
}

pub(crate) fn table(comparison: &Comparison) -> Option<Table> {
    let mut rows = Vec::new();
    for metric in shown_metrics(comparison) {
        rows.push(Row::new(words::capitalised(&metric.describe()), []));
        rows.extend(metric.sides.iter().map(|side| side_row(metric.unit, side)));
    }
    let mut sides = shown_metrics(comparison).flat_map(|metric| &metric.sides);
    let value = if sides.any(|side| side.runs > 1) { "Median" } else { "Value" };
    let headings = ["Side", value, "95% interval", "Change", "95% interval", ""];
    let mut table = Table::new(None, &headings, rows);
    // Single runs have no intervals.
    table.remove_column_if_empty(4);
    table.remove_column_if_empty(2);
    (!table.rows.is_empty()).then_some(table)
}

/// Groups the sides by their value, as in `384.90 (A and B); 550.54 (C)`.
fn by_value<'a>(values: impl Iterator<Item = (&'a String, String)>) -> String {
    let groups = layout::group(values.map(|(side, value)| (value, side)));
    groups.iter().map(|(value, sides)| format!("{value} ({})", words::list(sides))).join("; ")
}

pub(crate) fn describe_value(value: &Option<String>) -> String {
    match value.as_deref() {
        None => "not shown".to_owned(),
        Some("") => "empty".to_owned(),
        Some(text) => words::shortened(text, MAX_VALUE_CHARS),
    }
}

/// The differences to show, and how many more there are.
pub(crate) fn differences(comparison: &Comparison) -> (&[Difference], usize) {
    let shown = comparison.differences.len().min(MAX_DIFFERENCES);
    (&comparison.differences[..shown], comparison.differences.len() - shown)
}

pub(crate) fn difference_lines(comparison: &Comparison) -> Lines {
    let (shown, more) = differences(comparison);
    let describe = |Difference { name, values, .. }: &Difference| {
        let labels = comparison.sides.iter().map(|side| &side.label);
        format!("{name}: {}", by_value(labels.zip(values.iter().map(describe_value))))
    };
    let mut lines = Lines::default();
    lines.add("Differs", shown.iter().map(describe));
    lines.add("Differs", (more > 0).then(|| format!("{more} more, which are in the JSON")));
    let none = "nothing in the hardware, software or settings that the sides show";
    lines.add("Differs", (shown.is_empty() && comparison.has_common_ground).then(|| none.into()));
    lines
}

/// Appends the runs, the outputs, and which side has which finding.
pub(crate) fn with_notes(mut lines: Lines, report: &Report, comparison: &Comparison) -> Lines {
    let wall_time = comparison.metrics.iter().filter(|metric| metric.is_wall_time());
    let timed: Vec<&Measured> = wall_time.flat_map(|metric| &metric.sides).collect();
    if timed.iter().any(|side| side.runs > 1) {
        lines.add("Runs", [by_value(timed.iter().map(|side| (&side.side, side.runs.to_string())))]);
    }
    let sides = comparison.sides.iter().zip(report.snapshots());
    let first_runs = sides.filter_map(|(side, evidence)| Some((&side.label, first_run(evidence)?)));
    lines.add("First run", [by_value(first_runs)]);
    let outliers = timed.iter().filter(|side| !side.outliers.is_empty()).map(|side| {
        (&side.side, words::list(side.outliers.iter().map(|time| Unit::Seconds.show(*time))))
    });
    lines.add("Outliers", [by_value(outliers)]);
    for output in &comparison.outputs {
        lines.add("Output", [format!("{}: {}", output.path, describe_hashes(&output.sides))]);
    }
    let mut everywhere = Vec::new();
    for finding in &comparison.findings {
        if finding.sides.len() == comparison.sides.len() {
            everywhere.extend((finding.severity > Severity::Note).then_some(&finding.id));
            continue;
        }
        let some_lack_it = finding.sides.len() + finding.unchecked.len() < comparison.sides.len();
        let only = if some_lack_it { "only " } else { "" };
        let mut text = format!("{} {only}in {}", finding.id, words::list(&finding.sides));
        if !finding.unchecked.is_empty() {
            text += &format!("; not checked in {}", words::list(&finding.unchecked));
        }
        lines.add("Findings", [text]);
    }
    lines.add("All have", [words::list(everywhere)]);
    lines
}

fn first_run(evidence: &Evidence) -> Option<String> {
    let run = evidence.repeats.as_ref()?.first.as_ref()?;
    let jit = run.jit_seconds.filter(|seconds| *seconds >= 0.05);
    let jit = jit.map(|seconds| format!(" with {} of JIT", words::seconds(seconds)));
    Some(Unit::Seconds.show(run.wall_seconds) + &jit.unwrap_or_default())
}

fn describe_hashes(hashes: &[Hashed]) -> String {
    let describe = |hash: &Hashed| match hash.is_repeatable() {
        true => words::shortened(&hash.sha256, 9),
        false => "varies from run to run".to_owned(),
    };
    if hashes.iter().all(Hashed::is_repeatable)
        && words::distinct(hashes.iter().map(describe)).len() == 1
    {
        return format!("the same in {}", words::list(hashes.iter().map(|hash| &hash.side)));
    }
    by_value(hashes.iter().map(|hash| (&hash.side, describe(hash))))
}

/// The summary of a comparison that has no warning or error.
pub(crate) fn all_clear(comparison: &Comparison) -> String {
    let sides = shown_metrics(comparison).flat_map(|metric| &metric.sides);
    let verdicts: Vec<Change> = sides.filter_map(|side| side.verdict).collect();
    if let Some(reason) = comparison.why_incomplete() {
        format!("{}.", words::capitalised(reason))
    } else if verdicts.is_empty() {
        "The sides share no metric, so only their hardware, software and findings were compared."
            .into()
    } else if verdicts.contains(&Change::Worse) {
        "What is marked worse is not enough for a warning.".into()
    } else if verdicts.contains(&Change::Unclear) {
        "No regression was shown, but what is marked unclear could be one.".into()
    } else {
        format!("Nothing was found to be more than {}% worse.", comparison.threshold_percent)
    }
}
