//! The small pattern language of `data/messages.tsv`, which its header describes.

use std::sync::OnceLock;

use regex::bytes::{Regex, RegexBuilder};

use super::anchors::squeeze;
use super::spot::{Spot, head, tail};

/// What may lie between any two characters of a phrase.
const FILLER: &str = r#"[ \n'"]*"#;
const GAP: &str = r"(?s:.{0,200}?)";
const MAX_ANCHOR_BYTES: usize = 32;
const HEAD_BYTES: usize = 300;
const TAIL_BYTES: usize = 900;

/// How the name of one of NVIDIA's GPUs starts.
pub(crate) const GPU_NAME_START: &str = r"\b(?-i:NVIDIA|GeForce|Tesla|Quadro|GRID|TITAN|RTX|GTX|CMP|Orin|Xavier|Graphics Device|G?[ABHLTV]\d{1,4})";

/// What a field may hold follows from its name.
fn syntax(field: &str) -> String {
    let syntax = match field {
        "driver" | "logged_driver" | "libcuda" | "nvml" | "client" | "module"
        | "required_driver" | "found_driver" | "service" => {
            r"[1-9]\d\d\.(?:\d{2,3}(?:\.\d{1,3})?|\d\.\d)"
        }
        "driver_cuda" | "nvcc" | "built_cuda" | "runtime_cuda" | "soname_cuda"
        | "required_cuda" | "wanted" | "found" | "torch" | "cudnn" | "nccl" | "cublas"
        | "version" => r"\d+(?:\.\d+){0,3}",
        "driver_integer" | "runtime_integer" | "built_integer" | "required_integer" => r"\d{4,5}\b",
        "seconds" => r"\d{1,6}(?:\.\d+)?",
        "process" => r"\d+:\d+ \[\d+\]",
        "built_tag" | "soname_tag" => r"\d{2,3}\b",
        "index" | "count" | "layers" | "lanes" | "max_lanes" | "cuda_code" | "cublas_code"
        | "curand_code" | "cudnn_code" | "nvml_code" => r"\d{1,4}\b",
        "capability" | "arch" | "minimum" => r"(?:sm_|compute_)?\d{1,2}\.?\d[af]?\b",
        "archs" => r#"(?:(?:sm|compute)_\d{2,3}[af]?[ \n,'"]*)+"#,
        "free" | "total" | "request" | "allocated" | "reserved" | "cached" | "own" | "size" => {
            r"\d[\d,.]* ?(?:[KMGT]i?B?|bytes)?"
        }
        "address" => r"(?:[0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}(?:\.\d)?",
        "uuid" => r"GPU-[\w-]+",
        "library" | "missing" | "culprit" => r"[\w+-]+\.(?:so|dll|dylib)(?:\.\d+)*",
        "path" => r#"(?:[A-Z]:)?/[^\s,;()'"\]]+"#,
        "name" | "symbol" => r"[\w./+-]*\w",
        "rest" => r"[^\n]{1,80}",
        "gpu" => return format!(r"{GPU_NAME_START}[\w \n.+()/-]{{0,60}}?"),
        _ => panic!("unknown field {field:?} in messages.tsv"),
    };
    syntax.to_owned()
}

