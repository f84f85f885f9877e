//! Which rules apply, and what could not be looked at. Absent evidence is never a pass.

use gpuwhy_evidence::{Evidence, FindingId, Job, PciKind, Skipped, TraceMode};

use crate::analysis::{environment, job, probe};
use crate::finding::Finding;
use crate::rule::Rule;

/// Whether something was not seen, the checks that need it, and why.
type Gap = (bool, &'static [FindingId], &'static str);

pub(crate) fn applies(evidence: &Evidence, rule: &Rule) -> bool {
    let was_looked_at = !evidence.is_of_cache_only() || rule.id.as_str().starts_with("jit-");
    was_looked_at && !job::has_disproved(evidence, rule.id)
}

pub(crate) fn skipped(evidence: &Evidence, findings: &[Finding]) -> Vec<Skipped> {
    let mut skipped = evidence.skipped.clone();
    skipped.extend(evidence.probe.iter().flat_map(probe::skipped));
    let is_open = |gap: &Skipped| findings.iter().all(|finding| finding.id != gap.check);
    let unseen = match &evidence.job {
        _ if evidence.is_of_cache_only() => Vec::new(),
        Some(job) => of_job(job),
        None => {
            let all = [of_machine, of_paste, of_files, of_pairs].map(|gaps| gaps(evidence));
            let holding = all.into_iter().flatten().filter(|(holds, ..)| *holds);
            holding.flat_map(|(_, checks, reason)| each(&[checks], reason)).collect()
        }
    };
    skipped.extend(unseen.into_iter().filter(is_open));
    skipped
}

fn each(checks: &[&[FindingId]], reason: &str) -> Vec<Skipped> {
    checks.concat().into_iter().map(|check| Skipped::new(check, reason)).collect()
}

fn lacks_clocks(evidence: &Evidence) -> bool {
    evidence.gpus.iter().filter_map(|gpu| gpu.clocks.as_ref()).all(|own| own.reasons.is_none())
}

fn lacks_link(evidence: &Evidence) -> bool {
    evidence.gpus.iter().all(|gpu| gpu.link.is_none())
        && evidence.pci.iter().all(|device| device.link.is_none())
}

fn of_machine(evidence: &Evidence) -> Vec<Gap> {
    if evidence.host.is_none() {
        return Vec::new();
    }
    let no_answer = "no GPU answered through NVML; make `nvidia-smi` work, then run this again";
    let is_on_bus = evidence.pci.iter().any(|device| device.kind == PciKind::NvidiaGpu);
    vec![
        (lacks_clocks(evidence), &[FindingId::GpuThrottled, FindingId::EccErrors], no_answer),
        (lacks_link(evidence), &[FindingId::PcieLinkDegraded], no_answer),
        (
            evidence.gpus.len() > 1 && !is_on_bus,
            &[FindingId::AcsRedirectsP2p, FindingId::IommuTranslatesP2p],
            "/sys shows no GPUs on the PCI bus here; run this on the host",
        ),
    ]
}

fn of_paste(evidence: &Evidence) -> Vec<Gap> {
    if evidence.host.is_some() || evidence.formats.is_empty() {
        return Vec::new();
    }
    let no_query =
        "the GPU's state is not shown; add the output of `nvidia-smi -q`, taken while the job runs";
    let shows_acs = evidence.pci.iter().any(|device| device.acs_control.is_some());
    vec![
        (
            environment::driver(evidence).is_none(),
            &[FindingId::DriverTooOld, FindingId::DriverKnownBug],
            "the driver's version is not shown; add the output of `nvidia-smi`",
        ),
        (lacks_clocks(evidence), &[FindingId::GpuThrottled], no_query),
        (lacks_link(evidence), &[FindingId::PcieLinkDegraded], no_query),
        (
            !evidence.formats.contains("kernel log"),
            &[FindingId::XidError, FindingId::SoftLockup],
            "there is no kernel log; add the output of `sudo dmesg`",
        ),
        (
            evidence.gpus.len() > 1 && !shows_acs,
            &[FindingId::AcsRedirectsP2p],
            "no ACS register is shown; add the output of `sudo lspci -vvv`",
        ),
    ]
}

fn of_files(evidence: &Evidence) -> Vec<Gap> {
    if evidence.binaries.is_empty() {
        return Vec::new();
    }
    let needs_driver = evidence.formats.is_empty() && evidence.bake.is_none();
    vec![
        (
            environment::archs(evidence).next().is_none(),
            &[FindingId::JitRequired, FindingId::NoKernelImage],
            "there is no GPU to judge the files for; name one with --gpu",
        ),
        (
            needs_driver && environment::driver(evidence).is_none(),
            &[FindingId::DriverTooOld, FindingId::PtxTooNew],
            "the driver's version is not known; give it with --driver",
        ),
    ]
}

fn of_pairs(evidence: &Evidence) -> Vec<Gap> {
    let is_unmeasured = evidence.gpus.len() > 1
        && (evidence.host.is_some() || !evidence.formats.is_empty())
        && evidence.peers.measurements.is_empty()
        && evidence.probe.is_none();
    let reason = "no data was moved between the GPUs; `gpuwhy probe` tests each pair";
    vec![(is_unmeasured, &[FindingId::P2pSlow, FindingId::P2pCorrupts], reason)]
}

fn of_job(job: &Job) -> Vec<Skipped> {
    const START_UP: &[FindingId] = &[FindingId::JitRequired, FindingId::SlowStart];
    const SAMPLED: &[FindingId] = &[
        FindingId::GpuIdle,
        FindingId::CpuBound,
        FindingId::IoBound,
        FindingId::GpuShared,
        FindingId::GpuImbalance,
        FindingId::GpuThrottled,
    ];
    const TRACED: &[FindingId] =
        &[FindingId::TransferBound, FindingId::LaunchBound, FindingId::CommunicationBound];
    const MEMORY: &[FindingId] = &[FindingId::OutOfMemory];
    let everything = [START_UP, SAMPLED, TRACED, MEMORY];
    if let Some(launcher) = &job.launcher {
        let reason = format!("{} starts the real job outside this process tree", launcher.name);
        return each(&everything, &reason);
    }
    if !job.gpus_watched {
        return each(&everything, "no GPU answered");
    }
    let mut gaps = Vec::new();
    if job.gpus.is_empty() {
        return gaps;
    }
    if job.steady.seconds < job::MIN_SECONDS {
        gaps.extend(each(
            &[SAMPLED, TRACED],
            "the job ran too briefly after its start-up to judge",
        ));
    } else if job.steady.traced.seconds == 0.0 {
        gaps.extend(each(&[TRACED], "the steady state was not traced"));
    }
    if job.tracing.mode == TraceMode::Off && job.has_failed() {
        gaps.extend(each(&[MEMORY], "allocations were not traced; add --capture-stderr"));
    }
    gaps
}
