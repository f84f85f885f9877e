//! The context and buffers that the tests use on one GPU, and the sizing of their copies.

use std::cell::RefCell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use gpuwhy_cuda::{Buffer, Device, Error, OUT_OF_MEMORY, Result, TestContext};
use gpuwhy_evidence::PciAddress;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::inventory::{Drivers, local_cpus};
use super::report::{start, step, verified};

const MIB_WORDS: usize = 1 << 18;
/// Larger than any GPU's cache.
const MAX_WORDS: usize = 512 * MIB_WORDS;
/// Enough to keep a link busy for a millisecond.
pub(super) const MAX_LINK_WORDS: usize = 64 * MIB_WORDS;
/// Each of the two buffers takes at most an eighth of the free memory.
const FREE_MEMORY_DIVISOR: u64 = 8;
/// Copies are sized to take no longer than this, however slow the link.
const COPY_SECONDS: f64 = 0.05;

pub(super) struct GpuResources {
    pub context: TestContext<'static>,
    pub device: u32,
    pub address: Option<PciAddress>,
    pub nvml: Option<Device<'static>>,
    /// The same as `nvml`, or the MIG instance.
    pub usage_device: Option<Device<'static>>,
    pub source: Buffer,
    pub target: Buffer,
    pub pinned: RefCell<&'static mut [u32]>,
    /// The memory that was in use after our last test.
    pub baseline_mib: Option<u64>,
}

/// Moves this thread to the GPU's NUMA node. Memory comes from the node of the CPU that first
/// touches it, and a remote node slows the copies.
fn move_near(address: Option<PciAddress>) {
    static ALLOWED: LazyLock<Option<CpuSet>> = LazyLock::new(|| sched_getaffinity(None).ok());
    let Some(allowed) = &*ALLOWED else { return };
    let mut near = CpuSet::new();
    let local = local_cpus(address).into_iter();
    local.filter(|cpu| allowed.is_set(*cpu)).for_each(|cpu| near.set(cpu));
    let _ = sched_setaffinity(None, if near.count() > 0 { &near } else { allowed });
}

impl GpuResources {
    pub(super) fn new(drivers: &'static Drivers, gpu: usize) -> Result<Self> {
        let (device, address) = (drivers.device(gpu), drivers.address(gpu));
        let nvml = drivers.nvml_device(gpu);
        move_near(address);
        let used_bytes = || Some(nvml?.memory().ok()?.used_bytes as i64);
        let mut context = start("context", used_bytes, || TestContext::new(&drivers.cuda, device))?;
        start("kernels", || None, || context.load_kernels())?;
        step("the allocation of buffers");
        let words = match (context.free_bytes()? / FREE_MEMORY_DIVISOR) >> 20 {
            0 => return Err(Error::Status(OUT_OF_MEMORY)),
            mib => (mib as usize * MIB_WORDS).min(MAX_WORDS),
        };
        let (source, target) = (context.buffer(words)?, context.buffer(words)?);
        // WSL and some containers allow little pinned memory.
        let pinned =
            context.pinned(words.min(MAX_LINK_WORDS)).or_else(|_| context.pinned(MIB_WORDS))?;
        Ok(Self {
            context,
            device,
            address,
            nvml,
            usage_device: drivers.usage_device(gpu),
            source,
            target,
            pinned: RefCell::new(pinned),
            baseline_mib: None,
        })
    }

    /// Writes a pattern that no buffer has held yet, and returns its seed.
    pub(super) fn fill(&self, buffer: Buffer) -> Result<u32> {
        // Starting from the pid keeps data that an earlier run left from passing verification.
        static SEED: LazyLock<AtomicU32> =
            LazyLock::new(|| AtomicU32::new(std::process::id() << 16));
        let seed = SEED.fetch_add(1, Relaxed);
        self.context.fill(buffer, seed).map(|()| seed)
    }

    pub(super) fn verify(&self, buffer: Buffer, seed: u32) -> Result<()> {
        self.context.count_wrong(buffer, seed).map(|wrong| verified(buffer.words(), wrong as usize))
    }
}

/// Tracks the best rate of a series of copies, since interference can only slow one. The copies
/// start small, and grow as far as that rate allows.
pub(super) struct Bandwidth {
    max_words: usize,
    words_per_second: f64,
}

impl Bandwidth {
    pub(super) fn up_to(max_words: usize) -> Self {
        Self { max_words, words_per_second: 0.0 }
    }

    /// The size for the next copy.
    pub(super) fn next_words(&self) -> usize {
        let affordable = (self.words_per_second * COPY_SECONDS) as usize;
        (affordable / MIB_WORDS * MIB_WORDS).max(MIB_WORDS).min(self.max_words)
    }

    pub(super) fn record(&mut self, words: usize, seconds: f64) {
        self.words_per_second = self.words_per_second.max(words as f64 / seconds);
    }

    pub(super) fn gb_per_second(&self) -> f64 {
        4.0 * self.words_per_second / 1e9
    }
}
