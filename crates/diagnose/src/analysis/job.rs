//! What the rules about a watched job share: where its steady state lost time, and to what.

use gpuwhy_evidence::{Evidence, FindingId, Gpu, HostActivity, Jit, Job, JobGpu, Phase, Quote};

use crate::finding::{Confidence, Draft, Reference, Severity};
use crate::words::{count, percent, seconds};

/// A job is bound by something when the GPU loses this much to it.
pub(crate) const BOUND_SHARE: f64 = 0.35;
/// Or when the GPU loses this much in all, and most to that. 80% busy is commonly called healthy.
const LOST_SHARE: f64 = 0.4;
const NOTED_SHARE: f64 = 0.15;
/// Ten samples. Less says nothing.
pub const MIN_SECONDS: f64 = 1.0;
/// The steady state of a job that is nearly all start-up is not what makes it slow.
const MIN_WALL_SHARE: f64 = 0.1;
/// The quota ran out in this share of its periods.
pub(crate) const THROTTLED_SHARE: f64 = 0.2;

/// The most that one launch takes of the CPU.
const LAUNCH_SECONDS: f64 = 30e-6;
const NEARLY_ALL: f64 = 0.9;

/// The job, unless it really ran somewhere else.
pub fn watched(evidence: &Evidence) -> Option<&Job> {
    evidence.job.as_ref().filter(|job| job.launcher.is_none())
}

pub(crate) fn on_gpu(evidence: &Evidence) -> Option<&Job> {
    watched(evidence).filter(|job| !job.gpus.is_empty())
}

/// These foretell a failure from versions and files, so a job that ran without one disproves them.
pub(crate) fn has_disproved(evidence: &Evidence, id: FindingId) -> bool {
    const FORETOLD: [FindingId; 7] = [
        FindingId::DriverTooOld,
        FindingId::DriverLibraryMismatch,
        FindingId::ForwardCompatUnsupported,
        FindingId::PtxTooNew,
        FindingId::NoKernelImage,
        FindingId::ToolkitLacksArch,
        FindingId::GpuNotVisible,
    ];
    FORETOLD.contains(&id)
        && on_gpu(evidence).is_some_and(|job| !job.has_crashed())
        && evidence.current_errors().next().is_none()
}

pub(crate) fn device<'a>(evidence: &'a Evidence, used: &JobGpu) -> Option<&'a Gpu> {
    evidence.gpus.iter().find(|gpu| gpu.index == used.index)
}

pub fn label(used: &JobGpu) -> String {
    Gpu { index: used.index, ..Gpu::default() }.label()
}

/// A phase without its compiling, which has findings of its own, and the time that it was stopped.
pub fn working_seconds(phase: &Phase) -> f64 {
    (phase.seconds - phase.time.jit_seconds - phase.compiling_seconds - phase.stopped_seconds)
        .max(0.0)
}

/// Threads stood in line for a core that others had.
pub(crate) fn is_starved(host: &HostActivity) -> bool {
    host.runnable_threads > 1.5 * host.cpu_cores + 0.2
}

/// What a job rightly leaves the GPU idle for.
#[derive(Clone, Copy)]
pub(crate) enum ExpectedIdle {
    Keyboard,
    Requests,
}

pub(crate) fn awaits_keyboard(phase: &Phase) -> bool {
    phase.host.terminal_share > 0.5
}

pub(crate) fn mean_kernel_seconds(phase: &Phase) -> Option<f64> {
    (phase.traced.kernels > 0).then(|| phase.traced.kernel_seconds / phase.traced.kernels as f64)
}

/// The mean of the kernels that are shorter than a launch, if a few long ones hide that nearly all are.
pub(crate) fn mostly_short_seconds(job: &Job) -> Option<f64> {
    let (start_up, steady) = (&job.start_up.traced, &job.steady.traced);
    let mut launches = start_up.kernels as f64 + steady.kernels as f64;
    let (least, mut seconds) =
        (NEARLY_ALL * launches, start_up.kernel_seconds + steady.kernel_seconds);
    for long in job.kernels.iter().filter(|own| own.mean_microseconds > LAUNCH_SECONDS * 1e6) {
        launches -= long.traced_launches as f64;
        seconds -= long.traced_launches as f64 * long.mean_microseconds / 1e6;
    }
    let mean = seconds / launches;
    (has_long_mean(job) && launches >= least && mean > 0.0 && mean <= LAUNCH_SECONDS)
        .then_some(mean)
}

fn has_long_mean(job: &Job) -> bool {
    mean_kernel_seconds(&job.steady) > Some(LAUNCH_SECONDS)
}

