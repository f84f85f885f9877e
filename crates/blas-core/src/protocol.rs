//! What the library and its GPU process say over their socket. Matrices go by the `board`.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Call;
use crate::record::Outcome;

pub const SERVER_COMMAND: &str = "__blas-server";
/// Raised with any change to these messages or to the board. It is the command's argument.
pub const VERSION: u32 = 1;
const MAX_MESSAGE_BYTES: usize = 1 << 30;

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    /// The GPUs to try, in order; empty for any.
    pub devices: Vec<u32>,
    /// After an idle time, the one that was used before.
    pub last_device: Option<u32>,
    /// Loaded files of the program, near which NVIDIA's wheels may be.
    pub neighbours: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub device: u32,
    pub cublas: String,
    /// In single and double precision: a low estimate of its peak.
    pub flops: [f64; 2],
}

/// The answer to `Hello`.
pub type Welcome = Result<Gpu, String>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub call: Call,
    pub pivots: Vec<i64>,
    /// Even where small tiles make it slow.
    pub is_forced: bool,
    /// The program uses CUDA itself, and may want the memory at once.
    pub frees_memory: bool,
}

/// What LAPACK returns beside matrices.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Results {
    pub pivots: Vec<i64>,
    pub condition: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done(Results),
    /// Nothing was written, and later calls may fare better.
    Declined(Outcome, Option<String>),
    /// The GPU process ends.
    Failed(String),
}

/// A closed socket is an error, never the SIGPIPE that would end the user's program.
#[allow(unsafe_code, reason = "std does not promise MSG_NOSIGNAL")]
pub fn send(socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_allocvec(message).map_err(io::Error::other)?;
    let framed = [&body.len().to_ne_bytes(), body.as_slice()].concat();
    let mut rest = framed.as_slice();
    while !rest.is_empty() {
        // SAFETY: the address and the length are those of a live slice.
        let sent = unsafe {
            libc::send(socket.as_raw_fd(), rest.as_ptr().cast(), rest.len(), libc::MSG_NOSIGNAL)
        };
        match usize::try_from(sent).map_err(|_| io::Error::last_os_error()) {
            Ok(sent) => rest = &rest[sent..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let mut length = [0; size_of::<usize>()];
    socket.read_exact(&mut length)?;
    let length = Some(usize::from_ne_bytes(length)).filter(|length| *length <= MAX_MESSAGE_BYTES);
    let mut body = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
    socket.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}

/// Whether there is a message, or the other side has gone, within `limit`.
pub fn has_news(socket: &UnixStream, limit: Duration) -> bool {
    poll(socket, libc::POLLIN, limit.as_millis().try_into().unwrap_or(i32::MAX))
}

pub fn wait_for_hang_up(socket: &UnixStream) {
    while !poll(socket, libc::POLLRDHUP, -1) {}
}

#[allow(unsafe_code, reason = "std has no poll")]
fn poll(socket: &UnixStream, events: i16, milliseconds: i32) -> bool {
    let mut watched = libc::pollfd { fd: socket.as_raw_fd(), events, revents: 0 };
    // SAFETY: it is given one valid entry.
    unsafe { libc::poll(&mut watched, 1, milliseconds) > 0 }
}
