//! What a rule consists of.

use gpuwhy_evidence::{Evidence, FindingId};

use crate::analysis::compare::{Context, Suspects};
use crate::analysis::fleet::Fleet;
use crate::finding::{Draft, Finding, Reference};

/// One kind of finding: how it is detected, and its manual page.
pub struct Rule {
    pub id: FindingId,
    pub title: &'static str,
    /// The manual's "What is detected".
    pub detects: &'static str,
    /// The manual's "Why it matters".
    pub matters: &'static str,
    pub example: Example,
    /// The usual fix, for the manual and for a finding that sets none.
    pub fix: &'static str,
    /// Cited by a finding that cites nothing itself. The text report omits them for a note.
    pub sources: &'static [Reference],
    pub(crate) check: Check,
}

pub enum Example {
    /// Text for which `explain` raises the finding.
    Pasted(&'static str),
    /// A situation that pasted text cannot show.
    Live(&'static str),
}

/// The function that detects a rule's findings, by what it looks at and how many it can give.
pub(crate) enum Check {
    Single(fn(&Evidence) -> Option<Draft>),
    /// Tried in order, until one gives a finding.
    FirstOf(&'static [fn(&Evidence) -> Option<Draft>]),
    /// One finding for each kernel, rank or the like. Their costs must not overlap.
    Multiple(fn(&Evidence) -> Vec<Draft>),
    /// Run by `compare`. It adds the changes that it suspects to the list.
    Comparison(fn(&Context, &mut Vec<Suspects>) -> Option<Draft>),
    /// Run by `fleet`.
    Fleet(fn(&Fleet) -> Vec<Draft>),
}

impl Rule {
    /// Fills in the id, and the fix and sources that the draft leaves open.
    pub(crate) fn complete(&self, draft: Draft) -> Finding {
        let mut finding = Finding { id: self.id.into(), ..draft.finding };
        if finding.fix.is_empty() {
            finding.fix = self.fix.to_owned();
        }
        // These rules' sources are only examples, and say nothing about the case at hand.
        let has_only_examples = matches!(self.check, Check::Comparison(_) | Check::Fleet(_));
        if finding.references.is_empty() && draft.inherits_references && !has_only_examples {
            finding.references = self.sources.to_vec();
        }
        finding
    }
}
