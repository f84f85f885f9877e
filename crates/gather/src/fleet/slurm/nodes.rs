//! Which nodes Slurm has, and how to ask for each.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::process::{Command, Stdio};

use gpuwhy_evidence::Absence;

pub struct Target {
    pub name: String,
    /// For srun, after the user's own.
    pub flags: Vec<String>,
    pub is_busy: bool,
    /// Why it is not worth asking.
    pub absence: Option<Absence>,
}

/// A node in one partition.
struct Line {
    name: String,
    partition: String,
    is_open: bool,
    state: String,
    gpus: u32,
    reason: String,
}

/// The value of an option among srun's arguments, in any of its four forms. The last one counts.
fn option(arguments: &[String], short: &str, long: &str) -> Option<String> {
    let value = |(position, word): (usize, &String)| match word.as_str() {
        _ if word == short || word == long => arguments.get(position + 1).cloned(),
        _ => word
            .strip_prefix(long)
            .and_then(|rest| rest.strip_prefix('='))
            .or(word.strip_prefix(short))
            .map(str::to_owned),
    };
    arguments.iter().enumerate().rev().find_map(value)
}

/// Of `gpu:a100:4(S:0,1),gpu:t4:2,shard:8`.
fn gpus(resources: &str) -> u32 {
    let count = |own: &str| {
        let rest =
            own.strip_prefix("gpu").filter(|rest| rest.is_empty() || rest.starts_with(':'))?;
        Some(rest.split('(').next()?.rsplit(':').next()?.parse().unwrap_or(1))
    };
    resources.split(',').filter_map(count).fold(0, u32::saturating_add)
}

fn line(text: &str) -> Option<Line> {
    let [name, partition, availability, state, resources, reason] =
        text.splitn(6, '|').map(str::trim).collect::<Vec<_>>().try_into().ok()?;
    let [name, partition, state, reason] = [name, partition, state, reason].map(str::to_owned);
    Some(Line {
        name,
        partition,
        is_open: availability == "up",
        state,
        gpus: gpus(resources),
        reason,
    })
}

fn sinfo(filters: &[String]) -> io::Result<Vec<Line>> {
    let mut command = Command::new("sinfo");
    command
        .args(["--noheader", "--Node", "--format=%N|%P|%a|%T|%G|%E"])
        .args(filters)
        .stdin(Stdio::null());
    let output = command
        .output()
        .map_err(|error| io::Error::other(format!("cannot run Slurm's sinfo: {error}")))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!(
            "sinfo failed: {}",
            said.lines().last().unwrap_or_default()
        )));
    }
    Ok(String::from_utf8_lossy(&output.stdout).lines().filter_map(line).collect())
}

/// A state is a word and some marks: `*` for no response, `~` for powered down, and others.
fn absence(line: &Line, is_ours: bool, is_named: bool) -> Option<Absence> {
    let word = line.state.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default();
    let reason = if ["none", ""].contains(&line.reason.as_str()) {
        String::new()
    } else {
        format!(" ({})", line.reason)
    };
    let said = format!("Slurm has it as {}{reason}", line.state);
    match word {
        "future" => Some(Absence::excused(said)),
        // Asking would start a machine that costs money.
        _ if line.state.contains(['~', '%', '!']) && word != "down" => {
            (!is_named).then(|| Absence::excused(format!("it is powered down; {said}")))
        }
        "down" | "fail" | "failing" | "inval" | "unknown" => Some(Absence::unreachable(said)),
        _ if line.state.contains('*') => {
            Some(Absence::unreachable(format!("it is not responding; {said}")))
        }
        "drained" | "draining" | "maint" | "reserved" | "reboot" if !is_ours => {
            Some(Absence::excused(said))
        }
        _ => None,
    }
}

/// The nodes of this allocation, if gpuwhy runs in one.
pub fn allocation() -> Option<String> {
    std::env::var_os("SLURM_JOB_ID")?;
    std::env::var("SLURM_JOB_NODELIST").ok()
}

