//! A comparison, laid out once for every format.

use gpuwhy_diagnose::analysis::probe::wording::range;
use gpuwhy_diagnose::compare::{
    self, Change, ComparedFigure, Comparison, Difference, Measured, Side,
};
use gpuwhy_diagnose::{Severity, Unit, words};
use gpuwhy_evidence::Evidence;

use crate::Report;
use crate::table::{self, Row, Table};

const MAX_DIFFERENCES: usize = 40;
const VALUE_CHARS: usize = 200;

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

    /// A side for each snapshot. Those of a saved comparison keep their names.
    pub fn into_sides(self, name: &str) -> Vec<Side> {
        let count = self.snapshots().count();
        let side = |(position, evidence): (usize, &Evidence)| {
            let saved = self.comparison.as_ref().and_then(|own| own.sides.get(position));
            let name = match saved {
                Some(saved) => saved.name.clone(),
                None if count > 1 => format!("{name}, snapshot {}", position + 1),
                None => name.to_owned(),
            };
            let node =
                saved.map_or(self.node.clone().filter(|_| count == 1), |own| own.node.clone());
            let alone = Self::new(&self.command, vec![evidence.clone()]);
            let findings = if count == 1 { self.findings.clone() } else { alone.findings };
            Side { name, node, evidence: alone.evidence, findings, skipped: alone.skipped }
        };
        self.snapshots().enumerate().map(side).collect()
    }
}

pub(crate) type Lines = Vec<(String, String)>;

/// Which side is which, and what became of its runs.
pub(crate) fn sides(report: &Report, comparison: &Comparison) -> Lines {
    let mut lines = Lines::new();
    for (side, evidence) in comparison.sides.iter().zip(report.snapshots()) {
        let role = match &side.untimed {
            Some(reason) => format!(" (not measured: {reason})"),
            None if side.baseline.is_none() => " (baseline)".to_owned(),
            None => String::new(),
        };
        lines.push((side.label.clone(), format!("{}{role}", side.name)));
        let failure = evidence.repeats.iter().flat_map(|own| &own.failure);
        let said = failure.flat_map(|own| &own.last_lines);
        lines.extend(
            said.map(|line| (format!("{} said", side.label), words::shortened(line, VALUE_CHARS))),
        );
    }
    lines
}

pub(crate) fn change(unit: Unit, own: &Measured) -> String {
    let absolute = || {
        let difference = own.difference?;
        Some(format!("{}{}", if difference > 0.0 { "+" } else { "" }, unit.show(difference)))
    };
    own.change_percent.map(words::change).or_else(absolute).unwrap_or_default()
}

pub(crate) fn verdict(own: &Measured) -> &'static str {
    match own.verdict {
        Some(Change::Worse) => "worse",
        Some(Change::Better) => "better",
        Some(Change::Unclear) => "unclear",
        Some(Change::Same) | None => "",
    }
}

/// Without what is nothing on every side, and without the host's memory unless it changed.
pub(crate) fn shown(comparison: &Comparison) -> impl Iterator<Item = &ComparedFigure> {
    comparison.figures.iter().filter(|figure| {
        figure.sides.iter().any(|own| match figure.name.as_str() {
            "host_peak_mib" => matches!(own.verdict, Some(Change::Worse | Change::Better)),
            _ => own.median >= 0.0005,
        })
    })
}

pub(crate) fn table(comparison: &Comparison) -> Option<Table> {
    let sides = || shown(comparison).flat_map(|own| &own.sides);
    let has_intervals = sides().any(|own| own.interval.is_some());
    let has_change_intervals = sides().any(|own| own.change_interval_percent.is_some());
    let keep = |cells: [String; 6]| {
        let is_kept = |(column, _): &(usize, String)| match column {
            2 => has_intervals,
            4 => has_change_intervals,
            _ => true,
        };
        cells.into_iter().enumerate().filter(is_kept).map(|(_, cell)| cell).collect()
    };
    let mut rows = Vec::new();
    for figure in shown(comparison) {
        rows.push(Row::heading(words::capitalised(&figure.describe())));
        rows.extend(figure.sides.iter().map(|own| {
            Row {
                cells: keep([
                    format!("  {}", own.side),
                    figure.unit.show(own.median),
                    own.interval
                        .map(|ends| range(ends, |end| figure.unit.number(end)))
                        .unwrap_or_default(),
                    change(figure.unit, own),
                    own.change_interval_percent
                        .map(|ends| range(ends, words::change))
                        .unwrap_or_default(),
                    verdict(own).to_owned(),
                ]),
                details: own
                    .place
                    .iter()
                    .filter(|_| own.verdict == Some(Change::Worse))
                    .cloned()
                    .collect(),
            }
        }));
    }
    let value = if sides().any(|own| own.runs > 1) { "Median" } else { "Value" };
    let headings = table::headings(["Side", value, "95% interval", "Change", "95% interval", ""]);
    (!rows.is_empty()).then(|| Table {
        title: None,
        headings: keep(headings.try_into().unwrap_or_default()),
        rows,
    })
}

