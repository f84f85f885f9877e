//! Reading saved JSON reports back, from this release or any other.

use gpuwhy_diagnose::Finding;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::{Report, SCHEMA};

/// A report of a thousand libraries is a few megabytes.
pub const MAX_BYTES: u64 = 32 << 20;
/// A report shows what it is within this much of its first brace.
const OPENING_BYTES: usize = 4096;
/// The commands whose evidence is enough for today's rules to judge it again.
const JUDGED_AGAIN: [&str; 4] = ["check", "explain", "scan", "probe"];
const LONG_KEYS: [&str; 4] = ["\"evidence\"", "\"findings\"", "\"skipped\"", "\"other_snapshots\""];

#[derive(Debug, thiserror::Error)]
pub enum SavedError {
    #[error("it is a gpuwhy report, but damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error("it is a gpuwhy report in format {schema}, and this release reads format {SCHEMA}: it needs {}", needed(.tool_version))]
    TooNew { schema: u64, tool_version: Option<String> },
    #[error("it is JSON, but no gpuwhy report")]
    NoReport,
}

fn needed(tool_version: &Option<String>) -> String {
    tool_version.as_ref().map_or("a newer release, so upgrade gpuwhy".to_owned(), |own| {
        format!("gpuwhy {own}, which wrote it, or later")
    })
}

/// Where a report begins in the start of a text, which may have a log or a code fence around it.
pub fn find_start(head: &[u8]) -> Option<usize> {
    let (mut starts, mut offset, mut outermost) = (Vec::new(), 0, usize::MAX);
    for line in head.split_inclusive(|byte| *byte == b'\n') {
        let indent = line.iter().take_while(|byte| **byte == b' ').count();
        if line.get(indent) == Some(&b'{') && indent <= outermost {
            outermost = indent;
            starts.push(offset + indent);
        }
        offset += line.len();
    }
    let ends = starts.iter().copied().skip(1).chain([head.len()]);
    let opens_report = |&(start, end): &(usize, usize)| {
        let opening = &head[start..end.min(start + OPENING_BYTES)];
        let has = |key: &str| opening.windows(key.len()).any(|window| window == key.as_bytes());
        // Keys may come in any order, and then one long value can fill the whole opening. Far into
        // a log, that is more likely another tool's JSON.
        let runs_on = || serde_json::from_slice::<IgnoredAny>(opening).is_err_and(|e| e.is_eof());
        has("\"schema\"") && (has("\"tool_version\"") || has("\"findings\""))
            || start < OPENING_BYTES && LONG_KEYS.into_iter().any(has) && runs_on()
    };
    starts.iter().copied().zip(ends).find(opens_report).map(|(start, _)| start)
}

fn is_report(value: &Value) -> bool {
    value["schema"].is_u64() && value["findings"].is_array()
        || value["tool_version"].is_string() && value["evidence"].is_object()
}

fn from_value(value: Value) -> Result<Report, SavedError> {
    match value["schema"].as_u64() {
        _ if !is_report(&value) => Err(SavedError::NoReport),
        Some(schema) if schema > SCHEMA.into() => Err(SavedError::TooNew {
            schema,
            tool_version: value["tool_version"].as_str().map(str::to_owned),
        }),
        _ => Ok(serde_json::from_value(value)?),
    }
}

/// The values in a text that starts with one; they may be those of an array. A sound report goes
/// straight into its types, which is several times as fast as through `Value`.
pub fn parse_quickly(text: &[u8]) -> Vec<Result<Report, SavedError>> {
    let text = String::from_utf8_lossy(text);
    let (mut all, mut rest) = (Vec::new(), &*text);
    while rest.starts_with('{') {
        let mut reports = serde_json::Deserializer::from_str(rest).into_iter::<Report>();
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
        let (found, length) = match reports.next() {
            Some(Ok(report)) if report.schema == SCHEMA && !report.tool_version.is_empty() => {
                (Ok(report), reports.byte_offset())
            }
            _ => match values.next().transpose() {
                Ok(value) => (from_value(value.unwrap_or_default()), values.byte_offset()),
                Err(error) => (Err(error.into()), rest.len()),
            },
        };
        all.push(found);
        rest = rest[length..].trim_start_matches([',', ' ', '\t', '\r', '\n']);
    }
    all
}

/// The reports at the start of `text`, one after another, and the text that follows them.
pub fn parse(text: &[u8]) -> Result<(Vec<Report>, &[u8]), SavedError> {
    let (mut reports, mut rest) = (Vec::new(), text);
    while rest.trim_ascii_start().starts_with(b"{") {
        let mut values = serde_json::Deserializer::from_slice(rest).into_iter::<Value>();
        let Some(value) = values.next().transpose()? else { break };
        match from_value(value) {
            Err(SavedError::NoReport) => break,
            report => reports.push(report?),
        }
        rest = &rest[values.byte_offset()..];
    }
    Ok((reports, rest))
}

impl Report {
    /// The findings that this release could not make again from the saved evidence.
    pub fn findings_to_keep(&self, file: &str) -> Vec<Finding> {
        let judged_again = JUDGED_AGAIN.contains(&self.command.as_str());
        let kept = self.findings.iter().filter(|finding| {
            !judged_again
                || finding.saved_in.is_some()
                || gpuwhy_diagnose::rule(&finding.id).is_none()
        });
        let saved_in =
            |finding: &Finding| finding.saved_in.clone().or_else(|| Some(file.to_owned()));
        kept.map(|finding| Finding { saved_in: saved_in(finding), ..finding.clone() }).collect()
    }
}
