//! One GPU's context and buffers.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use gpuwhy_cuda::{Buffer, Device, Error, OUT_OF_MEMORY, Result, Rig};
use gpuwhy_evidence::PciAddress;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::{Drivers, occupancy, start, step, survey, verified};

const MIB_WORDS: usize = 1 << 18;
/// Larger than any GPU's cache.
const MOST_WORDS: usize = 512 * MIB_WORDS;
/// Enough to keep a link busy for a millisecond.
pub(crate) const MOST_LINK_WORDS: usize = 64 * MIB_WORDS;
/// The two buffers take a quarter of the free memory at most.
const SHARE_OF_FREE: u64 = 8;
/// No copy takes much longer, however sick the link.
const TURN_SECONDS: f64 = 0.05;

pub(crate) struct Bench {
    pub rig: Rig<'static>,
    pub device: u32,
    pub address: Option<PciAddress>,
    pub in_nvml: Option<Device<'static>>,
    /// Where NVML counts its users: the same, or its MIG instance.
    pub account: Option<Device<'static>>,
    pub source: Buffer,
    pub target: Buffer,
    pub pinned: &'static mut [u32],
    /// The GPU's memory that was in use after its last test.
    pub settled_mib: Option<u64>,
}

/// Up to a constant.
pub(crate) fn used_bytes(rig: &Rig) -> Option<i64> {
    rig.free_bytes().ok().map(|free| -(free as i64))
}

/// Memory comes from the node of the CPU that first touches it, and a far one slows the copies.
fn move_near(address: Option<PciAddress>) {
    static ALLOWED: LazyLock<Option<CpuSet>> = LazyLock::new(|| sched_getaffinity(None).ok());
    let Some(allowed) = &*ALLOWED else { return };
    let mut near = CpuSet::new();
    let local = survey::local_cpus(address).into_iter();
    local.filter(|cpu| allowed.is_set(*cpu)).for_each(|cpu| near.set(cpu));
    let _ = sched_setaffinity(None, if near.count() > 0 { &near } else { allowed });
}

impl Bench {
    pub(crate) fn new(drivers: &'static Drivers, gpu: usize) -> Result<Self> {
        let (device, address) = (drivers.device(gpu), survey::address(drivers, gpu));
        let in_nvml = survey::in_nvml(drivers, gpu);
        move_near(address);
        let used = || Some(in_nvml?.memory().ok()?.used_bytes as i64);
        let mut rig = start("context", used, || Rig::new(&drivers.cuda, device))?;
        start("kernels", || None, || rig.load_kernels())?;
        step("the allocation of buffers");
        let mib = (rig.free_bytes()? / SHARE_OF_FREE) >> 20;
        let words = Some(mib as usize * MIB_WORDS)
            .filter(|words| *words > 0)
            .ok_or(Error::Status(OUT_OF_MEMORY))?;
        let words = words.min(MOST_WORDS);
        let (source, target) = (rig.buffer(words)?, rig.buffer(words)?);
        // WSL and some containers allow little pinned memory.
        let pinned = rig.pinned(words.min(MOST_LINK_WORDS)).or_else(|_| rig.pinned(MIB_WORDS))?;
        let account = occupancy::account(drivers, gpu);
        Ok(Self {
            rig,
            device,
            address,
            in_nvml,
            account,
            source,
            target,
            pinned,
            settled_mib: None,
        })
    }

    /// Writes a pattern that no buffer has held yet, and returns its seed.
    pub(crate) fn fill(&self, buffer: Buffer) -> Result<u32> {
        // What an earlier run left in the memory must not pass either.
        static SEED: LazyLock<AtomicU32> =
            LazyLock::new(|| AtomicU32::new(std::process::id() << 16));
        let seed = SEED.fetch_add(1, Relaxed);
        self.rig.fill(buffer, seed).map(|()| seed)
    }

    pub(crate) fn verify(&self, buffer: Buffer, seed: u32) -> Result<()> {
        self.rig.count_wrong(buffer, seed).map(|wrong| verified(buffer.words(), wrong))
    }
}

/// The best rate of a series of copies, which start small and grow as far as that rate allows.
/// Whatever else happens on a machine can only slow a copy.
pub(crate) struct Pace {
    most_words: usize,
    words_per_second: f64,
}

impl Pace {
    pub(crate) fn up_to(most_words: usize) -> Self {
        Self { most_words, words_per_second: 0.0 }
    }

    pub(crate) fn words(&self) -> usize {
        let affordable = (self.words_per_second * TURN_SECONDS) as usize;
        (affordable / MIB_WORDS * MIB_WORDS).max(MIB_WORDS).min(self.most_words)
    }

    pub(crate) fn note(&mut self, words: usize, seconds: f64) {
        self.words_per_second = self.words_per_second.max(words as f64 / seconds);
    }

    pub(crate) fn gb_per_second(&self) -> f64 {
        4.0 * self.words_per_second / 1e9
    }
}
