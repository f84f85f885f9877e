//! Runs all the inspections of `gpuwhy check` in parallel, under one deadline.

use std::time::Instant;

use gpuwhy_evidence::{Evidence, FindingId, PciKind, Skipped};
use gpuwhy_sys::Machine;

use crate::gpu_code::{self, WorthSearching};
use crate::{HostEvidence, caches, kernel_log, libraries, pci, start, system};

pub fn gather(machine: &Machine, worth_searching: WorthSearching) -> Evidence {
    inspect(machine, Some(worth_searching))
}

/// Like `gather`, without the libraries' GPU code and the caches of compiled code.
pub fn without_code(machine: &Machine) -> Evidence {
    inspect(machine, None)
}

fn inspect(machine: &Machine, worth_searching: Option<WorthSearching>) -> Evidence {
    let deadline = Instant::now() + machine.deadline();
    let libraries = start(machine, deadline, libraries::gather);
    let caches = worth_searching.map(|_| start(machine, deadline, caches::gather));
    let pci = start(machine, deadline, pci::gather);
    let mut all = system::gather(machine);
    let has_driver = all.evidence.driver.version.is_some() || !all.host.device_nodes.is_empty();
    let start_log = || start(machine, deadline, kernel_log::gather);
    let log = has_driver.then(start_log);
    let worth_searching = worth_searching.filter(|_| has_driver);
    let code = worth_searching.map(|_| start(machine, deadline, gpu_code::gather));
    all.query_driver(machine, deadline, true);
    let HostEvidence { mut evidence, mut host } = all;

    let skip = |evidence: &mut Evidence, check: FindingId, what: &str| {
        let reason = match Instant::now() < deadline {
            true => format!("no thread could be started to read {what}; see `ulimit -u`"),
            false => format!("reading {what} did not finish in time"),
        };
        evidence.skipped.push(Skipped::new(check, reason));
    };
    match libraries() {
        Some(found) => {
            host.python_environment = found.host.python_environment;
            evidence.merge(found.evidence);
        }
        None => skip(&mut evidence, FindingId::LibraryConflict, "the folders on the library path"),
    }
    match caches.map_or(Some(Default::default()), |wait| wait()) {
        Some(new) => (host.jit_cache, host.compile_caches) = (new.jit_cache, new.compile_caches),
        None => skip(&mut evidence, FindingId::JitCacheOnNetwork, "the JIT cache's folder"),
    }
    match pci() {
        Some(found) => evidence.merge(found),
        None => skip(&mut evidence, FindingId::AcsRedirectsP2p, "the PCI devices"),
    }
    // The log may say why a GPU has no driver. With neither, it is not worth the time.
    let has_gpu = evidence.pci.iter().any(|device| device.kind == PciKind::NvidiaGpu);
    match log.or_else(|| has_gpu.then(start_log)).map(|wait| wait()) {
        Some(Some(found)) => evidence.merge(found),
        Some(None) => skip(&mut evidence, FindingId::XidError, "the kernel log"),
        None => {}
    }
    match code.map(|wait| wait()).zip(worth_searching) {
        Some((Some(found), filter)) => found.add_to(&mut evidence, machine, filter, deadline),
        Some((None, _)) => skip(&mut evidence, FindingId::JitRequired, "the Python environment"),
        None => {}
    }
    Evidence { host: Some(host), ..evidence }
}
