//! What the library leaves in a folder for `blas run`. It is complete however the job ends.
#![allow(unsafe_code, reason = "the counters are a file that every process of the job maps")]

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use memmap2::MmapRaw;
use serde::{Deserialize, Serialize};

use crate::calibration::CpuLibrary;
use crate::protocol::Gpu;
use crate::{Call, ROUTINES};

const COUNTERS_FILE: &str = "counters";
const EVENTS_FILE: &str = "events";
/// Threads that shared a counter would slow each other's small calls.
const SHARDS: usize = 32;

/// Where a call ran, and why there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Gpu,
    TooSmall,
    StartUp,
    NoGpu,
    NoSolver,
    NoRoom,
    Failed,
    Forked,
    Disabled,
    Invalid,
    Singular,
    Precision,
}

const OUTCOMES: usize = 12;

impl Outcome {
    pub const ALL: [Self; OUTCOMES] = [
        Self::Gpu,
        Self::TooSmall,
        Self::StartUp,
        Self::NoGpu,
        Self::NoSolver,
        Self::NoRoom,
        Self::Failed,
        Self::Forked,
        Self::Disabled,
        Self::Invalid,
        Self::Singular,
        Self::Precision,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gpu => "gpu",
            Self::TooSmall => "too-small",
            Self::StartUp => "start-up",
            Self::NoGpu => "no-gpu",
            Self::NoSolver => "no-cusolver",
            Self::NoRoom => "no-room",
            Self::Failed => "failed",
            Self::Forked => "forked",
            Self::Disabled => "disabled",
            Self::Invalid => "invalid",
            Self::Singular => "singular",
            Self::Precision => "precision",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// Calls are passed on to it.
    Library(CpuLibrary),
    /// A call for the library at `path` was large enough for the cost model.
    Weighed {
        path: String,
        calibrated_gpus: Vec<String>,
    },
    Started {
        gpu: Gpu,
        seconds: f64,
    },
    Problem(String),
    /// A loaded file that does linear algebra without calling a shared BLAS by name.
    Bypass(String),
}

#[repr(C)]
struct Extreme {
    /// Zero until there is a call.
    rank: AtomicU64,
    is_changing: AtomicBool,
    dimensions: [AtomicUsize; 3],
}

impl Extreme {
    #[inline]
    fn offer(&self, rank: u64, call: &Call) {
        if rank > self.rank.load(Relaxed) && !self.is_changing.swap(true, Acquire) {
            self.rank.store(rank, Relaxed);
            for (place, dimension) in self.dimensions.iter().zip(call.dimensions()) {
                place.store(dimension, Relaxed);
            }
            self.is_changing.store(false, Release);
        }
    }

    fn best<'a>(all: impl Iterator<Item = &'a Self>) -> Option<[usize; 3]> {
        let rank = |one: &&Self| one.rank.load(Relaxed);
        let best = all.filter(|one| rank(one) > 0).max_by_key(rank)?;
        Some(best.dimensions.each_ref().map(|dimension| dimension.load(Relaxed)))
    }
}

#[repr(C, align(128))]
pub struct Row {
    calls: [AtomicU64; OUTCOMES],
    nanoseconds: [AtomicU64; OUTCOMES],
    smallest: Extreme,
    largest: Extreme,
    /// The greatest of the values given to `see`, and the complement of the least.
    seen: [AtomicU64; 2],
}

impl Row {
    pub fn see(&self, value: u64) {
        if !self.has_seen(value) {
            self.seen[0].fetch_max(value, Relaxed);
            self.seen[1].fetch_max(!value, Relaxed);
        }
    }

    /// Whether it lies among those given to `see`.
    #[inline]
    pub fn has_seen(&self, value: u64) -> bool {
        value <= self.seen[0].load(Relaxed) && !value <= self.seen[1].load(Relaxed)
    }

