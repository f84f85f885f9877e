//! Compares the hashes of what each side's runs wrote: standard output and each `--output-file`.

use gpuwhy_evidence::Run;

use super::{ComparedOutput, Hashed, Side, label};
use crate::analysis::metrics;
use crate::words;

pub(crate) struct OutputResult {
    pub report: ComparedOutput,
    /// The position of each of `report.sides`, the baseline first.
    pub sides: Vec<usize>,
}

impl Hashed {
    /// Whether every run wrote the same bytes.
    pub fn is_repeatable(&self) -> bool {
        self.equal_runs == self.runs
    }

    pub(crate) fn is_mostly_repeatable(&self) -> bool {
        self.equal_runs > self.runs / 2
    }
}

/// The outputs that every run of a side wrote.
pub(crate) fn written(runs: &[Run]) -> Vec<String> {
    let has = |run: &Run, path: &str| {
        run.outputs.iter().any(|output| output.path == path && output.sha256.is_some())
    };
    let paths =
        words::distinct(runs.iter().flat_map(|run| &run.outputs).map(|output| &output.path));
    paths.into_iter().filter(|path| runs.iter().all(|run| has(run, path))).collect()
}

fn hashes<'a>(runs: &'a [Run], path: &str) -> Vec<&'a String> {
    let named = runs.iter().flat_map(|run| &run.outputs).filter(|output| output.path == path);
    named.filter_map(|output| output.sha256.as_ref()).collect()
}

fn hashed(side: usize, hashes: &[&String], baseline: &[&String]) -> Option<Hashed> {
    let count = |hash: &String| hashes.iter().filter(|other| **other == hash).count();
    let most_common = hashes.iter().max_by_key(|hash| count(hash))?;
    Some(Hashed {
        side: label(side),
        sha256: most_common.to_string(),
        runs: hashes.len(),
        equal_runs: count(most_common),
        ever_matches: hashes.iter().any(|hash| baseline.contains(hash)),
        path: None,
    })
}

/// A side's output that corresponds to the baseline's `path`. It is the one with the same name, or
/// else, if both have equally many unmatched files, the one in the same position among those.
pub(super) fn counterpart(path: &str, baseline: &[String], side: &[String]) -> Option<String> {
    let old: Vec<&String> = baseline.iter().filter(|path| !side.contains(path)).collect();
    let new: Vec<&String> = side.iter().filter(|path| !baseline.contains(path)).collect();
    let by_position = || {
        let is_file = |path: &&String| *path != Run::STANDARD_OUTPUT;
        let position = old.iter().position(|other| *other == path && is_file(other))?;
        new.get(position).copied().filter(|found| new.len() == old.len() && is_file(found))
    };
    side.iter().find(|other| *other == path).or_else(by_position).cloned()
}

pub(crate) fn compare(sides: &[Side], group: &[usize]) -> Vec<OutputResult> {
    let runs: Vec<Vec<Run>> =
        group.iter().map(|side| metrics::runs(&sides[*side].evidence)).collect();
    let paths: Vec<Vec<String>> = runs.iter().map(|runs| written(runs)).collect();
    let compare = |path: &String| {
        let of_side = |at: usize| {
            let name = counterpart(path, &paths[0], &paths[at])?;
            let found = hashed(group[at], &hashes(&runs[at], &name), &hashes(&runs[0], path))?;
            Some((group[at], Hashed { path: (name != *path).then_some(name), ..found }))
        };
        let (positions, hashes): (Vec<_>, Vec<_>) = (0..group.len()).filter_map(of_side).unzip();
        let condition = sides[group[0]].condition();
        let report = ComparedOutput { path: path.clone(), condition, sides: hashes };
        (positions.len() > 1).then_some(OutputResult { report, sides: positions })
    };
    paths[0].iter().filter_map(compare).collect()
}
