use crate::analysis::memory::{self, RefusedAllocation, TorchMemory};
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::GpuShared,
    title: "Several processes compete for one GPU",
    detects: "Ranks of one job that took the same GPU, a job that ran out of memory while others held much of it, or several substantial compute processes on one GPU. The last is a note unless that GPU is saturated or full, or the processes leave another free. For a profiled job, the time for which others had its GPU.",
    matters: "Processes on one GPU take turns, and split its memory. In a parallel job the other GPUs then stand idle.",
    example: Pasted(
        "NCCL WARN Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 3b000",
    ),
    fix: "Give each process a GPU of its own, with CUDA_VISIBLE_DEVICES or by its local rank, or stop those that should not be there. `nvidia-smi` lists them.",
    sources: &[sources::SHARED_GPU_CASE],
    check: Check::FirstOf(&[by_ranks, by_memory, by_usage]),
};

/// A bare context takes up to about this much, and such a process does no work on the GPU.
const CONTEXT_MIB: u64 = 800;
const SATURATED_PERCENT: u32 = 90;
const COSTLY_SHARE: f64 = 0.15;

fn by_usage(evidence: &Evidence) -> Option<Draft> {
    let Some(job) = job::profiled(evidence) else { return by_processes(evidence) };
    let of_gpu = |gpu| [by_others(evidence, job, gpu), by_own_processes(job, gpu)];
    job.gpus.iter().flat_map(of_gpu).flatten().max_by_key(|draft| draft.finding.severity)
}

fn by_others(evidence: &Evidence, job: &Job, gpu: &JobGpu) -> Option<Draft> {
    let (steady, label) = (job.steady.seconds, job::label(gpu));
    // The job waits for others only as much as it wants the GPU itself.
    let cost =
        gpu.others_seconds * (gpu.busy_seconds / (steady - gpu.others_seconds).max(1e-3)).min(1.0);
    let total_mib = job::device(evidence, gpu).and_then(environment::total_mib);
    let who = match &gpu.other_processes[..] {
        [] => "processes that cannot be seen from here".to_owned(),
        [_] => "another process".to_owned(),
        all => format!("{} other processes", all.len()),
    };
    let held = words::mib(gpu.others_memory_mib);
    let crowded = total_mib.filter(|total| gpu.others_memory_mib > total / 4);
    let draft = if let Some(total) = crowded.filter(|_| memory::ran_out(evidence)) {
        Draft::new(Warning, Likely, format!("{who} held {held} of {label}'s {}", words::mib(total)))
    } else if gpu.others_seconds >= job::MIN_SECONDS / 2.0 {
        let (share, time) = (words::percent(gpu.others_seconds, steady), words::seconds(cost));
        let summary = format!(
            "{who} used {label} for {share} of the steady state, which cost the job about {time}"
        );
        Draft::new(if cost >= COSTLY_SHARE * steady { Warning } else { Note }, Likely, summary)
            .cost(cost)
    } else if gpu.others_memory_mib > CONTEXT_MIB {
        Draft::new(Note, Certain, format!("{who} held {held} of {label}, but hardly used it"))
    } else {
        return None;
    };
    let quotes = gpu.other_processes.iter().map(|other| {
        let name = words::optional(" (", other.name.as_ref(), ")");
        let memory = words::optional(" with ", other.memory_mib.map(words::mib), "");
        Quote::new("NVML", format!("process {}{name}{memory}", other.pid.unwrap_or_default()))
    });
    let fix = "Pick a free GPU with CUDA_VISIBLE_DEVICES, or ask whoever runs the others. `nvidia-smi` on the host lists them.";
    Some(draft.subjects([label]).quotes(quotes).fix(fix))
}

fn by_own_processes(job: &Job, gpu: &JobGpu) -> Option<Draft> {
    // Only a saturated GPU counts: processes that fill each other's gaps make good use of it.
    if gpu.contention_seconds < job::MIN_SECONDS.max(0.55 * job.steady.seconds) {
        return None;
    }
    let processes = gpu.contending_processes.max(2);
    let cost = gpu.contention_seconds * (1.0 - 1.0 / f64::from(processes));
    let (label, time) = (job::label(gpu), words::seconds(cost));
    let summary = format!(
        "{processes} of the job's processes took turns on {label}, so each waited for about {time}"
    );
    let seen = format!("together they kept it busy for {}", words::seconds(gpu.contention_seconds));
    let draft = Draft::new(Warning, Likely, summary);
    Some(draft.cost(cost).subjects([job::label(gpu)]).observed("NVML", seen))
}

