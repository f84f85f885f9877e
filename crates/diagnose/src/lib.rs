//! Judges evidence. Each rule is a pure function of one `Evidence`, or of several set side by side.

pub mod analysis;
pub mod compare;
mod engine;
mod finding;
pub mod fleet;
pub mod knowledge;
mod rule;
mod rules;
pub mod words;

use gpuwhy_evidence::{Evidence, Skipped};

pub use analysis::incompatibility::{has_alternatives, in_use};
pub use analysis::metrics::Unit;
use engine::{coverage, ranking};
pub use finding::{Confidence, Finding, Reference, Severity, SourceKind};
pub use rule::{Example, Rule};
pub use rules::RULES;

#[derive(Debug, Default)]
pub struct Diagnosis {
    /// Root causes first, notes last.
    pub findings: Vec<Finding>,
    pub skipped: Vec<Skipped>,
}

pub fn diagnose(evidence: &Evidence) -> Diagnosis {
    let rules = RULES.iter().filter(|rule| coverage::applies(evidence, rule));
    let drafts = rules.filter_map(|rule| Some((*rule, (rule.check)(evidence)?))).collect();
    let findings = ranking::rank(drafts);
    Diagnosis { skipped: coverage::skipped(evidence, &findings), findings }
}

pub fn rule(id: &str) -> Option<&'static Rule> {
    RULES.iter().copied().find(|rule| rule.id.as_str() == id)
}
