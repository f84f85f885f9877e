//! Samples the job's processes from /proc, and their cgroup.

mod facts;

mod tree;
mod waiting;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rustix::process::Pid;
use rustix::time::{ClockId, clock_gettime};

pub(crate) use facts::Facts;
use gpuwhy_sys::procfs::Stat;
use tree::{Process, Tree};
use waiting::Wait;

use super::log::{Log, SharedLog};
use super::timeline::{Host, Span};
use gpuwhy_host::caches;
use gpuwhy_sys::cgroup::{Cgroup, Counters};
use gpuwhy_sys::{launcher, procfs};

const INTERVAL: Duration = Duration::from_millis(100);
/// With thousands of threads the samples get rarer, so that they take a twentieth of a core at most.
const REST_PER_WORK: u32 = 20;
const MAX_REST: Duration = Duration::from_secs(2);
const STOPPED_SECONDS: f64 = 1.0;
const COMPILERS: [&str; 8] =
    ["ptxas", "cicc", "nvcc", "cudafe++", "nvlink", "cc1", "cc1plus", "clang"];
/// Slower reading than this is of settings and logs, not of a model.
const WEIGHTS_BYTES_PER_SECOND: f64 = 20e6;
/// Modules of pure Python show only as reading, which is taken for them this long after a library.
const IMPORT_TAIL_SECONDS: f64 = 5.0;
/// A helper that has not run for this long is not waiting for the job's data, but for work.
const DORMANT_SECONDS: f64 = 5.0;

/// One look at the whole job. It is made without the log's lock, since /proc can block.
#[derive(Default)]
struct Sample {
    levels: BTreeMap<Host, f64>,
    found: Facts,
    /// What each blocked thread waits for, and whether it is the first thread of a CUDA process.
    waits: Vec<(Option<String>, bool)>,
    is_driver_running: bool,
}

impl Sample {
    fn add(&mut self, measure: Host, level: f64) {
        *self.levels.entry(measure).or_default() += level;
    }

    fn raise(&mut self, measure: Host, level: f64) {
        self.levels.insert(measure, self.level(measure).max(level));
    }

    fn level(&self, measure: Host) -> f64 {
        self.levels.get(&measure).copied().unwrap_or(0.0)
    }
}

struct Sampler {
    tree: Tree,
    cgroup: Cgroup,
    counters: Counters,
    has_cuda_variables: bool,
}

/// Time spent in line for a core is no work, and resting for it would miss a short job.
fn own_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Runs until the log is taken.
pub(crate) fn watch(root: u32, cgroup: Cgroup, log: &SharedLog) -> Option<()> {
    let counters = cgroup.counters();
    let mut sampler =
        Sampler { tree: Tree::new(root), cgroup, counters, has_cuda_variables: false };
    let (mut last, mut due) = (0.0, 0.0);
    loop {
        let (now, traced) = log.with(|log| (log.now(), log.traces.pids()))?;
        // Waking that late means that the whole group was stopped, as by Ctrl-Z.
        if now - due > STOPPED_SECONDS {
            log.with(|log| log.timeline.hold(Host::Stopped, due..now, 1.0))?;
            last += now - due;
        }
        let before = own_cpu_time();
        let sample = sampler.sample(last..now, &traced);
        let rest =
            (own_cpu_time().saturating_sub(before) * REST_PER_WORK).clamp(INTERVAL, MAX_REST);
        due = rest.as_secs_f64()
            + log.with(|log| {
                record(sample, last..now, log);
                log.now()
            })?;
        last = now;
        std::thread::sleep(rest);
    }
}