#[derive(Clone, Copy)]
enum Part {
    Phrase(&'static str),
    Field(&'static str),
    Gap,
    Separator,
    With,
    LineStart,
    LineEnd,
}

fn parts(mut text: &'static str) -> Vec<Part> {
    let mut parts = Vec::new();
    while let Some((phrase, rest)) = text.split_once('{') {
        let (name, rest) = rest.split_once('}').expect("a closed field");
        parts.push(Part::Phrase(phrase));
        parts.push(match name {
            "..." => Part::Gap,
            "=" => Part::Separator,
            "with" => Part::With,
            "^" => Part::LineStart,
            "$" => Part::LineEnd,
            "(" => Part::Phrase("{"),
            _ => Part::Field(name),
        });
        text = rest;
    }
    parts.push(Part::Phrase(text));
    parts.retain(|part| !matches!(part, Part::Phrase(phrase) if squeeze(phrase).is_empty()));
    parts
}

fn expression(parts: &[Part]) -> String {
    let pieces = parts.iter().map(|part| match *part {
        Part::Phrase(phrase) => squeeze(phrase)
            .iter()
            .map(|byte| format!(r"\x{byte:02x}"))
            .collect::<Vec<_>>()
            .join(FILLER),
        Part::Field(name) => format!("(?<{name}>{})", syntax(name)),
        Part::Gap => GAP.to_owned(),
        Part::Separator => "[=:-]{0,2}".to_owned(),
        Part::With => {
            ["(?:with)?", "(?:error|err|status)?", "(?:code)?", "[=:-]{0,2}"].join(FILLER)
        }
        Part::LineStart => "(?m:^)".to_owned(),
        Part::LineEnd => "(?m:$)".to_owned(),
    });
    pieces.collect::<Vec<_>>().join(FILLER)
}

fn compile(expression: &str) -> Regex {
    RegexBuilder::new(expression)
        .unicode(false)
        .case_insensitive(true)
        .build()
        .expect("a valid pattern")
}

/// A pattern is split at its longest phrase. That is its anchor, and the two halves are compiled
/// only once it has been seen.
pub(crate) struct Pattern {
    parts: Vec<Part>,
    anchor: (usize, &'static str),
    halves: OnceLock<(Option<Regex>, Regex)>,
}

pub(crate) struct Found<'a> {
    pub spot: Spot<'a>,
    pub fields: Vec<(&'static str, &'a str)>,
}

impl<'a> Found<'a> {
    pub(crate) fn field(&self, name: &str) -> Option<&'a str> {
        self.fields.iter().find(|(field, _)| *field == name).map(|(_, value)| *value)
    }
}

impl Pattern {
    pub(crate) fn new(text: &'static str) -> Self {
        let parts = parts(text);
        let phrases = parts.iter().enumerate().filter_map(|(position, part)| match part {
            Part::Phrase(phrase) => Some((position, head(phrase.trim(), MAX_ANCHOR_BYTES))),
            _ => None,
        });
        let anchor =
            phrases.rev().max_by_key(|(_, phrase)| phrase.len()).expect("a phrase in each pattern");
        Self { parts, anchor, halves: OnceLock::new() }
    }

    pub(crate) fn anchor(&self) -> &'static str {
        self.anchor.1
    }

    pub(crate) fn halves(&self) -> &(Option<Regex>, Regex) {
        self.halves.get_or_init(|| {
            let (before, onward) = self.parts.split_at(self.anchor.0);
            let before = (!before.is_empty())
                .then(|| compile(&format!(r"{}{FILLER}\z", expression(before))));
            (before, compile(&format!(r"\A{}", expression(onward))))
        })
    }

    /// Matches the whole pattern around a hit of its anchor.
    pub(crate) fn find<'a>(&self, mut spot: Spot<'a>) -> Option<Found<'a>> {
        let (before, onward) = self.halves();
        let mut fields = Vec::new();
        let mut search = |regex: &Regex, text: &'a str| {
            if regex.captures_len() == 1 {
                return regex.find(text.as_bytes()).map(|found| found.end());
            }
            let captures =
                regex.is_match(text.as_bytes()).then(|| regex.captures(text.as_bytes()))??;
            for part in &self.parts {
                if let Part::Field(name) = *part
                    && let Some(value) =
                        captures.name(name).and_then(|found| text.get(found.range()))
                {
                    fields.push((name, value.trim()));
                }
            }
            Some(captures.get(0)?.end())
        };
        let length = search(onward, head(spot.onward(), TAIL_BYTES))?;
        if let Some(before) = before {
            search(before, tail(spot.before(), HEAD_BYTES))?;
        }
        spot.end = spot.start + head(spot.onward(), length).trim_end().len();
        Some(Found { spot, fields })
    }
}
