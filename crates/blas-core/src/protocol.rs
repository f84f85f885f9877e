//! The messages between the preloaded library and its GPU process. Matrices do not cross this
//! socket; they go through the shared memory in `queue`.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::SendFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Call;
use crate::gpu::{self, Results};

pub const SERVER_COMMAND: &str = "__blas-server";
/// The argument of `SERVER_COMMAND`. Raise it when the messages or the shared memory change.
pub const VERSION: u32 = 2;
const MAX_MESSAGE_BYTES: usize = 1 << 30;

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    /// The GPUs to try, in order; empty for any.
    pub devices: Vec<u32>,
    /// Large level-3 calls are spread over all of those, as in NVBLAS.
    pub spreads: bool,
    /// Load cuSOLVER at once, instead of at the first call that needs it.
    pub loads_solver: bool,
    /// When the process is restarted after an idle time, the GPU that it used before.
    pub last_device: Option<u32>,
    /// The program's loaded libraries. They reveal its Python environment, which may have cuBLAS.
    pub loaded_files: Vec<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub device: u32,
    /// The further GPUs that large level-3 calls are spread over.
    pub other_devices: Vec<u32>,
    pub cublas: String,
    pub start_seconds: f64,
    /// A low estimate of its peak, in single and double precision.
    pub flops: [f64; 2],
}

/// The answer to `Hello`.
pub type Welcome = Result<Gpu, String>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub call: Call,
    pub pivots: Vec<i64>,
    /// Run it even if memory is so short that small tiles make it slow.
    pub is_forced: bool,
    /// Free the GPU's memory after the call, because the program uses CUDA itself.
    pub frees_memory: bool,
}

pub type Reply = gpu::Result<Results>;

/// A closed socket gives an error, not a SIGPIPE that would kill the user's program.
pub fn send(socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_allocvec(message).map_err(io::Error::other)?;
    let framed = [&body.len().to_ne_bytes(), body.as_slice()].concat();
    let mut sent = 0;
    while sent < framed.len() {
        sent += retry_on_intr(|| rustix::net::send(socket, &framed[sent..], SendFlags::NOSIGNAL))?;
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

/// Waits up to `timeout` for a message, or for the other side to close the socket.
pub fn is_readable(socket: &UnixStream, timeout: Duration) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::IN)], timeout.try_into().ok().as_ref()) == Ok(1)
}

pub fn wait_for_hang_up(socket: &UnixStream) {
    while poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], None) != Ok(1) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_larger_than_the_socket_buffer_arrives_whole() {
        let (sender, receiver) = UnixStream::pair().unwrap();
        let pivots: Vec<i64> = (0..200_000).collect();
        assert!(!is_readable(&receiver, Duration::ZERO));
        std::thread::scope(|scope| {
            scope.spawn(|| send(&sender, &pivots).unwrap());
            assert!(is_readable(&receiver, Duration::MAX));
            assert_eq!(receive::<Vec<i64>>(&receiver).unwrap(), pivots);
        });
    }

    #[test]
    fn a_closed_socket_is_readable_and_gives_errors() {
        let (socket, _) = UnixStream::pair().unwrap();
        wait_for_hang_up(&socket);
        assert!(is_readable(&socket, Duration::ZERO));
        assert!(send(&socket, &1).is_err() && receive::<i32>(&socket).is_err());
    }
}
