//! `--capture-stderr`: passes the job's error output on, and parses a copy. A helper process does
//! the copying, so that the job, and any daemon that it leaves, can still write when gpuwhy is gone.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::{Command, Stdio};
use std::thread::JoinHandle;

use gpuwhy_evidence::{Evidence, Rate, Snapshots};
use gpuwhy_sys::process;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

pub const RELAY_COMMAND: &str = "__stderr-relay";
const RELAY_NAME: &str = "stderr-relay";
/// The stream has no end while a daemon holds it, so gpuwhy writes this into it instead. The relay
/// takes it out, and stops copying to gpuwhy when all before it has been passed on.
const END_MARK: &[u8] = b"\0\xffgpuwhy: end of the job's output\xfe\0";
/// No pipe holds more, so a read never cuts the mark in two.
const READ_BYTES: usize = 1 << 20;

pub(crate) struct Relay {
    input: OwnedFd,
    reader: JoinHandle<(Vec<Evidence>, Vec<Rate>)>,
}

impl Relay {
    pub(crate) fn attach(job: &mut Command, destination: Stdio) -> io::Result<Self> {
        let mut helper = process::helper(RELAY_COMMAND, RELAY_NAME)?;
        let child = helper.stdin(Stdio::piped()).stderr(destination).spawn()?;
        let (input, copy) = child.stdin.zip(child.stdout).ok_or(io::ErrorKind::BrokenPipe)?;
        let input = OwnedFd::from(input);
        let reader = std::thread::Builder::new().spawn(move || {
            let mut snapshots = Snapshots::default();
            // What was read before an error is kept.
            let rates = gpuwhy_logs::read_with_rates("standard error", copy, &mut snapshots);
            (snapshots.finish(), rates)
        })?;
        job.stderr(input.try_clone()?);
        Ok(Self { input, reader })
    }

    pub(crate) fn finish(self) -> (Vec<Evidence>, Vec<Rate>) {
        // If this fails the relay is gone, which ends the copy too.
        drop(write_all(self.input.as_fd(), END_MARK));
        self.reader.join().unwrap_or_default()
    }
}

/// The helper's main function. If the real stream fails it ends, so that the job's writes fail too.
pub fn serve_relay() -> io::Result<()> {
    process::become_helper(RELAY_NAME);
    let pass_on = |bytes: &[u8]| {
        write_all(io::stderr().as_fd(), bytes)?;
        // Gpuwhy may be gone.
        write_all(io::stdout().as_fd(), bytes).or(io::Result::Ok(()))
    };
    let mut buffer = vec![0; READ_BYTES];
    loop {
        let length = io::stdin().read(&mut buffer)?;
        match memchr::memmem::find(&buffer[..length], END_MARK) {
            None if length == 0 => return Ok(()),
            None => pass_on(&buffer[..length])?,
            Some(at) => {
                pass_on(&buffer[..at])?;
                rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
                pass_on(&buffer[at + END_MARK.len()..length])?;
            }
        }
    }
}

/// Unlike std's, this copes with a terminal that some program has made non-blocking.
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
