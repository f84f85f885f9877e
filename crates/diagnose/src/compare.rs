//! Compares sides (jobs or machines) with a baseline: what got worse, and what changed with it.
//! docs/compare.md has the method.

use crate::analysis::compare::Context;
pub use crate::analysis::compare::report::*;
pub use crate::analysis::compare::{Side, environments_of, is_unclear, label};
use crate::engine::Diagnosis;
use crate::finding::Severity;
use crate::rule::Check;
use crate::rules::RULES;

/// A threshold that the user gave also replaces the allowance for the noise of single runs.
pub fn compare(sides: &[Side], threshold_percent: Option<f64>) -> (Comparison, Diagnosis) {
    let context = Context::new(sides, threshold_percent);
    let (mut comparison, mut findings) = (context.report(), context.unshared_findings());
    for rule in RULES {
        if let Check::Comparison(check) = rule.check {
            let draft = check(&context, &mut comparison.suspects);
            findings.extend(draft.map(|draft| rule.complete(draft)));
        }
    }
    findings.sort_by_key(|finding| finding.severity == Severity::Note);
    (comparison, Diagnosis { findings, skipped: context.skipped() })
}
