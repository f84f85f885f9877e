//! Sends messages to gpuwhy, which may be stopped or gone.

use std::io::ErrorKind;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use gpuwhy_profile_protocol::{self as wire, Datagram, Message};

const PATIENCE: Duration = Duration::from_millis(200);

static ADDRESS: OnceLock<PathBuf> = OnceLock::new();
static IS_CLOSED: AtomicBool = AtomicBool::new(false);
/// After one wait in vain, messages are dropped at once until one gets through.
static IS_CONGESTED: AtomicBool = AtomicBool::new(false);

pub(crate) fn connect(address: PathBuf) {
    ADDRESS.get_or_init(|| address);
}

pub(crate) fn is_closed() -> bool {
    IS_CLOSED.load(Relaxed)
}

pub(crate) fn send(message: Message) {
    let Some(address) = ADDRESS.get().filter(|_| !is_closed()) else { return };
    let bytes = wire::encode(&Datagram { pid: std::process::id(), time: wire::now(), message });
    // A socket kept open could be closed by the job, and its number reused for the job's own file.
    let sent = UnixDatagram::unbound().and_then(|socket| {
        match IS_CONGESTED.load(Relaxed) {
            true => socket.set_nonblocking(true),
            false => socket.set_write_timeout(Some(PATIENCE)),
        }?;
        socket.send_to(&bytes, address)
    });
    let error = sent.err().map(|error| error.kind());
    IS_CONGESTED.store(error == Some(ErrorKind::WouldBlock), Relaxed);
    if matches!(error, Some(ErrorKind::NotFound | ErrorKind::ConnectionRefused)) {
        IS_CLOSED.store(true, Relaxed);
    }
}
