//! The report, and its formats. Each format is a view of the same data.

mod bake;
mod blas;
mod cache;
mod comparison;
mod fleet;
mod grid;
mod html;
mod inventory;
mod job;
pub mod manual;
mod markdown;
mod pairs;
mod privacy;
mod probe;
mod prometheus;
pub mod saved;
pub mod signature;
mod snapshot;
mod table;
mod text;
mod wrap;

use std::collections::BTreeSet;
use std::time::SystemTime;

use gpuwhy_diagnose::compare::Comparison;
use gpuwhy_diagnose::fleet::Fleet;
use gpuwhy_diagnose::{Finding, Severity, diagnose, words};
use gpuwhy_evidence::{Evidence, Probe, Skipped};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use privacy::Level;
pub use text::fix as render_fix;

/// Raised only for a change that an older reader would misread.
pub const SCHEMA: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
    Markdown,
    Html,
    Prometheus,
}

/// What gpuwhy found. Readers must tolerate keys and finding ids that they do not know.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Report {
    pub tool: signature::Tool,
    pub schema: u32,
    pub tool_version: String,
    pub command: String,
    /// When it was made, in RFC 3339 and UTC.
    pub time: String,
    /// The machine's name, when it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// Root causes first, notes last.
    pub findings: Vec<Finding>,
    /// What could not be looked at.
    pub skipped: Vec<Skipped>,
    /// Present after `compare`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comparison: Option<Comparison>,
    /// Present after `fleet`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fleet: Option<Fleet>,
    pub evidence: Evidence,
    /// The second and later machines, when the input showed several. No rule joins them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_snapshots: Vec<Evidence>,
}

impl Report {
    fn empty(command: &str) -> Self {
        Self {
            schema: SCHEMA,
            tool_version: env!("CARGO_PKG_VERSION").to_owned(),
            command: command.to_owned(),
            time: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            ..Self::default()
        }
    }

    /// Judges each snapshot by itself.
    pub fn new(command: &str, mut snapshots: Vec<Evidence>) -> Self {
        snapshots.iter_mut().for_each(gpuwhy_diagnose::analysis::code::give_verdicts);
        snapshots.iter_mut().for_each(gpuwhy_diagnose::analysis::probe::give_grades);
        let mut report = Self::empty(command);
        let several = snapshots.len() > 1;
        for (number, evidence) in (1..).zip(&snapshots) {
            let diagnosis = diagnose(evidence);
            let snapshot = several.then_some(number);
            report.add_findings(
                diagnosis.findings.into_iter().map(|finding| Finding { snapshot, ..finding }),
            );
            report.add_skipped(diagnosis.skipped);
        }
        if several {
            let reason = format!(
                "the input shows {} machines, or one at different times, so each was judged by itself; `gpuwhy compare` sets them side by side",
                snapshots.len()
            );
            report.add_skipped([Skipped::new("compare", reason)]);
        }
        let mut snapshots = snapshots.into_iter();
        report.evidence = snapshots.next().unwrap_or_default();
        report.other_snapshots = snapshots.collect();
        report
    }

    pub fn add_findings(&mut self, findings: impl IntoIterator<Item = Finding>) {
        self.findings.extend(findings);
        self.findings.sort_by_key(|finding| finding.severity == Severity::Note);
    }

    pub fn add_skipped(&mut self, skipped: impl IntoIterator<Item = Skipped>) {
        for entry in skipped {
            if !self.skipped.contains(&entry) {
                self.skipped.push(entry);
            }
        }
    }

    /// Whether it sets several machines or jobs side by side.
    pub fn is_of_several(&self) -> bool {
        self.comparison.is_some() || self.fleet.is_some()
    }