impl Sampler {
    fn sample(&mut self, span: Span, traced: &BTreeSet<u32>) -> Sample {
        let mut sample = Sample::default();
        self.tree.refresh(span.end, traced);
        // Counters say nothing until they have been read twice.
        let seconds = if span.start == 0.0 { f64::INFINITY } else { span.end - span.start };
        let knows_main = self.tree.processes.values().any(|process| process.uses_cuda);
        for (&pid, process) in &mut self.tree.processes {
            sample.found.members.insert(pid, span.end);
            if process.stat.has_ended() {
                continue;
            }
            let is_main = process.uses_cuda || !knows_main;
            count_cpu(process, is_main, &span, seconds, &mut sample);
            let is_waiting = count_threads(pid, process, is_main, &span, &mut sample);
            note_program(pid, process, span.end, &mut sample);
            count_reading(pid, process, is_waiting, span.end, seconds, &mut sample);
            let is_leading = process.uses_cuda || pid == self.tree.root && process.is_fresh();
            if is_leading && !self.has_cuda_variables {
                self.has_cuda_variables = process.uses_cuda;
                sample.found.variables = Some(procfs::variables(pid)).filter(|all| !all.is_empty());
                sample.found.limits = procfs::limits(pid);
                let cores = rustix::thread::sched_getaffinity(Pid::from_raw(pid as i32));
                sample.found.cores = cores.map_or(0, |cores| cores.count());
            }
        }
        // What others wait for holds up nothing while the thread that drives the GPU is at work.
        for (place, is_drivers) in std::mem::take(&mut sample.waits) {
            // Behind a producer that computes, the wait for standard input is a wait for the CPU.
            let is_for_cpu = place.as_deref() == Some(waiting::STANDARD_INPUT)
                && sample.level(Host::WorkerCpu) > 0.5;
            if (is_drivers || !sample.is_driver_running) && !is_for_cpu {
                sample.add(Host::IoWait, 1.0);
                sample.found.slow_files.extend(place.map(|place| (place, span.end - span.start)));
            }
        }
        let before = std::mem::replace(&mut self.counters, self.cgroup.counters());
        let now = self.counters;
        let throttled = now.throttled_periods.saturating_sub(before.throttled_periods);
        let periods = now.periods.saturating_sub(before.periods).max(1);
        sample.add(Host::Throttled, throttled as f64 / periods as f64);
        sample.add(Host::CpuPressure, (now.cpu_stall_seconds - before.cpu_stall_seconds) / seconds);
        sample.add(Host::IoPressure, (now.io_stall_seconds - before.io_stall_seconds) / seconds);
        sample
    }
}

fn count_cpu(process: &mut Process, is_main: bool, span: &Span, seconds: f64, sample: &mut Sample) {
    let (now, before) = (&process.stat, process.before.clone().unwrap_or_default());
    let cores = |ticks: u64| procfs::seconds(ticks) / seconds;
    let own_ticks = now.own_cpu_ticks.saturating_sub(before.own_cpu_ticks);
    let own = cores(own_ticks);
    // Children too brief to be seen show up here. Those that were seen do too, hence the limit.
    let children = cores(now.cpu_ticks.saturating_sub(before.cpu_ticks + own_ticks)).min(1.0);
    sample.add(Host::Cpu, own + children);
    sample.add(Host::SystemCpu, cores(now.system_ticks.saturating_sub(before.system_ticks)));
    sample.raise(Host::WorkerCpu, children);
    sample.raise(if is_main { Host::MainCpu } else { Host::WorkerCpu }, own.min(1.1));
    sample.add(Host::BusyWorkers, f64::from(!is_main && own > 0.5));
    sample.found.peak_resident_bytes = sample.found.peak_resident_bytes.max(now.resident_bytes);
    if own_ticks > 0 {
        process.last_ran = span.end;
    }
}

