//! `nvidia-smi --query-gpu`, with its columns taken from the header or else from the command.

use std::sync::LazyLock;

use gpuwhy_evidence::{Fact, Version};
use regex::Regex;

use super::smi_fields::{Field, GpuDraft};
use super::{Parser, regex};
use crate::prefix::Margin;
use crate::sink::Sink;
use crate::spot::Spot;

pub(crate) const NAME_ANCHORS: [&str; 7] =
    ["NVIDIA A", "NVIDIA B", "NVIDIA G", "NVIDIA H", "NVIDIA L", "NVIDIA RTX", "Tesla"];
const COMMAND: &str = "--query-gpu=";
/// Rows with no identifying column are counted as GPUs up to here; more are a query in a loop.
const MAX_UNNAMED_ROWS: u32 = 16;
/// A shorter line was not cut off by a mail program or a terminal.
const MIN_WRAPPED_BYTES: usize = 30;

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Field(Field),
    Driver,
    Time,
    Other,
}

fn column(heading: &str) -> Column {
    let name = heading.split(" [").next().unwrap_or_default().trim();
    Column::Field(match name {
        "driver_version" => return Column::Driver,
        "timestamp" => return Column::Time,
        "name" | "gpu_name" => Field::Name,
        "index" => Field::Index,
        "pci.bus_id" | "gpu_bus_id" => Field::Address,
        "uuid" | "gpu_uuid" => Field::Uuid,
        "compute_cap" => Field::Capability,
        "persistence_mode" => Field::Persistence,
        "compute_mode" => Field::ComputeMode,
        "mig.mode.current" => Field::Mig,
        "pstate" => Field::State,
        "utilization.gpu" => Field::Utilization,
        "memory.used" => Field::MemoryUsed,
        "memory.total" => Field::MemoryTotal,
        "temperature.gpu" => Field::Temperature,
        "pcie.link.gen.current" | "pcie.link.gen.gpucurrent" => Field::Generation,
        "pcie.link.gen.max" => Field::MaxGeneration,
        "pcie.link.gen.gpumax" => Field::DeviceMaxGeneration,
        "pcie.link.width.current" => Field::Lanes,
        "pcie.link.width.max" => Field::MaxLanes,
        "clocks.sm" | "clocks.current.sm" | "clocks.gr" | "clocks.current.graphics" => {
            Field::SmClock
        }
        "clocks.max.sm" | "clocks.max.gr" | "clocks.max.graphics" => Field::MaxSmClock,
        "power.limit" | "enforced.power.limit" => Field::PowerLimit,
        "power.default_limit" => Field::DefaultPowerLimit,
        "ecc.errors.uncorrected.volatile.total" => Field::VolatileErrors,
        "ecc.errors.uncorrected.aggregate.total" => Field::AggregateErrors,
        "retired_pages.pending" | "remapped_rows.pending" => Field::RepairPending,
        "remapped_rows.failure" => Field::RepairFailed,
        "gpu_recovery_action" => Field::RecoveryAction,
        "fabric.state" => Field::FabricState,
        _ => match name.split_once("_reasons.") {
            Some((_, "active")) => Field::ReasonMask,
            Some((_, reason)) => Field::any_reason(reason),
            None => return Column::Other,
        },
    })
}

/// Spreadsheets save the same table with semicolons and quotes.
fn cells(line: &str) -> impl Iterator<Item = &str> {
    line.split([',', ';']).map(|cell| cell.trim_matches([' ', '"']))
}

fn is_heading(cell: &str) -> bool {
    let name = cell.split(" [").next().unwrap_or_default();
    !name.is_empty()
        && name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b"._".contains(&b))
}

fn header(line: &str) -> Option<Vec<Column>> {
    let columns: Vec<Column> =
        cells(line).map(|cell| is_heading(cell).then(|| column(cell))).collect::<Option<_>>()?;
    columns
        .iter()
        .any(|column| matches!(column, Column::Field(_) | Column::Driver))
        .then_some(columns)
}

#[derive(Default)]
pub(crate) struct SmiCsv {
    columns: Vec<Column>,
    margin: Margin,
    /// Lines of the header that are still to come.
    header_lines: usize,
    /// Lines that may still pass before the next row.
    patience: u32,
    /// The start of a row that was wrapped.
    unfinished_row: String,
    unnamed_rows: u32,
    second: String,
}

impl SmiCsv {
    fn row(&mut self, text: &str, line: Spot, sink: &mut Sink) -> Option<()> {
        let values: Vec<&str> = cells(text).collect();
        let fits =
            values.len() == self.columns.len() && values.iter().all(|value| value.len() <= 80);
        (fits && !text.contains(['$', '|', '='])).then_some(())?;
        let mut draft = GpuDraft::default();
        for (column, value) in self.columns.iter().zip(values) {
            match column {
                Column::Field(Field::Name) if !is_gpu_name(value) => return None,
                Column::Field(field) => draft.set(*field, value, line),
                Column::Driver => sink.driver(Fact::new(
                    driver_version(value)?,
                    line.saying(format!("driver {value}")),
                )),
                Column::Time => {
                    let second = value.split('.').next().unwrap_or_default();
                    if second != self.second {
                        (self.second, self.unnamed_rows) = (second.to_owned(), 0);
                    }
                }
                Column::Other => {}
            }
        }
        let mut gpu = draft.finish();
        if !gpu.is_located() && gpu.uuid.is_none() {
            // A line of prose has the right number of commas too.
            text.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase()).then_some(())?;
            gpu.index = Some(self.unnamed_rows % MAX_UNNAMED_ROWS);
            self.unnamed_rows = self.unnamed_rows.wrapping_add(1);
        }
        sink.recognised("nvidia-smi --query-gpu");
        sink.evidence.add_gpu(gpu);
        Some(())
    }
}

