//! Asks Slurm about its nodes through sinfo and scontrol, and parses the answers.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::process::Command;

use gpuwhy_evidence::Absence;

/// A line of sinfo: one node in one partition.
pub(super) struct Row {
    pub name: String,
    /// `None` if the partition is not up.
    pub partition: Option<String>,
    pub state: String,
    pub gpus: u32,
    reason: String,
}

impl Row {
    fn parse(line: &str) -> Option<Self> {
        let fields: Vec<String> = line.splitn(6, '|').map(|field| field.trim().into()).collect();
        let [name, partition, availability, state, gres, reason] = fields.try_into().ok()?;
        let partition = (availability == "up").then(|| partition.trim_end_matches('*').into());
        Some(Self { name, partition, state, gpus: count_gpus(&gres), reason })
    }

    /// Why no job should be sent to the node. `is_ours` means that it is in the user's allocation or
    /// reservation, and `is_named` that the user asked for it.
    pub(super) fn absence(&self, is_ours: bool, is_named: bool) -> Option<Absence> {
        let Self { state, reason, .. } = self;
        let status = match reason.as_str() {
            "none" | "" => format!("Slurm has it as {state}"),
            _ => format!("Slurm has it as {state} ({reason})"),
        };
        // A state is a word with suffixes: `*` for no response; `~`, `%` and `!` for power saving.
        match state.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default() {
            "future" => Some(Absence::skipped(status)),
            // A job would start a machine that costs money.
            word if state.contains(['~', '%', '!']) && word != "down" => {
                (!is_named).then(|| Absence::skipped(format!("it is powered down; {status}")))
            }
            "down" | "inval" | "unknown" => Some(Absence::unreachable(status)),
            _ if state.contains('*') => {
                Some(Absence::unreachable(format!("it is not responding; {status}")))
            }
            "drained" | "draining" | "fail" | "failing" | "maint" | "reserved" | "reboot" => {
                (!is_ours).then(|| Absence::skipped(status))
            }
            _ => None,
        }
    }
}

/// Counts the GPUs in a GRES list such as `gpu:a100:4(S:0,1),gpu:t4:2,shard:8`.
fn count_gpus(gres: &str) -> u32 {
    let count = |entry: &str| entry.split('(').next()?.rsplit(':').next()?.parse().ok();
    let gpus = gres.split(',').filter(|entry| entry.split(':').next() == Some("gpu"));
    gpus.map(|entry| count(entry).unwrap_or(1)).fold(0, u32::saturating_add)
}

fn run(program: &str, arguments: &[&str]) -> io::Result<String> {
    log::debug!("running {program} {arguments:?}");
    // SINFO_PARTITION is a display preference, and would hide nodes.
    match Command::new(program).args(arguments).env_remove("SINFO_PARTITION").output() {
        Ok(output) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into()),
        Ok(output) => {
            let errors = String::from_utf8_lossy(&output.stderr);
            let last_line = errors.lines().last().unwrap_or_default();
            Err(io::Error::other(format!("{program} failed: {last_line}")))
        }
        Err(error) => Err(io::Error::other(format!("cannot run Slurm's {program}: {error}"))),
    }
}

/// Expands a host list such as `n[1-2]`. As for srun, a list with a slash is the path of a file.
pub(super) fn host_names(mut list: String) -> io::Result<BTreeSet<String>> {
    if list.contains('/') {
        let explain = |error| io::Error::other(format!("cannot read {list}: {error}"));
        list = std::fs::read_to_string(&list).map_err(explain)?;
    }
    let lines = list.lines().map(|line| line.split('#').next().unwrap_or_default());
    let list = lines.flat_map(str::split_whitespace).collect::<Vec<_>>().join(",");
    Ok(run("scontrol", &["show", "hostnames", &list])?.lines().map(str::to_owned).collect())
}

/// How many GPUs the current allocation holds on each node.
pub(super) fn allocated_gpus() -> io::Result<BTreeMap<String, u32>> {
    let job = std::env::var("SLURM_JOB_ID").map_err(io::Error::other)?;
    let mut counts = BTreeMap::new();
    // The lines look like `Nodes=n[1-2] CPU_IDs=0 Mem=10 GRES=gpu:a100:1(IDX:0)`.
    for line in run("scontrol", &["--details", "show", "job", &job])?.lines() {
        let field = |name: &str| line.split_whitespace().find_map(|word| word.strip_prefix(name));
        let Some((nodes, gres)) = field("Nodes=").zip(field("GRES=")) else { continue };
        counts.extend(host_names(nodes.into())?.into_iter().map(|name| (name, count_gpus(gres))));
    }
    Ok(counts)
}

/// By default sinfo omits hidden partitions, and those that the user may not use. Their nodes are
/// included if the user chose nodes or a partition, or if no other node has GPUs.
pub(super) fn rows(partition: Option<String>, is_named: bool) -> io::Result<Vec<Row>> {
    let partition = partition.map(|name| format!("--partition={name}"));
    let mut flags = vec!["--noheader", "--Node", "--format=%N|%P|%a|%T|%G|%E"];
    flags.extend(partition.as_deref());
    let mut rows: Vec<Row> = run("sinfo", &flags)?.lines().filter_map(Row::parse).collect();
    if is_named || partition.is_some() || rows.iter().all(|row| row.gpus == 0) {
        let shown: BTreeSet<String> = rows.iter().map(|row| row.name.clone()).collect();
        flags.push("--all");
        let all = run("sinfo", &flags)?;
        rows.extend(all.lines().filter_map(Row::parse).filter(|row| !shown.contains(&row.name)));
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_counted_in_every_form() {
        let mixed = "gpu:a100:4(S:0,1),gpu:t4:2,shard:8";
        let all = ["(null)", "gpu", "gpu:8", mixed, "gpumem:80G", "gpu:1g.10gb:7(S:0)"];
        assert_eq!(all.map(count_gpus), [0, 1, 8, 6, 0, 7]);
    }

    #[test]
    fn only_a_node_that_should_answer_is_unreachable() {
        let of = |state: &str| {
            let row = Row::parse(&format!("n|p*|up|{state}|gpu:1|a|b")).unwrap();
            row.absence(false, false).map(|absence| absence.is_unreachable)
        };
        assert_eq!(["idle", "mixed-", "allocated+", "completing", "idle#"].map(of), [None; 5]);
        assert_eq!(["down", "down*", "idle*", "drained*", "inval"].map(of), [Some(true); 5]);
        assert_eq!(["drained", "idle~", "maint", "reserved", "future"].map(of), [Some(false); 5]);
    }
}
