use crate::analysis::job::Bottleneck;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::LaunchBound,
    title: "The kernels are shorter than their launches",
    detects: "A traced job whose GPU spends much of its steady state in gaps of under 0.2 ms between one kernel and the next, and whose kernels last 30 microseconds or less on average, leaving out at most a tenth that are longer. Such gaps between longer kernels are `cpu-bound`. Where stacks were read, it is the idle time in the lines that launch, up to 0.2 ms for each launch.",
    matters: "Each launch costs the CPU 3 to 30 microseconds. A kernel that ends sooner leaves the GPU waiting for the next.",
    example: Live("Generating text one token at a time with a small model in eager PyTorch."),
    fix: "Give each kernel more to do, fuse kernels, or capture the loop's body in a CUDA graph and launch that.",
    sources: &[sources::CUDA_GRAPHS],
    check: Check::Single(check),
};

/// Even a kernel that does nothing keeps the GPU busy for about this long, which fusing saves too.
const EMPTY_KERNEL_SECONDS: f64 = 2e-6;

fn check(evidence: &Evidence) -> Option<Draft> {
    let lost = Bottleneck::Launches.of(evidence)?;
    let traced = &lost.job.steady.traced;
    let launches = traced.kernels.saturating_add(traced.copies);
    let average = |seconds: f64| words::microseconds(seconds * 1e6) + " on average";
    let mean = job::mean_kernel_seconds(&lost.job.steady);
    let reason = match (job::mostly_short_seconds(lost.job), mean) {
        (Some(short), _) => format!("nearly all of its kernels are short, {}", average(short)),
        (None, Some(mean)) if mean <= job::LAUNCH_SECONDS => {
            format!("its kernels last only {}", average(mean))
        }
        (None, _) => "it is given its work in such small pieces".to_owned(),
    };
    let summary =
        format!("the GPU waited between launches for {}, because {reason}", lost.how_long());
    let seen = (launches > 0).then(|| {
        let (kernels, copies) =
            (words::count(traced.kernels, "kernel"), words::count(traced.copies, "copy"));
        format!("{kernels} and {copies} in {} of tracing", words::seconds(traced.seconds))
    });
    let counted = (traced.counted_launches > 0).then(|| {
        let rate = traced.counted_launches as f64 / traced.counted_seconds;
        let window = words::seconds(traced.counted_seconds);
        format!("{rate:.0} launches a second in {window} of counting")
    });
    let quotes = seen.into_iter().chain(counted).map(|text| Quote::new("CUPTI", text));
    let (fix, source) = fixes::for_framework(LaunchBound, lost.job)
        .unwrap_or((RULE.fix, Some(sources::CUDA_GRAPHS)));
    let mut fix = fix.to_owned();
    if traced.copies > launches / 10 && traced.copy_to_host_seconds > traced.copy_seconds / 3.0 {
        fix += " Each result that is read back, as by .item() or print, also makes the CPU wait; read them less often.";
    }
    let draft = lost.draft(Likely, summary).charged_to(TimeBucket::LaunchGaps);
    let job = lost.job;
    let launches: f64 = lost.stalls().iter().filter_map(|stall| stall.calls).sum();
    let overhead = (launches * EMPTY_KERNEL_SECONDS).min(job.steady.time.gpu_busy_seconds / 2.0);
    let draft = draft.speedup(lines::speedup(job, lost.cost + overhead));
    Some(draft.quotes(quotes).fix(fix).cite_only(source))
}
