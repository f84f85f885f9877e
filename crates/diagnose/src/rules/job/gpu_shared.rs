use crate::rules::prelude::*;
use gpuwhy_evidence::{Job, JobGpu, Rank};

use crate::analysis::job;
use crate::analysis::memory::{self, MemoryAccount, Refusal};

pub(crate) const RULE: Rule = Rule {
    id: FindingId::GpuShared,
    title: "Several processes compete for one GPU",
    detects: "Ranks of one job that took the same GPU, a job that ran out of memory while others held much of it, or several substantial compute processes on one GPU. The last is a note unless that GPU is saturated or full, or the processes leave another free. For a watched job, the time for which others had its GPU.",
    matters: "Processes on one GPU take turns, and split its memory. In a parallel job the other GPUs then stand idle.",
    example: Example::Pasted(
        "NCCL WARN Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 3b000",
    ),
    fix: "Give each process a GPU of its own, with CUDA_VISIBLE_DEVICES or by its local rank, or stop those that should not be there. `nvidia-smi` lists them.",
    sources: &[sources::SHARED_GPU_CASE],
    causes: &[FindingId::OutOfMemory],
    check,
};

/// A bare context takes up to about this much, and such a process does no work on the GPU.
const CONTEXT_MIB: u64 = 800;
const SATURATED_PERCENT: u32 = 90;
const COSTLY_SHARE: f64 = 0.15;

fn check(evidence: &Evidence) -> Option<Draft> {
    by_ranks(evidence).or_else(|| by_memory(evidence)).or_else(|| match &evidence.job {
        Some(job) if job.launcher.is_none() => {
            let drafts =
                job.gpus.iter().flat_map(|gpu| [by_others(evidence, job, gpu), by_own(job, gpu)]);
            drafts.flatten().max_by_key(|draft| draft.finding.severity)
        }
        _ => by_processes(evidence),
    })
}

fn by_others(evidence: &Evidence, job: &Job, gpu: &JobGpu) -> Option<Draft> {
    let (steady, label) = (job.steady.seconds, job::label(gpu));
    // The job waits for others only as much as it wants the GPU itself.
    let cost =
        gpu.others_seconds * (gpu.busy_seconds / (steady - gpu.others_seconds).max(1e-3)).min(1.0);
    let total_mib =
        job::device(evidence, gpu).and_then(|device| device.usage.as_ref()?.memory_total_mib);
    let who = match &gpu.other_processes[..] {
        [] => "processes that cannot be seen from here".to_owned(),
        [_] => "another process".to_owned(),
        all => format!("{} other processes", all.len()),
    };
    let held = words::mib(gpu.others_memory_mib);
    let draft = if memory::ran_out(evidence)
        && total_mib.is_some_and(|total| gpu.others_memory_mib > total / 4)
    {
        Draft::new(
            Warning,
            Likely,
            format!("{who} held {held} of {label}'s {}", words::mib(total_mib?)),
        )
    } else if gpu.others_seconds >= job::MIN_SECONDS / 2.0 {
        let summary = format!(
            "{who} used {label} for {} of the steady state, which cost the job about {}",
            words::percent(gpu.others_seconds, steady),
            words::seconds(cost)
        );
        Draft::new(if cost >= COSTLY_SHARE * steady { Warning } else { Note }, Likely, summary)
            .cost(cost)
    } else {
        (gpu.others_memory_mib > CONTEXT_MIB).then_some(())?;
        Draft::new(Note, Certain, format!("{who} held {held} of {label}, but hardly used it"))
    };
    let quotes = gpu.other_processes.iter().map(|other| {
        let name = other.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        let memory =
            other.memory_mib.map(|mib| format!(" with {}", words::mib(mib))).unwrap_or_default();
        Quote::new("NVML", format!("process {}{name}{memory}", other.pid.unwrap_or_default()))
    });
    let fix = "Pick a free GPU with CUDA_VISIBLE_DEVICES, or ask whoever runs the others. `nvidia-smi` on the host lists them.";
    Some(draft.subjects([label]).quotes(quotes).fix(fix))
}

fn by_own(job: &Job, gpu: &JobGpu) -> Option<Draft> {
    // Processes that leave gaps for each other fill a GPU better than one would.
    let is_saturated = gpu.contention_seconds >= job::MIN_SECONDS.max(0.55 * job.steady.seconds);
    is_saturated.then_some(())?;
    let rivals = gpu.contending_processes.max(2);
    let cost = gpu.contention_seconds * (1.0 - 1.0 / f64::from(rivals));
    let summary = format!(
        "{} of the job's processes took turns on {}, so each waited for about {}",
        rivals,
        job::label(gpu),
        words::seconds(cost)
    );
    let seen = format!("together they kept it busy for {}", words::seconds(gpu.contention_seconds));
    Some(
        Draft::new(Warning, Likely, summary)
            .cost(cost)
            .subjects([job::label(gpu)])
            .quote(&Quote::new("NVML", seen)),
    )
}

