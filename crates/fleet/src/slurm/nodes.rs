//! Chooses the nodes from the user's srun arguments, and the srun flags for each one.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use gpuwhy_evidence::Absence;

use super::sinfo::{self, Row, host_names};

#[derive(Default)]
pub(super) struct Target {
    pub name: String,
    /// For srun, after the user's arguments.
    pub flags: Vec<String>,
    /// Variables that srun would read as options, and that conflict with `flags`.
    pub removed_variables: &'static [&'static str],
    pub is_busy: bool,
    /// How many GPUs Slurm lists, if the job requests them all. Otherwise 0.
    pub gpus: u32,
    /// Why no job is sent to it.
    pub absence: Option<Absence>,
}

/// These would redirect or label the job's streams, or hide that it is queued.
const FORBIDDEN: [(&str, &str); 6] = [
    ("-l", "--label"),
    ("-Q", "--quiet"),
    ("-i", "--input"),
    ("-o", "--output"),
    ("-e", "--error"),
    ("--pty", "--pty"),
];

/// An allocation passes its GPU request on to each srun through these.
const GPU_VARIABLES: [&str; 8] = [
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
];

/// The last value of an option, given as `-p a`, `-pa`, `--partition a` or `--partition=a`.
fn option(arguments: &[String], short: &str, long: &str) -> Option<String> {
    arguments.iter().enumerate().rev().find_map(|(index, word)| {
        if word == short || word == long {
            return arguments.get(index + 1).cloned();
        }
        word.strip_prefix(&format!("{long}=")).or(word.strip_prefix(short)).map(str::to_owned)
    })
}

/// The host list of the allocation that gpuwhy runs in, if any.
pub(super) fn allocation() -> Option<String> {
    std::env::var_os("SLURM_JOB_ID").and(std::env::var("SLURM_JOB_NODELIST").ok())
}

/// The `named` nodes, or else those with GPUs, or all if Slurm knows of no GPUs. Each has a row for
/// each of its partitions, so a named node that does not exist has none.
fn choose(
    arguments: &[String],
    named: Option<&BTreeSet<String>>,
) -> io::Result<BTreeMap<String, Vec<Row>>> {
    let partition =
        option(arguments, "-p", "--partition").or(std::env::var("SLURM_PARTITION").ok());
    let rows = sinfo::rows(partition, named.is_some())?;
    let knows_gpus = rows.iter().any(|row| row.gpus > 0);
    let mut nodes =
        BTreeMap::from_iter(named.into_iter().flatten().map(|name| (name.clone(), vec![])));
    for row in rows {
        if named.map_or(row.gpus > 0 || !knows_gpus, |names| names.contains(&row.name)) {
            nodes.entry(row.name.clone()).or_default().push(row);
        }
    }
    let excluded = option(arguments, "-x", "--exclude").map(host_names).transpose()?;
    excluded.into_iter().flatten().for_each(|name| drop(nodes.remove(&name)));
    Ok(nodes)
}

/// The chosen nodes, with the idle ones first.
pub(super) fn list(arguments: &[String]) -> io::Result<Vec<Target>> {
    let has = |prefix: &str| arguments.iter().any(|word| word.starts_with(prefix));
    if let Some((_, long)) = FORBIDDEN.iter().find(|(short, long)| has(short) || has(long)) {
        let reason = "gpuwhy talks to the nodes through its streams";
        return Err(io::Error::other(format!("srun's {long} cannot be used here, since {reason}")));
    }
    let in_allocation = allocation().is_some();
    let named =
        option(arguments, "-w", "--nodelist").or(allocation()).map(host_names).transpose()?;
    let user_chose_gpus =
        has("--gres=") || has("--gpus") || has("-G") || arguments.contains(&"--gres".into());
    let is_ours = in_allocation || has("--reservation");
    // By default, srun would ask one node for the GPUs of the whole allocation, or of one task.
    let allocated =
        (in_allocation && !user_chose_gpus).then(sinfo::allocated_gpus).and_then(Result::ok);
    let target = |(name, rows): (String, Vec<Row>)| {
        let Some(first) = rows.first() else {
            let absence = Some(Absence::skipped("sinfo lists no such node"));
            return Target { name, absence, ..Target::default() };
        };
        let flags = vec![format!("--nodelist={name}")];
        let absence = first.absence(is_ours, named.is_some());
        let mut target = Target { name, flags, absence, ..Target::default() };
        if in_allocation {
            target.flags.push("--overlap".to_owned());
            if let Some(&count) = allocated.as_ref().and_then(|counts| counts.get(&target.name)) {
                target.flags.extend((count > 0).then(|| format!("--gpus={count}")));
                target.removed_variables = &GPU_VARIABLES;
            }
            return target;
        }
        let partitions: Vec<&str> =
            rows.iter().filter_map(|row| row.partition.as_deref()).collect();
        if partitions.is_empty() {
            target.absence.get_or_insert(Absence::skipped("its partitions are not up"));
        }
        target.flags.push(format!("--partition={}", partitions.join(",")));
        if first.gpus > 0 && !user_chose_gpus {
            target.gpus = first.gpus;
            target.flags.push(format!("--gres=gpu:{}", first.gpus));
        }
        Target { is_busy: rows.iter().any(|row| !row.state.starts_with("idle")), ..target }
    };
    let mut targets = Vec::from_iter(choose(arguments, named.as_ref())?.into_iter().map(target));
    targets.sort_by_key(|target| target.is_busy);
    Ok(targets)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_is_found_in_every_form() {
        for words in ["-p a", "-pa", "--partition a", "-p b --partition=a"] {
            let words: Vec<String> = words.split(' ').map(str::to_owned).collect();
            assert_eq!(option(&words, "-p", "--partition").as_deref(), Some("a"));
        }
    }
}
