//! Tests each GPU and each pair. The parent plans and keeps the journal; a worker calls the driver.

mod campaign;
mod caution;
mod child;
mod journal;
mod libraries;
mod lookout;
mod protocol;
mod worker;

use std::io;
use std::path::PathBuf;
use std::time::Instant;

use gpuwhy_evidence::{Evidence, MessageKind, Probe, ProbedGpu, Route};

use campaign::Campaign;
use child::Worker;
use gpuwhy_host as host;
use gpuwhy_host::kernel_log::Tail;
use gpuwhy_sys::Machine;
use gpuwhy_sys::signals::Signals;
use journal::Journal;
pub use protocol::WORKER_COMMAND;
pub use worker::serve;

pub struct Options {
    pub include_busy: bool,
    pub risky_pairs: bool,
    pub load_seconds: f64,
    pub data: Option<PathBuf>,
    pub journal: Option<PathBuf>,
    /// Says how two GPUs are joined, and whether traffic between them is safe to try.
    pub route: fn(&Evidence, &ProbedGpu, &ProbedGpu) -> Route,
}

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("interrupted")]
    Interrupted { signal: i32 },
    #[error("cannot keep a journal in {}: {cause}; name another folder with --journal", folder.display())]
    Journal { folder: PathBuf, cause: io::Error },
    #[error("cannot start the process that runs the tests: {0}")]
    Worker(io::Error),
}

/// It must be called before any thread starts. `show` is told of each test.
pub fn prepare() -> impl FnOnce(&Machine, &Options, &dyn Fn(String)) -> Result<Evidence, ProbeError>
{
    let signals = Signals::hold();
    move |machine, options, show| gather(machine, options, signals, show)
}

fn gather(
    machine: &Machine,
    options: &Options,
    signals: Signals,
    show: &dyn Fn(String),
) -> Result<Evidence, ProbeError> {
    let started = Instant::now();
    let evidence = host::without_code(machine);
    let mut log = Tail::start(machine);
    let mut folders = journal::usual_folders(machine);
    folders.splice(..0, options.journal.clone());
    let unfinished = journal::unfinished(machine, &evidence, &folders);
    let probe = Probe { unfinished, ..Probe::default() };
    let cuda_works = evidence.host.as_ref().is_some_and(|host| {
        host.cuda_devices > Some(0) && host.hung_call.is_none() && host.crashed_call.is_none()
    });
    let libraries = if cuda_works { libraries::installed(machine, &evidence) } else { Vec::new() };
    let worker = Worker::new(machine, signals, libraries::search_path(machine, &libraries));
    let has_locked_up = &mut || log.so_far(machine).has(MessageKind::Lockup);
    let (lookout, journal) = Default::default();
    let mut campaign =
        Campaign { options, show, has_locked_up, lookout, worker, journal, evidence, probe };
    if cuda_works {
        let allowed = if options.journal.is_some() { &folders[..1] } else { &folders };
        campaign.journal = Some(first_usable(machine, allowed)?);
    }
    let (mut evidence, mut probe) = campaign.run(&libraries)?;

    let logged = log.finish(machine);
    probe.logged_xids = logged.xids.iter().map(|xid| xid.code).collect();
    probe.logged_lockup = logged.has(MessageKind::Lockup);
    if probe.logged_lockup {
        // An older one with the same words would keep its age.
        evidence.messages.retain(|message| message.kind != MessageKind::Lockup);
    }
    if cuda_works {
        evidence.merge(logged);
    }
    probe.seconds = started.elapsed().as_secs_f64();
    Ok(Evidence { probe: Some(probe), ..evidence })
}

fn first_usable(machine: &Machine, folders: &[PathBuf]) -> Result<Journal, ProbeError> {
    let mut failure = (PathBuf::new(), io::ErrorKind::NotFound.into());
    for folder in folders {
        match Journal::create(machine, folder) {
            Ok(journal) => return Ok(journal),
            Err(cause) => failure = (folder.clone(), cause),
        }
    }
    Err(ProbeError::Journal { folder: failure.0, cause: failure.1 })
}
