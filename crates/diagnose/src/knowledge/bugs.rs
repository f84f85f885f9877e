//! Versions with known bugs.

use std::sync::LazyLock;

use gpuwhy_evidence::{MessageKind, Version, table};

use crate::finding::{Reference, SourceKind};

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

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Harm {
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
    pub needs_symptom: bool,
    pub effect: &'static str,
    pub harm: Option<Harm>,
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

pub(crate) fn all() -> &'static [Bug] {
    static BUGS: LazyLock<Vec<Bug>> = LazyLock::new(|| {
        table::rows(include_str!("../../data/known-bugs.tsv"))
            .map(|[component, from, before, gpus, symptoms, effect, harm, fixed_in, kind, url]| {
                Bug {
                    component,
                    from: table::required(from),
                    before: table::required(before),
                    gpus: match gpus {
                        "-" => Gpus::Any,
                        "several" => Gpus::Several,
                        names => Gpus::Only(names.split('|').collect()),
                    },
                    symptoms: symptoms
                        .trim_start_matches('!')
                        .split('|')
                        .filter(|text| *text != "-")
                        .map(symptom)
                        .collect(),
                    needs_symptom: symptoms.starts_with('!'),
                    effect,
                    harm: match harm {
                        "speed" => Some(Harm::Speed),
                        "memory" => Some(Harm::Memory),
                        "results" => Some(Harm::Results),
                        "-" => None,
                        _ => panic!("unknown harm {harm:?} in known-bugs.tsv"),
                    },
                    fixed_in: (fixed_in != "-").then_some(fixed_in),
                    source: Reference {
                        url: url.into(),
                        kind: match kind {
                            "vendor" => SourceKind::Vendor,
                            "relayed" => SourceKind::Relayed,
                            "community" => SourceKind::Community,
                            _ => panic!("unknown kind of source {kind:?} in known-bugs.tsv"),
                        },
                    },
                }
            })
            .collect()
    });
    &BUGS
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_row_has_a_range_and_a_source() {
        for bug in super::all() {
            assert!(
                bug.from < bug.before && bug.source.url.starts_with("https://"),
                "{}",
                bug.effect
            );
        }
    }
}
