//! What the preloaded library records for `blas run`: call counters in a memory-mapped file, and a
//! log of events. Nothing is buffered, so the record is complete even if the job is killed.
#![allow(unsafe_code, reason = "the counters are a file that every process of the job maps")]

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use memmap2::MmapRaw;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::calibration::CpuLibrary;
use crate::protocol::Gpu;
use crate::{Call, Outcome, ROUTINES, Routine};

const COUNTERS_FILE: &str = "counters";
const EVENTS_FILE: &str = "events";
/// Each thread counts in one shard, since contention on a counter would slow small calls.
const SHARDS: usize = 32;
const OUTCOMES: usize = Outcome::VARIANTS.len();

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// A CPU library that calls are forwarded to.
    Library(CpuLibrary),
    /// A call for the library at `path` was large enough to consult the cost model.
    Estimated {
        path: String,
        calibrated_gpus: Vec<String>,
    },
    Started(Gpu),
    /// What went wrong, in words for the report.
    Problem(String),
    /// A loaded file that does linear algebra without calling a shared BLAS by name.
    Bypass(String),
}

/// The dimensions of the call with the highest key so far.
#[repr(C)]
struct TopCall {
    /// Zero until there is a call.
    key: AtomicU64,
    is_locked: AtomicBool,
    dimensions: [AtomicUsize; 3],
}

impl TopCall {
    /// Skips the update if another thread holds the lock, so that no call ever waits.
    #[inline]
    fn update(&self, key: u64, call: &Call) {
        if key > self.key.load(Relaxed) && !self.is_locked.swap(true, Acquire) {
            self.key.store(key, Relaxed);
            for (field, dimension) in self.dimensions.iter().zip(call.dimensions()) {
                field.store(dimension, Relaxed);
            }
            self.is_locked.store(false, Release);
        }
    }

    fn merge<'a>(shards: impl Iterator<Item = &'a Self>) -> Option<[u64; 3]> {
        let key = |shard: &&Self| shard.key.load(Relaxed);
        let top = shards.filter(|shard| key(shard) > 0).max_by_key(key)?;
        Some(top.dimensions.each_ref().map(|dimension| dimension.load(Relaxed) as u64))
    }
}

/// One routine's counters in one shard.
#[repr(C, align(128))]
pub struct Counters {
    calls: [AtomicU64; OUTCOMES],
    nanoseconds: [AtomicU64; OUTCOMES],
    smallest: TopCall,
    largest: TopCall,
    /// The small calls' largest volume, and the complement of the smallest, so zeros mean none.
    volumes: [AtomicU64; 2],
}

impl Counters {
    pub fn add_volume(&self, volume: u64) {
        if !self.is_within_seen_volumes(volume) {
            self.volumes[0].fetch_max(volume, Relaxed);
            self.volumes[1].fetch_max(!volume, Relaxed);
        }
    }

    /// A call in the range is neither the smallest nor the largest, and only needs counting.
    #[inline]
    pub fn is_within_seen_volumes(&self, volume: u64) -> bool {
        volume <= self.volumes[0].load(Relaxed) && !volume <= self.volumes[1].load(Relaxed)
    }

    #[inline]
    pub fn calls(&self, outcome: Outcome) -> u64 {
        self.calls[outcome as usize].load(Relaxed)
    }

    /// Returns the previous count.
    #[inline]
    pub fn count(&self, outcome: Outcome, call: Option<&Call>) -> u64 {
        if let Some(call) = call {
            self.largest.update(call.volume().saturating_add(1), call);
            self.smallest.update((u64::MAX - call.volume()).max(1), call);
        }
        self.calls[outcome as usize].fetch_add(1, Relaxed)
    }

    pub fn add_time(&self, outcome: Outcome, time: std::time::Duration) {
        self.nanoseconds[outcome as usize].fetch_add(time.as_nanos() as u64, Relaxed);
    }
}

