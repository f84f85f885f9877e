use gpuwhy_evidence::Job;

use crate::analysis::job;
use crate::analysis::memory::{self, MemoryAccount, Refusal};
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::OutOfMemory,
    title: "The GPU's memory ran out",
    detects: "CUDA error 2, a framework's out-of-memory error, or a library that could not allocate its handle. With PyTorch's figures it tells one oversized request from fragmentation, and from a limit other than the GPU's size. For a watched job, an allocation that the driver refused, which is a note if the job went on; or a kill for lack of host memory.",
    matters: "The job fails. The remedy differs with the cause, and a smaller batch is only one of them.",
    example: Example::Pasted(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
    ),
    fix: "See with `nvidia-smi` whether other processes hold the GPU's memory. If not, use a smaller batch, input or model, lower precision, or more GPUs.",
    sources: &[sources::MEMORY_CASE],
    causes: &[FindingId::LibraryInitFailed],
    check,
};

const ONE_TENSOR: &str = "No setting makes one such tensor fit. Find it in the traceback, and shrink the batch, sequence or image that sizes it, or use a memory-efficient kernel.";
const USE_LESS: [(&str, job::CitedFix); 5] = [
    (
        "vllm",
        (
            "Lower --max-model-len, --max-num-seqs or --gpu-memory-utilization, or use a quantised model or more GPUs.",
            Some(sources::VLLM_MEMORY),
        ),
    ),
    (
        "torch",
        (
            "Use a smaller batch with gradient accumulation, torch.autocast, or activation checkpointing; for inference, torch.inference_mode(). `gpuwhy run --capture-stderr` adds PyTorch's own figures, which show fragmentation.",
            Some(sources::PYTORCH_TUNING),
        ),
    ),
    (
        "jax",
        (
            "Use a smaller batch, bfloat16 or jax.checkpoint. JAX takes 75% of the GPU, which XLA_PYTHON_CLIENT_MEM_FRACTION changes.",
            Some(sources::JAX_MEMORY),
        ),
    ),
    (
        "tensorflow",
        (
            "Use a smaller batch or mixed precision. TensorFlow takes nearly all memory unless TF_FORCE_GPU_ALLOW_GROWTH=true.",
            Some(sources::TENSORFLOW_MEMORY),
        ),
    ),
    ("", ("Use a smaller batch, input or model, lower precision, or more GPUs.", None)),
];

fn use_less(job: &Job, draft: Draft) -> Draft {
    let (fix, source) = job::advice(job, &USE_LESS);
    draft.fix(fix).cite_only(source)
}

fn check(evidence: &Evidence) -> Option<Draft> {
    let job = job::watched(evidence);
    let draft = by_other_limit(evidence)
        .or_else(|| by_message(evidence))
        .or_else(|| by_kill(job?))
        .or_else(|| by_job(evidence, job?))
        .or_else(|| by_either_memory(evidence))?;
    // A job that failed has lost all of its time.
    let cost = job.filter(|job| job.has_failed()).map(|job| job.wall_seconds);
    Some(draft.cost(cost).charged_to(Account::WholeJob).unless(&[FindingId::AddressSpaceLimited]))
}

fn by_kill(job: &Job) -> Option<Draft> {
    (job.has_failed() && job.memory.host_oom_kills > 0).then_some(())?;
    let summary = format!(
        "the kernel killed {} for lack of host memory, not the GPU's; the job's largest process had grown to {}",
        words::count(job.memory.host_oom_kills, "process"),
        words::mib(job.memory.host_peak_mib)
    );
    let fix = "Raise the memory limit (--memory in Docker, --mem in Slurm, resources.limits.memory in Kubernetes), or use fewer data workers.";
    let quote =
        Quote::new("the job's cgroup", format!("oom_kill rose by {}", job.memory.host_oom_kills));
    Some(Draft::new(Error, Likely, summary).quote(&quote).fix(fix).cite_only(None))
}

