use super::prelude::*;
use crate::job::{self, Loss};

pub const RULE: Rule = Rule {
    id: "launch-bound",
    title: "The kernels are shorter than their launches",
    detects: "A traced job whose GPU spends much of its steady state in gaps of under 0.2 ms between one kernel and the next.",
    matters: "Each launch costs the CPU 3 to 30 microseconds. A kernel that ends sooner leaves the GPU waiting for the next.",
    example: Example::Live(
        "Generating text one token at a time with a small model in eager PyTorch.",
    ),
    fix: "Give each kernel more to do, fuse kernels, or capture the loop's body in a CUDA graph and launch that.",
    sources: &[sources::CUDA_GRAPHS],
    causes: &[],
    check,
};

const FEWER_LAUNCHES: [(&str, &str); 6] = [
    (
        "vllm",
        "Leave out --enforce-eager, so that vLLM uses CUDA graphs, and send more requests at once.",
    ),
    (
        "torch",
        "Use a larger batch, or fuse the kernels and replay them as a CUDA graph: torch.compile(model, mode=\"reduce-overhead\").",
    ),
    ("jax", "Put the whole step under jax.jit, and the loop in jax.lax.scan."),
    ("tensorflow", "Use a larger batch, or put the step under tf.function(jit_compile=True)."),
    ("cupy", "Work on larger arrays, or fuse the steps with cupy.fuse or an ElementwiseKernel."),
    ("", RULE.fix),
];

fn check(evidence: &Evidence) -> Option<Draft> {
    let lost = Loss::Launches.of(evidence)?;
    let traced = &lost.job.steady.traced;
    let launches = traced.kernels.saturating_add(traced.copies);
    let mean = (traced.kernel_seconds + traced.copy_seconds) / launches.max(1) as f64;
    let summary = format!(
        "the GPU waited between launches for {}, as its kernels last only {} on average",
        lost.how_long(),
        words::microseconds(mean * 1e6)
    );
    let counted = format!(
        "{} and {} in {} of tracing",
        words::count(traced.kernels, "kernel"),
        words::count(traced.copies, "copy"),
        words::seconds(traced.seconds)
    );
    let mut fix = job::advice(lost.job, &FEWER_LAUNCHES).to_owned();
    if traced.copies > launches / 10 && traced.copy_to_host_seconds > traced.copy_seconds / 3.0 {
        fix += " Each result that is read back, as by .item() or print, also makes the CPU wait; read them less often.";
    }
    Some(lost.draft(Likely, summary).quote(&Quote::new("CUPTI", counted)).fix(fix))
}
