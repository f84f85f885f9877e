//! Lays out the injected library in a private folder, and listens to it.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::thread::JoinHandle;

use gpuwhy_profile_protocol::{self as wire, Datagram, JitStep, Message, Settings};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use crate::log::SharedLog;
use gpuwhy_host::caches;
use gpuwhy_host::libraries::toolkit_files;
use gpuwhy_sys::Machine;
use gpuwhy_sys::private_folder::PrivateFolder;

/// Beside the recorded ones, they say where the job's caches are.
const PLACES: [&str; 4] = ["HOME", "TMPDIR", "USER", "LOGNAME"];

pub(crate) struct Injection {
    folder: PrivateFolder,
    listener: JoinHandle<Option<()>>,
}

/// The variables that a job may set for itself before it starts CUDA.
pub(crate) fn variable_names() -> impl Iterator<Item = &'static str> {
    gpuwhy_evidence::variables::names().chain(caches::variables()).chain(PLACES)
}

impl Injection {
    pub(crate) fn prepare(
        machine: &Machine,
        library: &[u8],
        full: bool,
        log: SharedLog,
    ) -> io::Result<Self> {
        let variables = variable_names().map(str::to_owned).collect();
        let files = toolkit_files(machine, "libcupti.so.1").into_iter();
        let cupti_files =
            files.filter_map(|file| file.into_os_string().into_string().ok()).collect();
        let settings = Settings { full, cupti_files, variables };
        let (folder, socket) =
            PrivateFolder::anywhere(machine, |folder| lay_out(folder, library, &settings))?;
        let listener = std::thread::Builder::new().spawn(move || listen(&socket, &log))?;
        Ok(Self { folder, listener })
    }

    pub(crate) fn library(&self) -> PathBuf {
        self.folder.path().join(wire::LIBRARY_FILE)
    }

    /// Reads what has been sent so far. Whatever still runs then finds nobody, and stops tracing.
    pub(crate) fn finish(self) {
        let address = self.folder.path().join(wire::SOCKET_FILE);
        // The job may have emptied /tmp, and then nothing can reach the listener.
        if UnixDatagram::unbound().and_then(|socket| socket.send_to(&[], address)).is_ok() {
            drop(self.listener.join());
        }
    }
}

fn lay_out(
    mut folder: PrivateFolder,
    library: &[u8],
    settings: &Settings,
) -> io::Result<(PrivateFolder, UnixDatagram)> {
    let socket = UnixDatagram::bind(folder.path().join(wire::SOCKET_FILE))?;
    // The kernel then names each sender as our /proc does, also from another namespace.
    let _ = rustix::net::sockopt::set_socket_passcred(&socket, true);
    folder.add_library(wire::LIBRARY_FILE, library)?;
    std::fs::write(folder.path().join(wire::SETTINGS_FILE), wire::encode(settings))?;
    Ok((folder, socket))
}

/// Ends at an empty datagram.
fn listen(socket: &UnixDatagram, log: &SharedLog) -> Option<()> {
    let mut buffer = vec![0; wire::MAX_DATAGRAM_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
    loop {
        let mut extras = RecvAncillaryBuffer::new(&mut space);
        let received = rustix::io::retry_on_intr(|| {
            let parts = &mut [IoSliceMut::new(&mut buffer)];
            rustix::net::recvmsg(socket, parts, &mut extras, RecvFlags::empty())
        });
        let length = received.ok().map(|received| received.bytes).filter(|length| *length > 0)?;
        let Some(Datagram { pid, time, message }) = wire::decode(&buffer[..length]) else {
            continue;
        };
        let sender = extras.drain().find_map(|extra| match extra {
            RecvAncillaryMessage::ScmCredentials(sender) => Some(sender.pid.as_raw_pid() as u32),
            _ => None,
        });
        let ptx_bytes = match &message {
            Message::Jit(wire::Jit {
                step: JitStep::Load(entry) | JitStep::Store(entry), ..
            }) => {
                // A relative CUDA_CACHE_PATH is relative to the job's own folder.
                let folder = PathBuf::from(format!("/proc/{}/cwd", sender.unwrap_or(pid)));
                caches::ptx_bytes(&folder.join(entry)).or_else(|| caches::ptx_bytes(entry.as_ref()))
            }
            _ => None,
        };
        log.with(|log| log.receive(sender.unwrap_or(pid), time, message, ptx_bytes))?;
    }
}