/// Returns whether one of the threads waits for data.
fn count_threads(
    pid: u32,
    process: &Process,
    is_main: bool,
    span: &Span,
    sample: &mut Sample,
) -> bool {
    let is_active = span.end - process.last_ran < DORMANT_SECONDS;
    let mut is_waiting = false;
    for thread in procfs::ids(format!("/proc/{pid}/task")) {
        let state = Stat::of(format_args!("{pid}/task/{thread}")).map_or('X', |stat| stat.state);
        let is_drivers = thread == pid && process.uses_cuda;
        sample.add(Host::Runnable, f64::from(state == 'R'));
        sample.is_driver_running |= is_drivers && state == 'R';
        sample.raise(Host::Stopped, f64::from(is_drivers && state == 'T'));
        if !(state == 'D' || state == 'S' && (is_active || is_main && thread == pid)) {
            continue;
        }
        let is_first = thread == pid && (is_main || process.is_near_cuda);
        // Filters wait for their input all their life, and libraries' threads for a connection.
        let is_for_data = |place: &Option<String>| match place.as_deref() {
            Some(waiting::STANDARD_INPUT) => is_drivers,
            Some(waiting::NETWORK) => is_first,
            _ => true,
        };
        match waiting::of(pid, thread, state) {
            Wait::Io(place) if is_for_data(&place) => {
                is_waiting = true;
                sample.waits.push((place, is_drivers));
            }
            Wait::Sleep if is_first => sample.raise(Host::Sleep, 1.0),
            Wait::Terminal if is_first => sample.raise(Host::Terminal, 1.0),
            _ => {}
        }
    }
    is_waiting
}

fn note_program(pid: u32, process: &mut Process, now: f64, sample: &mut Sample) {
    let name = process.stat.name.clone();
    let is_compiler = COMPILERS.contains(&name.as_str());
    // torch.compile starts these as it begins, and keeps them when it is done.
    let is_pool = process.is_fresh()
        && !process.stat.is_fork
        && procfs::arguments(pid).iter().take(3).any(|word| word.contains("/compile_worker/"));
    if is_compiler || is_pool {
        sample.raise(Host::Compiling, 1.0);
        sample.found.compilers.extend(is_compiler.then_some(name));
        if process.is_fresh() {
            let all = procfs::variables(pid).into_iter();
            let wanted = all.filter(|(name, _)| caches::variables().any(|known| known == name));
            sample.found.cache_variables.extend(wanted);
        }
    } else if launcher::NAMES.contains(&name.as_str()) {
        sample.found.launcher = Some(name);
        sample.raise(Host::Launcher, 1.0);
    } else if let Some(code_files) = process.inspect(pid, now) {
        sample.raise(Host::Importing, f64::from(process.last_import == Some(now)));
        sample.found.code_files.extend(code_files.into_iter().map(|file| (file, now)));
    }
    sample.found.listens |= process.listens;
    sample.found.with_cuda.extend(process.uses_cuda.then_some(pid));
}

fn count_reading(
    pid: u32,
    process: &mut Process,
    is_waiting: bool,
    now: f64,
    seconds: f64,
    sample: &mut Sample,
) {
    let total = procfs::read_bytes(pid);
    let read = total.saturating_sub(process.read_bytes.replace(total).unwrap_or(total));
    sample.add(Host::ReadBytes, read as f64 / seconds);
    let follows_import = process.last_import.is_some_and(|last| now - last < IMPORT_TAIL_SECONDS);
    sample.raise(Host::Importing, f64::from(read > 0 && follows_import && !process.uses_cuda));
    // A mapped file is read by touching it, which shows as resident memory.
    let before = process.before.as_ref().unwrap_or(&process.stat).resident_bytes;
    let taken_in = read.max(process.stat.resident_bytes.saturating_sub(before)) as f64 / seconds;
    if let Some(file) = &process.weight_file
        && (is_waiting || taken_in > WEIGHTS_BYTES_PER_SECOND)
    {
        sample.raise(Host::ReadingWeights, 1.0);
        sample.found.weight_files.insert(file.clone());
    }
}

fn record(Sample { levels, found, .. }: Sample, span: Span, log: &mut Log) {
    for (measure, level) in levels {
        log.timeline.hold(measure, span.clone(), level);
    }
    if found.with_cuda.iter().any(|pid| !log.traces.is_tracing(*pid)) {
        log.timeline.hold(Host::Untraced, span.clone(), 1.0);
    }
    log.facts.absorb(found, span.end);
    log.settle_traces(span.end, false);
}
