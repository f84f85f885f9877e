//! Decides which tests are unsafe to run. Each function returns the reason to skip, if there is one.

use gpuwhy_evidence::{Evidence, Probe, ProbedGpu, ProbedPair, Risk, Unfinished};

use crate::Options;

const MAX_FAILED_PAIRS: usize = 2;

fn explain_unfinished(entry: &Unfinished) -> String {
    format!("{}; to try again, delete {}", entry.describe(), entry.journal)
}

/// Finds an unfinished test of an earlier run that used only these GPUs.
fn unfinished_on<'a>(probe: &'a Probe, gpus: &[&ProbedGpu]) -> Option<&'a Unfinished> {
    let is_among = |address: &_| gpus.iter().any(|gpu| gpu.address == Some(*address));
    probe.unfinished.iter().find(|entry| !entry.direct && entry.addresses.iter().all(is_among))
}

pub(crate) fn gpu(probe: &Probe, index: usize, options: &Options) -> Option<String> {
    let gpu = &probe.gpus[index];
    let busy = gpu.busy.as_ref().filter(|_| !options.include_busy);
    let busy = busy.map(|reason| format!("{reason}; --include-busy tests it anyway"));
    unfinished_on(probe, &[gpu]).map(explain_unfinished).or(busy)
}

fn failed_pairs(probe: &Probe) -> impl Iterator<Item = &ProbedPair> {
    probe.pairs.iter().filter(|pair| pair.direct.failure.is_some() || pair.staged.failure.is_some())
}

/// For both staged and direct copies. `busy_gpu` may be any GPU of the machine.
pub(crate) fn pair(
    probe: &Probe,
    pair: &ProbedPair,
    busy_gpu: Option<&str>,
    options: &Options,
) -> Option<String> {
    let ends = probe.gpus_of(pair)?;
    if let Some(gpu) = busy_gpu.filter(|_| !options.include_busy) {
        return Some(format!("a fault could end a job on {gpu}; --include-busy tests them anyway"));
    }
    if let Some(gpu) = ends.iter().find(|gpu| !gpu.tests.passed()) {
        return Some(format!("{} has not passed its own tests", gpu.label()));
    }
    if failed_pairs(probe).count() >= MAX_FAILED_PAIRS {
        return Some("two tests of pairs have hung or failed already".to_owned());
    }
    unfinished_on(probe, &ends).map(explain_unfinished)
}

pub(crate) fn direct_copy(
    evidence: &Evidence,
    probe: &Probe,
    pair: &ProbedPair,
    options: &Options,
) -> Option<String> {
    // Whatever stopped the machine at one pair is likely to lie on the paths of others.
    if let Some(entry) = probe.unfinished.iter().find(|entry| entry.direct) {
        return Some(explain_unfinished(entry));
    }
    let ends = |pair: &ProbedPair| [pair.from_cuda_index, pair.to_cuda_index];
    if failed_pairs(probe).any(|failed| ends(failed).iter().any(|gpu| ends(pair).contains(gpu))) {
        return Some("one of their GPUs has just hung or failed in another pair".to_owned());
    }
    let risk = pair.route.risk.filter(|_| !options.risky_pairs)?;
    let keep_variable =
        evidence.variable("CUDA_VISIBLE_DEVICES").map(|_| " --preserve-env=CUDA_VISIBLE_DEVICES");
    let place = if evidence.in_container() { ", on the host," } else { "" };
    let reason = match risk {
        Risk::AcsRedirects => "ACS redirects traffic on their path".to_owned(),
        Risk::AcsUnreadable => format!(
            "only root can see whether ACS redirects their traffic, and `sudo{} \"$(command -v gpuwhy)\" probe`{place} settles it",
            keep_variable.unwrap_or_default()
        ),
        Risk::VirtualMachine => "a virtual machine cannot see the bridges between them".to_owned(),
        Risk::UnknownPath => "/sys does not show the bridges between them".to_owned(),
    };
    Some(format!("{reason}. --risky-pairs tests them anyway, which can lock the machine up"))
}