fn by_ranks(evidence: &Evidence) -> Option<Draft> {
    const FIX: &str = "Have each process pick the GPU of its local rank, and start no more of them on a node than it has GPUs. If all have rank 0, rebuild the program with the MPI that mpirun belongs to.";
    if let Some(message) = evidence.message(MessageKind::DuplicateGpu) {
        return Some(
            Draft::new(
                Error,
                Certain,
                "two processes of the job took the same GPU, which NCCL refuses, so the job fails at start",
            )
            .quote(&message.quote)
            .fix(FIX),
        );
    }
    let ranks = &evidence.peers.ranks;
    let beside = |one: &Rank| {
        // In clouds and with Grace, the GPUs differ only in the part of the address that is not shown.
        let is_vague = ["0x00", "0x01"].contains(&one.device.as_str());
        let is_beside = |other: &&Rank| {
            (one.run, &one.host, &one.device) == (other.run, &other.host, &other.device)
                && one.ordinal == other.ordinal
                && (!is_vague || one.rank == other.rank)
        };
        ranks.iter().filter(is_beside).collect::<Vec<_>>()
    };
    let crowd = ranks.iter().map(beside).max_by_key(Vec::len).filter(|crowd| crowd.len() > 1)?;
    let same_rank = if crowd.iter().all(|one| one.rank == crowd[0].rank) {
        format!(", each believing that it is rank {}", crowd[0].rank)
    } else {
        String::new()
    };
    let summary = format!(
        "{} processes of the job took the same GPU{same_rank}, so they must take turns on it",
        crowd.len()
    );
    Some(
        Draft::new(Error, Certain, summary)
            .quotes(crowd.iter().take(3).map(|one| one.quote.clone()))
            .fix(FIX),
    )
}

fn by_memory(evidence: &Evidence) -> Option<Draft> {
    let account =
        MemoryAccount::of(evidence).filter(|_| Refusal::logged_with_room(evidence).is_none())?;
    let others =
        account.total.saturating_sub(account.free).saturating_sub(account.process.or(account.own)?);
    // Without the process's own figure, its context and libraries are in the remainder too.
    let (share, holder) = if account.process.is_some() {
        (3, "by other processes")
    } else {
        (2, "outside PyTorch, most likely by other processes")
    };
    (others > account.total / share && others > (3 * CONTEXT_MIB) << 20).then_some(())?;
    let summary = format!(
        "about {} of the GPU's {} is held {holder}, which leaves too little for the job",
        words::bytes(others),
        words::bytes(account.total)
    );
    Some(Draft::new(Warning, Likely, summary).quote(account.quote))
}

fn by_processes(evidence: &Evidence) -> Option<Draft> {
    let workers = |gpu: &Gpu| {
        gpu.processes
            .iter()
            .filter(|process| process.memory_mib.is_some_and(|mib| mib > CONTEXT_MIB))
            .count()
    };
    let is_partitioned = |gpu: &Gpu| {
        gpu.mig == Some(true)
            || gpu.processes.iter().any(|process| {
                process.name.as_deref().is_some_and(|name| name.contains("mps-server"))
            })
    };
    let shared: Vec<&Gpu> =
        evidence.gpus.iter().filter(|gpu| workers(gpu) > 1 && !is_partitioned(gpu)).collect();
    let most = shared.iter().map(|gpu| workers(gpu)).max()?;
    let saturated = shared.iter().any(|gpu| {
        gpu.usage.as_ref().and_then(|usage| usage.utilization_percent) >= Some(SATURATED_PERCENT)
    });
    let is_free = |gpu: &Gpu| {
        workers(gpu) == 0
            && gpu.name == shared[0].name
            && gpu.usage.as_ref().is_some_and(|usage| usage.utilization_percent == Some(0))
    };
    // Contexts on a free GPU show that the same processes could have used it.
    let another_is_free = evidence.gpus.iter().any(|gpu| is_free(gpu) && !gpu.processes.is_empty());
    let starved = memory::ran_out(evidence);
    let summary = format!(
        "{}{most} compute processes share {}, so they take turns and split the memory",
        if shared.len() > 1 { "up to " } else { "" },
        words::gpus(shared.iter().copied())
    );
    let quotes = shared.iter().map(|gpu| {
        let sizes = gpu
            .processes
            .iter()
            .filter_map(|process| process.memory_mib)
            .take(12)
            .map(|mib| mib.to_string());
        gpu.quote.saying(format!(
            "{}: processes of {} MiB",
            gpu.label(),
            sizes.collect::<Vec<_>>().join(", ")
        ))
    });
    let draft = Draft::new(
        if saturated || starved || another_is_free { Warning } else { Note },
        Possible,
        summary,
    );
    Some(draft.quotes(quotes).subjects(shared.iter().map(|gpu| gpu.label())))
}
