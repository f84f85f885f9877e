//! Which nodes Slurm has, and how to ask for each.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::process::{Command, Stdio};

use gpuwhy_evidence::Absence;

pub(crate) struct Target {
    pub name: String,
    /// For srun, after the user's own.
    pub flags: Vec<String>,
    /// Variables that srun would take as options, against those.
    pub unset: &'static [&'static str],
    pub is_busy: bool,
    /// How many are asked for, if those are all that it has.
    pub gpus: u32,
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

/// These would take the node's input or answer away, or hide that its job waits.
const RESERVED: [(&str, &str); 6] = [
    ("-l", "--label"),
    ("-Q", "--quiet"),
    ("-i", "--input"),
    ("-o", "--output"),
    ("-e", "--error"),
    ("--pty", "--pty"),
];

/// An allocation passes its own request on to each step by these.
const GPU_REQUESTS: [&str; 8] = [
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
];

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

fn ask(program: &str, arguments: &[&str]) -> io::Result<String> {
    let mut command = Command::new(program);
    // That is a preference for looking, and would hide nodes here.
    command.args(arguments).env_remove("SINFO_PARTITION").stdin(Stdio::null());
    let output = command
        .output()
        .map_err(|error| io::Error::other(format!("cannot run Slurm's {program}: {error}")))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!(
            "{program} failed: {}",
            said.lines().last().unwrap_or_default()
        )));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// As for srun, a list with a slash is a file.
fn host_names(list: String) -> io::Result<BTreeSet<String>> {
    let list = match list.contains('/') {
        true => std::fs::read_to_string(&list)
            .map_err(|error| io::Error::other(format!("cannot read {list}: {error}")))?,
        false => list,
    };
    let lines = list.lines().map(|line| line.split('#').next().unwrap_or_default());
    let list = lines.flat_map(str::split_whitespace).collect::<Vec<_>>().join(",");
    Ok(ask("scontrol", &["show", "hostnames", &list])?.lines().map(str::to_owned).collect())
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
        "down" | "inval" | "unknown" => Some(Absence::unreachable(said)),
        _ if line.state.contains('*') => {
            Some(Absence::unreachable(format!("it is not responding; {said}")))
        }
        "drained" | "draining" | "fail" | "failing" | "maint" | "reserved" | "reboot"
            if !is_ours =>
        {
            Some(Absence::excused(said))
        }
        _ => None,
    }
}

/// The nodes of this allocation, if gpuwhy runs in one.
pub(crate) fn allocation() -> Option<String> {
    std::env::var_os("SLURM_JOB_ID")?;
    std::env::var("SLURM_JOB_NODELIST").ok()
}

/// By node, from lines such as `Nodes=n[1-2] CPU_IDs=0 Mem=10 GRES=gpu:a100:1(IDX:0)`.
fn allocated_gpus() -> io::Result<BTreeMap<String, u32>> {
    let job = std::env::var("SLURM_JOB_ID").map_err(io::Error::other)?;
    let mut counts = BTreeMap::new();
    for line in ask("scontrol", &["--details", "show", "job", &job])?.lines() {
        let field = |name: &str| line.split_whitespace().find_map(|word| word.strip_prefix(name));
        if let Some((nodes, resources)) = field("Nodes=").zip(field("GRES=")) {
            counts.extend(
                host_names(nodes.to_owned())?.into_iter().map(|name| (name, gpus(resources))),
            );
        }
    }
    Ok(counts)
}

/// sinfo hides some partitions, and those that the user may not use. Their nodes count if they
/// were asked for, or if there are no others.
fn lines(partition: Option<&str>, is_named: bool) -> io::Result<Vec<Line>> {
    let listed = |all: Option<&str>| {
        let flags = ["--noheader", "--Node", "--format=%N|%P|%a|%T|%G|%E"];
        let flags: Vec<&str> = flags.into_iter().chain(all).chain(partition).collect();
        io::Result::Ok(ask("sinfo", &flags)?.lines().filter_map(line).collect::<Vec<_>>())
    };
    let mut lines = listed(None)?;
    if is_named || partition.is_some() || lines.iter().all(|line| line.gpus == 0) {
        let shown: BTreeSet<String> = lines.iter().map(|line| line.name.clone()).collect();
        lines.extend(listed(Some("--all"))?.into_iter().filter(|line| !shown.contains(&line.name)));
    }
    Ok(lines)
}

