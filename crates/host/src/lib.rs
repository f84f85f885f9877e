//! Looks at the machine that gpuwhy runs on. It changes nothing and needs no root.

pub mod caches;
mod code;
mod compiling;
pub mod driver_child;
pub mod driver_query;
pub mod kernel_log;
pub mod libraries;
pub mod nvblas;
pub mod pci;
pub mod python;
pub mod system;

use std::sync::mpsc;
use std::time::Instant;

use gpuwhy_evidence::{Binary, Evidence, FindingId, Gpu, Host, PciKind, Skipped};

pub use compiling::{add_gpus, assemblers, cache_contents, cache_setting, limits};
use driver_child::Library;
pub use driver_child::{CHILD_COMMAND, serve_driver_query};
use gpuwhy_sys::Machine;

/// The process name of `probe`'s worker. One that cannot be killed is a sign of a hung driver.
pub const PROBE_WORKER_NAME: &str = "gpuwhy-probe";

/// A piece of evidence, and its part of what is known about the host.
#[derive(Default)]
pub struct Observed {
    pub evidence: Evidence,
    pub host: Host,
}

/// Starts `work` on a thread that is abandoned if it never ends. The result waits for it.
pub fn start<T: Send + 'static, W: FnOnce(&Machine) -> T + Send + 'static>(
    machine: &Machine,
    deadline: Instant,
    work: W,
) -> impl FnOnce() -> Option<T> + use<T, W> {
    let (sender, result) = mpsc::channel();
    let machine = machine.clone();
    // If no thread can start, the sender is dropped and the result is missing.
    drop(std::thread::Builder::new().spawn(move || sender.send(work(&machine))));
    move || result.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
}

fn ask_for_gpus(machine: &Machine) -> Observed {
    let Observed { evidence, host } =
        driver_child::ask(machine, Instant::now() + machine.deadline(), &[Library::Nvml]);
    let identity = |gpu: Gpu| Gpu {
        name: gpu.name,
        index: gpu.index,
        compute_capability: gpu.compute_capability,
        quote: gpu.quote,
        ..Gpu::default()
    };
    let gpus = evidence.gpus.into_iter().map(identity).collect();
    Observed { evidence: Evidence { driver: evidence.driver, gpus, ..Evidence::default() }, host }
}

/// The GPUs that are present and their driver, and nothing more.
pub fn gpus(machine: &Machine) -> Evidence {
    let Observed { evidence, host } = ask_for_gpus(machine);
    let hang = host.hung_call.map(|call| {
        Skipped::new(
            "gpu",
            format!("the driver is not answering ({call}); name the GPU with --gpu"),
        )
    });
    Evidence { skipped: hang.into_iter().collect(), ..evidence }
}

/// `worth_searching` says, given what else is known, whether code outside a library's usual
/// sections could change its verdict.
pub fn gather(machine: &Machine, worth_searching: fn(&Evidence, &Binary) -> bool) -> Evidence {
    look(machine, Some(worth_searching))
}

/// All but the libraries' GPU code and the caches of compiled code.
pub fn without_code(machine: &Machine) -> Evidence {
    look(machine, None)
}

fn look(machine: &Machine, worth_searching: Option<fn(&Evidence, &Binary) -> bool>) -> Evidence {
    let started = Instant::now();
    let deadline = started + machine.deadline();
    let libraries = start(machine, deadline, libraries::gather);
    let caches = worth_searching.map(|_| start(machine, deadline, caches::gather));
    let pci = start(machine, deadline, pci::gather);
    let Observed { mut evidence, mut host } = system::gather(machine);
    let has_driver = evidence.driver.version.is_some() || !host.device_nodes.is_empty();
    let early_log = has_driver.then(|| start(machine, deadline, kernel_log::gather));

    let code = worth_searching
        .filter(|_| has_driver)
        .map(|test| (start(machine, deadline, code::gather), test));

    let answer = driver_child::ask(machine, deadline, &[Library::Cuda, Library::Nvml]);
    let Host { cuda_devices, hung_call, crashed_call, .. } = answer.host;
    host = Host { cuda_devices, hung_call, crashed_call, ..host };
    evidence.merge(answer.evidence);

    let late = |evidence: &mut Evidence, check: FindingId, what: &str| {
        let reason = match Instant::now() < deadline {
            true => format!("no thread could be started to read {what}; see `ulimit -u`"),
            false => format!("reading {what} did not finish in time"),
        };
        evidence.skipped.push(Skipped::new(check, reason));
    };
    match libraries() {
        Some(found) => {
            host.python_environment = found.host.python_environment;
            evidence.merge(found.evidence);
        }
        None => late(&mut evidence, FindingId::LibraryConflict, "the folders on the library path"),
    }
    match caches.map(|caches| caches()) {
        Some(Some(found)) => {
            (host.jit_cache, host.compile_caches) = (found.jit_cache, found.compile_caches)
        }
        Some(None) => late(&mut evidence, FindingId::JitCacheOnNetwork, "the JIT cache's folder"),
        None => {}
    }
    match pci() {
        Some(found) => evidence.merge(found),
        None => late(&mut evidence, FindingId::AcsRedirectsP2p, "the PCI devices"),
    }
    // A GPU without a driver is when the log matters most; with neither, it is not worth the time.
    let has_gpu = evidence.pci.iter().any(|device| device.kind == PciKind::NvidiaGpu);
    if let Some(log) =
        early_log.or_else(|| has_gpu.then(|| start(machine, deadline, kernel_log::gather)))
    {
        match log() {
            Some(found) => evidence.merge(found),
            None => late(&mut evidence, FindingId::XidError, "the kernel log"),
        }
    }
    match code.map(|(code, test)| (code(), test)) {
        Some((Some(found), test)) => code::finish(machine, found, &mut evidence, test, deadline),
        Some((None, _)) => late(&mut evidence, FindingId::JitRequired, "the Python environment"),
        None => {}
    }
    evidence.host = Some(host);
    evidence
}
