//! Matches the lines of code of two sides, and gives each one's time per unit of work.

use gpuwhy_evidence::{Run, SourceLine};
use itertools::Itertools;

use super::throughput::Throughput;

/// A line of the compared side, with its microseconds per unit of work in each run.
pub(super) struct LineTimes {
    pub source: SourceLine,
    pub before: Vec<f64>,
    pub after: Vec<f64>,
}

/// Edits shift line numbers, so those count only where the code is unknown. Folders do not count,
/// since the sides are often two checkouts.
fn identity(line: &SourceLine) -> (&str, &str, Result<&str, Option<u32>>) {
    (line.file_name(), &line.function, line.code.as_deref().map(str::trim).ok_or(line.line))
}

fn place(line: &SourceLine) -> (&str, &str, Option<u32>) {
    (line.file_name(), &line.function, line.line)
}

fn sources(runs: &[Run]) -> Vec<&SourceLine> {
    let all = runs.iter().flat_map(|run| &run.lines).map(|line| &line.source);
    all.unique_by(|line| identity(line)).collect()
}

/// A run that lists other lines spent no time on this one. A run that lists none says nothing.
fn times(runs: &[Run], wanted: &SourceLine, throughput: Throughput) -> Vec<f64> {
    let time = |run: &Run| {
        let alike = run.lines.iter().filter(|line| identity(&line.source) == identity(wanted));
        let seconds = alike.fold(0.0, |sum, line| sum + line.seconds());
        let microseconds = 1e6 * seconds / (run.steady_seconds? * throughput.of(run)?);
        (0.0..1e15).contains(&microseconds).then_some(microseconds)
    };
    runs.iter().filter(|run| !run.lines.is_empty()).filter_map(time).collect()
}

pub(super) fn matched([before, after]: [&[Run]; 2], throughput: Throughput) -> Vec<LineTimes> {
    let (old, new) = (sources(before), sources(after));
    let is_in = |all: &[&SourceLine], line: &SourceLine| {
        all.iter().any(|other| identity(other) == identity(line))
    };
    let of_line = |line: &SourceLine| {
        // A new line in the very place of one that is gone was edited, and is not all new cost.
        let replaced = old.iter().find(|gone| place(gone) == place(line) && !is_in(&new, gone));
        let earlier = replaced.filter(|_| !is_in(&old, line)).map_or(line, |gone| gone);
        let (before, after) = (times(before, earlier, throughput), times(after, line, throughput));
        let is_measured = !before.is_empty() && !after.is_empty();
        is_measured.then(|| LineTimes { source: line.clone(), before, after })
    };
    new.iter().copied().filter_map(of_line).collect()
}