/// Each node that the user's arguments allow, with a line for each of its partitions. One that was
/// named and does not exist has none.
fn chosen(
    arguments: &[String],
    named: Option<&BTreeSet<String>>,
) -> io::Result<BTreeMap<String, Vec<Line>>> {
    let partition =
        option(arguments, "-p", "--partition").or(std::env::var("SLURM_PARTITION").ok());
    let partition = partition.map(|own| format!("--partition={own}"));
    let lines = lines(partition.as_deref(), named.is_some())?;
    let knows_gpus = lines.iter().any(|own| own.gpus > 0);
    let is_wanted =
        |own: &Line| named.map_or(own.gpus > 0 || !knows_gpus, |all| all.contains(&own.name));
    let mut nodes: BTreeMap<_, Vec<Line>> =
        named.into_iter().flatten().map(|name| (name.clone(), Vec::new())).collect();
    lines
        .into_iter()
        .filter(is_wanted)
        .for_each(|own| nodes.entry(own.name.clone()).or_default().push(own));
    let excluded =
        option(arguments, "-x", "--exclude").map(host_names).transpose()?.unwrap_or_default();
    nodes.retain(|name, _| !excluded.contains(name));
    Ok(nodes)
}

/// The nodes with GPUs, or if Slurm knows of none, all; the idle ones first.
pub(crate) fn list(arguments: &[String]) -> io::Result<Vec<Target>> {
    let has = |start: &str| arguments.iter().any(|word| word.starts_with(start));
    if let Some((_, long)) = RESERVED.iter().find(|(short, long)| has(short) || has(long)) {
        return Err(io::Error::other(format!(
            "srun's {long} cannot be used here, since gpuwhy talks to the nodes through its streams"
        )));
    }
    let allocation = allocation();
    let named =
        option(arguments, "-w", "--nodelist").or(allocation.clone()).map(host_names).transpose()?;
    let asks_for_gpus = ["--gres=", "--gpus", "-G"].into_iter().any(has)
        || arguments.iter().any(|word| word == "--gres");
    let is_ours = allocation.is_some() || has("--reservation");
    // A step would ask one node for the GPUs of the whole allocation, or of one task.
    let allocated =
        allocation.as_ref().filter(|_| !asks_for_gpus).and_then(|_| allocated_gpus().ok());
    let target = |(name, lines): (String, Vec<Line>)| {
        let mut flags = vec![format!("--nodelist={name}")];
        let open: Vec<&str> = lines
            .iter()
            .filter(|own| own.is_open)
            .map(|own| own.partition.trim_end_matches('*'))
            .collect();
        let gpus = lines
            .first()
            .filter(|_| allocation.is_none() && !asks_for_gpus)
            .map_or(0, |own| own.gpus);
        flags.push(if allocation.is_some() {
            "--overlap".to_owned()
        } else {
            format!("--partition={}", open.join(","))
        });
        flags.extend((gpus > 0).then(|| format!("--gres=gpu:{gpus}")));
        let ours = allocated.as_ref().and_then(|counts| counts.get(&name));
        flags.extend(ours.filter(|count| **count > 0).map(|count| format!("--gpus={count}")));
        let unset: &[&str] = if ours.is_some() { &GPU_REQUESTS } else { &[] };
        let is_closed = open.is_empty() && allocation.is_none();
        let absence = match lines.first() {
            Some(own) => absence(own, is_ours, named.is_some())
                .or_else(|| is_closed.then(|| Absence::excused("its partitions are not up"))),
            None => Some(Absence::excused("sinfo lists no such node")),
        };
        let is_busy =
            allocation.is_none() && lines.iter().any(|own| !own.state.starts_with("idle"));
        Target { name, flags, unset, is_busy, gpus, absence }
    };
    let mut targets: Vec<Target> =
        chosen(arguments, named.as_ref())?.into_iter().map(target).collect();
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
        assert_eq!(["down", "down*", "idle*", "drained*", "inval"].map(of), [Some(true); 5]);
        assert_eq!(["drained", "idle~", "maint", "reserved", "future"].map(of), [Some(false); 5]);
    }
}
