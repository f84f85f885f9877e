//! The parent's handle on one worker process. A worker compiles into a private cache folder, so
//! that neither a crash nor the driver's eviction can harm the user's cache.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use gpuwhy_evidence::Arch;
use gpuwhy_sys::process::{messages, wait_for};

use super::entry::{Entry, Stamp, entries};
use super::worker::{Devices, Reply, WORKER_COMMAND, encode_request};
use crate::child::{Killed, kill_with_parent, was_killed};
use crate::scratch::{ScratchFolder, is_scratch_name};

/// Every driver can compile this, and the resulting entry shows which compiler the driver has.
const EMPTY_KERNEL: &[u8] =
    b".version 4.0\n.target sm_30\n.address_size 64\n.visible .entry gpuwhy() { ret; }\n";
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const REMOVED_VARIABLES: [&str; 4] =
    ["CUDA_CACHE_DISABLE", "CUDA_DISABLE_PTX_JIT", "CUDA_DISABLE_JIT", "CUDA_INJECTION64_PATH"];

/// The driver's GPUs and compiler, which decide whether this machine can use a cache entry.
#[derive(Clone)]
pub struct DriverInfo {
    /// In CUDA's order.
    pub(super) gpus: Vec<Arch>,
    /// The free memory of the first GPU.
    pub(super) free_bytes: u64,
    /// From an entry that the driver has just written. `None` if gpuwhy does not know its format.
    pub stamp: Option<Stamp>,
}

impl DriverInfo {
    /// Has the driver compile an empty kernel on the first GPU.
    pub fn query(timeout: Duration) -> Result<Self> {
        let scratch = ScratchFolder::in_temp_dir()?;
        Compiler::start(0, &scratch.join("cache"), timeout)?.driver_info(timeout)
    }

    /// True unless the driver is known to have a different compiler.
    pub(super) fn may_have_compiler_of(&self, entry: &Stamp) -> bool {
        self.stamp.as_ref().is_none_or(|stamp| stamp.has_compiler(&entry.date, &entry.time))
    }

    pub(super) fn has_gpu_of(&self, entry: &Stamp) -> bool {
        let compiled_for = self.stamp.as_ref().and_then(|stamp| stamp.target);
        self.gpus.iter().copied().chain(compiled_for).any(|gpu| entry.is_for(gpu))
    }
}

pub(super) struct Compiler {
    child: Child,
    requests: Sender<Vec<u8>>,
    replies: Receiver<Reply>,
    cache: PathBuf,
    devices: Devices,
}

impl Compiler {
    /// The worker is killed when the thread that calls this ends.
    pub(super) fn start(device: u32, cache: &Path, timeout: Duration) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([WORKER_COMMAND, &device.to_string()]).env("CUDA_CACHE_PATH", cache);
        for name in REMOVED_VARIABLES {
            command.env_remove(name);
        }
        if cache.iter().any(is_scratch_name) {
            command.env("CUDA_CACHE_MAXSIZE", (4u64 << 30).to_string());
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = kill_with_parent(&mut command).spawn().context("cannot start a worker")?;
        let pid = child.id();
        log::debug!("started worker {pid} on GPU {device}, caching in {}", cache.display());
        // Each pipe gets a thread, since a worker that hangs in the driver would block either.
        let mut input = child.stdin.take().context("no pipe")?;
        let (requests, outbox) = mpsc::channel::<Vec<u8>>();
        thread::Builder::new()
            .spawn(move || outbox.iter().try_for_each(|request| input.write_all(&request)))?;
        let replies = messages(&mut child)?;
        let (cache, devices) = (cache.to_owned(), Devices::default());
        let mut compiler = Self { child, requests, replies, cache, devices };
        compiler.devices = compiler.receive(timeout)?.map_err(Error::msg)?.unwrap_or_default();
        Ok(compiler)
    }

    pub(super) fn driver_info(&mut self, timeout: Duration) -> Result<DriverInfo> {
        self.compile(EMPTY_KERNEL, false, timeout)?.map_err(Error::msg)?;
        let written = self.entries();
        let mut stamps = written.iter().filter_map(Entry::stamp);
        let stamp = stamps.find(|stamp| stamp.is_complete && stamp.target.is_some());
        written.iter().try_for_each(|entry| std::fs::remove_file(&entry.path))?;
        let gpus = self.devices.archs.iter().copied().map(Arch::new).collect();
        Ok(DriverInfo { gpus, free_bytes: self.devices.free_bytes, stamp })
    }

    /// The reply has the driver's error, if any. An outer error means that the worker died or hung.
    pub(super) fn compile(
        &mut self,
        code: &[u8],
        for_link: bool,
        timeout: Duration,
    ) -> Result<Reply> {
        // If the worker has died, `receive` reports it.
        drop(self.requests.send(encode_request(code, for_link)));
        self.receive(timeout)
    }

    pub(super) fn entries(&self) -> Vec<Entry> {
        entries(&self.cache).collect()
    }

    fn receive(&mut self, timeout: Duration) -> Result<Reply> {
        match self.replies.recv_timeout(timeout) {
            Ok(reply) => Ok(reply),
            Err(RecvTimeoutError::Timeout) => bail!("the driver did not answer within {timeout:?}"),
            Err(_) => {
                let status = wait_for(&mut self.child, EXIT_TIMEOUT);
                ensure!(!status.is_some_and(was_killed), Killed("the driver's compiler"));
                bail!("the driver's compiler crashed")
            }
        }
    }
}

impl Drop for Compiler {
    /// Waits for the worker to exit, since the user's next job may need the GPU to itself.
    fn drop(&mut self) {
        drop(self.child.kill());
        wait_for(&mut self.child, EXIT_TIMEOUT);
    }
}
