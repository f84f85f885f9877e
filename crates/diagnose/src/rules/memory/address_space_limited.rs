use crate::analysis::memory::{self, RefusedAllocation};
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::AddressSpaceLimited,
    title: "ulimit -v keeps CUDA from the GPU's memory",
    detects: "A limit on a process's virtual memory, when it is under 64 GiB and CUDA fails to start with error 2, or when a job near it is refused memory that its GPU has free. Without a failure, a limit under the GPU's size is a note.",
    matters: "The driver reserves addresses as it starts, over 12 GiB of them on an H200 with driver 580, and more for each allocation on the GPU. When they run out it says \"out of memory\", however empty the GPU is.",
    example: Live("`ulimit -v 8388608; gpuwhy check`"),
    fix: "Lift the limit where the job starts. If that is refused, ask the administrator to limit memory by cgroup instead. Under Slurm the limit comes from VSizeFactor, or from the login node unless sbatch is given --propagate=NONE.\n$ ulimit -v unlimited",
    sources: &[sources::ADDRESS_SPACE_CASE, sources::QUEUE_LIMIT_CASE],
    check: Check::Single(check),
};

/// A generous guess at what the driver, a framework and their threads map beside GPU memory.
const OTHER_ADDRESSES_BYTES: u64 = 64 << 30;

fn check(evidence: &Evidence) -> Option<Draft> {
    let limit = evidence.host.as_ref()?.address_limit_bytes?;
    let refusals = refusals(evidence).unwrap_or_default();
    let draft = by_start(evidence, limit)
        .or_else(|| by_refusal(evidence, &refusals, limit))
        .or_else(|| by_size(evidence, &refusals, limit))?;
    let limit = format!("ulimit -v {}", limit >> 10);
    Some(draft.observed("the process's limits", limit).subjects(["ulimit -v"]))
}

fn describe(limit: u64) -> String {
    format!("ulimit -v allows only {} of addresses", words::bytes(limit))
}

fn by_start(evidence: &Evidence, limit: u64) -> Option<Draft> {
    let message = evidence.message(MessageKind::DriverStartLackedMemory)?;
    let summary = format!("CUDA did not start: {}, and the driver needs more", describe(limit));
    (limit < OTHER_ADDRESSES_BYTES).then(|| Draft::new(Error, Likely, summary).quote(message))
}

fn by_refusal(evidence: &Evidence, refusals: &[RefusedAllocation], limit: u64) -> Option<Draft> {
    let job = job::profiled(evidence).filter(|_| !evidence.has(MessageKind::MemoryCapped))?;
    let is_due_to_limit = |refused: &RefusedAllocation| {
        let in_use = refused.total - refused.free;
        let is_near =
            limit.saturating_sub(in_use).saturating_sub(refused.request) < OTHER_ADDRESSES_BYTES;
        refused.had_room() && is_near || (limit..refused.free).contains(&refused.request)
    };
    let first = refusals.first().filter(|_| refusals.iter().all(is_due_to_limit))?;
    let (request, cause) = (words::bytes(first.request), describe(limit));
    let summary =
        format!("the job was refused {request} although the GPU had room for it: {cause}");
    let draft = Draft::new(if job.has_failed() { Error } else { Warning }, Likely, summary);
    let draft = draft.quote(&first.quote);
    Some(draft.charged_to(TimeBucket::WholeJob).cost(job.has_failed().then_some(job.wall_seconds)))
}

/// The failed allocations. PyTorch's messages are best, since they give the free memory at that
/// moment. The trace does not say on which GPU one failed, so it yields one for each.
fn refusals(evidence: &Evidence) -> Option<Vec<RefusedAllocation>> {
    let job = job::profiled(evidence)?;
    if evidence.has(MessageKind::RequestRefused) {
        return Some(RefusedAllocation::logged(evidence).collect());
    }
    let failed = memory::fatal_allocation(job)?;
    let on = |gpu: &JobGpu| {
        // A MIG instance is smaller than the GPU that NVML describes.
        let device = job::device(evidence, gpu).filter(|device| device.mig != Some(true))?;
        let job_mib = gpu.peak_memory_mib.unwrap_or(0).max(failed.held_bytes >> 20);
        let total_mib = environment::total_mib(device)?;
        let free_mib = total_mib.saturating_sub(job_mib).saturating_sub(gpu.others_memory_mib);
        let [free, total] = [free_mib, total_mib].map(|mib| mib.saturating_mul(1 << 20));
        let (request, quote) = (failed.bytes?, memory::traced_quote(failed));
        Some(RefusedAllocation { request, free, total, quote })
    };
    job.gpus.iter().map(on).collect()
}

fn by_size(evidence: &Evidence, refusals: &[RefusedAllocation], limit: u64) -> Option<Draft> {
    let sizes = evidence.gpus.iter().filter(|gpu| gpu.mig != Some(true));
    let smallest = sizes.filter_map(environment::total_mib).min();
    let total_mib = smallest.filter(|total_mib| *total_mib > limit >> 20)?;
    let (limit, total) = (describe(limit), words::mib(total_mib));
    let summary = format!("{limit}, so no process can use all of the GPU's {total}");
    if memory::ran_out(evidence) && refusals.is_empty() {
        return Some(Draft::new(Warning, Possible, summary));
    }
    let went_well = job::on_gpu(evidence).is_some_and(|job| !job.has_crashed());
    (!went_well).then(|| Draft::new(Note, Likely, summary))
}
