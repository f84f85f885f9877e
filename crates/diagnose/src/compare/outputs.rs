//! The hashes of what each run wrote.

use gpuwhy_evidence::Run;

use super::{ComparedOutput, Hashed, Side, label};
use crate::analysis::metrics;
use crate::words;

pub(crate) struct Judged {
    pub record: ComparedOutput,
    /// The position of each of the record's sides.
    pub sides: Vec<usize>,
}

impl Hashed {
    pub fn is_steady(&self) -> bool {
        self.equal_runs == self.runs
    }

    pub(crate) fn is_mostly_steady(&self) -> bool {
        self.equal_runs > self.runs / 2
    }
}

/// The outputs that every run of a side wrote.
pub(crate) fn written(runs: &[Run]) -> Vec<String> {
    let has = |run: &Run, path: &str| {
        run.outputs.iter().any(|own| own.path == path && own.sha256.is_some())
    };
    let paths = words::distinct(runs.iter().flat_map(|run| &run.outputs).map(|own| &own.path));
    paths.into_iter().filter(|path| runs.iter().all(|run| has(run, path))).collect()
}

fn hashes<'a>(runs: &'a [Run], path: &str) -> Vec<&'a String> {
    let named = runs.iter().flat_map(|run| &run.outputs).filter(|own| own.path == path);
    named.filter_map(|own| own.sha256.as_ref()).collect()
}

fn hashed(side: usize, own: &[&String], baseline: &[&String]) -> Option<Hashed> {
    let count = |hash: &String| own.iter().filter(|other| **other == hash).count();
    let commonest = own.iter().max_by_key(|hash| count(hash))?;
    Some(Hashed {
        side: label(side),
        sha256: commonest.to_string(),
        runs: own.len(),
        equal_runs: count(commonest),
        ever_matches: own.iter().any(|hash| baseline.contains(hash)),
        path: None,
    })
}

/// The file of the same name; or, if the sides wrote equally many others, the one in the same place.
pub(crate) fn counterpart<'a>(
    path: &String,
    baseline: &[String],
    own: &'a [String],
) -> Option<&'a String> {
    let theirs: Vec<&String> = baseline.iter().filter(|path| !own.contains(path)).collect();
    let ours: Vec<&String> = own.iter().filter(|path| !baseline.contains(path)).collect();
    let by_place = || {
        let is_file = |path: &&String| *path != Run::STANDARD_OUTPUT;
        let place = theirs.iter().position(|other| *other == path && is_file(other))?;
        ours.get(place).copied().filter(|own| ours.len() == theirs.len() && is_file(own))
    };
    own.iter().find(|other| *other == path).or_else(by_place)
}

pub(crate) fn judge(sides: &[Side], group: &[usize]) -> Vec<Judged> {
    let runs: Vec<Vec<Run>> =
        group.iter().map(|side| metrics::runs(&sides[*side].evidence)).collect();
    let paths: Vec<Vec<String>> = runs.iter().map(|own| written(own)).collect();
    let judge = |path: &String| {
        let of_side = |at: usize| {
            let own = counterpart(path, &paths[0], &paths[at])?;
            let found = hashed(group[at], &hashes(&runs[at], own), &hashes(&runs[0], path))?;
            Some((group[at], Hashed { path: (own != path).then(|| own.clone()), ..found }))
        };
        let (positions, hashes): (Vec<_>, Vec<_>) = (0..group.len()).filter_map(of_side).unzip();
        let record = ComparedOutput {
            path: path.clone(),
            condition: sides[group[0]].condition(),
            sides: hashes,
        };
        (positions.len() > 1).then_some(Judged { record, sides: positions })
    };
    paths[0].iter().filter_map(judge).collect()
}
