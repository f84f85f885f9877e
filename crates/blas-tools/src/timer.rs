//! Starts a stopwatch child, and gives it calls to time.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use gpuwhy_blas_core::{Call, Routine, nvblas, settings};

use super::Preload;
use super::operands::Operands;
use super::stopwatch::{Answer, Laps, Loaded, STOPWATCH_COMMAND, Task};
use gpuwhy_host as host;
use gpuwhy_sys::Machine;
use gpuwhy_sys::process::helper;
use gpuwhy_sys::process::messages;
use gpuwhy_sys::process::tell;

/// Longer than the library waits for the GPU, so that its own account arrives first.
const PATIENCE: Duration = Duration::from_secs(150);
/// The reference BLAS is faster than this.
const SLOWEST_FLOPS: f64 = 1e8;

pub(crate) struct Timer {
    child: Child,
    answers: Receiver<Answer>,
    pub loaded: Loaded,
}

/// A timer whose contender is gpuwhy's library.
pub(crate) struct OwnTimer {
    pub timer: Timer,
    pub preload: Preload,
}

pub(crate) fn fits_in_memory(machine: &Machine, call: &Call) -> bool {
    // The library keeps a copy of what it overwrites.
    2 * Operands::bytes_needed(call) as u64 <= host::limits(machine, None).memory_bytes
}

impl Timer {
    pub(crate) fn start(
        cpu_library: &Path,
        contender: &Path,
        prepare: impl FnOnce(&mut Command) -> std::io::Result<()>,
    ) -> Result<Self, String> {
        let spawn = || {
            let mut command = helper(STOPWATCH_COMMAND, "gpuwhy")?;
            // A library that is not installed finds those that it needs beside itself.
            let old = std::env::var_os("LD_LIBRARY_PATH").filter(|old| !old.is_empty());
            let own = [cpu_library, contender].map(Path::parent).into_iter().flatten();
            let folders = old.iter().flat_map(std::env::split_paths).chain(own.map(Into::into));
            command.envs(std::env::join_paths(folders).map(|path| ("LD_LIBRARY_PATH", path)));
            command.args([cpu_library, contender]).env_remove("LD_PRELOAD").stdin(Stdio::piped());
            prepare(&mut command)?;
            let mut child = command.spawn()?;
            messages(&mut child).map(|answers| (child, answers))
        };
        let (child, answers) = spawn().map_err(|error| format!("cannot start a child: {error}"))?;
        let mut timer = Self { child, answers, loaded: Loaded::default() };
        match timer.answer(PATIENCE)? {
            Answer::Loaded(loaded) if !loaded.routines.is_empty() => timer.loaded = loaded,
            _ => return Err("it has no level-3 BLAS or LAPACK routine".to_owned()),
        }
        Ok(timer)
    }

    fn answer(&mut self, patience: Duration) -> Result<Answer, String> {
        match self.answers.recv_timeout(patience) {
            Ok(Answer::Failed(reason)) => Err(reason),
            Ok(answer) => Ok(answer),
            Err(RecvTimeoutError::Timeout) => Err("it did not finish in time".to_owned()),
            Err(RecvTimeoutError::Disconnected) => Err("it crashed".to_owned()),
        }
    }

    pub(crate) fn name_of(&self, routine: Routine) -> Option<&str> {
        let found = self.loaded.routines.iter().find(|(own, ..)| *own == routine);
        found.map(|(_, name, _)| name.as_str())
    }

    /// The CPU's laps, then the contender's.
    pub(crate) fn time(&mut self, task: &Task) -> Result<[Laps; 2], String> {
        tell(&mut self.child, task);
        match self.answer(PATIENCE + Duration::from_secs_f64(task.call.flops() / SLOWEST_FLOPS))? {
            Answer::Timed { cpu, contender } => Ok([cpu, contender]),
            _ => Err("it gave no timing".to_owned()),
        }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // It is not waited for: with NVBLAS it may be stuck in the driver.
        drop(self.child.kill());
    }
}

impl OwnTimer {
    /// `offload` is `auto` or `always`. Either way, the first call that can use the GPU does.
    pub(crate) fn start(
        machine: &Machine,
        library: &[u8],
        cpu_library: &Path,
        offload: &str,
    ) -> Result<Self, String> {
        let preload = Preload::new(machine, library).map_err(|error| error.to_string())?;
        let timer = Timer::start(cpu_library, &preload.library, |command| {
            // The user's nvblas.conf could swap the CPU library or turn routines off.
            let file = preload.folder.path().join(nvblas::DEFAULT_FILE);
            let gpus = host::nvblas::gather(machine).map(|found| found.gpus).unwrap_or_default();
            let list: String = gpus.iter().map(|number| format!(" {number}")).collect();
            std::fs::write(&file, format!("NVBLAS_GPU_LIST{list}\n"))?;
            command.env(nvblas::FILE_VARIABLE, file).env_remove(settings::TRACE);
            command.env_remove(settings::DISABLE).env_remove(settings::LOG);
            command.env(settings::OFFLOAD, offload).env(settings::REPRODUCIBLE, "1");
            preload.introduce(command)
        })?;
        Ok(Self { timer, preload })
    }

    /// Also says whether the GPU ran it. A result that differs from the CPU's is an error.
    pub(crate) fn time(&mut self, task: &Task) -> Result<([Laps; 2], bool), String> {
        let Call { routine, m, n, k, .. } = task.call;
        let before = self.preload.gpu_calls(routine);
        let laps = self.timer.time(task).map_err(|reason| format!("timing {routine}: {reason}"))?;
        if task.with_cpu && !laps[0].agrees_with(&laps[1], routine) {
            return Err(format!(
                "the GPU's {routine} differs from the CPU's, for m = {m}, n = {n} and k = {k}"
            ));
        }
        let on_gpu = self.preload.gpu_calls(routine) - before > laps[1].seconds.len() as u64;
        Ok((laps, on_gpu))
    }
}
