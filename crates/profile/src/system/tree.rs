//! Which processes are the job's, and what each has loaded and opened.

use std::collections::{BTreeMap, BTreeSet};

use gpuwhy_sys::maps::mappings;
use gpuwhy_sys::maps::read_maps;
use gpuwhy_sys::procfs::{self, Stat};

const WEIGHT_SUFFIXES: [&str; 13] = [
    ".safetensors",
    ".pt",
    ".pth",
    ".ckpt",
    ".bin",
    ".gguf",
    ".onnx",
    ".h5",
    ".keras",
    ".engine",
    ".plan",
    ".msgpack",
    ".caffemodel",
];
/// cuInit opens one of these. NVML does not, except under WSL.
const CUDA_DEVICES: [&str; 3] = ["/dev/nvidia-uvm", "/dev/dxg", "/dev/nvmap"];
/// Listing a process's mappings holds a lock that it may want, so it is done when their size has
/// changed, and seldom once the process has settled.
const YOUNG_SECONDS: f64 = 120.0;
const YOUNG_INTERVAL: f64 = 0.15;
const OLD_INTERVAL: f64 = 5.0;

#[derive(Default)]
pub(crate) struct Process {
    pub stat: Stat,
    /// As of the sample before; absent at the first.
    pub before: Option<Stat>,
    pub read_bytes: Option<u64>,
    pub uses_cuda: bool,
    /// It is a process that uses CUDA, or below one.
    pub is_near_cuda: bool,
    pub weight_file: Option<String>,
    pub listens: bool,
    sockets: usize,
    pub last_ran: f64,
    /// When it was last seen to have loaded another of Python's libraries.
    pub last_import: Option<f64>,
    mapped_weight_file: Option<String>,
    has_driver: bool,
    born: f64,
    inspected: Option<f64>,
    inspected_bytes: u64,
    python_libraries: Option<usize>,
}

impl Process {
    /// Whether it is new, or has started another program.
    pub(crate) fn is_fresh(&self) -> bool {
        self.before.as_ref().is_none_or(|before| {
            (before.is_fork, &before.name) != (self.stat.is_fork, &self.stat.name)
        })
    }

    /// Takes a closer look if one is due. Returns its program and libraries, if they may have changed.
    pub(crate) fn inspect(&mut self, pid: u32, now: f64) -> Option<Vec<String>> {
        // A loader's worker has its parent's libraries and descriptors, but cannot use its CUDA.
        if self.stat.is_fork && self.is_near_cuda && !self.uses_cuda {
            return None;
        }
        let interval = if now - self.born < YOUNG_SECONDS { YOUNG_INTERVAL } else { OLD_INTERVAL };
        self.inspected.is_none_or(|last| now - last >= interval).then_some(())?;
        self.inspected = Some(now);
        let mut code_files = None;
        if std::mem::replace(&mut self.inspected_bytes, self.stat.virtual_bytes)
            != self.stat.virtual_bytes
        {
            let maps = read_maps(pid).unwrap_or_default();
            let (code, data): (Vec<_>, Vec<_>) = mappings(&maps).partition(|file| file.is_code);
            self.mapped_weight_file =
                data.iter().find(|file| is_weights(file.name)).map(|file| file.name.to_owned());
            self.has_driver = code.iter().any(|file| file.name.contains("/libcuda.so"));
            // NVIDIA's libraries load their parts when they are first used, which is no import.
            let is_python = |name: &str| name.contains("/python3") && !name.contains("/nvidia/");
            let count = code.iter().filter(|file| is_python(file.name)).count();
            // What a running job had loaded before the first look is no import of now.
            let before = self.python_libraries.replace(count);
            if before.map_or(count > 0 && self.stat.own_cpu_ticks < 50, |before| before < count) {
                self.last_import = Some(now);
            }
            code_files = Some(code.iter().map(|file| file.name.to_owned()).collect());
        }
        let open = procfs::open_files(pid);
        // A program that the job starts may inherit the device, but not the library.
        self.uses_cuda |= self.has_driver
            && open.iter().any(|file| CUDA_DEVICES.iter().any(|own| file.ends_with(own)));
        // The kernel's table of connections can be long, so it is read only for a new socket.
        let sockets = open.iter().filter(|file| file.starts_with("socket:")).count();
        if sockets > self.sockets && !self.listens {
            (self.sockets, self.listens) = (sockets, procfs::listens(pid, &open));
        }
        self.weight_file =
            open.into_iter().find(|file| is_weights(file)).or(self.mapped_weight_file.clone());
        code_files
    }
}

fn is_weights(path: &str) -> bool {
    // Python keeps each of its own .pth files open while it runs the imports in them.
    let is_pythons = path.rsplit('/').nth(1).is_some_and(|folder| folder.ends_with("-packages"));
    !is_pythons && WEIGHT_SUFFIXES.iter().any(|suffix| path.ends_with(suffix))
}

pub(crate) struct Tree {
    pub root: u32,
    pub processes: BTreeMap<u32, Process>,
    strangers: BTreeSet<u32>,
}

impl Tree {
    pub(crate) fn new(root: u32) -> Self {
        Self { root, processes: BTreeMap::new(), strangers: BTreeSet::from([std::process::id()]) }
    }

    /// A process stays the job's when its parent has gone. `with_cuda` are known to be the job's.
    pub(crate) fn refresh(&mut self, now: f64, with_cuda: &BTreeSet<u32>) {
        let is_first = self.processes.is_empty() && self.strangers.len() == 1;
        self.processes.retain(|pid, process| {
            let same = |stat: &Stat| stat.started_ticks == process.stat.started_ticks;
            let Some(stat) = Stat::of(pid).filter(same) else { return false };
            process.before = Some(std::mem::replace(&mut process.stat, stat));
            true
        });
        let present: BTreeSet<u32> = procfs::ids("/proc").into_iter().collect();
        self.strangers.retain(|pid| present.contains(pid) && !with_cuda.contains(pid));
        let unknown = present
            .into_iter()
            .filter(|pid| !self.processes.contains_key(pid) && !self.strangers.contains(pid));
        let mut unknown: Vec<(u32, Stat)> =
            unknown.filter_map(|pid| Some((pid, Stat::of(pid)?))).collect();
        while let Some(position) = unknown.iter().position(|(pid, stat)| {
            // As process 1, gpuwhy is given the job's orphans. Its own helpers are older than the job.
            let is_orphan = stat.parent == std::process::id() && *pid > self.root && !is_first;
            is_first && *pid == self.root
                || is_orphan
                || with_cuda.contains(pid)
                || self.processes.contains_key(&stat.parent)
        }) {
            let (pid, stat) = unknown.remove(position);
            self.processes.insert(pid, Process { stat, born: now, ..Process::default() });
        }
        self.strangers.extend(unknown.into_iter().map(|(pid, _)| pid));

        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            let parent = self.processes.get(&self.processes[&pid].stat.parent);
            let is_below = parent.is_some_and(|parent| parent.is_near_cuda);
            self.processes.entry(pid).and_modify(|process| {
                process.uses_cuda |= with_cuda.contains(&pid);
                // A fork from before its parent started CUDA may still start its own.
                process.is_near_cuda |= process.uses_cuda || is_below && process.before.is_none();
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::is_weights;

    #[test]
    fn pythons_path_files_are_no_weights() {
        assert!(!is_weights("/venv/lib/python3.12/site-packages/distutils-precedence.pth"));
        assert!(is_weights("/venv/lib/python3.12/site-packages/lpips/alex.pth"));
        assert!(is_weights("/models/best.pth"));
    }
}
