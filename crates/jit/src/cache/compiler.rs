//! Drives one worker, which compiles into a private cache. So nothing that happens to the worker,
//! and no eviction by the driver, can touch the user's.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use gpuwhy_evidence::Arch;

use super::entry::{Entry, Stamp, entries};
use super::worker::{self, Answer, Devices, WORKER_COMMAND};
use crate::Scratch;
use crate::scratch::dying_with_us;
use gpuwhy_sys::json_lines;

/// Old enough for every driver, and its entry shows which compiler the driver has.
const PROBE: &str =
    ".version 4.0\n.target sm_30\n.address_size 64\n.visible .entry gpuwhy() { ret; }\n";
/// ptxas took at most 10 s for a megabyte.
const PATIENCE: Duration = Duration::from_secs(600);
const PATIENCE_SECONDS_PER_MB: u64 = 100;
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
const WITHHELD_VARIABLES: [&str; 4] =
    ["CUDA_CACHE_DISABLE", "CUDA_DISABLE_PTX_JIT", "CUDA_DISABLE_JIT", "CUDA_INJECTION64_PATH"];

/// What decides whether this machine can use an entry.
#[derive(Clone)]
pub struct Identity {
    /// In CUDA's order.
    pub gpus: Vec<Arch>,
    /// Of an entry for the GPU that was asked; absent if the driver's format is unknown.
    pub stamp: Option<Stamp>,
}

pub(crate) struct Compiler {
    child: Child,
    requests: Sender<Vec<u8>>,
    answers: Receiver<Answer>,
    folder: PathBuf,
    pub(crate) devices: Devices,
}

pub(crate) enum Failure {
    Refused(String),
    /// The worker is gone.
    Lost {
        reason: String,
        was_killed: bool,
    },
}

impl Identity {
    /// Asks the driver, which makes a context on the first GPU.
    pub fn of_this_machine(deadline: Duration) -> Result<Self> {
        let scratch = Scratch::temporary()?;
        Compiler::start(0, &scratch.path("cache"), deadline)?.identify(deadline)
    }

    /// `None` if that cannot be told.
    pub(crate) fn has_compiler_of(&self, stamp: &Stamp) -> Option<bool> {
        Some(self.stamp.as_ref()?.is_by(&stamp.date, stamp.time.as_deref()))
    }

    pub(crate) fn has_gpu_of(&self, stamp: &Stamp) -> bool {
        let own = self.stamp.as_ref().and_then(|own| own.target);
        self.gpus.iter().copied().chain(own).any(|gpu| stamp.is_for(gpu))
    }

    pub(crate) fn can_use(&self, stamp: &Stamp) -> bool {
        self.has_compiler_of(stamp) != Some(false) && self.has_gpu_of(stamp)
    }
}

impl Compiler {
    /// The worker dies with the thread that calls this.
    pub(crate) fn start(device: u32, folder: &Path, deadline: Duration) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([WORKER_COMMAND, &device.to_string()]).env("CUDA_CACHE_PATH", folder);
        for name in WITHHELD_VARIABLES {
            command.env_remove(name);
        }
        if crate::scratch::is_in_scratch(folder) {
            command.env("CUDA_CACHE_MAXSIZE", (4u64 << 30).to_string());
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = dying_with_us(&mut command).spawn().context("cannot start a worker")?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).context("no pipe")?;
        // Both pipes have threads of their own, since a stuck worker would block either.
        let ((requests, outbox), (inbox, answers)) = (mpsc::channel::<Vec<u8>>(), mpsc::channel());
        let thread = std::thread::Builder::new;
        thread().spawn(move || outbox.iter().try_for_each(|bytes| input.write_all(&bytes)))?;
        thread().spawn(move || {
            json_lines::receive(output).try_for_each(|answer| inbox.send(answer).ok())
        })?;
        let devices = Devices { archs: Vec::new(), free_bytes: 0 };
        let mut compiler = Self { child, requests, answers, folder: folder.to_owned(), devices };
        match compiler.answer(deadline)? {
            Answer::Started(devices) => compiler.devices = devices.map_err(|why| anyhow!(why))?,
            Answer::Compiled(_) => bail!("the worker answered out of turn"),
        }
        Ok(compiler)
    }

    pub(crate) fn identify(&mut self, deadline: Duration) -> Result<Identity> {
        let gpus: Vec<Arch> = self.devices.archs.iter().copied().map(Arch::new).collect();
        self.ask(PROBE.as_bytes(), false, deadline)?;
        let made = self.made();
        let mut stamps = made.iter().filter_map(Entry::stamp);
        let stamp = stamps.find(|stamp| stamp.is_whole && stamp.target.is_some());
        made.iter().try_for_each(|entry| std::fs::remove_file(&entry.path))?;
        Ok(Identity { gpus, stamp })
    }

    pub(crate) fn compile(
        &mut self,
        code: &[u8],
        is_relocatable: bool,
        ptx_bytes: u64,
    ) -> Result<(), Failure> {
        let more = Duration::from_secs((ptx_bytes >> 20) * PATIENCE_SECONDS_PER_MB);
        self.ask(code, is_relocatable, PATIENCE + more)
    }

    /// The entries in its cache.
    pub(crate) fn made(&self) -> Vec<Entry> {
        entries(&self.folder).collect()
    }

    fn ask(
        &mut self,
        code: &[u8],
        is_relocatable: bool,
        deadline: Duration,
    ) -> Result<(), Failure> {
        // If the worker is gone, the missing answer says so.
        drop(self.requests.send(worker::request(code, is_relocatable)));
        match self.answer(deadline)? {
            Answer::Compiled(done) => done.map_err(Failure::Refused),
            Answer::Started(_) => Err(Failure::Refused("the worker answered out of turn".into())),
        }
    }

    /// Waits only briefly: a process that is stuck in the driver outlives SIGKILL.
    fn ending(&mut self) -> Option<ExitStatus> {
        let deadline = Instant::now() + EXIT_PATIENCE;
        loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(2))
                }
                other => return other.ok().flatten(),
            }
        }
    }

    fn answer(&mut self, deadline: Duration) -> Result<Answer, Failure> {
        self.answers.recv_timeout(deadline).map_err(|error| {
            if error == RecvTimeoutError::Timeout {
                let reason = format!("the driver did not answer within {deadline:?}");
                return Failure::Lost { reason, was_killed: false };
            }
            let status = self.ending();
            let was_killed = status.and_then(|status| status.signal()) == Some(9);
            let how = if was_killed { "was killed, perhaps for lack of memory" } else { "crashed" };
            Failure::Lost { reason: format!("the driver's compiler {how}"), was_killed }
        })
    }
}

impl From<Failure> for anyhow::Error {
    fn from(failure: Failure) -> Self {
        let (Failure::Refused(reason) | Failure::Lost { reason, .. }) = failure;
        anyhow!(reason)
    }
}

impl Drop for Compiler {
    /// The next job may need the GPU to itself.
    fn drop(&mut self) {
        drop(self.child.kill());
        self.ending();
    }
}