    /// Why a gate cannot pass on such a report.
    pub fn shortfall(&self) -> Option<&'static str> {
        self.comparison
            .as_ref()
            .map_or_else(|| self.fleet.as_ref()?.shortfall(), Comparison::shortfall)
    }

    pub fn snapshots(&self) -> impl Iterator<Item = &Evidence> {
        std::iter::once(&self.evidence).chain(&self.other_snapshots)
    }

    pub fn snapshots_mut(&mut self) -> impl Iterator<Item = &mut Evidence> {
        std::iter::once(&mut self.evidence).chain(&mut self.other_snapshots)
    }

    /// Text has colour codes, for the caller to keep or strip. Markdown and HTML name users,
    /// hosts and devices only with `identify`.
    pub fn render(&self, format: Format, identify: bool) -> serde_json::Result<String> {
        Ok(self.clone().into_formats(&[format], identify)?.remove(0))
    }

    /// As [`Self::render`] for each, without a second copy of a large report in memory.
    pub fn into_formats(
        mut self,
        formats: &[Format],
        identify: bool,
    ) -> serde_json::Result<Vec<String>> {
        let mut texts = vec![String::new(); formats.len()];
        // Each level takes out more than the one before.
        for level in
            formats.iter().map(|format| Level::of(*format, identify)).collect::<BTreeSet<_>>()
        {
            self = privacy::cleaned(self, level)?;
            let due = formats
                .iter()
                .zip(&mut texts)
                .filter(|(format, _)| Level::of(**format, identify) == level);
            for (format, text) in due {
                *text = match format {
                    Format::Text => text::render(&self),
                    Format::Json => serde_json::to_string_pretty(&self)? + "\n",
                    Format::Markdown => markdown::render(&self),
                    Format::Html => html::render(&self),
                    Format::Prometheus => prometheus::render(&self),
                };
            }
        }
        Ok(texts)
    }

    /// JSON that stays whole when many nodes write to one stream.
    pub fn on_one_line(self) -> serde_json::Result<String> {
        Ok(serde_json::to_string(&privacy::cleaned(self, Level::WithoutSecrets)?)? + "\n")
    }

    /// Each reason once, with the checks that it kept from running.
    fn skipped_by_reason(&self) -> Vec<(String, String)> {
        let checks = |reason: &String| {
            words::distinct(
                self.skipped
                    .iter()
                    .filter(|entry| entry.reason == *reason)
                    .map(|entry| &entry.check),
            )
            .join(", ")
        };
        words::distinct(self.skipped.iter().map(|entry| &entry.reason))
            .into_iter()
            .map(|reason| (checks(&reason), reason))
            .collect()
    }

    /// For a watched job the one thing to know, and for a change what came of it.
    fn conclusion(&self) -> Option<String> {
        let evidence = Some(&self.evidence).filter(|_| self.other_snapshots.is_empty())?;
        let of_job = evidence.job.as_ref().map(|job| job::conclusion(job, &self.findings));
        let others = [bake::conclusion, cache::conclusion, blas::conclusion];
        of_job.or_else(|| others.iter().find_map(|conclusion| conclusion(evidence)))
    }

    /// What to type after the conclusion.
    fn next_command(&self) -> Option<String> {
        let all = [job::inside_command, bake::next_command, blas::next_command];
        all.iter().find_map(|command| command(&self.evidence)).filter(|_| self.comparison.is_none())
    }

    /// The closing sentence.
    fn tally(&self) -> String {
        let counts = [Severity::Error, Severity::Warning, Severity::Note].into_iter().filter_map(
            |severity| {
                let count =
                    self.findings.iter().filter(|finding| finding.severity == severity).count();
                (count > 0).then(|| words::count(count, &severity.to_string()))
            },
        );
        let counts = words::list(counts);
        let has_alarm = self.findings.iter().any(|finding| finding.severity > Severity::Note);
        if let Some(comparison) = &self.comparison {
            let sentences = [
                (!has_alarm).then(|| comparison::all_clear(comparison)),
                (!counts.is_empty()).then(|| format!("{counts}.")),
            ];
            return sentences.into_iter().flatten().collect::<Vec<_>>().join(" ");
        }
        if let Some(found) = &self.fleet {
            let counts = if counts.is_empty() { counts } else { format!(" {counts}.") };
            return fleet::summary(found, has_alarm) + &counts;
        }
        match counts {
            counts if !counts.is_empty() => format!("{counts}."),
            _ if self.command == "scan" && grid::Grid::of(&self.evidence).is_none() => {
                "No GPU code was found.".to_owned()
            }
            _ if self.command == "scan" && self.evidence.gpus.is_empty() => {
                "No GPU was given, so nothing was judged.".to_owned()
            }
            _ if self.evidence.probe.as_ref().is_some_and(Probe::tested_nothing) => {
                "No GPU was tested.".to_owned()
            }
            _ if !self.snapshots().any(Evidence::is_informative) => {
                "Nothing was recognised, so nothing was checked.".to_owned()
            }
            _ if self.snapshots().any(|evidence| {
                evidence.current_errors().next().is_some()
                    || inventory::UNJUDGED.iter().any(|sign| evidence.has(*sign))
            }) =>
            {
                "No cause was found for the errors seen.".to_owned()
            }
            _ => "No fault was found in what could be checked.".to_owned(),
        }
    }
}

/// The evidence as a JSON report would hold it: without secrets, unless `identify`.
pub fn as_saved(evidence: Evidence, identify: bool) -> serde_json::Result<Evidence> {
    let report = Report { evidence, ..Report::default() };
    Ok(privacy::cleaned(report, Level::of(Format::Json, identify))?.evidence)
}

pub fn json_schema() -> serde_json::Result<String> {
    let generator = schemars::generate::SchemaSettings::default().for_serialize().into_generator();
    Ok(serde_json::to_string_pretty(&generator.into_root_schema_for::<Report>())? + "\n")
}

/// A line of a fix is prose, or a command to type.
enum Step<'a> {
    Prose(&'a str),
    Command(&'a str),
}

fn steps(fix: &str) -> impl Iterator<Item = Step<'_>> {
    fix.lines().map(|line| line.strip_prefix("$ ").map_or(Step::Prose(line), Step::Command))
}

/// A saved report can hold anything as a source.
fn is_link(url: &str) -> bool {
    url.starts_with("https://") && !url.contains([' ', '<', '>'])
}

fn quote_line(quote: &gpuwhy_evidence::Quote) -> String {
    match quote.line {
        Some(line) => format!(
            "{} ({}:{line})",
            quote.text,
            quote.source.rsplit('/').next().unwrap_or_default()
        ),
        None => format!("{} ({})", quote.text, quote.source),
    }
}

/// `certain`, with what it costs, and where the finding is from when that is not plain.
fn qualifiers(finding: &Finding, report: &Report) -> String {
    let snapshot = finding.snapshot.filter(|_| report.comparison.is_none());
    let snapshot = snapshot.map(|number| format!(", snapshot {number}")).unwrap_or_default();
    let saved =
        finding.saved_in.as_ref().map(|file| format!(", as saved in {file}")).unwrap_or_default();
    let cost = (finding.cost_seconds.filter(|seconds| *seconds >= 0.01))
        .map(|seconds| format!(", costs {}", words::seconds(seconds)))
        .unwrap_or_default();
    format!("{}{cost}{snapshot}{saved}", finding.confidence)
}
