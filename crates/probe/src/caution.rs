//! What is not to be tested, and why.

use gpuwhy_evidence::{Evidence, PathKind, Probe, ProbedGpu, ProbedPair, Risk, Unfinished};

use super::Options;

const MAX_FAILED_PAIRS: usize = 2;

fn went_down(entry: &Unfinished) -> String {
    format!("{}; to try again, delete {}", entry.describe(), entry.journal)
}

/// The earlier test that used none but these GPUs.
fn went_down_on<'a>(probe: &'a Probe, gpus: &[&ProbedGpu]) -> Option<&'a Unfinished> {
    let is_among = |address: &_| gpus.iter().any(|gpu| gpu.address == Some(*address));
    probe.unfinished.iter().find(|entry| !entry.direct && entry.addresses.iter().all(is_among))
}

pub(crate) fn against_gpu(probe: &Probe, gpu: &ProbedGpu, options: &Options) -> Option<String> {
    let busy = gpu.busy.as_ref().filter(|_| !options.include_busy);
    let busy = busy.map(|sign| format!("{sign}; --include-busy tests it anyway"));
    went_down_on(probe, &[gpu]).map(went_down).or(busy)
}

fn failed_pairs(probe: &Probe) -> impl Iterator<Item = &ProbedPair> {
    probe.pairs.iter().filter(|own| own.direct.failure.is_some() || own.staged.failure.is_some())
}

/// It holds for staged copies too. `job` names a GPU that is in use.
pub(crate) fn against_pair(
    probe: &Probe,
    pair: &ProbedPair,
    job: Option<&str>,
    options: &Options,
) -> Option<String> {
    let ends = probe.ends(pair)?;
    if let Some(gpu) = job.filter(|_| !options.include_busy) {
        return Some(format!("a fault could end a job on {gpu}; --include-busy tests them anyway"));
    }
    if let Some(gpu) = ends.iter().find(|gpu| !gpu.tests.is_sound()) {
        return Some(format!("{} has not passed its own tests", gpu.label()));
    }
    if failed_pairs(probe).count() >= MAX_FAILED_PAIRS {
        return Some("two tests of pairs have hung or failed already".to_owned());
    }
    went_down_on(probe, &ends).map(went_down)
}

pub(crate) fn against_direct(
    evidence: &Evidence,
    probe: &Probe,
    pair: &ProbedPair,
    options: &Options,
) -> Option<String> {
    // Whatever stopped the machine at one pair is likely to lie on the paths of others.
    if let Some(entry) = probe.unfinished.iter().find(|entry| entry.direct) {
        return Some(went_down(entry));
    }
    let ends = |pair: &ProbedPair| [pair.from_cuda_index, pair.to_cuda_index];
    if failed_pairs(probe).any(|own| ends(own).iter().any(|gpu| ends(pair).contains(gpu))) {
        return Some("one of their GPUs has just hung or failed in another pair".to_owned());
    }
    let risk = pair.route.risk.filter(|_| !options.risky_pairs)?;
    let keep =
        evidence.variable("CUDA_VISIBLE_DEVICES").map(|_| " --preserve-env=CUDA_VISIBLE_DEVICES");
    let place = if evidence.in_container() { ", on the host," } else { "" };
    let reason = match risk {
        Risk::AcsRedirects => "ACS redirects traffic on their path".to_owned(),
        Risk::AcsUnreadable => format!(
            "only root can see whether ACS redirects their traffic, and `sudo{} \"$(command -v gpuwhy)\" probe`{place} settles it",
            keep.unwrap_or_default()
        ),
        Risk::VirtualMachine => "a virtual machine cannot see the bridges between them".to_owned(),
        Risk::UnknownPath => "/sys does not show the bridges between them".to_owned(),
    };
    Some(format!("{reason}. --risky-pairs tests them anyway, which can lock the machine up"))
}

/// The safest come first, so that a lockup costs the fewest results.
pub(crate) fn order(pair: &ProbedPair) -> (bool, bool) {
    (pair.route.risk.is_some(), pair.route.path != PathKind::Nvlink)
}
