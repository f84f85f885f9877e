//! The tests of one direction between two GPUs. The receiver checks what has arrived.

use gpuwhy_cuda::{Buffer, Result};
use gpuwhy_evidence::Metric;

use super::report::{measured, step};
use super::resources::{Bandwidth, GpuResources, MAX_LINK_WORDS};

const ROUNDS: usize = 4;
const LATENCY_ROUNDS: usize = 9;

pub(super) fn staged(from: &GpuResources, to: &GpuResources) -> Result<()> {
    let through = &mut from.pinned.borrow_mut();
    let max_words = through.len();
    let copy = |source, target| from.context.stage_to_peer(source, through, &to.context, target);
    copies(from, to, max_words, "copies through the host", copy).map(drop)
}

pub(super) fn direct(from: &GpuResources, to: &GpuResources) -> Result<()> {
    // Two contexts on one device need no peer access.
    let set_access = |is_on| match from.device == to.device {
        true => Ok(()),
        false => from.context.set_peer_access(&to.context, is_on),
    };
    step("the enabling of peer access");
    set_access(true)?;
    let copy = |source, target| from.context.copy_to_peer(source, &to.context, target);
    let words = copies(from, to, MAX_LINK_WORDS, "direct copies", copy)?;

    // NCCL moves its data with kernels, which can fail where the copy engines work.
    let remote = to.target.first(words / 4);
    step("a kernel's writes to its peer");
    let seed = from.fill(remote)?;
    from.context.synchronize()?;
    to.verify(remote, seed)?;
    step("a kernel's reads from its peer");
    let seed = to.fill(remote)?;
    to.context.synchronize()?;
    from.verify(remote, seed)?;

    // A GPU can have only eight peers at a time over PCIe.
    step("the disabling of peer access");
    set_access(false)
}

/// Measures bandwidth and latency, and returns a copy size that suits the speed of the path.
fn copies(
    from: &GpuResources,
    to: &GpuResources,
    max_words: usize,
    name: &str,
    mut copy: impl FnMut(Buffer, Buffer) -> Result<f64>,
) -> Result<usize> {
    let mut timed = |words: usize| {
        step(name);
        let (source, target) = (from.source.first(words), to.target.first(words));
        let seed = from.fill(source)?;
        from.context.synchronize()?;
        let seconds = copy(source, target)?;
        to.verify(target, seed).map(|()| seconds)
    };
    let mut bandwidth = Bandwidth::up_to(max_words.min(from.source.words()).min(to.target.words()));
    for _ in 0..ROUNDS {
        let words = bandwidth.next_words();
        bandwidth.record(words, timed(words)?);
    }
    measured(Metric::PeerGbPerSecond, bandwidth.gb_per_second());
    let mut shortest = f64::MAX;
    for _ in 0..LATENCY_ROUNDS {
        shortest = shortest.min(timed(1)?);
    }
    measured(Metric::PeerMicroseconds, 1e6 * shortest);
    Ok(bandwidth.next_words())
}
