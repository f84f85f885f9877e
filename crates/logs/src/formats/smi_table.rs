//! nvidia-smi's table. Its cells have kept their order since 2012 while their widths have changed
//! often, so it is read cell by cell, and a row may be wrapped or pasted without its header.

use gpuwhy_evidence::{PciAddress, Process};

use super::leading_number;
use super::smi_fields::{Field, GpuBuilder, program_name};
use crate::sink::Sink;
use crate::span::{Span, head};

/// The end of a bus id, and the display column that follows it.
pub(crate) const ROW_ANCHORS: [&str; 3] = [".0 Off", ".0 On", ".0 N/A"];
const DRIVER_MODES: [&str; 7] = ["On", "Off", "TCC", "WDDM", "MCDM", "N/A", "ERR!"];

fn words(cell: &str) -> Vec<&str> {
    cell.split_ascii_whitespace().collect()
}

pub(crate) fn gpu_row(_: &str, span: Span, sink: &mut Sink) -> Option<()> {
    let mut earlier = span.before().rsplit('|');
    let address: PciAddress = earlier.next()?.trim().parse().ok()?;
    let identity = words(earlier.next()?);
    let (index, mut name) = identity.split_first()?;
    let mut builder = GpuBuilder::default();
    builder.gpu.index = Some(index.parse().ok()?);
    builder.gpu.address = Some(address);
    if let Some((mode, rest)) = name.split_last().filter(|(mode, _)| DRIVER_MODES.contains(mode)) {
        builder.set(Field::Persistence, mode, span);
        name = rest;
    }
    builder.set(Field::Name, &name.join(" "), span);

    let after = head(span.after(), 600);
    let mut cells = after.split('|').skip(1).map(words).take_while(|cell| !is_border(cell));
    if let Some([errors]) = cells.next().as_deref() {
        builder.set(Field::VolatileErrors, errors, span);
    }
    for cell in cells.take(8) {
        match cell.as_slice() {
            // The next GPU's row, in a paste without borders.
            [first, _] if first.parse::<PciAddress>().is_ok() => break,
            [_fan, temperature, state, ..]
                if temperature.ends_with('C') && state.starts_with('P') =>
            {
                builder.set(Field::Temperature, temperature, span);
                builder.set(Field::State, state, span);
            }
            [.., used, "/", total] if total.ends_with('B') => {
                builder.set(Field::MemoryUsed, used, span);
                builder.set(Field::MemoryTotal, total, span);
            }
            [utilization, mode @ ..]
                if builder.has(Field::MemoryUsed) && !builder.has(Field::Utilization) =>
            {
                builder.set(Field::Utilization, utilization, span);
                builder.set(Field::ComputeMode, &mode.join(" "), span);
            }
            [mig @ ("Enabled" | "Disabled")] => builder.set(Field::Mig, mig, span),
            _ => {}
        }
    }
    builder.record("nvidia-smi", sink);
    Some(())
}

fn is_border(cell: &[&str]) -> bool {
    cell.iter().any(|word| word.contains("+--"))
}

pub(crate) fn processes(_: &str, span: Span, sink: &mut Sink) -> Option<()> {
    if !span.before_in_line().contains("PID") {
        return None;
    }
    let cells = span.after().split('|').map(words).take_while(|cell| !is_border(cell));
    let found: Vec<(u32, Process)> = cells.filter_map(|cell| process(&cell)).collect();
    for gpu in &mut sink.evidence_from("nvidia-smi").gpus {
        let on_gpu = found.iter().filter(|(index, _)| Some(*index) == gpu.index);
        gpu.processes = on_gpu.map(|(_, process)| process.clone()).collect();
    }
    Some(())
}

/// Reads `GPU [GI CI] PID [Type] name memory`. Type was added in 2015, GI and CI in 2020.
fn process(cell: &[&str]) -> Option<(u32, Process)> {
    let (index, rest) = cell.split_first()?;
    let (memory, rest) = rest.split_last()?;
    let numbers =
        rest.iter().take_while(|word| **word == "N/A" || word.parse::<u32>().is_ok()).count();
    let pid = rest.get(numbers.checked_sub(1)?)?.parse().ok()?;
    let name = match &rest[numbers..] {
        ["G" | "C+G" | "M+G" | "M+C+G", ..] => return None,
        ["C" | "M" | "M+C", name, ..] | [name, ..] => program_name(name),
        [] => return None,
    };
    let process = Process { pid: Some(pid), name: Some(name), memory_mib: leading_number(memory) };
    Some((index.parse().ok()?, process))
}
