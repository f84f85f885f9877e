//! Starts and stops the watching.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use gpuwhy_evidence::{Evidence, ExitStatus, FindingId, Job, Skipped, TraceMode, Tracing};
use gpuwhy_profile_protocol as wire;

use super::gpu::injection::Injection;
use super::gpu::monitor::Monitor;
use super::gpu::{Devices, LAG_SECONDS};
use super::log::{Log, SharedLog};
use super::recording::Recording;
use super::relay::Relay;
use super::timeline::Host;
use super::{outputs, system};
use gpuwhy_host::driver_child;
use gpuwhy_host::kernel_log::Tail;
use gpuwhy_sys::Machine;
use gpuwhy_sys::cgroup::Cgroup;
use gpuwhy_sys::launcher;
use gpuwhy_sys::process::{self, Child};
use gpuwhy_sys::procfs::{self, Stat};
use gpuwhy_sys::signals::{self, Signals, Witness};

/// The job waits this long at most for NVML's view of the GPUs without it.
const FIRST_READING_PATIENCE: Duration = Duration::from_secs(2);

pub struct Options {
    pub trace: TraceMode,
    /// The injected library.
    pub library: &'static [u8],
    pub capture_stderr: bool,
    pub output_files: Vec<PathBuf>,
    /// Fills in which binaries need compiling, which is a judgement.
    pub give_verdicts: fn(&mut Evidence),
}

pub struct Watcher {
    machine: Machine,
    options: Options,
    signals: Signals,
    log: SharedLog,
    job: Job,
    skipped: Vec<Skipped>,
    pid: u32,
    started: SystemTime,
    /// Where its files are, if it is in another container.
    root: Option<PathBuf>,
    cgroup: Cgroup,
    oom_kills_before: u64,
    kernel_log: Tail,
    monitor: Option<Monitor>,
    injection: Option<Injection>,
    relay: Option<Relay>,
}

impl Watcher {
    /// It must be called before any thread starts. `process` is a pid, or `self`.
    fn new(machine: &Machine, options: Options, process: &str, command: &[String]) -> Self {
        let signals = Signals::hold();
        let uses_mps = machine.variable("CUDA_MPS_PIPE_DIRECTORY").is_some()
            || machine.path("/tmp/nvidia-mps/control").exists();
        let devices = Devices::new(machine.is_real(), uses_mps);
        let log = SharedLog::new(Log { is_attached: process != "self", devices, ..Log::default() });
        let cgroup = Cgroup::of(machine, process);
        let on_one_line = |word: &String| word.replace(['\n', '\t'], " ");
        Self {
            machine: machine.clone(),
            options,
            signals,
            log,
            job: Job { command: command.iter().map(on_one_line).collect(), ..Job::default() },
            skipped: Vec::new(),
            pid: 0,
            started: SystemTime::now(),
            root: None,
            oom_kills_before: cgroup.counters().oom_kills,
            cgroup,
            kernel_log: Tail::start(machine),
            monitor: None,
            injection: None,
            relay: None,
        }
    }

    /// The error is the command's own, as from exec, unless its kind is `Other`.
    pub fn start(
        machine: &Machine,
        arguments: &[OsString],
        options: Options,
    ) -> io::Result<(Self, Child)> {
        let words = process::words(arguments);
        let mut watcher = Self::new(machine, options, "self", &words);
        let executable = std::env::current_exe().unwrap_or_else(|_| "gpuwhy".into());
        watcher.job.launcher = launcher::find(&watcher.job.command, &executable.to_string_lossy());
        let (witness, mut command) =
            (Witness::start(&watcher.signals, arguments), process::command(arguments));
        if watcher.job.launcher.is_none() {
            watcher.start_monitor();
            match watcher.prepare_injection(&words) {
                Ok(injection) => {
                    command.env(wire::INJECTION_VARIABLE, injection.library());
                    watcher.injection = Some(injection);
                }
                Err(reason) => watcher.job.tracing.fallback = Some(reason),
            }
        }
        if watcher.options.capture_stderr {
            match Relay::attach(&mut command) {
                Ok(relay) => watcher.relay = Some(relay),
                Err(error) => {
                    watcher.skipped.push(Skipped::new("standard error", error.to_string()))
                }
            }
        }
        watcher.await_reading(f64::NEG_INFINITY, FIRST_READING_PATIENCE);
        watcher.set_origin();
        let child = Child::spawn(command, watcher.signals, witness)?;
        watcher.sample(child.pid);
        Ok((watcher, child))
    }

