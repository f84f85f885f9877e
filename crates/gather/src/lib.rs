//! Observes, and never judges: pasted text, files, the live machine, a job and tests all become `Evidence`.

pub mod blas;
pub mod experiment;
pub mod files;
pub mod fleet;
pub mod host;
pub mod job;
pub mod privacy;
pub mod probe;
mod snapshots;
pub mod text;
mod timing;
mod ulimit;
mod variables;

pub use job::process::signals::survive_file_size_limit;
pub use snapshots::Snapshots;
pub use ulimit::share_heaps_if_limited;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(2026);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
