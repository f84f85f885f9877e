//! Rates between pairs of GPUs, as a matrix.

use gpuwhy_diagnose::analysis::probe::wording;
use gpuwhy_diagnose::analysis::topology;
use gpuwhy_evidence::{Evidence, Measure};

use crate::table::{Row, Table};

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
        let row = |((_, name), cells): (&(String, String), Vec<Cell>)| Row {
            cells: [name.clone()]
                .into_iter()
                .chain(cells.into_iter().map(|own| own.text))
                .collect(),
            details: Vec::new(),
        };
        let numbers = self.gpus.iter().map(|(number, _)| number.clone());
        Table {
            title: Some(self.title),
            headings: [String::new()].into_iter().chain(numbers).collect(),
            rows: self.gpus.iter().zip(self.cells).map(row).collect(),
        }
    }
}

/// Those of a pasted benchmark.
pub(crate) fn pasted(evidence: &Evidence) -> Vec<Matrix> {
    let measures = [
        (Measure::DirectGbPerSecond, "Direct copies from row to column, in GB/s"),
        (Measure::StagedGbPerSecond, "Copies staged through the host, in GB/s"),
        (Measure::DirectBothWaysGbPerSecond, "Direct copies both ways at once, in GB/s"),
    ];
    let matrix = |(measure, title): (Measure, &str)| {
        let all = || topology::measured(evidence, measure).filter(|own| own.from != own.to);
        let mut numbers: Vec<u32> = all().flat_map(|own| [own.from, own.to]).collect();
        numbers.sort();
        numbers.dedup();
        numbers.truncate(64);
        let cell = |ends| match all().find(|own| (own.from, own.to) == ends) {
            Some(own) => Cell { rate: Some(own.value), ..Cell::plain(wording::number(own.value)) },
            None => Cell::plain("."),
        };
        let row = |from: &u32| numbers.iter().map(|to| cell((*from, *to))).collect();
        (!numbers.is_empty()).then(|| Matrix {
            title: title.to_owned(),
            gpus: numbers.iter().map(|own| (own.to_string(), format!("GPU {own}"))).collect(),
            cells: numbers.iter().map(row).collect(),
        })
    };
    measures.into_iter().filter_map(matrix).collect()
}