fn driver_version(text: &str) -> Option<Version> {
    text.parse().ok().filter(|version: &Version| {
        (100..1000).contains(&version.major()) && version.precision() > 1
    })
}

fn is_gpu_name(text: &str) -> bool {
    static NAME: LazyLock<Regex> =
        LazyLock::new(|| regex(&format!("^{}[A-Za-z0-9 .()-]*$", crate::pattern::GPU_NAME_START)));
    NAME.is_match(text)
}

impl Parser for SmiCsv {
    fn anchors(&self) -> Vec<&'static str> {
        vec![
            COMMAND,
            "driver_version",
            "utilization.gpu",
            "temperature.gpu",
            "memory.total",
            "memory.used",
            "compute_cap",
            "compute_mode",
            "pci.bus_id",
            "gpu_bus_id",
            "pcie.link.",
            "_reasons.",
            "ecc.errors.",
            "index, name",
        ]
    }

    fn anchor(&mut self, phrase: &'static str, spot: Spot, _: &mut Sink) -> bool {
        if phrase == COMMAND {
            let Some(columns) = spot.after().split([' ', '\n']).next().and_then(header) else {
                return false;
            };
            *self = Self { columns, header_lines: 1, patience: 1, ..Self::default() };
            return true;
        }
        if self.header_lines > 0 {
            // Another heading of the header that is being read.
            return true;
        }
        let first_cell = spot.before_in_line().split([',', ';']).next().unwrap_or_default();
        let margin = Margin::new(first_cell.split(" [").next().unwrap_or_default());
        let (text, header_lines) = unwrapped_header(spot, &margin);
        let Some(columns) = header(&text) else { return false };
        *self = Self { columns, margin, header_lines, patience: 1, ..Self::default() };
        true
    }

    fn line(&mut self, line: Spot, sink: &mut Sink) -> bool {
        if self.header_lines > 0 {
            self.header_lines -= 1;
            return true;
        }
        let text = self.margin.strip(line.line_text());
        let started = std::mem::take(&mut self.unfinished_row);
        let joined = || format!("{started} {text}");
        if self.row(text, line, sink).is_some()
            || !started.is_empty() && self.row(&joined(), line, sink).is_some()
        {
            // The end of a wrapped last cell may follow.
            self.patience = u32::from(text.len() >= MIN_WRAPPED_BYTES || !started.is_empty());
            return true;
        }
        let is_wrapped = text.len() >= MIN_WRAPPED_BYTES && text.contains(',');
        if is_wrapped && cells(joined().trim_end_matches(',')).count() < self.columns.len() {
            self.unfinished_row = joined().trim_start().to_owned();
            return true;
        }
        self.patience.checked_sub(1).map(|left| self.patience = left).is_some()
    }
}

/// The whole header that the spot is in, and how many of its lines are this one or later.
fn unwrapped_header(spot: Spot, margin: &Margin) -> (String, usize) {
    let continues = |above: &str, below: &str| above.ends_with(',') || below.starts_with('[');
    let mut text = margin.strip(spot.line_text()).to_owned();
    for above in spot.before().rsplit('\n').skip(1).map(|line| margin.strip(line)) {
        if !continues(above, &text) || !cells(above.trim_end_matches(',')).all(is_heading) {
            break;
        }
        text = format!("{above} {text}");
    }
    let mut lines = 1;
    for below in spot.after().lines().skip(1).map(|line| margin.strip(line)) {
        if !continues(&text, below) {
            break;
        }
        (text, lines) = (format!("{text} {below}"), lines + 1);
    }
    (text, lines)
}

/// `--format=csv,noheader` pasted without its command: a name and a driver are still plain to see.
pub(crate) fn row_without_header(_: &str, spot: Spot, sink: &mut Sink) -> Option<()> {
    let line = spot.line_text();
    let could_add = sink.evidence.driver.version.is_none() || sink.evidence.gpus.is_empty();
    (could_add && line.len() < 200).then_some(())?;
    let version = cells(line).find_map(driver_version).filter(|version| version.major() >= 300)?;
    let name = cells(line).find(|cell| is_gpu_name(cell))?;
    // A unitless reading such as 350.00 watts looks like a driver, but has a header or a command.
    (!spot.before().contains("power") && !version.to_string().ends_with(".00")).then_some(())?;
    if sink.evidence.driver.version.is_none() {
        sink.driver(Fact::new(version, spot.quote()));
    }
    if sink.evidence.gpus.is_empty() {
        let mut draft = GpuDraft::default();
        draft.set(Field::Name, name, spot);
        sink.recognised("nvidia-smi --query-gpu");
        sink.evidence.add_gpu(draft.finish());
    }
    Some(())
}
