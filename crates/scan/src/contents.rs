//! The result of scanning one file, folder or archive, and how results are merged.

use std::fmt::Display;
use std::io;

use gpuwhy_evidence::{Binary, Image};
use itertools::Itertools;

use crate::layer::Layer;

/// An input's report lists at most this many problems.
pub(crate) const MAX_PROBLEMS: usize = 200;

/// A file that was not scanned.
#[derive(Clone)]
pub(crate) struct Problem {
    pub(crate) path: String,
    pub(crate) reason: String,
    /// False for what cannot hold GPU code, such as a FIFO or a dangling link.
    pub(crate) may_hide_code: bool,
}

#[derive(Default)]
pub struct Contents {
    pub binaries: Vec<Binary>,
    pub(crate) problems: Vec<Problem>,
    pub(crate) images: Vec<Image>,
    /// For a tar archive, its effect if it turns out to be a layer of an image.
    pub(crate) layer: Option<Box<Layer>>,
    /// For a small file that may describe an image (JSON, or `etc/passwd`), its text.
    pub(crate) document: Option<Vec<u8>>,
}

impl Contents {
    /// For a file that could not be read, which makes the scan incomplete.
    pub(crate) fn error(path: &str, reason: impl Display) -> Self {
        let problem =
            Problem { path: path.into(), reason: reason.to_string(), may_hide_code: true };
        Self { problems: vec![problem], ..Self::default() }
    }

    /// For a file that is listed as skipped, but leaves the scan complete.
    pub(crate) fn skipped(path: &str, reason: &str) -> Self {
        let problem = Problem { path: path.into(), reason: reason.into(), may_hide_code: false };
        Self { problems: vec![problem], ..Self::default() }
    }

    pub(crate) fn or_error(path: &str, scan: impl FnOnce() -> io::Result<Self>) -> Self {
        scan().unwrap_or_else(|error| Self::error(path, error))
    }

    pub(crate) fn add_error(&mut self, path: &str, reason: impl Display) {
        self.merge(Self::error(path, reason));
    }

    /// Whether there is anything other than problems.
    pub(crate) fn has_results(&self) -> bool {
        let is_image_part = self.layer.is_some() || self.document.is_some();
        is_image_part || !self.binaries.is_empty() || !self.images.is_empty()
    }

    /// The `layer` and `document` of `other` are dropped, as they describe that one file.
    pub(crate) fn merge(&mut self, other: Self) {
        self.binaries.extend(other.binaries);
        self.images.extend(other.images);
        self.problems.extend(other.problems);
        if self.problems.len() > 2 * MAX_PROBLEMS {
            self.limit_problems();
        }
    }

    /// Makes the order independent of which thread finished first.
    pub(crate) fn sorted(mut self) -> Self {
        self.binaries.sort_by(|a, b| a.path.cmp(&b.path));
        self.images.sort_by(|a, b| a.path.cmp(&b.path));
        self.limit_problems();
        self
    }

    /// Keeps one problem for each path. Errors and short paths come first.
    fn limit_problems(&mut self) {
        const MORE: &str = "further files";
        self.problems = self.problems.drain(..).unique_by(|problem| problem.path.clone()).collect();
        self.problems.sort_by_cached_key(|Problem { path, may_hide_code, .. }| {
            (!may_hide_code, path.len(), path.clone())
        });
        if self.problems.len() > MAX_PROBLEMS {
            self.problems.retain(|problem| problem.path != MORE);
            self.problems.truncate(MAX_PROBLEMS - 1);
            self.merge(Self::skipped(MORE, "there were too many to list"));
        }
    }
}

impl std::iter::Sum for Contents {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut total = Self::default();
        parts.for_each(|part| total.merge(part));
        total
    }
}