fn by_job(evidence: &Evidence, job: &Job) -> Option<Draft> {
    let devices =
        || job.gpus.iter().filter_map(|gpu| job::device(evidence, gpu)).chain(&evidence.gpus);
    let total_mib = devices().find_map(|gpu| gpu.usage.as_ref()?.memory_total_mib);
    let of_total =
        total_mib.map(|mib| format!(" on a GPU of {}", words::mib(mib))).unwrap_or_default();
    let Some(failed) = &job.memory.failed_allocation else {
        // These take nearly all memory whatever they need.
        let reserves = ["vllm", "jax", "tensorflow"].iter().any(|name| job.uses(name));
        let peak = job.gpus.iter().filter_map(|gpu| gpu.peak_memory_mib).max()?;
        let is_suspect = job.has_crashed() && job.tracing.fallback.is_some() && !reserves;
        let summary = format!("the job failed after it had taken {}{of_total}", words::mib(peak));
        return (is_suspect && peak > total_mib? / 20 * 19)
            .then(|| use_less(job, Draft::new(Warning, Possible, summary)));
    };
    let request = failed.bytes.map_or_else(|| "the memory to start CUDA".to_owned(), words::bytes);
    let refusal = format!(
        "was refused {request} while it held {}{of_total}",
        words::bytes(failed.held_bytes)
    );
    let draft = match (memory::last_straw(job), job.has_failed()) {
        (Some(_), true) => Draft::new(Error, Likely, format!("the job failed after it {refusal}")),
        (Some(_), false) => {
            Draft::new(Warning, Possible, format!("the job {refusal}, and did no more on the GPU"))
        }
        (None, _) => Draft::new(Note, Certain, format!("the job {refusal}, and went on")),
    };
    let is_oversized =
        failed.bytes.zip(total_mib).is_some_and(|(bytes, total)| bytes >> 20 > total);
    let draft = draft.quote(&memory::traced_quote(failed));
    let fix = match memory::last_straw(job) {
        None => {
            "Nothing, if it is fast enough: frameworks then free their caches or pick a leaner method, which can cost speed."
        }
        Some(_) if is_oversized => ONE_TENSOR,
        Some(_) => return Some(use_less(job, draft)),
    };
    Some(draft.fix(fix).cite_only(None))
}

fn by_message(evidence: &Evidence) -> Option<Draft> {
    if let Some(message) = evidence.message(MessageKind::KvCacheTooSmall) {
        let fix = "Lower --max-model-len, raise --gpu-memory-utilization, or use a quantised model or more GPUs.";
        return Some(
            Draft::new(Error, Certain, "the model leaves too little GPU memory for its KV cache, so the server cannot start")
                .quote(&message.quote)
                .fix(fix)
                .cite_only(Some(sources::VLLM_MEMORY)),
        );
    }
    let message = evidence.message(MessageKind::OutOfMemory);
    if let Some(retry) =
        evidence.message(MessageKind::AllocationRetried).filter(|_| message.is_none())
    {
        let summary =
            "TensorFlow could not reserve all the memory that it wanted, and tries again with less";
        let fix = "See with `nvidia-smi` whether other processes hold the memory, and have TensorFlow take it as needed.\n$ export TF_FORCE_GPU_ALLOW_GROWTH=true";
        let draft = Draft::new(Warning, Likely, summary).quote(&retry.quote).fix(fix);
        return Some(draft.cite_only(Some(sources::TENSORFLOW_MEMORY)));
    }
    let error = memory::failed_call(evidence);
    let Some(quote) = message.map(|message| &message.quote).or(error.map(|error| &error.quote))
    else {
        return by_library(evidence);
    };
    let request = message.and_then(|message| words::size_in(message, "request"));
    let account = MemoryAccount::of(evidence).filter(|account| account.free <= account.total);
    // The first message may be another failure than the first that has an account.
    let accounted = account
        .as_ref()
        .and_then(|account| Refusal::logged(evidence).find(|own| own.free == account.free));
    let (request, quote) =
        accounted.as_ref().map_or((request, quote), |own| (Some(own.request), &own.quote));
    let (summary, fix) = match (request, &account) {
        (Some(request), Some(account)) if request > account.total => (
            format!(
                "GPU memory ran out: the job asked for {} at once on a GPU of {}",
                words::bytes(request),
                words::bytes(account.total)
            ),
            ONE_TENSOR,
        ),
        (Some(request), Some(account))
            if account
                .cached
                .is_some_and(|cached| cached > request && cached > account.total / 10)
                && !has_expandable_segments(evidence) =>
        {
            (
                format!(
                    "GPU memory ran out: the job could not get {} although PyTorch holds {} unused, in fragments",
                    words::bytes(request),
                    words::bytes(account.cached?)
                ),
                "Let PyTorch (2.1 or newer) grow its segments, or use a smaller batch.\n$ export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
            )
        }
        (Some(request), Some(account)) => (
            format!(
                "GPU memory ran out: the job asked for {} with {} of {} free",
                words::bytes(request),
                words::bytes(account.free),
                words::bytes(account.total)
            ),
            RULE.fix,
        ),
        (Some(request), None) => (
            format!("GPU memory ran out: there was no room for another {}", words::bytes(request)),
            RULE.fix,
        ),
        (None, _) => (
            "GPU memory ran out: there was no room for what the job asked for".to_owned(),
            RULE.fix,
        ),
    };
    let source = (fix == RULE.fix).then_some(sources::MEMORY_CASE);
    Some(Draft::new(Error, Certain, summary).quote(quote).fix(fix).cite_only(source))
}