    pub fn attach(machine: &Machine, pid: u32, options: Options) -> io::Result<Self> {
        if Stat::of(pid).is_none_or(|stat| stat.has_ended()) {
            return Err(io::Error::other("there is no such process"));
        }
        let mut watcher = Self::new(machine, options, &pid.to_string(), &procfs::arguments(pid));
        watcher.job.attached = true;
        watcher.job.tracing.fallback =
            Some("nothing can be injected into a running job".to_owned());
        match [pid.to_string(), "self".to_owned()]
            .map(|id| procfs::link(&format!("/proc/{id}/ns/mnt")))
        {
            [Some(theirs), Some(ours)] if theirs != ours => {
                watcher.root = Some(format!("/proc/{pid}/root").into())
            }
            [None, Some(_)] => watcher.skipped.extend(
                [FindingId::GpuIdle, FindingId::JitRequired, FindingId::SlowSetting].map(|check| {
                    Skipped::new(
                        check,
                        "the job is another user's; run gpuwhy as that user, or as root",
                    )
                }),
            ),
            _ => {}
        }
        watcher.start_monitor();
        watcher.await_reading(f64::NEG_INFINITY, FIRST_READING_PATIENCE);
        watcher.set_origin();
        watcher.sample(pid);
        Ok(watcher)
    }

    fn start_monitor(&mut self) {
        // Another child would only stick beside the first.
        if driver_child::stuck_child(&self.machine).is_none() {
            self.monitor = Monitor::start(self.log.clone()).ok();
        }
    }

    /// The error is the reason to show the user.
    fn prepare_injection(&self, command: &[String]) -> Result<Injection, String> {
        if self.options.trace == TraceMode::Off {
            return Err("--trace off was given".to_owned());
        }
        if let Some(profiler) = launcher::profiler(command) {
            return Err(format!("{profiler} needs CUPTI for itself"));
        }
        if self.machine.folder(wire::INJECTION_VARIABLE).is_some() {
            return Err(format!("another tool has set {}", wire::INJECTION_VARIABLE));
        }
        let full = self.options.trace == TraceMode::Full;
        Injection::prepare(&self.machine, self.options.library, full, self.log.clone()).map_err(
            |error| format!("gpuwhy's library could not be written to a temporary folder: {error}"),
        )
    }

