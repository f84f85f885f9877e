//! Recognises a gpuwhy report by its first bytes, so that `--report` replaces no other file.

use std::io::{BufRead, Read};

use regex::bytes::Regex;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::Format;

const HEAD_BYTES: u64 = 2048;
/// Captures the command. The first release's reports have no `tool` key.
const JSON: &str = r#"^\{\s*(?:"tool": ?"gpuwhy",\s*)?"schema": ?[0-9]+,\s*"tool_version": ?"[^"]*",\s*"command": ?"([^"]*)""#;
/// Text, Markdown and HTML.
const OTHERS: &str = concat!(
    r"^(?:Report of gpuwhy [a-z ]+, version [0-9]",
    r"|# gpuwhy [a-z ]+\n\n.*Made by gpuwhy [0-9]",
    r#"|<!DOCTYPE html><html lang="en"><head>(?:<meta [^>]*>)*<title>gpuwhy [a-z ]+</title>"#,
    ")",
);
const METRICS: &str = r"^(?:# HELP |# TYPE )?gpuwhy_";

/// The first key of a JSON report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub enum Tool {
    #[default]
    #[serde(rename = "gpuwhy")]
    Gpuwhy,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Signature {
    /// A JSON report of this command. It holds evidence that may be costly to gather again.
    Saved(String),
    /// A report in any other format.
    Rendered,
}

/// The line that marks a file as a text report. Standard output does not get it, so that a log
/// which starts with gpuwhy's output is not taken for a report.
pub fn file_heading(format: Format, command: &str) -> String {
    let heading = format!("Report of gpuwhy {command}, version {}\n\n", env!("CARGO_PKG_VERSION"));
    if format == Format::Text { heading } else { String::new() }
}

/// `None` for anything but a report, and for JSON or metrics with more after them.
pub fn read(mut file: impl Read) -> Option<Signature> {
    let mut head = Vec::new();
    file.by_ref().take(HEAD_BYTES).read_to_end(&mut head).ok()?;
    let pattern = |text| Regex::new(text).expect("a valid pattern");
    let whole = std::io::BufReader::new(head.as_slice().chain(file));
    if head.starts_with(b"# HELP gpuwhy_") {
        let our_metric = pattern(METRICS);
        let is_ours = |line: Vec<u8>| line.is_empty() || our_metric.is_match(&line);
        let are_all_ours = whole.split(b'\n').all(|line| line.is_ok_and(is_ours));
        return are_all_ours.then_some(Signature::Rendered);
    }
    let Some(found) = pattern(JSON).captures(&head) else {
        return pattern(OTHERS).is_match(&head).then_some(Signature::Rendered);
    };
    // A report that a full disk has cut short still counts.
    let is_alone = serde_json::from_reader::<_, IgnoredAny>(whole).err().is_none_or(|e| e.is_eof());
    is_alone.then(|| Signature::Saved(String::from_utf8_lossy(&found[1]).into_owned()))
}
