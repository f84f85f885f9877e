//! Joins what was recorded of a job with what can be read afterwards: the part of `check` that
//! bears on it, its libraries, and its caches.

use std::ops::Range;
use std::path::PathBuf;
use std::time::{Instant, SystemTime};

use gpuwhy_evidence::{Evidence, FindingId, Job, Skipped};

use super::gpu::injection;
use super::log::Log;
use super::summary::{self, Remains};
use super::timeline::Host;
use gpuwhy_host as host;
use gpuwhy_host::Observed;
use gpuwhy_host::caches;
use gpuwhy_host::pci;
use gpuwhy_host::system;
use gpuwhy_sys::Machine;
use gpuwhy_sys::ulimit::address_limit_bytes;

pub(crate) struct Recording {
    pub job: Job,
    pub log: Log,
    pub period: Range<SystemTime>,
    /// Where the job's files are, if it is in another container.
    pub root: Option<PathBuf>,
    pub driver_hangs: bool,
}

impl Recording {
    pub(crate) fn into_evidence(
        mut self,
        machine: &Machine,
        give_verdicts: fn(&mut Evidence),
    ) -> Evidence {
        let machine = self.as_seen_by_job(machine);
        let used: Vec<_> = self.log.devices.held().map(|(_, _, gpu)| gpu.index).collect();
        let mut evidence = self.surroundings(&machine, used.len());
        let mut described = std::mem::take(&mut self.log.devices.described);
        // What ails the other GPUs is not this job's trouble.
        for gpu in described.gpus.iter_mut().filter(|gpu| !used.contains(&gpu.index)) {
            (gpu.clocks, gpu.link, gpu.ecc) = (None, None, None);
        }
        evidence.merge(described);

        let root = self.root.take().unwrap_or_else(|| "/".into());
        let mut remains = self.remains(&machine, root.clone(), &mut evidence);
        evidence.merge(std::mem::take(&mut remains.software));
        evidence.host.get_or_insert_default().compile_caches = remains.written_caches();
        give_verdicts(&mut evidence);
        let Self { mut job, log, .. } = self;
        summary::fill(&mut job, log, remains, &root, &mut evidence);
        // A file without code for the GPU matters if it was compiled, or if the job crashed.
        let was_compiled =
            |path: &String| job.jit.iter().any(|jit| jit.library.as_ref() == Some(path));
        evidence.binaries.retain(|binary| job.has_crashed() || was_compiled(&binary.path));
        Evidence { job: Some(job), ..evidence }
    }

    /// The machine with the job's variables, and not gpuwhy's.
    fn as_seen_by_job(&self, machine: &Machine) -> Machine {
        let own = || {
            let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
            std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
        };
        let known = self.log.facts.variables.clone();
        let mut variables = known.or_else(|| (!self.job.attached).then(own)).unwrap_or_default();
        if let Some(at_init) = &self.log.traces.variables {
            injection::variable_names().for_each(|name| drop(variables.remove(name)));
            variables.extend(at_init.iter().cloned());
        }
        variables.extend(self.log.facts.cache_variables.clone());
        machine.as_seen_with(variables)
    }

    fn surroundings(&self, machine: &Machine, gpus_used: usize) -> Evidence {
        // A job that never got a GPU may not have been able to. If so, `check` knows why.
        if gpus_used == 0 && self.job.launcher.is_none() && !self.job.attached && !self.driver_hangs
        {
            let checked = host::gather(machine, |_, _| false);
            if checked.host.as_ref().is_some_and(|host| host.cuda_devices.unwrap_or(0) == 0) {
                return Evidence { binaries: Vec::new(), ..checked };
            }
        }
        let deadline = Instant::now() + machine.deadline();
        let caches = self.root.is_none().then(|| host::start(machine, deadline, caches::gather));
        let bus = (gpus_used > 1).then(|| host::start(machine, deadline, pci::gather));
        let Observed { mut evidence, mut host } = system::gather(machine);
        let found = caches.ok_or("the job is in another container; run gpuwhy there");
        match found.and_then(|caches| caches().ok_or("reading the caches did not finish in time")) {
            Ok(found) => {
                (host.jit_cache, host.compile_caches) = (found.jit_cache, found.compile_caches)
            }
            Err(reason) => evidence.skipped.extend(
                [FindingId::JitCacheEphemeral, FindingId::CompileCacheEphemeral]
                    .map(|check| Skipped::new(check, reason)),
            ),
        }
        if let Some(limits) = &self.log.facts.limits {
            host.address_limit_bytes = address_limit_bytes(limits);
        }
        host.hung_call = self.driver_hangs.then(|| "NVML's queries".to_owned());
        evidence.merge(bus.and_then(|bus| bus()).unwrap_or_default());
        Evidence { host: Some(host), ..evidence }
    }

    fn remains(&self, machine: &Machine, root: PathBuf, evidence: &mut Evidence) -> Remains {
        let files: Vec<String> = self.log.facts.code_files.keys().cloned().collect();
        let with_code = summary::may_have_compiled(&self.log)
            || self.job.has_crashed() && self.job.started_cuda;
        let saw_compiler = !self.log.timeline.cells(Host::Compiling).is_empty();
        let (caches, period) = (evidence.host.clone().unwrap_or_default(), self.period.clone());
        let read = move |_: &Machine| {
            Remains::gather(&files, &root, &caches, &period, with_code, saw_compiler)
        };
        host::start(machine, Instant::now() + machine.deadline(), read)().unwrap_or_else(|| {
            let reason = "reading the job's libraries and caches did not finish in time";
            evidence.skipped.push(Skipped::new(FindingId::CompileCacheEphemeral, reason));
            Remains::default()
        })
    }
}
