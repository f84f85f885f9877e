//! What /proc says of one process. Any of it may vanish, or be another user's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::machine::{Machine, list, read_start, read_text};

/// Past this many, a process's descriptors are data files and sockets.
const MAX_DESCRIPTORS: usize = 512;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stat {
    pub name: String,
    pub state: char,
    pub parent: u32,
    /// It was forked, and runs its parent's program.
    pub is_fork: bool,
    /// With that of the children that it has waited for.
    pub cpu_ticks: u64,
    pub own_cpu_ticks: u64,
    pub system_ticks: u64,
    pub threads: u64,
    pub started_ticks: u64,
    pub virtual_bytes: u64,
    pub resident_bytes: u64,
}

impl Stat {
    /// `task` is a pid, or `PID/task/TID`.
    pub fn of(task: impl std::fmt::Display) -> Option<Self> {
        Self::parse(&read_text(format!("/proc/{task}/stat").as_ref())?)
    }

    /// Of a process that is not the job's, and so may be a test's made-up one.
    pub fn on(machine: &Machine, pid: u32) -> Option<Self> {
        Self::parse(&machine.read(&format!("/proc/{pid}/stat"))?)
    }

    fn parse(text: &str) -> Option<Self> {
        const FORKED_WITHOUT_EXEC: u64 = 0x40;
        // The name may hold anything, brackets too.
        let (name, rest) = text.split_once(" (")?.1.rsplit_once(") ")?;
        let fields: Vec<&str> = rest.split(' ').take(22).collect();
        let number = |at: usize| fields.get(at)?.parse::<u64>().ok();
        let own_cpu_ticks = number(11)?.saturating_add(number(12)?);
        Some(Self {
            name: name.to_owned(),
            state: rest.chars().next()?,
            parent: number(1)? as u32,
            is_fork: number(6)? & FORKED_WITHOUT_EXEC != 0,
            cpu_ticks: own_cpu_ticks.saturating_add(number(13)?).saturating_add(number(14)?),
            own_cpu_ticks,
            system_ticks: number(12)?,
            threads: number(17)?,
            started_ticks: number(19)?,
            virtual_bytes: number(20)?,
            resident_bytes: number(21)?.saturating_mul(rustix::param::page_size() as u64),
        })
    }

    pub fn age_seconds(&self, machine: &Machine) -> Option<f64> {
        Some(machine.uptime_seconds()? - seconds(self.started_ticks))
    }

    /// A first thread that has ended shows the same state while the others go on.
    pub fn has_ended(&self) -> bool {
        matches!(self.state, 'Z' | 'X') && self.threads <= 1
    }
}

pub fn seconds(ticks: u64) -> f64 {
    ticks as f64 / rustix::param::clock_ticks_per_second() as f64
}

/// The numbers among the names in a folder.
pub fn ids(folder: impl AsRef<Path>) -> Vec<u32> {
    list(folder.as_ref()).iter().filter_map(|name| name.parse().ok()).collect()
}

fn strings(pid: u32, file: &str) -> Vec<String> {
    let bytes = read_start(format!("/proc/{pid}/{file}").as_ref(), 1 << 20).unwrap_or_default();
    String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect()
}

pub fn arguments(pid: u32) -> Vec<String> {
    strings(pid, "cmdline")
}

/// As they were when its program started.
pub fn variables(pid: u32) -> BTreeMap<String, String> {
    let pair =
        |entry: &String| entry.split_once('=').map(|(name, value)| (name.into(), value.into()));
    strings(pid, "environ").iter().filter_map(pair).collect()
}

pub fn limits(pid: u32) -> Option<String> {
    read_text(format!("/proc/{pid}/limits").as_ref()).filter(|text| !text.is_empty())
}

pub fn descriptor(pid: u32, number: u32) -> Option<String> {
    link(&format!("/proc/{pid}/fd/{number}")).map(|target| target.display().to_string())
}

pub fn open_files(pid: u32) -> Vec<String> {
    let mut numbers = ids(format!("/proc/{pid}/fd"));
    numbers.sort_unstable();
    numbers.into_iter().take(MAX_DESCRIPTORS).filter_map(|number| descriptor(pid, number)).collect()
}

pub fn link(path: &str) -> Option<PathBuf> {
    std::fs::read_link(path).ok()
}

/// What it has asked to read, from anything.
pub fn read_bytes(pid: u32) -> u64 {
    let text = read_text(format!("/proc/{pid}/io").as_ref()).unwrap_or_default();
    crate::cgroup::number_after(&text, "rchar")
}

/// Whether it listens for TCP connections.
pub fn listens(pid: u32, open: &[String]) -> bool {
    const LISTENING: &str = "0A";
    let tables = ["tcp", "tcp6"].map(|name| read_text(format!("/proc/{pid}/net/{name}").as_ref()));
    tables.iter().flatten().flat_map(|table| table.lines()).any(|row| {
        let cells: Vec<&str> = row.split_whitespace().collect();
        cells.get(3) == Some(&LISTENING)
            && cells.get(9).is_some_and(|inode| open.contains(&format!("socket:[{inode}]")))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const REST: &str = "S 7 7 7 0 -1 4194368 1 0 0 0 10 5 100 50 20 0 3 0 999 4096 0 1 2";

    proptest! {
        #[test]
        fn a_name_cannot_pose_as_a_field(name in "[ ()0-9RZ\né]{0,15}", cut in 0..REST.len()) {
            let stat = Stat::parse(&format!("12 ({name}) {REST}")).unwrap();
            prop_assert_eq!(&stat.name, &name);
            prop_assert_eq!((stat.state, stat.parent, stat.cpu_ticks, stat.is_fork), ('S', 7, 165, true));
            let short = Stat::parse(&format!("12 ({name}) {}", &REST[..cut]));
            prop_assert!(short.is_none_or(|short| short == stat));
        }
    }
}
