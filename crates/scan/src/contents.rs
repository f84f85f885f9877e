use std::collections::HashSet;
use std::fmt::Display;

use gpuwhy_evidence::{Binary, Image};

use super::image::Layer;

/// Past this many in one input, the rest are not listed.
pub(crate) const MAX_PROBLEMS: usize = 200;

pub(crate) struct Problem {
    pub path: String,
    pub reason: String,
    /// False for a FIFO or a link that leads nowhere.
    pub may_hide_code: bool,
}

/// What was found in a file, and in all that it holds.
#[derive(Default)]
pub struct Contents {
    pub binaries: Vec<Binary>,
    pub(crate) problems: Vec<Problem>,
    pub(crate) images: Vec<Image>,
    /// For a tar archive, what it would do as a layer of an image.
    pub(crate) layer: Option<Box<Layer>>,
    /// For a small JSON file that may describe an image, its text.
    pub(crate) document: Option<Vec<u8>>,
}

impl Contents {
    pub(crate) fn problem(path: &str, reason: impl Display) -> Self {
        Self::only(Problem {
            path: path.to_owned(),
            reason: reason.to_string(),
            may_hide_code: true,
        })
    }

    pub(crate) fn harmless(path: &str, reason: impl Display) -> Self {
        Self::only(Problem {
            path: path.to_owned(),
            reason: reason.to_string(),
            may_hide_code: false,
        })
    }

    fn only(problem: Problem) -> Self {
        Self { problems: vec![problem], ..Self::default() }
    }

    /// Whether there is anything but problems.
    pub(crate) fn has_results(&self) -> bool {
        !self.binaries.is_empty()
            || !self.images.is_empty()
            || self.layer.is_some()
            || self.document.is_some()
    }

    pub(crate) fn without_listing(self) -> Self {
        Self { layer: None, document: None, ..self }
    }

    pub(crate) fn absorb(&mut self, other: Self) {
        self.binaries.extend(other.binaries);
        self.images.extend(other.images);
        self.problems.extend(other.problems);
        if self.problems.len() > 2 * MAX_PROBLEMS {
            self.cap_problems();
        }
    }

    pub(crate) fn joined(mut self, other: Self) -> Self {
        self.absorb(other);
        self
    }

    /// Threads finish in any order, and a report should not.
    pub(crate) fn sorted(mut self) -> Self {
        self.binaries.sort_by(|a, b| a.path.cmp(&b.path));
        self.images.sort_by(|a, b| a.path.cmp(&b.path));
        self.cap_problems();
        self
    }

    fn cap_problems(&mut self) {
        const MORE: &str = "further files";
        let mut seen = HashSet::new();
        self.problems.retain(|problem| seen.insert(problem.path.clone()));
        self.problems.sort_by(|a, b| {
            (!a.may_hide_code, a.path.len(), &a.path).cmp(&(
                !b.may_hide_code,
                b.path.len(),
                &b.path,
            ))
        });
        if self.problems.len() > MAX_PROBLEMS {
            self.problems.retain(|problem| problem.path != MORE);
            self.problems.truncate(MAX_PROBLEMS - 1);
            self.problems.extend(Self::harmless(MORE, "there were too many to list").problems);
        }
    }
}
