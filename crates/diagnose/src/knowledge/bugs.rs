//! Versions with known bugs. The header of `data/known-bugs.tsv` explains the columns.

use std::sync::LazyLock;

use gpuwhy_evidence::{MessageKind, Version, table};

use crate::finding::Reference;

pub(crate) enum Gpus {
    Any,
    Several,
    /// Names, and architectures such as `sm_90`.
    Only(Vec<&'static str>),
}

pub(crate) enum Symptom {
    Always,
    Hang,
    Xid(u32),
    Error { code: u32, at_start: bool },
    Message(MessageKind),
}

/// The kind of regression that a bug could explain.
#[derive(Clone, Copy, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Impact {
    Speed,
    Memory,
    Results,
}

pub(crate) struct Bug {
    pub component: &'static str,
    from: Version,
    before: Version,
    pub gpus: Gpus,
    pub symptoms: Vec<Symptom>,
    /// Whether the version alone is no reason to mention it.
    pub needs_symptom: bool,
    pub effect: &'static str,
    pub impact: Option<Impact>,
    pub fixed_in: Option<&'static str>,
    pub source: Reference,
}

impl Bug {
    pub(crate) fn covers(&self, version: &Version) -> bool {
        // "12.6" could be on either side of 12.6.85.
        let too_vague =
            version.precision() < self.before.precision() && version.agrees_with(&self.before);
        self.from <= *version && *version < self.before && !(too_vague && *version != self.from)
    }
}

fn symptom(text: &str) -> Symptom {
    match text.split_once(':') {
        Some(("xid", code)) => Symptom::Xid(table::required(code)),
        Some((kind, code)) => {
            Symptom::Error { code: table::required(code), at_start: kind == "cuda-start" }
        }
        None if text == "always" => Symptom::Always,
        None if text == "hang" => Symptom::Hang,
        None => Symptom::Message(table::required(text)),
    }
}

fn bug(row: [&'static str; 10]) -> Bug {
    let [component, from, before, gpus, symptoms, effect, impact, fixed_in, kind, url] = row;
    let listed = symptoms.trim_start_matches('!').split('|');
    Bug {
        component,
        from: table::required(from),
        before: table::required(before),
        gpus: match gpus {
            "-" => Gpus::Any,
            "several" => Gpus::Several,
            names => Gpus::Only(names.split('|').collect()),
        },
        symptoms: listed.filter(|text| *text != "-").map(symptom).collect(),
        needs_symptom: symptoms.starts_with('!'),
        effect,
        impact: table::optional(impact),
        fixed_in: (fixed_in != "-").then_some(fixed_in),
        source: Reference { url: url.into(), kind: table::required(kind) },
    }
}

pub(crate) static ALL: LazyLock<Vec<Bug>> =
    LazyLock::new(|| table::rows(include_str!("../../data/known-bugs.tsv")).map(bug).collect());

#[cfg(test)]
mod tests {
    #[test]
    fn every_row_has_a_range_and_a_source() {
        for bug in super::ALL.iter() {
            assert!(
                bug.from < bug.before && bug.source.url.starts_with("https://"),
                "{}",
                bug.effect
            );
        }
    }
}
