//! nvidia-smi's table. Its cells have kept their order since 2012 while their widths have changed
//! often, so it is read cell by cell, and a row may be wrapped or pasted without its header.

use gpuwhy_evidence::{PciAddress, Process};

use super::leading_number;
use super::smi_fields::{Field, GpuDraft, program_name};
use crate::sink::Sink;
use crate::spot::{Spot, head};

/// The end of a bus id, and the display column that follows it.
pub(crate) const ROW_ANCHORS: [&str; 3] = [".0 Off", ".0 On", ".0 N/A"];
const DRIVER_MODES: [&str; 7] = ["On", "Off", "TCC", "WDDM", "MCDM", "N/A", "ERR!"];

fn words(cell: &str) -> Vec<&str> {
    cell.split_ascii_whitespace().collect()
}

pub(crate) fn gpu_row(_: &str, spot: Spot, sink: &mut Sink) -> Option<()> {
    let mut earlier = spot.before().rsplit('|');
    let address: PciAddress = earlier.next()?.trim().parse().ok()?;
    let identity = words(earlier.next()?);
    let (index, mut name) = identity.split_first()?;
    let mut draft = GpuDraft::default();
    draft.gpu.index = Some(index.parse().ok()?);
    draft.gpu.address = Some(address);
    if let Some((mode, rest)) = name.split_last().filter(|(mode, _)| DRIVER_MODES.contains(mode)) {
        draft.set(Field::Persistence, mode, spot);
        name = rest;
    }
    draft.set(Field::Name, &name.join(" "), spot);

    let after = head(spot.after(), 600);
    let mut cells = after.split('|').skip(1).map(words).take_while(|cell| !is_rule(cell));
    if let Some([errors]) = cells.next().as_deref() {
        draft.set(Field::VolatileErrors, errors, spot);
    }
    for cell in cells.take(8) {
        match cell.as_slice() {
            // The next GPU's row, in a paste without rules.
            [first, _] if first.parse::<PciAddress>().is_ok() => break,
            [_fan, temperature, state, ..]
                if temperature.ends_with('C') && state.starts_with('P') =>
            {
                draft.set(Field::Temperature, temperature, spot);
                draft.set(Field::State, state, spot);
            }
            [.., used, "/", total] if total.ends_with('B') => {
                draft.set(Field::MemoryUsed, used, spot);
                draft.set(Field::MemoryTotal, total, spot);
            }
            [utilization, mode @ ..]
                if draft.has(Field::MemoryUsed) && !draft.has(Field::Utilization) =>
            {
                draft.set(Field::Utilization, utilization, spot);
                draft.set(Field::ComputeMode, &mode.join(" "), spot);
            }
            [mig @ ("Enabled" | "Disabled")] => draft.set(Field::Mig, mig, spot),
            _ => {}
        }
    }
    sink.recognised("nvidia-smi");
    sink.evidence.add_gpu(draft.finish());
    Some(())
}

fn is_rule(cell: &[&str]) -> bool {
    cell.iter().any(|word| word.contains("+--"))
}

pub(crate) fn processes(_: &str, spot: Spot, sink: &mut Sink) -> Option<()> {
    spot.before_in_line().contains("PID").then_some(())?;
    let mut found: Vec<(u32, Process)> = Vec::new();
    for cell in spot.after().split('|').map(words).take_while(|cell| !is_rule(cell)) {
        found.extend(process(&cell));
    }
    sink.recognised("nvidia-smi");
    for gpu in &mut sink.evidence.gpus {
        let own = found.iter().filter(|(index, _)| Some(*index) == gpu.index);
        gpu.processes = own.map(|(_, process)| process.clone()).collect();
    }
    Some(())
}

/// `GPU [GI CI] PID [Type] name memory`: the first gained its instances in 2020, its type in 2015.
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
    Some((
        index.parse().ok()?,
        Process { pid: Some(pid), name: Some(name), memory_mib: leading_number(memory) },
    ))
}
