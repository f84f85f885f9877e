//! The hidden commands, by which gpuwhy starts itself as a helper process.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Subcommand;

use crate::{blas, run};

#[derive(Subcommand)]
pub enum Helper {
    #[command(name = gpuwhy_host::CHILD_COMMAND, hide = true)]
    DriverQuery {
        #[arg(long)]
        with_cuda: bool,
    },
    #[command(name = gpuwhy_jit::cache::WORKER_COMMAND, hide = true)]
    JitWorker { device: u32 },
    #[command(name = gpuwhy_blas_core::protocol::SERVER_COMMAND, hide = true)]
    BlasServer {
        version: u32,
        #[arg(long)]
        detached: bool,
    },
    #[command(name = gpuwhy_blas_tools::TIMER_COMMAND, hide = true)]
    BlasTimer { cpu_library: PathBuf, gpu_library: PathBuf },
    #[command(name = gpuwhy_probe::WORKER_COMMAND, hide = true)]
    ProbeWorker,
    #[command(name = gpuwhy_profile::experiment::ATTEMPT_COMMAND, hide = true)]
    Attempt {
        folder: PathBuf,
        #[command(flatten)]
        trace: run::Trace,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    #[command(name = gpuwhy_profile::MONITOR_COMMAND, hide = true)]
    Monitor,
    #[command(name = gpuwhy_profile::RELAY_COMMAND, hide = true)]
    Relay,
    #[command(name = gpuwhy_sys::signals::WITNESS_COMMAND, hide = true)]
    Witness { job: Vec<OsString> },
}

pub fn serve(helper: Helper) {
    let ended = match helper {
        Helper::Attempt { folder, trace, command } => {
            gpuwhy_profile::experiment::serve_attempt(&folder, &command, run::options(&trace))
        }
        Helper::DriverQuery { with_cuda } => return gpuwhy_host::serve_driver_query(with_cuda),
        Helper::JitWorker { device } => gpuwhy_jit::cache::serve_worker(device),
        Helper::BlasServer { version, detached } => blas::server::serve(version, detached),
        Helper::BlasTimer { cpu_library, gpu_library } => {
            gpuwhy_blas_tools::serve_timer(&cpu_library, &gpu_library)
        }
        Helper::ProbeWorker => gpuwhy_probe::serve(),
        Helper::Monitor => gpuwhy_profile::serve_monitor(),
        // It must log nothing, since its standard error is the job's.
        Helper::Relay => return drop(gpuwhy_profile::serve_relay()),
        Helper::Witness { .. } => gpuwhy_sys::signals::serve_witness(),
    };
    // A helper normally ends with an I/O error when its pipe closes, so that is no failure.
    log::debug!("the helper ended: {ended:?}");
}
