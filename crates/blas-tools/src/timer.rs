//! Starts the child process of `timing_child`, and sends it calls to time.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use gpuwhy_blas_core::{Call, nvblas, settings};
use gpuwhy_host as host;
use gpuwhy_sys::Machine;
use gpuwhy_sys::process::{helper, messages, tell};

use crate::operands::Operands;
use crate::preload::Preload;
use crate::timing_child::{Loaded, Reply, TIMER_COMMAND, Task, Timings};

/// Longer than the preloaded library's own timeout, so that its more specific error comes first.
const TIMEOUT: Duration = Duration::from_secs(150);
/// Even the reference BLAS is faster than this.
const SLOWEST_FLOPS: f64 = 1e8;

pub(crate) struct Timer {
    child: Child,
    replies: Receiver<Reply>,
    pub(crate) loaded: Loaded,
}

/// A timer whose GPU library is gpuwhy's.
pub(crate) struct OffloadTimer {
    pub(crate) timer: Timer,
    pub(crate) preload: Preload,
}

pub(crate) fn fits_in_memory(machine: &Machine, call: &Call) -> bool {
    // The library keeps a copy of what it overwrites.
    2 * Operands::bytes_needed(call) as u64 <= host::limits(machine, None).memory_bytes
}

impl Timer {
    pub(crate) fn start(
        cpu_library: &Path,
        gpu_library: &Path,
        prepare: impl FnOnce(&mut Command) -> std::io::Result<()>,
    ) -> Result<Self, String> {
        let spawn = || {
            let mut command = helper(TIMER_COMMAND, "gpuwhy")?;
            // Let a library that is not installed find its dependencies in its own folder.
            let old = std::env::var_os("LD_LIBRARY_PATH").filter(|old| !old.is_empty());
            let parents = [cpu_library, gpu_library].map(Path::parent).into_iter().flatten();
            let folders = old.iter().flat_map(std::env::split_paths).chain(parents.map(Into::into));
            command.envs(std::env::join_paths(folders).map(|path| ("LD_LIBRARY_PATH", path)));
            command.args([cpu_library, gpu_library]).env_remove("LD_PRELOAD").stdin(Stdio::piped());
            prepare(&mut command)?;
            let mut child = command.spawn()?;
            messages(&mut child).map(|replies| (child, replies))
        };
        let (child, replies) = spawn().map_err(|error| format!("cannot start a child: {error}"))?;
        log::debug!("process {} times {}", child.id(), cpu_library.display());
        let mut timer = Self { child, replies, loaded: Loaded::default() };
        match timer.receive(TIMEOUT)? {
            Reply::Loaded(loaded) if !loaded.routines.is_empty() => timer.loaded = loaded,
            _ => return Err("it has no level-3 BLAS or LAPACK routine".to_owned()),
        }
        Ok(timer)
    }

    fn receive(&mut self, timeout: Duration) -> Result<Reply, String> {
        match self.replies.recv_timeout(timeout) {
            Ok(Reply::Failed(reason)) => Err(reason),
            Ok(reply) => Ok(reply),
            Err(RecvTimeoutError::Timeout) => Err("it did not finish in time".to_owned()),
            Err(RecvTimeoutError::Disconnected) => Err("it crashed".to_owned()),
        }
    }

    /// Returns the CPU's timings, then the GPU's.
    pub(crate) fn time(&mut self, task: &Task) -> Result<[Timings; 2], String> {
        tell(&mut self.child, task);
        match self.receive(TIMEOUT + Duration::from_secs_f64(task.call.flops() / SLOWEST_FLOPS))? {
            Reply::Timed(timings) => Ok(timings),
            _ => Err("it gave no timing".to_owned()),
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // Do not wait for it: with NVBLAS it may be stuck in the driver.
        drop(self.child.kill());
    }
}

impl OffloadTimer {
    /// `offload` is `auto` or `always`. In either mode CUDA starts at the first call for the GPU.
    pub(crate) fn start(
        machine: &Machine,
        library: &[u8],
        cpu_library: &Path,
        offload: &str,
    ) -> Result<Self, String> {
        let preload = Preload::new(machine, library).map_err(|error| error.to_string())?;
        let timer = Timer::start(cpu_library, &preload.library, |command| {
            // Keep only the first GPU of the user's nvblas.conf; the rest could skew the timings.
            let file = preload.folder.path().join(nvblas::DEFAULT_FILE);
            let gpus = host::nvblas::gather(machine).map(|found| found.gpus).unwrap_or_default();
            let list: String = gpus.iter().take(1).map(|number| format!(" {number}")).collect();
            std::fs::write(&file, format!("NVBLAS_GPU_LIST{list}\n"))?;
            command.env(nvblas::FILE_VARIABLE, file).env_remove(settings::TRACE);
            command.env_remove(settings::DISABLE).env_remove(settings::LOG);
            command.env(settings::OFFLOAD, offload).env(settings::REPRODUCIBLE, "1");
            preload.configure(command)
        })?;
        Ok(Self { timer, preload })
    }

    /// Also says whether the GPU ran it. A result that differs from the CPU's is an error.
    pub(crate) fn time(&mut self, task: &Task) -> Result<([Timings; 2], bool), String> {
        let Call { routine, m, n, k, .. } = task.call;
        let before = self.preload.gpu_calls(routine);
        let timings =
            self.timer.time(task).map_err(|reason| format!("timing {routine}: {reason}"))?;
        if task.with_cpu && !timings[0].agrees_with(&timings[1], routine) {
            let sizes = format!("m = {m}, n = {n} and k = {k}");
            return Err(format!("the GPU's {routine} differs from the CPU's, for {sizes}"));
        }
        let on_gpu = self.preload.gpu_calls(routine) - before > timings[1].seconds.len() as u64;
        Ok((timings, on_gpu))
    }
}
