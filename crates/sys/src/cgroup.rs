//! Reads a process's cgroup, v1 or v2: its limits, pressure stalls and out-of-memory kills.
//!
//! procfs-core is not used: it rejects a pressure file without a `full` line, as old kernels write.

use std::path::{Path, PathBuf};

use crate::machine::{Machine, read_text};

#[derive(Clone)]
pub struct Cgroup {
    /// The tightest CPU quota of the cgroup and its ancestors, in cores, and the folder that sets it.
    quota: Option<(f64, PathBuf)>,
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
        let folders = |controller| folders(machine, &memberships, controller);
        let innermost = |controller, names: &[&str]| {
            let folders = folders(controller);
            let mut files =
                folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
            files.find(|file| read_text(file).is_some())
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

    /// How much more memory both the machine and the cgroup have room for.
    pub fn free_memory_bytes(&self, machine: &Machine) -> Option<u64> {
        // procfs-core rejects a meminfo that lacks any of the usual lines, as a sandbox may.
        let meminfo = machine.read("/proc/meminfo").unwrap_or_default();
        let bytes = |names: &[&str]| {
            let kib: u64 = names.iter().map(|name| number_after(&meminfo, name)).sum();
            Some(kib << 10).filter(|bytes| *bytes > 0)
        };
        // Kernels before 3.14 have no MemAvailable.
        let available = bytes(&["MemAvailable"])
            .or_else(|| bytes(&["MemFree", "Active(file)", "Inactive(file)"]));
        available.into_iter().chain(self.available_memory_bytes()).min()
    }

    /// How much more memory the tightest limit allows. The page cache counts as free.
    pub fn available_memory_bytes(&self) -> Option<u64> {
        let available = |folder: &PathBuf| {
            let number = |name: &str| read_text(&folder.join(name))?.parse::<u64>().ok();
            let limits = ["memory.max", "memory.high", "memory.limit_in_bytes"].map(number);
            let used = number("memory.current").or_else(|| number("memory.usage_in_bytes"));
            let stat = read_text(&folder.join("memory.stat")).unwrap_or_default();
            let cached = ["active_file", "inactive_file"].map(|key| {
                number_after(&stat, key).max(number_after(&stat, &format!("total_{key}")))
            });
            let held = cached.into_iter().fold(used.unwrap_or(0), u64::saturating_sub);
            Some(limits.into_iter().flatten().min()?.saturating_sub(held))
        };
        self.memory_folders.iter().filter_map(available).min()
    }

    pub fn has_pressure(&self) -> bool {
        self.io_pressure.is_some()
    }

    pub fn counters(&self) -> Counters {
        let text = |file: &Option<PathBuf>| file.as_deref().and_then(read_text).unwrap_or_default();
        let cpu = text(&self.quota.as_ref().map(|(_, folder)| folder.join("cpu.stat")));
        // The first total is on the line "some", in microseconds.
        let stalled = |file| number_after(&text(file), "total") as f64 / 1e6;
        Counters {
            periods: number_after(&cpu, "nr_periods"),
            throttled_periods: number_after(&cpu, "nr_throttled"),
            cpu_stall_seconds: stalled(&self.cpu_pressure),
            io_stall_seconds: stalled(&self.io_pressure),
            oom_kills: number_after(&text(&self.memory_events), "oom_kill"),
        }
    }
}

/// The folders of a controller's cgroup and of its ancestors, innermost first. `""` means cgroup v2.
/// A container may have its cgroup mounted as the root, which is therefore always included.
fn folders(machine: &Machine, memberships: &str, controller: &str) -> Vec<PathBuf> {
    // Each line is `ID:CONTROLLERS:PATH`.
    let entries = || memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let find = |wanted| entries().find(|(names, _)| names.split(',').any(|name| name == wanted));
    let Some((mount, path)) = find(controller).or_else(|| find("")) else { return Vec::new() };
    // Old kernels write "cpuacct,cpu" for the mount "cpu,cpuacct", which has a link for each name.
    let is_mounted = machine.path(&format!("/sys/fs/cgroup/{mount}")).exists();
    let mount = if is_mounted { mount } else { controller };
    let folder = |path: &Path| machine.path(&format!("/sys/fs/cgroup/{mount}{}", path.display()));
    Path::new(path).ancestors().map(folder).collect()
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
