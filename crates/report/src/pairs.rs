//! The copy rates between pairs of GPUs, as a matrix.

use std::collections::BTreeSet;

use gpuwhy_diagnose::analysis::probe::wording::number;
use gpuwhy_diagnose::analysis::topology;
use gpuwhy_evidence::{Evidence, Measure};

use crate::layout::{Row, Table};

pub(crate) const DIRECT_TITLE: &str = "Direct copies from row to column, in GB/s";
pub(crate) const STAGED_TITLE: &str = "Copies staged through the host, in GB/s";

pub(crate) struct Matrix {
    pub title: String,
    /// Each GPU's number, and its name in full.
    pub gpus: Vec<(String, String)>,
    /// By row, then column.
    pub cells: Vec<Vec<Cell>>,
}

#[derive(Default)]
pub(crate) struct Cell {
    pub text: String,
    pub rate: Option<f64>,
    pub is_faulty: bool,
}

impl Cell {
    pub(crate) fn plain(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }
}

impl Matrix {
    pub(crate) fn into_table(self) -> Table {
        let headings: Vec<&str> =
            [""].into_iter().chain(self.gpus.iter().map(|(number, _)| number.as_str())).collect();
        let rows = self.gpus.iter().zip(self.cells).map(|((_, name), cells)| {
            Row::new(name.clone(), cells.into_iter().map(|cell| cell.text))
        });
        Table::new(Some(self.title), &headings, rows.collect())
    }
}

/// The matrices of a benchmark whose output was pasted.
pub(crate) fn pasted(evidence: &Evidence) -> Vec<Matrix> {
    let measures = [
        (Measure::DirectGbPerSecond, DIRECT_TITLE),
        (Measure::StagedGbPerSecond, STAGED_TITLE),
        (Measure::DirectBothWaysGbPerSecond, "Direct copies both ways at once, in GB/s"),
    ];
    let matrix = |(measure, title): (Measure, &str)| {
        let all = || topology::measured(evidence, measure).filter(|pair| pair.from != pair.to);
        let numbers: BTreeSet<u32> = all().flat_map(|pair| [pair.from, pair.to]).collect();
        let numbers: Vec<u32> = numbers.into_iter().take(64).collect();
        let cell = |ends| match all().find(|pair| (pair.from, pair.to) == ends) {
            Some(pair) => Cell { rate: Some(pair.value), ..Cell::plain(number(pair.value)) },
            None => Cell::plain("."),
        };
        let row = |from: &u32| numbers.iter().map(|to| cell((*from, *to))).collect();
        (!numbers.is_empty()).then(|| Matrix {
            title: title.to_owned(),
            gpus: numbers.iter().map(|gpu| (gpu.to_string(), format!("GPU {gpu}"))).collect(),
            cells: numbers.iter().map(row).collect(),
        })
    };
    measures.into_iter().filter_map(matrix).collect()
}
