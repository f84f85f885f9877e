use std::borrow::Cow;
use std::fmt;

use gpuwhy_evidence::{FindingId, Quote};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Ten GPUs with one fault need no more proof than this.
const MAX_QUOTES: usize = 6;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Worth knowing.
    #[default]
    Note,
    /// Costs something.
    Warning,
    /// Fails, corrupts or loses most of its speed.
    Error,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Confidence {
    #[default]
    Possible,
    Likely,
    Certain,
}

/// Administrators act on the first kind and doubt the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SourceKind {
    Vendor,
    /// The vendor's statement, passed on by someone else.
    Relayed,
    #[serde(other)]
    Community,
}

macro_rules! display_as_lowercase {
    ($($type:ty),*) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&format!("{self:?}").to_lowercase())
            }
        }
    )*};
}
display_as_lowercase!(Severity, Confidence);

impl fmt::Display for SourceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Vendor => "vendor",
            Self::Relayed => "vendor, relayed by someone else",
            Self::Community => "community",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reference {
    pub url: Cow<'static, str>,
    pub kind: SourceKind,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Finding {
    pub id: String,
    pub severity: Severity,
    pub confidence: Confidence,
    /// What is wrong, with this machine's numbers.
    pub summary: String,
    /// The GPUs, files or variables concerned.
    pub subjects: Vec<String>,
    pub cost_seconds: Option<f64>,
    pub evidence: Vec<Quote>,
    /// What to type or whom to ask. A line that starts with `$ ` is a command.
    pub fix: String,
    pub references: Vec<Reference>,
    /// Which snapshot it is about, counted from 1; present when the input showed several.
    pub snapshot: Option<usize>,
    /// Present when it was taken over from a saved report instead of being judged again.
    pub saved_in: Option<String>,
}

impl Finding {
    /// Whether it comes from the table of bugs, where one id stands for many faults.
    pub fn is_known_bug(&self) -> bool {
        self.id.ends_with("known-bug")
    }
}

/// Time that several findings can lay claim to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Account {
    Jit,
    Compiling,
    LaunchGaps,
    /// A job that failed, or never used the GPU, has lost all of its time.
    WholeJob,
}

/// A finding as its rule states it, before it is weighed against the others.
pub(crate) struct Draft {
    pub(crate) finding: Finding,
    /// The findings that explain the same evidence better.
    pub(crate) unless: Vec<FindingId>,
    /// The findings that this one may cause, beyond those that its rule always lists.
    pub(crate) causes: &'static [FindingId],
    pub(crate) account: Option<Account>,
    /// Whether it gets its rule's sources when it has none of its own.
    pub(crate) takes_sources: bool,
}

impl Draft {
    pub(crate) fn new(
        severity: Severity,
        confidence: Confidence,
        summary: impl Into<String>,
    ) -> Self {
        let finding =
            Finding { severity, confidence, summary: summary.into(), ..Finding::default() };
        Self { finding, unless: Vec::new(), causes: &[], account: None, takes_sources: true }
    }

    pub(crate) fn quote(self, quote: &Quote) -> Self {
        self.quotes([quote.clone()])
    }

    pub(crate) fn quotes(mut self, quotes: impl IntoIterator<Item = Quote>) -> Self {
        let evidence = &mut self.finding.evidence;
        for quote in quotes {
            if evidence.len() < MAX_QUOTES
                && !quote.text.is_empty()
                && !evidence.iter().any(|known| {
                    known.text == quote.text
                        && (known.line.is_some() || known.source == quote.source)
                })
            {
                evidence.push(quote);
            }
        }
        self
    }

    pub(crate) fn subjects(mut self, subjects: impl IntoIterator<Item = impl ToString>) -> Self {
        self.finding.subjects.extend(crate::words::distinct(subjects));
        self
    }

    pub(crate) fn cost(mut self, seconds: impl Into<Option<f64>>) -> Self {
        self.finding.cost_seconds = seconds.into().map(|seconds| (seconds * 100.0).round() / 100.0);
        self
    }

    pub(crate) fn charged_to(self, account: impl Into<Option<Account>>) -> Self {
        Self { account: account.into(), ..self }
    }

    /// For a fix that the rule's sources say nothing about. No source is better than a wrong one.
    pub(crate) fn cite_only(mut self, reference: Option<Reference>) -> Self {
        self.finding.references = reference.into_iter().collect();
        Self { takes_sources: false, ..self }
    }

    pub(crate) fn fix(mut self, fix: impl Into<String>) -> Self {
        self.finding.fix = fix.into();
        self
    }

    pub(crate) fn cite(mut self, reference: Reference) -> Self {
        if !self.finding.references.contains(&reference) {
            self.finding.references.push(reference);
        }
        self
    }

    /// Withdraws the finding if one of `ids` is raised, above a note and at least as gravely.
    pub(crate) fn unless(mut self, ids: &[FindingId]) -> Self {
        self.unless.extend(ids);
        self
    }

    pub(crate) fn causes(mut self, ids: &'static [FindingId]) -> Self {
        self.causes = ids;
        self
    }
}
