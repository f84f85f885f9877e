use crate::analysis::job::{self, Bottleneck};
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::IoBound,
    title: "The GPU waits for storage or the network",
    detects: "A watched job whose threads are blocked on files, a connection or standard input while its GPU is idle.",
    matters: "The GPU can work no faster than its data arrives. Many small reads are slow even on a fast disk.",
    example: Example::Live("Training on millions of small files on a network file system."),
    fix: "Copy the data to a local disk, pack small files into large ones that are read in order, and read ahead in several threads.",
    sources: &[sources::PYTORCH_TUNING],
    causes: &[],
    check,
};

const READ_AHEAD: [(&str, job::CitedFix); 3] = [
    (
        "torch",
        (
            " With a DataLoader, more num_workers and a larger prefetch_factor keep more reads in flight.",
            Some(sources::PYTORCH_TUNING),
        ),
    ),
    (
        "tensorflow",
        (
            " With tf.data, use interleave() with num_parallel_calls, then cache() and prefetch().",
            Some(sources::TENSORFLOW_TUNING),
        ),
    ),
    ("", ("", None)),
];

fn check(evidence: &Evidence) -> Option<Draft> {
    let lost = Bottleneck::Io.of(evidence)?;
    let (job, host) = (lost.job, &lost.job.steady.host);
    let what =
        if job.slow_files.is_empty() { "storage".to_owned() } else { words::list(&job.slow_files) };
    let summary =
        format!("the GPU was idle for {} while the job waited for {what}", lost.how_long());
    let blocked = format!(
        "blocked for {} of the idle time, reading {} a second",
        words::percent(host.io_wait_share, 1.0),
        words::bytes(host.read_bytes_per_second as u64)
    );
    let pressure = host.io_pressure_share.filter(|share| *share >= 0.1).map(|share| {
        Quote::new(
            "io.pressure",
            format!("some task waited for I/O {} of that time", words::percent(share, 1.0)),
        )
    });
    let fix = match job.slow_files.first().is_none_or(|file| file.starts_with('/')) {
        true => RULE.fix,
        false => {
            "Speed up what sends the data, or fetch the next batch while the GPU works on this one."
        }
    };
    let draft = lost.draft(Likely, summary).quote(&Quote::new("/proc", blocked)).quotes(pressure);
    let (read_ahead, source) = job::advice(job, &READ_AHEAD);
    Some(draft.subjects(&job.slow_files).fix(format!("{fix}{read_ahead}")).cite_only(source))
}
