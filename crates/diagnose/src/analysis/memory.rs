//! What the rules about running out of memory share.

use gpuwhy_evidence::{ApiError, Evidence, ExitStatus, FailedAllocation, Job, MessageKind, Quote};

use crate::analysis::job;
use crate::words;

pub(crate) fn ran_out(evidence: &Evidence) -> bool {
    evidence.has(MessageKind::OutOfMemory)
        || evidence.has(MessageKind::OutOfSomeMemory)
        || failed_call(evidence).is_some()
        || job::profiled(evidence).and_then(fatal_allocation).is_some()
}

/// A CUDA call that failed with "out of memory". When the driver cannot start on this machine,
/// every call fails that way, so none counts.
pub(crate) fn failed_call(evidence: &Evidence) -> Option<&ApiError> {
    let is_of_the_start = evidence.is_live() && evidence.has(MessageKind::DriverStartLackedMemory);
    evidence.error(&["cudaErrorMemoryAllocation"]).filter(|_| !is_of_the_start)
}

/// An allocation that failed, with the GPU's memory at that moment, in bytes.
pub(crate) struct RefusedAllocation {
    pub request: u64,
    pub free: u64,
    pub total: u64,
    pub quote: Quote,
}

impl RefusedAllocation {
    /// One for each of PyTorch's messages, so that the numbers of two failures are never mixed.
    pub(crate) fn logged(evidence: &Evidence) -> impl Iterator<Item = Self> {
        evidence.messages_of(MessageKind::RequestRefused).filter_map(|message| {
            let bytes = |field: &str| words::size_in(message, field);
            let (request, free, total) = (bytes("request")?, bytes("free")?, bytes("total")?);
            (free <= total).then(|| Self { request, free, total, quote: message.quote.clone() })
        })
    }

    /// The first one logged, if the GPU had room for every one of them.
    pub(crate) fn logged_with_room(evidence: &Evidence) -> Option<Self> {
        Self::logged(evidence)
            .next()
            .filter(|_| Self::logged(evidence).all(|refused| refused.had_room()))
    }

    pub(crate) fn had_room(&self) -> bool {
        // Rounding, fragments and a desktop's share can make this much of the free memory useless.
        let unusable = (self.total / 10).max(1 << 30);
        self.free.saturating_sub(self.request) > unusable
    }
}

/// The failed allocation that ended the job: it did no more GPU work, and exited soon after.
/// Frameworks also ask for too much on purpose, to learn what fits, and then go on.
pub(crate) fn fatal_allocation(job: &Job) -> Option<&FailedAllocation> {
    /// Enough time to print a traceback and stop the other ranks.
    const EXIT_SECONDS: f64 = 30.0;
    let was_stopped =
        job.was_stopped() || matches!(job.exit_status, None | Some(ExitStatus::Signal(9)));
    job.memory.failed_allocation.as_ref().filter(|failed| {
        !was_stopped
            && failed.busy_afterwards_seconds < 0.1
            && job.wall_seconds - failed.at_seconds < EXIT_SECONDS
    })
}

pub(crate) fn traced_quote(failed: &FailedAllocation) -> Quote {
    let time = words::seconds(failed.at_seconds);
    Quote::new("CUPTI", format!("CUDA_ERROR_OUT_OF_MEMORY after {time}"))
}

/// The numbers in PyTorch's out-of-memory message, in bytes.
pub(crate) struct TorchMemory<'a> {
    pub total: u64,
    pub free: u64,
    /// All that its allocator holds.
    pub allocator: Option<u64>,
    /// All that the process holds, where PyTorch could tell it from the others.
    pub process: Option<u64>,
    /// The part of its allocator's memory that no tensor uses.
    pub cached: Option<u64>,
    pub quote: &'a Quote,
}

impl<'a> TorchMemory<'a> {
    pub(crate) fn of(evidence: &'a Evidence) -> Option<Self> {
        // Since PyTorch 2.1 they come in two messages. Those of the first failure are used.
        let first = |field: &str| {
            let mut messages = evidence.messages_of(MessageKind::MemoryAccount);
            messages.find_map(|message| Some((words::size_in(message, field)?, message)))
        };
        let bytes = |field: &str| first(field).map(|(bytes, _)| bytes);
        let (total, message) = first("total")?;
        let (allocator, cached) = match (bytes("reserved"), bytes("allocated"), bytes("cached")) {
            (Some(reserved), Some(allocated), _) => {
                (Some(reserved), Some(reserved.saturating_sub(allocated)))
            }
            (_, Some(allocated), Some(cached)) => {
                (Some(allocated.saturating_add(cached)), Some(cached))
            }
            _ => (None, None),
        };
        let (free, process) = (bytes("free")?, bytes("own"));
        Some(Self { total, free, allocator, process, cached, quote: &message.quote })
    }
}