fn by_other_limit(evidence: &Evidence) -> Option<Draft> {
    let Refusal { request, free, total, quote } = Refusal::logged_with_room(evidence)?;
    let [request, free, total] = [request, free, total].map(words::bytes);
    let refusal =
        format!("the job was refused {request} although the GPU had {free} of {total} free");
    let cap =
        evidence.message(MessageKind::MemoryCapped).and_then(|cap| words::size_in(cap, "size"));
    let draft = match cap {
        Some(cap) => Draft::new(Error, Certain, format!("{refusal}: it allows itself only {}", words::bytes(cap)))
            .fix("Raise the fraction that the program gives to torch.cuda.set_per_process_memory_fraction, or use a smaller batch. If much is reserved but unallocated, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.")
            .cite_only(None),
        None => Draft::new(Error, Likely, format!("{refusal}, so it reached another limit"))
            .fix("See that `ulimit -v` is unlimited where the job runs, and under Windows or WSL that the host has memory free. Another process may also have held the memory a moment earlier. Failing that, use a smaller batch.")
            .cite_only(Some(sources::ADDRESS_SPACE_CASE)),
    };
    Some(draft.quote(&quote))
}

/// ONNX Runtime and XLA have the same words for the host's memory.
fn by_either_memory(evidence: &Evidence) -> Option<Draft> {
    let message = evidence.message(MessageKind::OutOfSomeMemory)?;
    let summary = "memory ran out, but the message does not say whether the GPU's or the host's";
    let fix = format!("If the job runs on the CPU, see `free -h`. {}", RULE.fix);
    let draft = Draft::new(Error, Possible, summary).quote(&message.quote).fix(fix);
    (!evidence.has(MessageKind::RunsOnCpu)).then_some(draft)
}

fn has_expandable_segments(evidence: &Evidence) -> bool {
    evidence
        .variable("PYTORCH_CUDA_ALLOC_CONF")
        .is_some_and(|setting| setting.value.contains("expandable_segments:True"))
}

fn by_library(evidence: &Evidence) -> Option<Draft> {
    /// cuDNN and cuBLAS need a few hundred megabytes to start.
    const HANDLE_BYTES: u64 = 256 << 20;
    let allocation_failures = [
        (Api::Cublas, 3),
        (Api::Curand, 102),
        (Api::Cudnn, 4004),
        (Api::Cusolver, 2),
        (Api::Cusparse, 2),
    ];
    if let Some(error) =
        allocation_failures.iter().find_map(|(api, code)| evidence.error(*api, &[*code]))
    {
        return (!environment::a_kernel_has_failed(evidence)).then(|| {
            Draft::new(Error, Likely, format!("{} could not allocate GPU memory", error.api))
                .quote(&error.quote)
        });
    }
    let message = evidence
        .message(MessageKind::FreeMemory)
        .filter(|_| evidence.has(MessageKind::HandleFailed))?;
    let free = words::size_in(message, "free").filter(|free| *free < HANDLE_BYTES)?;
    let fix = "TensorFlow and JAX take nearly all memory at start. Have them take it as needed, and stop other processes on the GPU.\n$ export TF_FORCE_GPU_ALLOW_GROWTH=true XLA_PYTHON_CLIENT_PREALLOCATE=false";
    Some(
        Draft::new(
            Error,
            Likely,
            format!(
                "a library could not start with only {} of GPU memory free",
                words::bytes(free)
            ),
        )
        .quote(&message.quote)
        .fix(fix)
        .cite_only(Some(sources::TENSORFLOW_MEMORY))
        .cite(sources::JAX_MEMORY),
    )
}
