//! Turns evidence into findings. Nothing here does I/O: a rule is a pure function of its input.
//!
//! [`diagnose`] judges one machine or job, [`compare::compare`] several against a baseline, and
//! [`fleet::judge`] a cluster. Each runs the `rules`, which build on `analysis`, which reads the
//! tables of `knowledge`. Imports go only in that direction.

pub mod analysis;
pub mod compare;
mod engine;
mod finding;
pub mod fleet;
pub mod knowledge;
mod rule;
mod rules;
#[cfg(test)]
mod tests;
pub mod words;

pub use analysis::Unit;
pub use analysis::incompatibility::{has_alternatives, in_use};
pub use engine::{Diagnosis, diagnose};
pub use finding::{Confidence, ErrorWithFix, Finding, Location, Reference, Severity, SourceKind};
pub use rule::{Example, Rule};
pub use rules::{RULES, rule};