/// The nodes with GPUs, or if Slurm knows of none, all; the idle ones first. `arguments` are the user's for srun.
pub fn list(arguments: &[String]) -> io::Result<Vec<Target>> {
    let allocation = allocation();
    let named = option(arguments, "-w", "--nodelist").or(allocation.clone());
    let partition =
        option(arguments, "-p", "--partition").or(std::env::var("SLURM_PARTITION").ok());
    let filters = [
        named.as_ref().map(|own| format!("--nodes={own}")),
        partition.as_ref().map(|own| format!("--partition={own}")),
    ];
    let mut lines = sinfo(&filters.into_iter().flatten().collect::<Vec<_>>())?;
    if let Some(excluded) = option(arguments, "-x", "--exclude") {
        let excluded: BTreeSet<String> =
            sinfo(&[format!("--nodes={excluded}")])?.into_iter().map(|own| own.name).collect();
        lines.retain(|own| !excluded.contains(&own.name));
    }
    if named.is_none() && lines.iter().any(|own| own.gpus > 0) {
        lines.retain(|own| own.gpus > 0);
    }
    // Of a node's partitions, an open one, and the default if it can.
    lines.sort_by_key(|own| (own.is_open, own.partition.ends_with('*')));
    let nodes: BTreeMap<String, Line> =
        lines.into_iter().map(|own| (own.name.clone(), own)).collect();
    let asks_for_gpus = arguments.iter().any(|word| {
        ["--gres=", "--gpus", "-G"].iter().any(|start| word.starts_with(start)) || word == "--gres"
    });
    let is_ours =
        allocation.is_some() || arguments.iter().any(|word| word.starts_with("--reservation"));
    let target = |line: Line| {
        let mut flags = vec![format!("--nodelist={}", line.name)];
        if allocation.is_some() {
            flags.push("--overlap".to_owned());
        } else {
            flags.push(format!("--partition={}", line.partition.trim_end_matches('*')));
            flags.extend(
                (line.gpus > 0 && !asks_for_gpus).then(|| format!("--gres=gpu:{}", line.gpus)),
            );
        }
        let is_busy = allocation.is_none() && !line.state.starts_with("idle");
        Target {
            absence: absence(&line, is_ours, named.is_some()),
            is_busy,
            name: line.name,
            flags,
        }
    };
    let mut targets: Vec<Target> = nodes.into_values().map(target).collect();
    targets.sort_by_key(|own| own.is_busy);
    Ok(targets)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_counted_in_every_form() {
        let all = [
            "(null)",
            "gpu",
            "gpu:8",
            "gpu:a100:4(S:0,1),gpu:t4:2,shard:8",
            "gpumem:80G",
            "gpu:1g.10gb:7(S:0)",
        ];
        assert_eq!(all.map(gpus), [0, 1, 8, 6, 0, 7]);
    }

    #[test]
    fn an_option_is_found_in_every_form() {
        for words in ["-p a", "-pa", "--partition a", "-p b --partition=a"] {
            let words: Vec<String> = words.split(' ').map(str::to_owned).collect();
            assert_eq!(option(&words, "-p", "--partition").as_deref(), Some("a"));
        }
    }

    #[test]
    fn only_a_node_that_should_answer_is_unreachable() {
        let of = |state: &str| {
            absence(&line(&format!("n|p*|up|{state}|gpu:1|a|b")).unwrap(), false, false)
                .map(|own| own.is_unreachable)
        };
        assert_eq!(["idle", "mixed-", "allocated+", "completing", "idle#"].map(of), [None; 5]);
        assert_eq!(["down", "down*", "idle*", "drained*", "fail"].map(of), [Some(true); 5]);
        assert_eq!(["drained", "idle~", "maint", "reserved", "future"].map(of), [Some(false); 5]);
    }
}