fn by_ranks(evidence: &Evidence) -> Option<Draft> {
    const FIX: &str = "Have each process pick the GPU of its local rank, and start no more of them on a node than it has GPUs. If all have rank 0, rebuild the program with the MPI that mpirun belongs to.";
    if let Some(message) = evidence.message(MessageKind::DuplicateGpu) {
        let summary = "two processes of the job took the same GPU, which NCCL refuses, so the job fails at start";
        return Some(Draft::new(Error, Certain, summary).quote(message).fix(FIX));
    }
    let ranks = &evidence.peers.ranks;
    let beside = |rank: &Rank| {
        // The log may give only the PCI bus. In clouds and with Grace, GPUs differ only in the PCI
        // domain, so these bus numbers do not identify a GPU.
        let is_vague = ["0x00", "0x01"].contains(&rank.device.as_str());
        let is_beside = |other: &&Rank| {
            (rank.run, &rank.host, &rank.device) == (other.run, &other.host, &other.device)
                && rank.ordinal == other.ordinal
                && (!is_vague || rank.rank == other.rank)
        };
        ranks.iter().filter(is_beside).collect::<Vec<_>>()
    };
    let sharing =
        ranks.iter().map(beside).max_by_key(Vec::len).filter(|sharing| sharing.len() > 1)?;
    let first = sharing[0].rank;
    let same_rank = sharing.iter().all(|other| other.rank == first).then_some(first);
    let same_rank = words::optional(", each believing that it is rank ", same_rank, "");
    let summary = format!(
        "{} processes of the job took the same GPU{same_rank}, so they must take turns on it",
        sharing.len()
    );
    Some(Draft::new(Error, Certain, summary).quotes(sharing.iter().take(3)).fix(FIX))
}

fn by_memory(evidence: &Evidence) -> Option<Draft> {
    let torch = TorchMemory::of(evidence)
        .filter(|_| RefusedAllocation::logged_with_room(evidence).is_none())?;
    let others =
        torch.total.saturating_sub(torch.free).saturating_sub(torch.process.or(torch.allocator)?);
    // Without the process's total, the remainder also holds its own context and libraries.
    let (share, holder) = match torch.process {
        Some(_) => (3, "by other processes"),
        None => (2, "outside PyTorch, most likely by other processes"),
    };
    if others <= torch.total / share || others <= (3 * CONTEXT_MIB) << 20 {
        return None;
    }
    let (held, total) = (words::bytes(others), words::bytes(torch.total));
    let summary = format!(
        "about {held} of the GPU's {total} is held {holder}, which leaves too little for the job"
    );
    Some(Draft::new(Warning, Likely, summary).quote(torch.quote))
}

fn by_processes(evidence: &Evidence) -> Option<Draft> {
    let workers = |gpu: &Gpu| {
        gpu.processes.iter().filter(|process| process.memory_mib > Some(CONTEXT_MIB)).count()
    };
    let is_partitioned = |gpu: &Gpu| {
        let mut names = gpu.processes.iter().filter_map(|process| process.name.as_ref());
        gpu.mig == Some(true) || names.any(|name| name.contains("mps-server"))
    };
    let shared: Vec<&Gpu> =
        evidence.gpus.iter().filter(|gpu| workers(gpu) > 1 && !is_partitioned(gpu)).collect();
    let most = shared.iter().map(|gpu| workers(gpu)).max()?;
    let is_saturated =
        shared.iter().any(|gpu| environment::utilization(gpu) >= Some(SATURATED_PERCENT));
    let is_free = |gpu: &Gpu| {
        workers(gpu) == 0 && gpu.name == shared[0].name && environment::utilization(gpu) == Some(0)
    };
    // Contexts on a free GPU show that the same processes could have used it.
    let another_is_free = evidence.gpus.iter().any(|gpu| is_free(gpu) && !gpu.processes.is_empty());
    let is_harmful = is_saturated || another_is_free || memory::ran_out(evidence);
    let summary = format!(
        "{}{most} compute processes share {}, so they take turns and split the memory",
        if shared.len() > 1 { "up to " } else { "" },
        words::gpus(shared.iter().copied())
    );
    let quotes = shared.iter().map(|gpu| {
        let sizes = gpu.processes.iter().filter_map(|process| process.memory_mib);
        let sizes = words::join(sizes.take(12), ", ");
        gpu.quote.with_text(format!("{}: processes of {sizes} MiB", gpu.label()))
    });
    let severity = if is_harmful { Warning } else { Note };
    Some(Draft::new(severity, Possible, summary).quotes(quotes).gpus(shared))
}
