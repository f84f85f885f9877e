//! What can change while the tests run: jobs start, GPUs vanish, and the kernel locks up.

use std::time::{Duration, Instant};

use gpuwhy_evidence::{Evidence, Probe};

use super::protocol::Occupancy;

/// Less than any CUDA context of the last ten years, and more than an idle driver.
const IN_USE_MIB: u64 = 256;
/// A GPU shows as busy for a while after its last job, and as its driver starts, so that alone
/// is no sign.
const WORKING_MIB: u64 = 64;
/// An idle desktop keeps its GPU less busy than this.
const WORKING_PERCENT: u32 = 30;
/// Asking NVML about every GPU can take longer than the test of a pair.
const FRESH: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Lookout {
    looked: Option<Instant>,
    /// The first GPU that was seen in use, and the sign of it.
    pub job: Option<String>,
    /// Why nothing more is tested.
    pub halt: Option<String>,
}

/// A container may not be shown the processes, so memory counts too.
fn sign_of_use(gpu: &Occupancy) -> Option<String> {
    // In a container NVML may give the host's ids, so the worker cannot tell which is its own.
    match (gpu.processes.iter().flatten().nth(gpu.is_held.into()), gpu.is_held) {
        (Some(_), true) => return Some("another process has begun to use it".to_owned()),
        (Some(pid), false) => return Some(format!("process {pid} is using it")),
        (None, _) if gpu.processes.is_none() && gpu.used_mib.is_none() => {
            return Some("NVML does not say whether it is in use".to_owned());
        }
        (None, _) => {}
    }
    let least = match (gpu.percent >= Some(WORKING_PERCENT), gpu.drives_a_display) {
        (true, _) => WORKING_MIB,
        (false, false) => IN_USE_MIB,
        (false, true) => return None,
    };
    gpu.used_mib
        .filter(|mib| *mib >= least)
        .map(|mib| format!("{mib} MiB of its memory are in use"))
}

impl Lookout {
    pub(crate) fn is_stale(&self) -> bool {
        self.looked.is_none_or(|then| then.elapsed() > FRESH)
    }

    pub(crate) fn stop(&mut self, reason: impl Into<String>) {
        self.halt.get_or_insert(reason.into());
    }

    pub(crate) fn note(
        &mut self,
        offered: &[Occupancy],
        hidden: &[Occupancy],
        evidence: &Evidence,
        probe: &mut Probe,
    ) {
        self.looked = Some(Instant::now());
        if !offered.iter().map(|gpu| gpu.address).eq(probe.gpus.iter().map(|gpu| gpu.address)) {
            // CUDA's numbers now stand for other GPUs.
            return self.stop("CUDA no longer offers the same GPUs");
        }
        for (gpu, now) in probe.gpus.iter_mut().zip(offered) {
            gpu.busy = gpu.busy.take().or_else(|| sign_of_use(now));
        }
        let of_offered = probe.gpus.iter().filter_map(|gpu| Some((gpu.label(), gpu.busy.clone()?)));
        // A GPU that CUDA_VISIBLE_DEVICES hides goes down with the machine as well.
        let of_hidden = hidden.iter().filter_map(|now| {
            let known = evidence.gpus.iter().find(|known| known.address == now.address)?;
            Some((known.label(), sign_of_use(now)?))
        });
        let first = of_offered.chain(of_hidden).next();
        self.job = self.job.take().or(first.map(|(gpu, sign)| format!("{gpu} ({sign})")));
    }
}
