use gpuwhy_evidence::{Evidence, FindingId};

use crate::finding::{Draft, Reference};

/// One kind of finding: how it is detected, and its manual page.
pub struct Rule {
    pub id: FindingId,
    pub title: &'static str,
    pub detects: &'static str,
    pub matters: &'static str,
    pub example: Example,
    /// The usual remedy. A finding uses it unless it has one that fits better.
    pub fix: &'static str,
    pub sources: &'static [Reference],
    /// The findings that this one may cause, and is therefore reported before.
    pub(crate) causes: &'static [FindingId],
    pub(crate) check: fn(&Evidence) -> Option<Draft>,
}

pub enum Example {
    /// Text for which `explain` raises the finding.
    Pasted(&'static str),
    /// A situation that pasted text cannot show.
    Live(&'static str),
}

/// The `check` of a rule about several sides or nodes, which `compare` or `fleet` calls by itself.
pub(crate) fn needs_several(_: &Evidence) -> Option<Draft> {
    None
}
