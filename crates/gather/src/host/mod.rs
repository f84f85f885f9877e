//! Looks at the machine that gpuwhy runs on. It changes nothing and needs no root.

pub(crate) mod caches;
pub(crate) mod cgroup;
mod code;
mod compiling;
pub(crate) mod driver_child;
pub(crate) mod driver_query;
pub(crate) mod kernel_log;
pub(crate) mod libraries;
pub(crate) mod loader;
pub(crate) mod machine;
pub mod nvblas;
pub(crate) mod pci;
pub(crate) mod python;
pub(crate) mod scratch;
pub(crate) mod system;

use std::sync::mpsc;
use std::time::{Duration, Instant};

use gpuwhy_evidence::{Binary, Evidence, Gpu, Host, PciKind, Skipped};

pub use compiling::{add_gpus, assemblers, cache_contents, cache_setting, limits};
use driver_child::Library;
pub use driver_child::{CHILD_COMMAND, close_inherited_descriptors, serve_driver_query};
pub use machine::Machine;

/// The driver, or a dead network file system, gets this long. A report is due within 10 s.
const DEADLINE: Duration = Duration::from_secs(8);

/// A piece of evidence, and its part of what is known about the host.
#[derive(Default)]
pub(crate) struct Observed {
    pub evidence: Evidence,
    pub host: Host,
}

/// Starts `work` on a thread that is abandoned if it never ends. The result waits for it.
pub(crate) fn start<T: Send + 'static, W: FnOnce(&Machine) -> T + Send + 'static>(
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
    Evidence { gaps: hang.into_iter().collect(), ..evidence }
}

/// `worth_searching` says, given what else is known, whether code outside a library's usual
/// sections could change its verdict.
pub fn gather(machine: &Machine, worth_searching: fn(&Evidence, &Binary) -> bool) -> Evidence {
    look(machine, Some(worth_searching))
}

/// All but the libraries' GPU code and the caches of compiled code.
pub(crate) fn without_code(machine: &Machine) -> Evidence {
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

    let late = |evidence: &mut Evidence, check: &str, what: &str| {
        let reason = match Instant::now() < deadline {
            true => format!("no thread could be started to read {what}; see `ulimit -u`"),
            false => format!("reading {what} did not finish in time"),
        };
        evidence.gaps.push(Skipped::new(check, reason));
    };
    match libraries() {
        Some(found) => {
            host.python_environment = found.host.python_environment;
            evidence.merge(found.evidence);
        }
        None => late(&mut evidence, "library-conflict", "the folders on the library path"),
    }
    match caches.map(|caches| caches()) {
        Some(Some(found)) => {
            (host.jit_cache, host.compile_caches) = (found.jit_cache, found.compile_caches)
        }
        Some(None) => late(&mut evidence, "jit-cache-on-network", "the JIT cache's folder"),
        None => {}
    }
    match pci() {
        Some(found) => evidence.merge(found),
        None => late(&mut evidence, "acs-redirects-p2p", "the PCI devices"),
    }
    // A GPU without a driver is when the log matters most; with neither, it is not worth the time.
    let has_gpu = evidence.pci.iter().any(|device| device.kind == PciKind::NvidiaGpu);
    if let Some(log) =
        early_log.or_else(|| has_gpu.then(|| start(machine, deadline, kernel_log::gather)))
    {
        match log() {
            Some(found) => evidence.merge(found),
            None => late(&mut evidence, "xid-error", "the kernel log"),
        }
    }
    match code.map(|(code, test)| (code(), test)) {
        Some((Some(found), test)) => code::finish(machine, found, &mut evidence, test, deadline),
        Some((None, _)) => late(&mut evidence, "jit-required", "the Python environment"),
        None => {}
    }
    evidence.host = Some(host);
    evidence
}
