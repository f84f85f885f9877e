//! Chooses the rules that apply, and orders their findings.

pub(crate) mod coverage;
pub(crate) mod ranking;