/// Launches keep up with kernels that outlast them, so gaps between those are the job's own code.
pub(crate) fn own_gap_seconds(job: &Job) -> f64 {
    match has_long_mean(job) && mostly_short_seconds(job).is_none() {
        true => job.steady.launch_gap_seconds,
        false => 0.0,
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Bottleneck {
    Transfers,
    Launches,
    Cpu,
    Io,
    Waiting,
}

impl Bottleneck {
    const ALL: [Self; 5] = [Self::Transfers, Self::Launches, Self::Cpu, Self::Io, Self::Waiting];

    pub(crate) fn seconds(self, phase: &Phase) -> f64 {
        let host = &phase.host;
        let is_held_back = is_starved(host) || host.throttled_share >= THROTTLED_SHARE;
        let wanted = if is_held_back { host.runnable_threads } else { 0.0 };
        let not_io = 1.0 - host.io_wait_share;
        let cpu = host.main_cpu_share.max(host.worker_cpu_share).max(wanted).min(not_io);
        match self {
            Self::Transfers => phase.time.copy_seconds,
            Self::Launches => phase.launch_gap_seconds,
            Self::Cpu => host.seconds * cpu,
            Self::Io => host.seconds * host.io_wait_share,
            Self::Waiting => host.seconds * (not_io - cpu),
        }
    }

    fn steady_seconds(self, job: &Job) -> f64 {
        match self {
            Self::Launches => self.seconds(&job.steady) - own_gap_seconds(job),
            Self::Cpu => self.seconds(&job.steady) + own_gap_seconds(job),
            _ => self.seconds(&job.steady),
        }
    }

    fn excuse(self, job: &Job) -> Option<ExpectedIdle> {
        let steady = &job.steady;
        let lacks_requests = job.is_server && steady.pause_seconds > steady.host.seconds / 2.0;
        match self {
            Self::Waiting if awaits_keyboard(steady) => Some(ExpectedIdle::Keyboard),
            // A server may poll for them all the while.
            Self::Waiting | Self::Cpu if lacks_requests => Some(ExpectedIdle::Requests),
            _ => None,
        }
    }

    /// How grave this loss is for the job's steady state, if it is worth a word.
    pub(crate) fn of(self, evidence: &Evidence) -> Option<Lost<'_>> {
        let job = on_gpu(evidence)?;
        let (cost, all) =
            (self.steady_seconds(job), Self::ALL.map(|loss| loss.steady_seconds(job)));
        let working = working_seconds(&job.steady);
        let is_main = all.iter().all(|other| *other <= cost)
            && all.iter().sum::<f64>() >= LOST_SHARE * working;
        let is_bound = (is_main || cost >= BOUND_SHARE * working)
            && cost >= MIN_SECONDS.max(MIN_WALL_SHARE * job.wall_seconds);
        let excuse = self.excuse(job);
        let severity =
            if is_bound && excuse.is_none() { Severity::Warning } else { Severity::Note };
        (is_bound || cost >= MIN_SECONDS.max(NOTED_SHARE * working)).then_some(Lost {
            job,
            severity,
            cost,
            excuse,
        })
    }
}

pub(crate) struct Lost<'a> {
    pub job: &'a Job,
    pub severity: Severity,
    pub cost: f64,
    pub excuse: Option<ExpectedIdle>,
}

impl Lost<'_> {
    /// `about 8.1 s of the 10.0 s after start-up`.
    pub(crate) fn how_long(&self) -> String {
        format!(
            "about {} of the {} after start-up",
            seconds(self.cost),
            seconds(working_seconds(&self.job.steady))
        )
    }

    /// A job that waits for its turn on the GPU looks bound by anything else.
    pub(crate) fn draft(&self, confidence: Confidence, summary: String) -> Draft {
        Draft::new(self.severity, confidence, summary)
            .cost(self.cost)
            .quote(&busy_quote(self.job))
            .unless(&[FindingId::GpuShared])
    }
}

fn busy_quote(job: &Job) -> Quote {
    let share = percent(job.steady.time.gpu_busy_seconds, working_seconds(&job.steady));
    let source = if job.tracing.is_estimate { "estimated from samples" } else { "CUPTI" };
    Quote::new(source, format!("kernels ran for {share} of the steady state"))
}

pub(crate) fn cpu_quote(job: &Job, host: &HostActivity) -> Quote {
    let text = format!(
        "while the GPU was idle the job used {:.1} of {} cores, with {:.1} threads ready to run",
        host.cpu_cores, job.cpu_cores, host.runnable_threads
    );
    Quote::new("/proc", text)
}

/// `8 modules compiled, 2 from the cache`. Only a trace sees the second kind.
pub fn modules(jit: &Jit) -> String {
    match (jit.is_estimate, jit.hits, jit.unsaved) {
        (true, 0, 1..) => "compiled, and not kept in the cache".to_owned(),
        (true, 0, 0) => format!("about {} compiled", count(jit.misses, "module")),
        (_, hits, 0) => format!("{} compiled, {hits} from the cache", count(jit.misses, "module")),
        (_, hits, unsaved) => format!(
            "{} compiled ({unsaved} not kept), {hits} from the cache",
            count(jit.misses, "module")
        ),
    }
}

/// A fix, and the page that bears it out.
pub(crate) type CitedFix = (&'static str, Option<Reference>);

/// The advice for the first of these frameworks that the job uses. The last entry is for any job.
pub(crate) fn advice<T: Clone + Default>(job: &Job, by_framework: &[(&str, T)]) -> T {
    let own = by_framework.iter().find(|(framework, _)| job.uses(framework));
    own.or(by_framework.last()).map(|(_, advice)| advice.clone()).unwrap_or_default()
}
