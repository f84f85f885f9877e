//! Proposes the next run: the one that best narrows down the suspects.

use super::wording::{noun, state};
use super::{Row, Step};
use crate::analysis::attributes::{self, Layer, UNSET};
use crate::analysis::compare::differences::MACHINE;
use crate::analysis::compare::{Context, label};
use crate::words;

const LOOK_ELSEWHERE: &str = "Look for what gpuwhy does not record: the code, the data, the cooling, and other users of the machine.";
const TEST_BOTH: &str = "To narrow it down, test both machines, and compare the two reports.\n$ gpuwhy probe --report \"$(hostname).json\"";
/// Changes that cannot be undone for an experiment.
const HARDWARE: [&str; 4] = [MACHINE, attributes::GPU, attributes::GPU_COUNT, "PCIe generation"];

pub(super) fn propose(context: &Context, step: &Step, faults: &str) -> String {
    let [good, bad] = [step.good, step.bad].map(label);
    let one_sided = |row: &&Row| row.of(step.good).is_some() != row.of(step.bad).is_some();
    let names = words::list(context.rows.iter().filter(one_sided).map(|row| &row.name));
    let opening = format!(" Only one of {good} and {bad} shows ");
    let unseen = words::optional(&opening, Some(names), ", which may differ too.");
    let is_all_hardware = step.suspects.iter().all(|row| HARDWARE.contains(&row.name.as_str()));
    match step.suspects.as_slice() {
        _ if is_all_hardware && !faults.is_empty() => {
            format!("Deal with {faults} first, and compare again.")
        }
        [] => format!("{LOOK_ELSEWHERE}{unseen}"),
        _ if is_all_hardware => TEST_BOTH.to_owned(),
        [only] if only.name == attributes::GPUS_USED => {
            format!("See why, in the environment of {bad}.\n$ gpuwhy check")
        }
        [only] if only.layer == Layer::Command => {
            format!("The cause lies in what the command of {bad} does differently.")
        }
        [only] if only.layer == Layer::Variable && only.of(step.good) == Some(UNSET) => {
            format!("Unset {} again, unless you need it.{unseen}", only.name)
        }
        [only] => {
            format!("Go back to {}, unless you need the change.{unseen}", state(only, step.good))
        }
        all if step.is_joint => format!("Undo any one of {}.", step.states(all)),
        all => bisect(context, step, all, &unseen),
    }
}

/// Proposes a run with half of the changes undone, split between two layers where possible.
fn bisect(context: &Context, step: &Step, all: &[&Row], unseen: &str) -> String {
    let boundaries = (1..all.len()).filter(|at| all[at - 1].layer != all[*at].layer);
    let cut = match all[0].layer {
        Layer::Machine => boundaries.min(),
        _ => boundaries.min_by_key(|at| at.abs_diff(all.len() / 2)),
    };
    // A machine's hardware cannot be exchanged in parts, but its driver can.
    let cut = cut.or((all[0].name == attributes::DRIVER).then_some(1));
    let (lower, upper) = all.split_at(cut.unwrap_or(all.len() / 2));
    let is_fixed = |row: &&Row| row.layer == Layer::Machine && row.name != attributes::DRIVER;
    if lower.iter().any(is_fixed) && upper[0].layer == Layer::Machine {
        return TEST_BOTH.to_owned();
    }
    // Keep the newer driver: it runs old software, but an old one may not run new software.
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
    // A ready command can be given if only variables differ, and the job's command is known.
    let evidence = &context.sides[step.bad].evidence;
    let only_variables = all.iter().all(|row| row.layer == Layer::Variable);
    let job = evidence.job.as_ref().filter(|_| evidence.repeats.is_none());
    if let Some(job) = job.filter(|_| only_variables) {
        let mut settings: Vec<(&Row, usize)> = kept.iter().map(|row| (*row, step.bad)).collect();
        settings.extend(undone.iter().map(|row| (*row, step.good)));
        // `env` takes its options first.
        settings.sort_by_key(|(row, side)| row.of(*side) != Some(UNSET));
        let setting = |(row, side): &(&Row, usize)| match row.of(*side).unwrap_or_default() {
            UNSET => format!("-u {}", words::shell(&row.name)),
            value => words::shell(&format!("{}={value}", row.name)),
        };
        let command = job.command.iter().skip_while(|word| *word == "env" || word.contains('='));
        let parts = settings.iter().map(setting).chain(command.map(|word| words::shell(word)));
        text += &format!("\n$ gpuwhy run --report third.json -- env {}", words::join(parts, " "));
    }
    text
}
