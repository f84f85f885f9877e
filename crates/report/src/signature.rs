//! The first bytes of each format, by which a file is known as a report of gpuwhy's.

use std::io::{BufRead, Read};

use regex::bytes::Regex;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::Format;

const HEAD_BYTES: u64 = 2048;
/// The group is the command. Releases before `tool` was added began their JSON with `schema`.
const JSON: &str = r#"^\{\s*(?:"tool": ?"gpuwhy",\s*)?"schema": ?[0-9]+,\s*"tool_version": ?"[^"]*",\s*"command": ?"([^"]*)""#;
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

/// What a file has before the report. Printed text lacks it, so that a log which begins with
/// gpuwhy's output is not taken for a report.
pub fn file_heading(format: Format, command: &str) -> String {
    match format {
        Format::Text => {
            format!("Report of gpuwhy {command}, version {}\n\n", env!("CARGO_PKG_VERSION"))
        }
        _ => String::new(),
    }
}

/// `None` for anything but a report, and for JSON or metrics with more after them.
pub fn read(mut file: impl Read) -> Option<Signature> {
    let mut head = Vec::new();
    file.by_ref().take(HEAD_BYTES).read_to_end(&mut head).ok()?;
    let pattern = |text| Regex::new(text).expect("a valid pattern");
    let whole = std::io::BufReader::new(head.as_slice().chain(file));
    if head.starts_with(b"# HELP gpuwhy_") {
        let own = pattern(METRICS);
        let is_alone = whole
            .split(b'\n')
            .all(|line| line.is_ok_and(|line| line.is_empty() || own.is_match(&line)));
        return is_alone.then_some(Signature::Rendered);
    }
    let Some(found) = pattern(JSON).captures(&head) else {
        return pattern(OTHERS).is_match(&head).then_some(Signature::Rendered);
    };
    // One that a full disk has cut short is still gpuwhy's.
    let is_alone = serde_json::from_reader::<_, IgnoredAny>(whole).err().is_none_or(|e| e.is_eof());
    is_alone.then(|| Signature::Saved(String::from_utf8_lossy(&found[1]).into_owned()))
}