    #[inline]
    pub fn calls(&self, outcome: Outcome) -> u64 {
        self.calls[outcome as usize].load(Relaxed)
    }

    /// Returns how many there were before.
    #[inline]
    pub fn count(&self, outcome: Outcome, call: Option<&Call>) -> u64 {
        if let Some(call) = call {
            self.largest.offer(call.volume().saturating_add(1), call);
            self.smallest.offer((u64::MAX - call.volume()).max(1), call);
        }
        self.calls[outcome as usize].fetch_add(1, Relaxed)
    }

    pub fn add_time(&self, outcome: Outcome, time: std::time::Duration) {
        self.nanoseconds[outcome as usize].fetch_add(time.as_nanos() as u64, Relaxed);
    }
}

/// All zeros is a valid start.
#[repr(C)]
struct Counters {
    processes: AtomicU64,
    threads: AtomicUsize,
    rows: [[Row; ROUTINES]; SHARDS],
}

/// One routine's calls, over all processes.
pub struct Totals {
    /// The outcomes that occurred, with their calls and seconds.
    pub outcomes: Vec<(Outcome, u64, f64)>,
    pub smallest: Option<[usize; 3]>,
    pub largest: Option<[usize; 3]>,
}

pub struct Record {
    memory: MmapRaw,
    events: PathBuf,
}

impl Record {
    pub fn create(folder: &Path) -> io::Result<Self> {
        // Written out, so that a full disk is an error here and no SIGBUS in the job.
        std::fs::write(folder.join(COUNTERS_FILE), vec![0; size_of::<Counters>()])?;
        std::fs::write(folder.join(EVENTS_FILE), "")?;
        Self::open(folder)
    }

    pub fn open(folder: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(folder.join(COUNTERS_FILE))?;
        let memory = MmapRaw::map_raw(&file)?;
        if memory.len() != size_of::<Counters>() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Self { memory, events: folder.join(EVENTS_FILE) })
    }

    #[inline]
    fn counters(&self) -> &Counters {
        // SAFETY: the mapping has the right size and is page-aligned, and holds only atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    pub fn count_process(&self) {
        self.counters().processes.fetch_add(1, Relaxed);
    }

    pub fn processes(&self) -> u64 {
        self.counters().processes.load(Relaxed)
    }

    /// A row for each routine, for a new thread to count in.
    pub fn claim_rows(&self) -> &[Row; ROUTINES] {
        &self.counters().rows[self.counters().threads.fetch_add(1, Relaxed) % SHARDS]
    }

    pub fn totals(&self, routine: usize) -> Totals {
        let rows = || self.counters().rows.iter().map(|rows| &rows[routine]);
        let total = |outcome: Outcome| {
            let sum = |of: fn(&Row) -> &[AtomicU64; OUTCOMES]| {
                rows().map(|row| of(row)[outcome as usize].load(Relaxed)).fold(0, u64::wrapping_add)
            };
            (outcome, sum(|row| &row.calls), sum(|row| &row.nanoseconds) as f64 / 1e9)
        };
        Totals {
            outcomes: Outcome::ALL.map(total).into_iter().filter(|total| total.1 > 0).collect(),
            smallest: Extreme::best(rows().map(|row| &row.smallest)),
            largest: Extreme::best(rows().map(|row| &row.largest)),
        }
    }

    /// One write for each line keeps several processes' lines apart.
    pub fn add(&self, event: &Event) {
        let line = serde_json::to_string(event).unwrap_or_default() + "\n";
        let file = File::options().append(true).open(&self.events);
        drop(file.and_then(|mut file| file.write_all(line.as_bytes())));
    }

    pub fn events(&self) -> Vec<Event> {
        let text = std::fs::read_to_string(&self.events).unwrap_or_default();
        let mut seen = std::collections::HashSet::new();
        let distinct = text.lines().filter(|line| seen.insert(*line));
        distinct.filter_map(|line| serde_json::from_str(line).ok()).collect()
    }
}
