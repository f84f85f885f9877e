use crate::analysis::job::Bottleneck;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::AllocationBound,
    title: "The job keeps allocating and freeing memory",
    detects: "A traced job whose GPU is idle while the driver allocates or frees GPU memory or pinned memory: cudaMalloc and cudaFree in a loop, empty_cache, or a caching allocator that runs out, frees its cache and tries again.",
    matters: "An allocation from the driver takes as long as hundreds of launches, and cudaFree also waits for all work on the GPU.",
    example: Live("A training loop that calls torch.cuda.empty_cache() in every step."),
    fix: "Allocate the buffers once, before the loop, and reuse them; or take them from a pool, with cudaMallocAsync.",
    sources: &[sources::BEST_PRACTICES],
    check: Check::Single(check),
};

const EMPTYING: [&str; 2] = ["empty_cache", "free_all_blocks"];
/// A job may try a few sizes on purpose.
const MIN_RETRIES: u64 = 3;

fn check(evidence: &Evidence) -> Option<Draft> {
    let lost = Bottleneck::Allocations.of(evidence)?;
    let (job, stalls) = (lost.job, lost.stalls());
    let empties = |stall: &&&Stall| {
        let is_named = |call: &String| EMPTYING.iter().any(|name| call.contains(name));
        stall
            .source
            .as_ref()
            .is_some_and(|line| line.mentions(&EMPTYING) || stall.call.iter().any(is_named))
    };
    let retries = job.memory.failed_allocations;
    let (how_long, mut locations) = (lost.how_long(), lines::locations(stalls.iter().copied()));
    let (summary, fix) = if let Some(emptying) = stalls.iter().find(empties) {
        // All that is allocated again is that line's doing.
        locations = lines::locations([&Stall { seconds: lost.cost, ..(*emptying).clone() }]);
        let line = emptying.source.as_ref()?;
        let summary = format!(
            "{line} gives the allocator's cache back to the driver, and freeing it and allocating it again took {how_long}"
        );
        (
            summary,
            "Remove that call from the loop. The allocator reuses its cache, and frees it by itself when memory runs short.",
        )
    } else if retries >= MIN_RETRIES && job.uses("torch") {
        let summary = format!(
            "the GPU's memory ran out {retries} times, and freeing PyTorch's cache and allocating it again took {how_long}"
        );
        (
            summary,
            "Use a smaller batch, or fewer different shapes. This lets the allocator use its fragments:\n$ export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        )
    } else {
        let first =
            stalls.iter().find_map(|stall| Some((stall, stall.source.as_ref()?, stall.calls?)));
        let at = first.map(|(stall, line, calls)| {
            let does = if stall.reason == StallReason::Freeing { "frees" } else { "allocates" };
            format!("{line} {does} memory {}; ", lines::how_often(job, calls))
        });
        let fix = if job.uses("python") {
            "Make the arrays and pinned buffers once, with fixed shapes, and leave the framework's memory pool on."
        } else {
            RULE.fix
        };
        (format!("{}allocating and freeing took {how_long}", at.unwrap_or_default()), fix)
    };
    Some(
        lost.draft(Certain, summary)
            .locations(locations)
            .fix(fix)
            .speedup(lines::speedup(job, lost.cost)),
    )
}
