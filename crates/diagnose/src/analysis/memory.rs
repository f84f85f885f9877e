use gpuwhy_evidence::{
    Api, ApiError, Evidence, ExitStatus, FailedAllocation, Job, MessageKind, Quote,
};

use crate::analysis::job;
use crate::words;

pub(crate) fn ran_out(evidence: &Evidence) -> bool {
    evidence.has(MessageKind::OutOfMemory)
        || evidence.has(MessageKind::OutOfSomeMemory)
        || failed_call(evidence).is_some()
        || job::watched(evidence).and_then(last_straw).is_some()
}

/// A driver that does not start on this machine gives the same status to every call.
pub(crate) fn failed_call(evidence: &Evidence) -> Option<&ApiError> {
    let is_of_the_start =
        evidence.host.is_some() && evidence.has(MessageKind::DriverStartLackedMemory);
    evidence.error(Api::Cuda, &[2]).filter(|_| !is_of_the_start)
}

/// A request that failed, with the state of its GPU at the time, in bytes.
pub(crate) struct Refusal {
    pub request: u64,
    pub free: u64,
    pub total: u64,
    pub quote: Quote,
}

impl Refusal {
    /// Each is from one of PyTorch's messages, so that no two failures' figures are mixed.
    pub(crate) fn logged(evidence: &Evidence) -> impl Iterator<Item = Self> {
        evidence.messages_of(MessageKind::RequestRefused).filter_map(|message| {
            let bytes = |field: &str| words::size_in(message, field);
            let (request, free, total) = (bytes("request")?, bytes("free")?, bytes("total")?);
            (free <= total).then(|| Self { request, free, total, quote: message.quote.clone() })
        })
    }

    /// The first of a log in which the GPU had room every time.
    pub(crate) fn logged_with_room(evidence: &Evidence) -> Option<Self> {
        Self::logged(evidence).next().filter(|_| Self::logged(evidence).all(|own| own.had_room()))
    }

    pub(crate) fn had_room(&self) -> bool {
        // Rounding, fragments and a desktop's share can make this much of the free memory useless.
        let unusable = (self.total / 10).max(1 << 30);
        self.free.saturating_sub(self.request) > unusable
    }
}

/// A failed allocation after which the job did nothing more, and ended by itself. Frameworks also
/// ask for too much on purpose, to learn what fits, and go on.
pub(crate) fn last_straw(job: &Job) -> Option<&FailedAllocation> {
    /// Printing a traceback, and ending the other ranks.
    const DYING_SECONDS: f64 = 30.0;
    let was_stopped =
        job.was_stopped() || matches!(job.exit_status, None | Some(ExitStatus::Signal(9)));
    job.memory.failed_allocation.as_ref().filter(|failed| {
        !was_stopped
            && failed.busy_afterwards_seconds < 0.1
            && job.wall_seconds - failed.at_seconds < DYING_SECONDS
    })
}

pub(crate) fn traced_quote(failed: &FailedAllocation) -> Quote {
    Quote::new(
        "CUPTI",
        format!("CUDA_ERROR_OUT_OF_MEMORY after {}", words::seconds(failed.at_seconds)),
    )
}

/// The figures in PyTorch's out-of-memory message, in bytes.
pub(crate) struct MemoryAccount<'a> {
    pub total: u64,
    pub free: u64,
    /// All that its allocator holds.
    pub own: Option<u64>,
    /// All that the process holds, where PyTorch could tell it from the others.
    pub process: Option<u64>,
    /// The part of its allocator's memory that no tensor uses.
    pub cached: Option<u64>,
    pub quote: &'a Quote,
}

impl<'a> MemoryAccount<'a> {
    pub(crate) fn of(evidence: &'a Evidence) -> Option<Self> {
        // Since PyTorch 2.1 the figures come in two sentences; those of the first failure are used.
        let first = |field: &str| {
            evidence
                .messages_of(MessageKind::MemoryAccount)
                .find_map(|message| Some((words::size_in(message, field)?, message)))
        };
        let bytes = |field: &str| first(field).map(|(bytes, _)| bytes);
        let (total, message) = first("total")?;
        let (own, cached) = match (bytes("reserved"), bytes("allocated"), bytes("cached")) {
            (Some(reserved), Some(allocated), _) => {
                (Some(reserved), Some(reserved.saturating_sub(allocated)))
            }
            (_, Some(allocated), Some(cached)) => {
                (Some(allocated.saturating_add(cached)), Some(cached))
            }
            _ => (None, None),
        };
        Some(Self {
            total,
            free: bytes("free")?,
            own,
            process: bytes("own"),
            cached,
            quote: &message.quote,
        })
    }
}
