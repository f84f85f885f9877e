//! What a report shows of one machine, for each format to draw.

use gpuwhy_diagnose::analysis::job;
use gpuwhy_evidence::{Evidence, Job};

use crate::grid::Grid;
use crate::layout::{Lines, Table};
use crate::pairs::Matrix;
use crate::{Report, blas, inventory, probe};

pub(crate) struct Snapshot<'a> {
    /// Counted from 1; present when the report has several.
    pub number: Option<usize>,
    pub evidence: &'a Evidence,
    pub inventory: Lines,
    pub job: Option<&'a Job>,
    /// The verdict on each file for each GPU. Absent for a job, whose section describes its files.
    pub grid: Option<Grid>,
}

impl<'a> Snapshot<'a> {
    pub(crate) fn all(report: &'a Report) -> impl Iterator<Item = Self> {
        (1..).zip(report.snapshots()).map(|(number, evidence)| {
            let job = job::profiled(evidence);
            Self {
                number: (!report.other_snapshots.is_empty()).then_some(number),
                evidence,
                inventory: inventory::lines(evidence, report.node.as_deref()),
                grid: if job.is_none() { Grid::of(evidence) } else { None },
                job,
            }
        })
    }

    /// For text and Markdown. HTML draws the rates between GPUs as heat maps.
    pub(crate) fn tables(&self) -> Vec<Table> {
        let rates = probe::rates(self.evidence).into_iter().map(Matrix::into_table);
        let tables = [blas::tables(self.evidence), probe::tables(self.evidence)];
        tables.into_iter().flatten().chain(rates).collect()
    }
}
