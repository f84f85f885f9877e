//! A process's cgroup, of either version: its limits, its stalls, and its kills for lack of memory.

use std::path::{Path, PathBuf};

use crate::Machine;
use crate::machine::read_text;

#[derive(Clone)]
pub struct Cgroup {
    /// The tightest quota above the job, in cores, and where it is set.
    quota: Option<(f64, PathBuf)>,
    /// The files that count I/O and CPU stalls, and kills.
    io_pressure: Option<PathBuf>,
    cpu_pressure: Option<PathBuf>,
    memory_events: Option<PathBuf>,
    memory_folders: Vec<PathBuf>,
}

#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub periods: u64,
    pub throttled_periods: u64,
    pub cpu_stall_seconds: f64,
    pub io_stall_seconds: f64,
    pub oom_kills: u64,
}

impl Cgroup {
    /// `process` is a pid, or `self`.
    pub fn of(machine: &Machine, process: &str) -> Self {
        let memberships = machine.read(&format!("/proc/{process}/cgroup")).unwrap_or_default();
        // Innermost first. A container that is not told its own place finds itself at the top.
        let folders = |controller: &str| -> Vec<PathBuf> {
            let named = |name: &str| {
                memberships.lines().find_map(|line| {
                    let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                    controllers.split(',').any(|own| own == name).then_some((controllers, path))
                })
            };
            let Some((mount, path)) = named(controller).or_else(|| named("")) else {
                return Vec::new();
            };
            // Old kernels say "cpuacct,cpu" of the mount "cpu,cpuacct", which has a link for each.
            let is_mounted = machine.path(&format!("/sys/fs/cgroup/{mount}")).exists();
            let mount = if is_mounted { mount } else { controller };
            let folder =
                |path: &Path| machine.path(&format!("/sys/fs/cgroup/{mount}{}", path.display()));
            Path::new(path).ancestors().map(folder).collect()
        };
        let innermost = |controller: &str, files: &[&str]| {
            let folders = folders(controller);
            let mut all =
                folders.iter().flat_map(|folder| files.iter().map(|file| folder.join(file)));
            all.find(|file| read_text(file).is_some())
        };
        let quotas =
            folders("cpu").into_iter().filter_map(|folder| Some((quota(&folder)?, folder)));
        Self {
            quota: quotas.min_by(|(a, _), (b, _)| a.total_cmp(b)),
            io_pressure: innermost("", &["io.pressure"]),
            cpu_pressure: innermost("", &["cpu.pressure"]),
            memory_events: innermost("memory", &["memory.events", "memory.oom_control"]),
            memory_folders: folders("memory"),
        }
    }

    pub fn quota_cores(&self) -> Option<f64> {
        self.quota.as_ref().map(|(cores, _)| *cores)
    }

    /// What can still be taken under the tightest limit. The page cache counts as free.
    pub fn memory_room_bytes(&self) -> Option<u64> {
        let room = |folder: &PathBuf| {
            let number = |name: &str| read_text(&folder.join(name))?.parse::<u64>().ok();
            let limits = ["memory.max", "memory.high", "memory.limit_in_bytes"].map(number);
            let used = number("memory.current").or_else(|| number("memory.usage_in_bytes"));
            let stat = read_text(&folder.join("memory.stat")).unwrap_or_default();
            let cached = ["active_file", "inactive_file"].map(|own| {
                number_after(&stat, own).max(number_after(&stat, &format!("total_{own}")))
            });
            let held = cached.into_iter().fold(used.unwrap_or(0), u64::saturating_sub);
            Some(limits.into_iter().flatten().min()?.saturating_sub(held))
        };
        self.memory_folders.iter().filter_map(room).min()
    }

    pub fn shows_pressure(&self) -> bool {
        self.io_pressure.is_some()
    }

    pub fn counters(&self) -> Counters {
        let text =
            |file: Option<&PathBuf>| file.and_then(|file| read_text(file)).unwrap_or_default();
        let cpu = text(self.quota.as_ref().map(|(_, folder)| folder.join("cpu.stat")).as_ref());
        // The first total is that of "some", in microseconds.
        let stalled =
            |file: &Option<PathBuf>| number_after(&text(file.as_ref()), "total") as f64 / 1e6;
        Counters {
            periods: number_after(&cpu, "nr_periods"),
            throttled_periods: number_after(&cpu, "nr_throttled"),
            cpu_stall_seconds: stalled(&self.cpu_pressure),
            io_stall_seconds: stalled(&self.io_pressure),
            oom_kills: number_after(&text(self.memory_events.as_ref()), "oom_kill"),
        }
    }
}

fn quota(folder: &Path) -> Option<f64> {
    let read = |name: &str| read_text(&folder.join(name));
    let of_version_1 =
        || Some(format!("{} {}", read("cpu.cfs_quota_us")?, read("cpu.cfs_period_us")?));
    let text = read("cpu.max").or_else(of_version_1)?;
    let (allowed, period) = text.split_once(' ')?;
    let number = |text: &str| text.parse::<u64>().ok().filter(|number| *number > 0);
    Some(number(allowed)? as f64 / number(period)? as f64)
}

/// The number after a name in one of the kernel's files; 0 if there is none.
pub fn number_after(text: &str, name: &str) -> u64 {
    let mut words = text.split([' ', '\n', '=', ':']).filter(|word| !word.is_empty());
    words.by_ref().find(|word| *word == name);
    words.next().and_then(|word| word.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quota_is_found_whichever_way_the_kernel_orders_the_controllers() {
        let (_root, machine) = Machine::with_files(&[
            ("/proc/self/cgroup", "4:cpuacct,cpu:/job"),
            ("/sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "150000"),
            ("/sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000"),
        ]);
        assert_eq!(Cgroup::of(&machine, "self").quota_cores(), Some(1.5));
    }
}