    /// Waits for one of NVML's readings from after that time.
    fn await_reading(&self, after: f64, patience: Duration) {
        let deadline = Instant::now() + self.machine.time_allowed(patience);
        let is_there = |log: &mut Log| {
            let devices = &log.devices;
            devices.has_monitor_ended
                || devices.last_heard.is_some() && devices.last_reading > after
        };
        while self.monitor.is_some()
            && self.log.with(is_there) == Some(false)
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn set_origin(&mut self) {
        self.started = SystemTime::now();
        let shows_pressure = self.cgroup.shows_pressure();
        self.log.with(|log| {
            (log.origin, log.facts.shows_pressure) = (Some(wire::now()), shows_pressure)
        });
    }

    fn sample(&mut self, pid: u32) {
        self.pid = pid;
        let (cgroup, log) = (self.cgroup.clone(), self.log.clone());
        // Without the thread there are fewer figures, and the job runs all the same.
        drop(std::thread::Builder::new().spawn(move || system::watch(pid, cgroup, &log)));
    }

    /// For a job that gpuwhy did not start: until it ends, the time is up, or gpuwhy is interrupted.
    pub fn follow(&self, limit: Option<Duration>) {
        const INTERVAL: Duration = Duration::from_millis(50);
        let (since, started) = (Instant::now(), Stat::of(self.pid).map(|stat| stat.started_ticks));
        while limit.is_none_or(|limit| since.elapsed() < limit)
            && Stat::of(self.pid)
                .is_some_and(|now| Some(now.started_ticks) == started && !now.has_ended())
            && !self.signals.next(Some(INTERVAL)).is_some_and(signals::ends_a_process)
        {}
    }

    /// A job that has not ended goes on, and is no longer traced.
    pub fn finish(mut self, exit_status: Option<ExitStatus>) -> Evidence {
        let mut job = std::mem::take(&mut self.job);
        let period = self.started..SystemTime::now();
        job.wall_seconds = self.log.with(|log| log.now()).unwrap_or_default();
        job.exit_status = exit_status;
        job.still_running =
            exit_status.is_none() && Stat::of(self.pid).is_some_and(|stat| !stat.has_ended());
        let log = self.stop(job.wall_seconds);
        let silence =
            log.devices.last_heard.map_or(job.wall_seconds, |when| when.elapsed().as_secs_f64());
        let driver_hangs = self.monitor.take().is_some()
            && !log.devices.has_monitor_ended
            && silence > self.machine.deadline().as_secs_f64();
        self.describe_watching(&mut job, &log);
        job.cpu_quota_cores = self.cgroup.quota_cores();
        job.memory.host_oom_kills =
            self.cgroup.counters().oom_kills.saturating_sub(self.oom_kills_before);
        let files = self.options.output_files.iter();
        job.outputs = files.map(|file| outputs::hash(file, &mut self.skipped)).collect();

        let mut said = self.kernel_log.finish(&self.machine);
        for output in self.relay.map(Relay::finish).unwrap_or_default() {
            // What the job says of the machine is second-hand, unless it ran somewhere else.
            let (driver, gpus, environment) = Default::default();
            let is_here = job.launcher.is_none();
            said.merge(if is_here {
                Evidence { driver, gpus, environment, ..output }
            } else {
                output
            });
        }
        said.skipped.extend(self.skipped);
        let recording = Recording { job, log, period, root: self.root, driver_hangs };
        let mut evidence = recording.into_evidence(&self.machine, self.options.give_verdicts);
        evidence.merge(said);
        evidence
    }

    fn stop(&mut self, now: f64) -> Log {
        let holds_gpu = |log: &mut Log| log.devices.held().next().is_some();
        if self.log.with(holds_gpu) == Some(true) {
            self.await_reading(now + LAG_SECONDS, Duration::from_millis(500));
        }
        self.injection.take().into_iter().for_each(Injection::finish);
        let mut log = self.log.take();
        log.settle_traces(now, true);
        log.jit.give_up_on_unsaved();
        log
    }

    fn describe_watching(&mut self, job: &mut Job, log: &Log) {
        job.started_cuda = log.traces.first_started.is_some() || log.facts.most_with_cuda > 0;
        job.gpus_watched = !log.devices.list.is_empty();
        // The ranks of a training job listen too, but they come to an end by themselves.
        job.is_server = log.facts.listens && (job.still_running || job.was_stopped());
        let launching: f64 = log.timeline.cells(Host::Launcher).iter().sum();
        if !job.started_cuda && job.launcher.is_none() && launching > job.wall_seconds / 2.0 {
            job.launcher = log.facts.launcher.as_deref().map(launcher::in_general);
        }
        let unreached = (job.started_cuda && log.traces.first_started.is_none()).then(|| {
            format!(
                "the job lost {}, or cannot read gpuwhy's temporary folder",
                wire::INJECTION_VARIABLE
            )
        });
        job.tracing = Tracing {
            mode: if log.traces.cupti.is_some() { self.options.trace } else { TraceMode::Off },
            cupti: log.traces.cupti.clone(),
            fallback: job.tracing.fallback.take().or(log.traces.fallback.clone()).or(unreached),
            is_estimate: false,
        };
        let unsure = match &log.devices {
            devices if devices.uses_mps => "under MPS, NVML cannot say whose work runs",
            devices if devices.owners.is_ambiguous => {
                "NVML gives the host's process ids here, so all on the GPU was taken for the job's"
            }
            _ => return,
        };
        self.skipped.push(Skipped::new(FindingId::GpuShared, unsure));
    }
}
