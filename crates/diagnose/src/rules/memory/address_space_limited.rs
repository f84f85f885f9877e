use gpuwhy_evidence::JobGpu;

use crate::analysis::job;
use crate::analysis::memory::{self, Refusal};
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::AddressSpaceLimited,
    title: "ulimit -v keeps CUDA from the GPU's memory",
    detects: "A limit on a process's virtual memory, when it is under 64 GiB and CUDA fails to start with error 2, or when a job near it is refused memory that its GPU has free. Without a failure, a limit under the GPU's size is a note.",
    matters: "The driver reserves addresses as it starts, over 12 GiB of them on an H200 with driver 580, and more for each allocation on the GPU. When they run out it says \"out of memory\", however empty the GPU is.",
    example: Example::Live("`ulimit -v 8388608; gpuwhy check`"),
    fix: "Lift the limit where the job starts. If that is refused, ask the administrator to limit memory by cgroup instead. Under Slurm the limit comes from VSizeFactor, or from the login node unless sbatch is given --propagate=NONE.\n$ ulimit -v unlimited",
    sources: &[sources::ADDRESS_SPACE_CASE, sources::QUEUE_LIMIT_CASE],
    causes: &[FindingId::OutOfMemory, FindingId::LibraryInitFailed, FindingId::GpuIdle],
    check,
};

/// A generous guess at what the driver, a framework and their threads map beside GPU memory.
const OTHER_ADDRESSES_BYTES: u64 = 64 << 30;

fn check(evidence: &Evidence) -> Option<Draft> {
    let limit = evidence.host.as_ref()?.address_limit_bytes?;
    let cause = format!("ulimit -v allows only {} of addresses", words::bytes(limit));
    let refusals = refusals(evidence).unwrap_or_default();
    let draft = by_start(evidence, limit, &cause)
        .or_else(|| by_refusal(evidence, &refusals, limit, &cause))
        .or_else(|| by_size(evidence, &refusals, limit, &cause))?;
    let quote = Quote::new("the process's limits", format!("ulimit -v {}", limit >> 10));
    Some(draft.quote(&quote).subjects(["ulimit -v"]))
}

fn by_start(evidence: &Evidence, limit: u64, cause: &str) -> Option<Draft> {
    let message = evidence.message(MessageKind::DriverStartLackedMemory)?;
    let summary = format!("CUDA did not start: {cause}, and the driver needs more");
    (limit < OTHER_ADDRESSES_BYTES)
        .then(|| Draft::new(Error, Likely, summary).quote(&message.quote))
}

fn by_refusal(evidence: &Evidence, refusals: &[Refusal], limit: u64, cause: &str) -> Option<Draft> {
    let job = job::watched(evidence).filter(|_| !evidence.has(MessageKind::MemoryCapped))?;
    let is_the_limits = |own: &Refusal| {
        let in_use = own.total - own.free;
        let is_near =
            limit.saturating_sub(in_use).saturating_sub(own.request) < OTHER_ADDRESSES_BYTES;
        own.had_room() && is_near || (limit..own.free).contains(&own.request)
    };
    let first = refusals.first().filter(|_| refusals.iter().all(is_the_limits))?;
    let summary = format!(
        "the job was refused {} although the GPU had room for it: {cause}",
        words::bytes(first.request)
    );
    let draft = Draft::new(if job.has_failed() { Error } else { Warning }, Likely, summary);
    Some(
        draft
            .quote(&first.quote)
            .charged_to(Account::WholeJob)
            .cost(job.has_failed().then_some(job.wall_seconds)),
    )
}

/// PyTorch's figures are of the very moment. The trace does not say which GPU refused, so it gives
/// a refusal for each.
fn refusals(evidence: &Evidence) -> Option<Vec<Refusal>> {
    let job = job::watched(evidence)?;
    if evidence.has(MessageKind::RequestRefused) {
        return Some(Refusal::logged(evidence).collect());
    }
    let failed = memory::last_straw(job)?;
    let on = |gpu: &JobGpu| {
        // An instance is smaller than the GPU that NVML describes.
        let device = job::device(evidence, gpu).filter(|device| device.mig != Some(true))?;
        let own_mib = gpu.peak_memory_mib.unwrap_or(0).max(failed.held_bytes >> 20);
        let total_mib = device.usage.as_ref()?.memory_total_mib?;
        let free_mib = total_mib.saturating_sub(own_mib).saturating_sub(gpu.others_memory_mib);
        let [free, total] = [free_mib, total_mib].map(|mib| mib.saturating_mul(1 << 20));
        Some(Refusal { request: failed.bytes?, free, total, quote: memory::traced_quote(failed) })
    };
    job.gpus.iter().map(on).collect()
}

fn by_size(evidence: &Evidence, refusals: &[Refusal], limit: u64, cause: &str) -> Option<Draft> {
    let sizes = evidence.gpus.iter().filter(|gpu| gpu.mig != Some(true));
    let total_mib = sizes.filter_map(|gpu| gpu.usage.as_ref()?.memory_total_mib).min()?;
    (limit >> 20 < total_mib).then_some(())?;
    let summary =
        format!("{cause}, so no process can use all of the GPU's {}", words::mib(total_mib));
    if memory::ran_out(evidence) && refusals.is_empty() {
        return Some(Draft::new(Warning, Possible, summary));
    }
    let went_well =
        job::watched(evidence).is_some_and(|job| !job.gpus.is_empty() && !job.has_crashed());
    (!went_well).then(|| Draft::new(Note, Likely, summary))
}
