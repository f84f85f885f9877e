//! The tests of one direction between two GPUs. The receiver checks what has arrived.

use gpuwhy_cuda::{Buffer, Result};
use gpuwhy_evidence::Metric;

use super::bench::{Bench, MOST_LINK_WORDS, Pace};
use super::{measured, step};

const TURNS: usize = 4;
const LATENCY_TURNS: usize = 9;

pub(crate) fn staged(from: &mut Bench, to: &Bench) -> Result<()> {
    let through = std::mem::take(&mut from.pinned);
    let most_words = through.len();
    let copy = |source, target| from.rig.stage_to_peer(source, through, &to.rig, target);
    let result = copies(from, to, most_words, "copies through the host", copy).map(drop);
    from.pinned = through;
    result
}

pub(crate) fn direct(from: &Bench, to: &Bench) -> Result<()> {
    // Two contexts of one device reach each other anyway.
    let set_access = |is_on| match from.device == to.device {
        true => Ok(()),
        false => from.rig.set_peer_access(&to.rig, is_on),
    };
    step("the enabling of peer access");
    set_access(true)?;
    let copy = |source, target| from.rig.copy_to_peer(source, &to.rig, target);
    let words = copies(from, to, MOST_LINK_WORDS, "direct copies", copy)?;

    // NCCL moves its data with kernels, which can fail where the copy engines work.
    let far = to.target.first(words / 4);
    step("a kernel's writes to its peer");
    let seed = from.fill(far)?;
    from.rig.finish()?;
    to.verify(far, seed)?;
    step("a kernel's reads from its peer");
    let seed = to.fill(far)?;
    to.rig.finish()?;
    from.verify(far, seed)?;

    // A GPU can have only eight peers at a time over PCIe.
    step("the disabling of peer access");
    set_access(false)
}

/// Measures bandwidth and latency, and returns the size that the path can bear.
fn copies(
    from: &Bench,
    to: &Bench,
    most_words: usize,
    name: &str,
    mut copy: impl FnMut(Buffer, Buffer) -> Result<f64>,
) -> Result<usize> {
    let mut timed = |words: usize| {
        step(name);
        let (source, target) = (from.source.first(words), to.target.first(words));
        let seed = from.fill(source)?;
        from.rig.finish()?;
        let seconds = copy(source, target)?;
        to.verify(target, seed).map(|()| seconds)
    };
    let mut pace = Pace::up_to(most_words.min(from.source.words()).min(to.target.words()));
    for _ in 0..TURNS {
        let words = pace.words();
        pace.note(words, timed(words)?);
    }
    measured(Metric::PeerGbPerSecond, pace.gb_per_second());
    let mut least = f64::MAX;
    for _ in 0..LATENCY_TURNS {
        least = least.min(timed(1)?);
    }
    measured(Metric::PeerMicroseconds, 1e6 * least);
    Ok(pace.words())
}
