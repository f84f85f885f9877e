//! Tracks what changes while the tests run: other jobs start, or a GPU disappears.

use std::time::{Duration, Instant};

use gpuwhy_evidence::{Evidence, Probe};

use crate::protocol::GpuUsage;

/// Less than any CUDA context of the last ten years, and more than an idle driver.
const IN_USE_MIB: u64 = 256;
/// Utilization alone proves nothing: it stays high for a while after a job, and while the driver
/// starts. So it counts only with this much memory in use.
const WORKING_MIB: u64 = 64;
/// An idle desktop keeps its GPU less busy than this.
const WORKING_PERCENT: u32 = 30;
/// Asking NVML about every GPU can take longer than testing a pair, so an answer is reused.
const MAX_AGE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Monitor {
    updated: Option<Instant>,
    /// The first GPU that was found busy, with the reason.
    pub busy_gpu: Option<String>,
    /// Why no further test may run.
    pub stop_reason: Option<String>,
}

/// A container may not see other processes, so memory counts too.
fn busy_reason(gpu: &GpuUsage) -> Option<String> {
    let mut processes = gpu.processes.iter().flatten();
    // In a container NVML may give the host's pids, so the worker cannot recognise its own.
    if gpu.worker_has_context && processes.clone().count() > 1 {
        return Some("another process has begun to use it".to_owned());
    }
    if let Some(pid) = processes.next().filter(|_| !gpu.worker_has_context) {
        return Some(format!("process {pid} is using it"));
    }
    if gpu.processes.is_none() && gpu.used_mib.is_none() {
        return Some("NVML does not say whether it is in use".to_owned());
    }
    let is_working = gpu.utilization_percent >= Some(WORKING_PERCENT);
    let mib = gpu.used_mib?;
    let is_busy =
        if is_working { mib >= WORKING_MIB } else { mib >= IN_USE_MIB && !gpu.drives_a_display };
    is_busy.then(|| format!("{mib} MiB of its memory are in use"))
}

impl Monitor {
    pub(crate) fn is_stale(&self) -> bool {
        self.updated.is_none_or(|time| time.elapsed() > MAX_AGE)
    }

    pub(crate) fn stop(&mut self, reason: &str) {
        self.stop_reason.get_or_insert(reason.to_owned());
    }

    /// Marks the busy GPUs in `probe`. `hidden` are those that NVML lists and CUDA does not.
    pub(crate) fn update(
        &mut self,
        visible: &[GpuUsage],
        hidden: &[GpuUsage],
        evidence: &Evidence,
        probe: &mut Probe,
    ) {
        self.updated = Some(Instant::now());
        if !visible.iter().map(|gpu| gpu.address).eq(probe.gpus.iter().map(|gpu| gpu.address)) {
            // The CUDA indices now stand for other GPUs.
            return self.stop("CUDA no longer offers the same GPUs");
        }
        for (gpu, usage) in probe.gpus.iter_mut().zip(visible) {
            gpu.busy = gpu.busy.take().or_else(|| busy_reason(usage));
        }
        let busy = probe.gpus.iter().filter_map(|gpu| Some((gpu.label(), gpu.busy.clone()?)));
        // A lockup would also end a job on a GPU that CUDA_VISIBLE_DEVICES hides.
        let busy_hidden = hidden.iter().filter_map(|usage| {
            let gpu = evidence.gpus.iter().find(|gpu| gpu.address == usage.address)?;
            Some((gpu.label(), busy_reason(usage)?))
        });
        let first = busy.chain(busy_hidden).next().map(|(gpu, reason)| format!("{gpu} ({reason})"));
        self.busy_gpu = self.busy_gpu.take().or(first);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_in_use_counts_as_a_job_except_on_an_idle_desktop() {
        for (drives_a_display, mib, percent, is_busy) in [
            (false, 900, 0, true),
            (true, 900, 2, false),
            (true, 900, 90, true),
            (false, 200, 100, true),
            (false, 200, 0, false),
            (false, 4, 100, false),
        ] {
            let (used_mib, utilization_percent) = (Some(mib), Some(percent));
            let gpu =
                GpuUsage { used_mib, utilization_percent, drives_a_display, ..Default::default() };
            assert_eq!(busy_reason(&gpu).is_some(), is_busy, "{mib} MiB, {percent}%");
        }
    }
}
