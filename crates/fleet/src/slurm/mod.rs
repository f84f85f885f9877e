//! Runs gpuwhy on each node of a Slurm cluster, and collects the reports.

mod nodes;
mod sinfo;
mod srun;

use std::io;
use std::time::Duration;

use gpuwhy_evidence::Absence;
use gpuwhy_sys::signals::Signals;
use gpuwhy_sys::ulimit::Needs;

use crate::{Collected, INTERRUPTED, Parse};
use nodes::Target;
use srun::Srun;

const POLL: Duration = Duration::from_millis(50);
/// Each srun has several threads, and writes to two files that gpuwhy holds open.
const SRUN: Needs = Needs { bytes: 0, files: 2, threads: 5 };

pub struct Options {
    pub srun_arguments: Vec<String>,
    pub probe: bool,
    /// The path of gpuwhy on the nodes. Without it, this executable is sent.
    pub node_gpuwhy: Option<String>,
    /// How long a job may take to start once it has left the queue, and again to finish.
    pub timeout: Duration,
    /// How long it may wait in the queue.
    pub queue_timeout: Duration,
    pub parallel: usize,
}

pub struct Collector {
    options: Options,
    targets: Vec<Target>,
    signals: Signals,
}

impl Collector {
    /// Asks Slurm for the nodes. It must be called before any thread starts.
    pub fn new(options: Options) -> io::Result<Self> {
        let targets = nodes::list(&options.srun_arguments)?;
        if targets.is_empty() {
            return Err(io::Error::other("sinfo lists no such node"));
        }
        Ok(Self { options, targets, signals: Signals::hold() })
    }

    /// `show` gets a line of progress from time to time.
    pub fn run<T>(self, parse: &Parse<T>, show: &dyn Fn(String)) -> Collected<T> {
        let Self { options, targets, signals } = self;
        let (total, parallel) = (targets.len(), SRUN.max_workers(options.parallel));
        let listed_gpus = targets.iter().map(|target| (target.name.clone(), target.gpus)).collect();
        let mut found = Collected { listed_gpus, ..Collected::default() };
        let mut waiting = targets.iter().enumerate().peekable();
        let mut running = Vec::<Srun>::new();
        while waiting.len() + running.len() > 0 {
            while running.len() < parallel
                && let Some((number, target)) =
                    waiting.next_if(|(_, next)| may_submit(next, &running))
            {
                let interrupted = found.interruption.map(|_| Absence::skipped(INTERRUPTED));
                let started = match target.absence.clone().or(interrupted) {
                    Some(absence) => Err(absence),
                    None => Srun::start(target, number, &options, &signals)
                        .map_err(|error| Absence::skipped(error.to_string())),
                };
                match started {
                    Ok(srun) => running.push(srun),
                    Err(absence) => found.absent.push((target.name.clone(), absence)),
                }
            }
            if let Some(signal) = signals.next_request_to_end(POLL) {
                found.interruption = Some(signal.as_raw());
                running.iter_mut().for_each(|srun| srun.cancel(Absence::skipped(INTERRUPTED)));
            }
            for srun in running.extract_if(.., |srun| srun.poll(&options)) {
                srun.finish(parse, &mut found);
            }
            show(format!("{} of {total} nodes are done", total - waiting.len() - running.len()));
        }
        if found.interruption.is_none() {
            recheck(&options, &mut found.absent);
        }
        found
    }
}

/// Busy nodes wait until Slurm has seen the jobs for the idle ones. Behind a queued job, even a job
/// for an idle node would wait for the scheduler's next round.
fn may_submit(target: &Target, running: &[Srun]) -> bool {
    !target.is_busy || !running.iter().any(|srun| !srun.target.is_busy && srun.is_submitting())
}

/// Asks Slurm again about the skipped nodes. One that went down meanwhile has only looked busy.
fn recheck(options: &Options, absent: &mut [(String, Absence)]) {
    if absent.iter().all(|(_, absence)| absence.is_unreachable) {
        return;
    }
    for target in nodes::list(&options.srun_arguments).unwrap_or_default() {
        let Some(now) = target.absence.filter(|now| now.is_unreachable) else { continue };
        let skipped = absent.iter_mut().find(|(name, _)| *name == target.name);
        if let Some((_, absence)) = skipped.filter(|(_, absence)| !absence.is_unreachable) {
            *absence = now;
        }
    }
}
