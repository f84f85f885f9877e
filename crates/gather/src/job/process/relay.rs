//! Reads the job's error output on its way. The copying is done by a process of its own, so that
//! the job, and any daemon that it leaves, can still write when gpuwhy is gone.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::{ChildStdout, Command, Stdio};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use gpuwhy_evidence::Evidence;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::{Snapshots, text};

pub const RELAY_COMMAND: &str = "__stderr-relay";
const RELAY_NAME: &str = "stderr-relay";
/// The stream has no end while a daemon holds it. Then it counts as over after this much silence,
/// or after the longer time in any case.
const SILENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
const LAST_WORDS: Duration = Duration::from_secs(1);

pub struct Relay {
    stopped: Arc<OnceLock<Instant>>,
    reader: JoinHandle<Vec<Evidence>>,
}

impl Relay {
    pub fn attach(job: &mut Command) -> io::Result<Self> {
        let mut helper = super::helper(RELAY_COMMAND, RELAY_NAME)?;
        let child = helper.stdin(Stdio::piped()).stderr(Stdio::inherit()).spawn()?;
        let (input, copy) = child.stdin.zip(child.stdout).ok_or(io::ErrorKind::BrokenPipe)?;
        let stopped = Arc::<OnceLock<Instant>>::default();
        let copy = Copy { pipe: copy, stopped: stopped.clone() };
        let reader = std::thread::Builder::new().spawn(move || {
            let mut snapshots = Snapshots::default();
            // What was read before an error is kept.
            drop(text::read("standard error", copy, &mut snapshots));
            snapshots.finish()
        })?;
        job.stderr(input);
        Ok(Self { stopped, reader })
    }

    pub fn finish(self) -> Vec<Evidence> {
        self.stopped.get_or_init(Instant::now);
        self.reader.join().unwrap_or_default()
    }
}

struct Copy {
    pipe: ChildStdout,
    stopped: Arc<OnceLock<Instant>>,
}

impl Read for Copy {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let stopped = self.stopped.get();
            let is_ready = poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], Some(&SILENCE))? > 0;
            match stopped {
                Some(when) if !is_ready || when.elapsed() > LAST_WORDS => return Ok(0),
                _ if is_ready => return self.pipe.read(buffer),
                _ => {}
            }
        }
    }
}

/// The relay's whole life. If the real stream fails it ends, and the job meets that failure.
pub fn serve_relay() -> io::Result<()> {
    super::become_helper(RELAY_NAME);
    let (mut buffer, mut is_heard) = (vec![0; 64 << 10], true);
    loop {
        let length = io::stdin().read(&mut buffer)?;
        if length == 0 {
            return Ok(());
        }
        write_all(io::stderr().as_fd(), &buffer[..length])?;
        is_heard = is_heard && write_all(io::stdout().as_fd(), &buffer[..length]).is_ok();
    }
}

/// It also copes with a terminal that some program has made non-blocking.
fn write_all(stream: BorrowedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(stream, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN | Errno::INTR) => {
                poll(&mut [PollFd::new(&stream, PollFlags::OUT)], None)?;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