/// `384.90 (C and D)`, for each value.
fn by_value<'a>(all: impl Iterator<Item = (&'a String, String)>) -> String {
    let all: Vec<_> = all.collect();
    let group = |value: String| {
        let sides = all.iter().filter(|(_, own)| *own == value).map(|(side, _)| side);
        format!("{value} ({})", words::list(sides))
    };
    words::distinct(all.iter().map(|(_, value)| value))
        .into_iter()
        .map(group)
        .collect::<Vec<_>>()
        .join("; ")
}

pub(crate) fn value(own: &Option<String>) -> String {
    match own.as_deref() {
        None => "not shown".to_owned(),
        Some("") => "empty".to_owned(),
        Some(text) => words::shortened(text, VALUE_CHARS),
    }
}

/// The first-listed of them, and how many are left out.
pub(crate) fn differences(comparison: &Comparison) -> (&[Difference], usize) {
    let shown = comparison.differences.len().min(MAX_DIFFERENCES);
    (&comparison.differences[..shown], comparison.differences.len() - shown)
}

pub(crate) fn difference_lines(comparison: &Comparison) -> Lines {
    let (shown, more) = differences(comparison);
    let describe = |own: &Difference| {
        let labels = comparison.sides.iter().map(|side| &side.label);
        format!("{}: {}", own.name, by_value(labels.zip(own.values.iter().map(value))))
    };
    let mut texts: Vec<String> = shown.iter().map(describe).collect();
    texts.extend((more > 0).then(|| format!("{more} more, which are in the JSON")));
    if texts.is_empty() && comparison.has_common_ground {
        texts.push("nothing in the hardware, software or settings that the sides show".to_owned());
    }
    texts.into_iter().map(|text| ("Differs".to_owned(), text)).collect()
}

/// The runs, the outputs, and which side has which finding.
pub(crate) fn notes(report: &Report, comparison: &Comparison) -> Lines {
    let mut lines = Vec::new();
    let wall =
        || comparison.figures.iter().filter(|own| own.is_wall_time()).flat_map(|own| &own.sides);
    if wall().any(|own| own.runs > 1) {
        lines.push(("Runs", by_value(wall().map(|own| (&own.side, own.runs.to_string())))));
    }
    let first = comparison.sides.iter().zip(report.snapshots()).filter_map(|(side, evidence)| {
        let run = evidence.repeats.as_ref()?.first.as_ref()?;
        let jit = run.jit_seconds.filter(|seconds| *seconds >= 0.05);
        let jit = jit
            .map(|seconds| format!(" with {} of JIT", words::seconds(seconds)))
            .unwrap_or_default();
        Some((&side.label, format!("{}{jit}", Unit::Seconds.show(run.wall_seconds))))
    });
    lines.push(("First run", by_value(first)));
    let outliers = wall().filter(|own| !own.outliers.is_empty());
    let times =
        |own: &Measured| words::list(own.outliers.iter().map(|time| Unit::Seconds.show(*time)));
    lines.push(("Outliers", by_value(outliers.map(|own| (&own.side, times(own))))));
    for output in &comparison.outputs {
        let state = |own: &compare::Hashed| match own.is_steady() {
            true => words::shortened(&own.sha256, 9),
            false => "varies from run to run".to_owned(),
        };
        let states = words::distinct(output.sides.iter().map(state));
        let text = match output.sides.iter().all(|own| own.is_steady()) && states.len() == 1 {
            true => {
                format!("the same in {}", words::list(output.sides.iter().map(|own| &own.side)))
            }
            false => by_value(output.sides.iter().map(|own| (&own.side, state(own)))),
        };
        lines.push(("Output", format!("{}: {text}", output.path)));
    }
    let is_everywhere = |own: &&compare::SharedFinding| own.sides.len() == comparison.sides.len();
    for own in comparison.findings.iter().filter(|own| !is_everywhere(own)) {
        let unchecked = match words::list(&own.unchecked) {
            sides if sides.is_empty() => sides,
            sides => format!("; not checked in {sides}"),
        };
        let is_lacking = own.sides.len() + own.unchecked.len() < comparison.sides.len();
        let only = if is_lacking { "only " } else { "" };
        lines.push((
            "Findings",
            format!("{} {only}in {}{unchecked}", own.id, words::list(&own.sides)),
        ));
    }
    let shared = comparison
        .findings
        .iter()
        .filter(is_everywhere)
        .filter(|own| own.severity > Severity::Note);
    lines.push(("All have", words::list(shared.map(|own| &own.id))));
    lines
        .into_iter()
        .filter(|(_, text)| !text.is_empty())
        .map(|(label, text)| (label.to_owned(), text))
        .collect()
}

/// For a report without a warning.
pub(crate) fn all_clear(comparison: &Comparison) -> String {
    let verdicts: Vec<Change> =
        shown(comparison).flat_map(|own| &own.sides).filter_map(|own| own.verdict).collect();
    match comparison.shortfall() {
        Some(reason) => format!("{}.", words::capitalised(reason)),
        None if verdicts.is_empty() => {
            "The sides share no figure, so only their hardware, software and findings were compared.".to_owned()
        }
        None if verdicts.contains(&Change::Worse) => {
            "What is marked worse is not enough for a warning.".to_owned()
        }
        None if verdicts.contains(&Change::Unclear) => {
            "No regression was shown, but what is marked unclear could be one.".to_owned()
        }
        None => {
            format!("Nothing was found to be more than {}% worse.", comparison.threshold_percent)
        }
    }
}