/// The contents of the counters' file, which starts as all zeros.
#[repr(C)]
struct Shared {
    processes: AtomicU64,
    threads: AtomicUsize,
    has_started_early: AtomicBool,
    shards: [[Counters; ROUTINES]; SHARDS],
}

/// One routine's calls, over all processes.
pub struct Totals {
    /// The outcomes that occurred, with their calls and seconds.
    pub outcomes: Vec<(Outcome, u64, f64)>,
    pub smallest: Option<[u64; 3]>,
    pub largest: Option<[u64; 3]>,
}

pub struct Record {
    memory: MmapRaw,
    events: PathBuf,
}

impl Record {
    pub fn create(folder: &Path) -> io::Result<Self> {
        // Writing the zeros makes a full disk an error here, rather than a SIGBUS in the job.
        std::fs::write(folder.join(COUNTERS_FILE), vec![0; size_of::<Shared>()])?;
        std::fs::write(folder.join(EVENTS_FILE), "")?;
        Self::open(folder)
    }

    pub fn open(folder: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(folder.join(COUNTERS_FILE))?;
        let memory = MmapRaw::map_raw(&file)?;
        if memory.len() != size_of::<Shared>() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Self { memory, events: folder.join(EVENTS_FILE) })
    }

    #[inline]
    fn shared(&self) -> &Shared {
        // SAFETY: the mapping has the right size and is page-aligned, and holds only atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    pub fn count_process(&self) {
        self.shared().processes.fetch_add(1, Relaxed);
    }

    pub fn processes(&self) -> u64 {
        self.shared().processes.load(Relaxed)
    }

    /// True for the first caller in the whole job.
    pub fn claim_early_start(&self) -> bool {
        !self.shared().has_started_early.swap(true, Relaxed)
    }

    /// The counters of every routine, for a new thread to use.
    pub fn claim_shard(&self) -> &[Counters; ROUTINES] {
        &self.shared().shards[self.shared().threads.fetch_add(1, Relaxed) % SHARDS]
    }

    pub fn totals(&self, routine: Routine) -> Totals {
        let index = routine.index();
        let shards = self.shared().shards.each_ref().map(|shard| &shard[index]);
        let total = |&outcome: &Outcome| {
            let sum = |field: fn(&Counters) -> &[AtomicU64; OUTCOMES]| {
                let values = shards.map(|shard| field(shard)[outcome as usize].load(Relaxed));
                values.into_iter().fold(0, u64::wrapping_add)
            };
            (outcome, sum(|shard| &shard.calls), sum(|shard| &shard.nanoseconds) as f64 / 1e9)
        };
        Totals {
            outcomes: Outcome::VARIANTS.iter().map(total).filter(|total| total.1 > 0).collect(),
            smallest: TopCall::merge(shards.iter().map(|shard| &shard.smallest)),
            largest: TopCall::merge(shards.iter().map(|shard| &shard.largest)),
        }
    }

    /// Each line is a single write, so lines from several processes do not interleave.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn totals_merge_all_shards_and_repeated_events_are_read_once() {
        let (folder, dgemm) = (tempfile::tempdir().unwrap(), Routine::named("dgemm").unwrap());
        let record = Record::create(folder.path()).unwrap();
        for (outcome, size) in [(Outcome::TooSmall, 5), (Outcome::Gpu, 900), (Outcome::TooSmall, 2)]
        {
            let process = Record::open(folder.path()).unwrap();
            process.claim_shard()[dgemm.index()]
                .count(outcome, Some(&Call::plain(dgemm, [size; 3])));
            process.add(&Event::Problem("no GPU".to_owned()));
        }
        let totals = record.totals(dgemm);
        assert_eq!(totals.outcomes, [(Outcome::Gpu, 1, 0.0), (Outcome::TooSmall, 2, 0.0)]);
        assert_eq!((totals.smallest, totals.largest), (Some([2; 3]), Some([900; 3])));
        assert_eq!(record.events(), [Event::Problem("no GPU".to_owned())]);
    }
}
