use std::collections::{BTreeMap, BTreeSet};

const MAX_FILES: usize = 4096;
/// NVML and the trace can mention a process a little after its end.
const REMEMBERED_SECONDS: f64 = 3.0;

/// What the samples showed, apart from amounts over time.
#[derive(Default)]
pub(crate) struct Facts {
    /// When each was last seen.
    pub members: BTreeMap<u32, f64>,
    /// Those that use CUDA now, and the most that ever did at once.
    pub with_cuda: BTreeSet<u32>,
    pub most_with_cuda: usize,
    /// The programs and libraries that were loaded, with when each was first seen.
    pub code_files: BTreeMap<String, f64>,
    /// Those of the first process to use CUDA, or else of the first process.
    pub variables: Option<BTreeMap<String, String>>,
    /// The text of the same process's /proc/PID/limits.
    pub limits: Option<String>,
    /// Where compilers were told to keep their caches, which frameworks decide at run time.
    pub cache_variables: BTreeMap<String, String>,
    pub compilers: BTreeSet<String>,
    /// One of the processes has listened for connections.
    pub listens: bool,
    pub launcher: Option<String>,
    /// The seconds spent waiting for each.
    pub slow_files: BTreeMap<String, f64>,
    pub weight_files: BTreeSet<String>,
    pub cores: u32,
    pub shows_pressure: bool,
    pub peak_resident_bytes: u64,
}

impl Facts {
    /// Adds what one sample has found.
    pub(super) fn absorb(&mut self, found: Self, now: f64) {
        self.members.retain(|_, seen| now - *seen < REMEMBERED_SECONDS);
        self.members.extend(found.members);
        self.most_with_cuda = self.most_with_cuda.max(found.with_cuda.len());
        self.with_cuda = found.with_cuda;
        for (file, seen) in found.code_files {
            if self.code_files.len() < MAX_FILES {
                self.code_files.entry(file).or_insert(seen);
            }
        }
        for (file, seconds) in found.slow_files {
            if self.slow_files.len() < MAX_FILES || self.slow_files.contains_key(&file) {
                *self.slow_files.entry(file).or_default() += seconds;
            }
        }
        let room = MAX_FILES.saturating_sub(self.weight_files.len());
        self.weight_files.extend(found.weight_files.into_iter().take(room));
        self.variables = found.variables.or(self.variables.take());
        self.limits = found.limits.or(self.limits.take());
        self.cache_variables.extend(found.cache_variables);
        self.compilers.extend(found.compilers);
        self.listens |= found.listens;
        self.launcher = found.launcher.or(self.launcher.take());
        self.cores = if found.cores > 0 { found.cores } else { self.cores };
        self.peak_resident_bytes = self.peak_resident_bytes.max(found.peak_resident_bytes);
    }
}
