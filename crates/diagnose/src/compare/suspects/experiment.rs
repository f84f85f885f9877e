//! The one run that tells most about a list of suspects.

use super::wording::{noun, state};
use super::{Row, Step};
use crate::analysis::attributes::{self, Layer};
use crate::compare::differences::MACHINE;
use crate::compare::{Study, label};
use crate::words;

const TEST_BOTH: &str = "To narrow it down, test both machines, and compare the two reports.\n$ gpuwhy probe --report \"$(hostname).json\"";
/// Nobody can go back on these.
const HARDWARE: [&str; 4] = [MACHINE, attributes::GPU, attributes::GPU_COUNT, "PCIe generation"];

fn is_hardware(row: &Row) -> bool {
    HARDWARE.contains(&row.name.as_str())
}

pub(super) fn propose(study: &Study, step: &Step, faults: &str) -> String {
    let [good, bad] = [step.good, step.bad].map(label);
    let unseen = || {
        let one_sided = |row: &&Row| row.of(step.good).is_some() != row.of(step.bad).is_some();
        match words::list(study.rows.iter().filter(one_sided).map(|row| &row.name)) {
            names if names.is_empty() => names,
            names => format!(" Only one of {good} and {bad} shows {names}, which may differ too."),
        }
    };

    match step.suspects.as_slice() {
        all if !faults.is_empty() && all.iter().all(|row| is_hardware(row)) => format!("Deal with {faults} first, and compare again."),
        [] => "Look for what gpuwhy does not record: the code, the data, the cooling, and other users of the machine.".to_owned() + &unseen(),
        all if all.iter().all(|row| is_hardware(row)) => TEST_BOTH.to_owned(),
        [only] if only.name == attributes::GPUS_USED => format!("See why, in the environment of {bad}.\n$ gpuwhy check"),
        [only] if only.layer == Layer::Command => format!("The cause lies in what the command of {bad} does differently."),
        [only] if only.layer == Layer::Variable && only.of(step.good) == Some(attributes::UNSET) => format!("Unset {} again, unless you need it.{}", only.name, unseen()),
        [only] => format!("Go back to {}, unless you need the change.{}", state(only, step.good), unseen()),
        all if step.is_joint => format!("Undo any one of {}.", step.states(all)),
        all => separate(study, step, all, &unseen()),
    }
}

/// Halves the suspects, between two layers where it can.
fn separate(study: &Study, step: &Step, all: &[&Row], unseen: &str) -> String {
    let boundaries = (1..all.len()).filter(|at| all[at - 1].layer != all[*at].layer);
    let cut = match all[0].layer {
        Layer::Machine => boundaries.min(),
        _ => boundaries.min_by_key(|at| at.abs_diff(all.len() / 2)),
    };
    // A machine's hardware cannot be exchanged in parts, but its driver can.
    let cut = cut.or((all[0].name == attributes::DRIVER).then_some(1));
    let (lower, upper) = all.split_at(cut.unwrap_or(all.len() / 2));
    if lower.iter().any(|row| row.layer == Layer::Machine && row.name != attributes::DRIVER)
        && upper[0].layer == Layer::Machine
    {
        return TEST_BOTH.to_owned();
    }
    // A new driver runs old software, but not the other way round.
    let is_downgrade = lower.iter().any(|row| {
        row.name == attributes::DRIVER && row.version(step.bad) < row.version(step.good)
    });
    let (kept, undone) = if is_downgrade { (upper, lower) } else { (lower, upper) };
    let names = |rows: &[&Row]| words::list(rows.iter().map(|row| noun(row)));
    let mut text = format!(
        "To separate them, run it once more with {} and {}. If it is then like {}, the cause is {}; if like {}, {}.{unseen}",
        step.states(kept),
        words::list(undone.iter().map(|row| state(row, step.good))),
        label(step.bad),
        names(kept),
        label(step.good),
        names(undone),
    );
    let job = study.sides[step.bad].evidence.job.as_ref();
    let is_direct = study.sides[step.bad].evidence.repeats.is_none();
    if let Some(job) =
        job.filter(|_| is_direct && all.iter().all(|row| row.layer == Layer::Variable))
    {
        let mut settings: Vec<(&Row, usize)> = kept.iter().map(|row| (*row, step.bad)).collect();
        settings.extend(undone.iter().map(|row| (*row, step.good)));
        // `env` takes its options first.
        settings.sort_by_key(|(row, side)| row.of(*side) != Some(attributes::UNSET));
        let setting = |(row, side): &(&Row, usize)| match row.of(*side).unwrap_or_default() {
            attributes::UNSET => format!("-u {}", words::shell(&row.name)),
            value => words::shell(&format!("{}={value}", row.name)),
        };
        let own = job.command.iter().skip_while(|word| *word == "env" || word.contains('='));
        let parts: Vec<String> =
            settings.iter().map(setting).chain(own.map(|word| words::shell(word))).collect();
        text += &format!("\n$ gpuwhy run --report third.json -- env {}", parts.join(" "));
    }
    text
}
