//! The part of `check` that bears on one job, as that job saw the machine.

use std::time::Instant;

use gpuwhy_evidence::{Evidence, Job, Skipped};

use super::log::Log;
use crate::host::{self, Machine, Observed, caches, pci, system};

/// The machine with the job's variables, and not gpuwhy's.
pub fn as_seen_by_job(machine: &Machine, log: &Log) -> Machine {
    let own = || {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
    };
    let mut variables = log.facts.variables.clone().unwrap_or_else(own);
    if let Some(at_init) = &log.traces.variables {
        super::gpu::injection::variable_names().for_each(|name| drop(variables.remove(name)));
        variables.extend(at_init.iter().cloned());
    }
    variables.extend(log.facts.cache_variables.clone());
    machine.as_seen_with(variables)
}

/// The caches are left out for a job that has other files than gpuwhy.
pub fn gather(machine: &Machine, job: &Job, gpus_used: usize, shares_files: bool) -> Evidence {
    let deadline = Instant::now() + machine.deadline();
    let caches = shares_files.then(|| host::start(machine, deadline, caches::gather));
    let bus = (gpus_used > 1).then(|| host::start(machine, deadline, pci::gather));
    let Observed { mut evidence, mut host } = system::gather(machine);
    let mut skip = |check: &str, reason: &str| evidence.gaps.push(Skipped::new(check, reason));
    match caches.map(|caches| caches()) {
        Some(Some(found)) => {
            (host.jit_cache, host.compile_caches) = (found.jit_cache, found.compile_caches)
        }
        Some(None) => {
            skip("jit-cache-on-network", "reading the JIT cache's folder did not finish in time")
        }
        None => ["jit-cache-ephemeral", "compile-cache-ephemeral"]
            .into_iter()
            .for_each(|check| skip(check, "the job is in another container; run gpuwhy there")),
    }
    evidence.merge(bus.and_then(|bus| bus()).unwrap_or_default());
    evidence.host = Some(host);
    // A job that never got a GPU may not have been able to. If so, `check` knows why.
    if gpus_used == 0 && job.launcher.is_none() && !job.attached {
        let checked = host::gather(machine, |_, _| false);
        if checked.host.as_ref().is_some_and(|host| host.cuda_devices.unwrap_or(0) == 0) {
            return Evidence { binaries: Vec::new(), ..checked };
        }
    }
    evidence
}
