//! Runs gpuwhy on each node through srun.

mod nodes;
mod step;

use std::io;
use std::process::{Command, Stdio};
use std::time::Duration;

use gpuwhy_evidence::Absence;

use super::stream::{Piece, Splitter};
use super::{Collected, INTERRUPTED, Parsed};
use gpuwhy_sys::signals::Signals;
use gpuwhy_sys::ulimit::Needs;
use nodes::Target;
use step::Step;

const POLL: Duration = Duration::from_millis(50);
/// Its output and its errors go to files that gpuwhy holds open, and it has several threads.
const SRUN: Needs = Needs { bytes: 0, files: 2, threads: 5 };

pub struct Options {
    pub srun_arguments: Vec<String>,
    /// For `gpuwhy fleet --this-node`.
    pub node_flags: Vec<String>,
    /// The path of gpuwhy on the nodes. Without it, this executable is sent.
    pub installed: Option<String>,
    /// For a job that has left the queue to start, and again for it to finish.
    pub deadline: Duration,
    /// For it to leave the queue.
    pub wait: Duration,
    pub parallel: usize,
}

pub struct Survey {
    options: Options,
    targets: Vec<Target>,
    signals: Signals,
}

/// Behind a job that waits, even one for an idle node waits for the scheduler's next round.
fn may_ask(target: &Target, steps: &[Step]) -> bool {
    !target.is_busy || !steps.iter().any(|step| !step.is_busy && step.is_fresh())
}

fn cancel(job_name: &str) {
    let user = format!("--user={}", rustix::process::getuid().as_raw());
    // The job's time limit ends it otherwise.
    drop(
        Command::new("scancel")
            .args([user, format!("--name={job_name}")])
            .stderr(Stdio::null())
            .spawn(),
    );
}

/// Slurm's name for the node counts, whatever the report says.
fn settle<T>(step: &Step, parse: &impl Fn(&[u8]) -> Vec<Parsed<T>>, into: &mut Collected<T>) {
    step.abandoned_job().into_iter().for_each(cancel);
    let answer = step.answer();
    let mut values = Splitter::new(answer.as_slice()).flatten().flat_map(|piece| match piece {
        Piece::Json { bytes, .. } => parse(&bytes),
        _ => Vec::new(),
    });
    let name = step.node.clone();
    match values.find(|own| !matches!(own, Parsed::Rubbish(_))) {
        Some(Parsed::Report(_, report)) => into.reports.push((name, report)),
        Some(Parsed::Refused(reason)) => into.unreadable.push((name, reason)),
        _ => into.absent.push((name, step.absence())),
    }
}

impl Survey {
    /// Asks Slurm for the nodes. It must be called before any thread starts.
    pub fn prepare(options: Options) -> io::Result<Self> {
        let targets = nodes::list(&options.srun_arguments)?;
        if targets.is_empty() {
            return Err(io::Error::other("sinfo lists no such node"));
        }
        Ok(Self { options, targets, signals: Signals::hold() })
    }

    /// `show` is told how many nodes are settled, and how many there are.
    pub fn run<T>(
        self,
        parse: impl Fn(&[u8]) -> Vec<Parsed<T>>,
        show: impl Fn(usize, usize),
    ) -> Collected<T> {
        let Self { options, targets, signals } = self;
        let (all, mut found, mut steps) = (targets.len(), Collected::default(), Vec::<Step>::new());
        found.listed_gpus = targets.iter().map(|own| (own.name.clone(), own.gpus)).collect();
        let mut waiting = targets.into_iter().enumerate().peekable();
        let (parallel, interrupted) =
            (SRUN.at_once(options.parallel), || Absence::excused(INTERRUPTED));
        while waiting.len() + steps.len() > 0 {
            while steps.len() < parallel
                && let Some((number, target)) = waiting.next_if(|(_, own)| may_ask(own, &steps))
            {
                let name = target.name.clone();
                let started =
                    match target.absence.clone().or(found.interruption.map(|_| interrupted())) {
                        Some(absence) => Err(absence),
                        None => Step::start(target, number, &options, &signals)
                            .map_err(|error| Absence::excused(error.to_string())),
                    };
                match started {
                    Ok(step) => steps.push(step),
                    Err(absence) => found.absent.push((name, absence)),
                }
            }
            if let Some(signal) = signals.next_request_to_end(POLL) {
                found.interruption = Some(signal.as_raw());
                steps.iter_mut().for_each(|step| step.give_up(interrupted()));
            }
            steps
                .extract_if(.., |step| step.has_ended(&options))
                .for_each(|step| settle(&step, &parse, &mut found));
            show(all - waiting.len() - steps.len(), all);
        }
        if found.interruption.is_none() {
            recheck(&options, &mut found.absent);
        }
        found
    }
}

/// A node that went down meanwhile leaves its job waiting, as a busy one does.
fn recheck(options: &Options, absent: &mut [(String, Absence)]) {
    if absent.iter().all(|(_, own)| own.is_unreachable) {
        return;
    }
    for target in nodes::list(&options.srun_arguments).unwrap_or_default() {
        let Some(now) = target.absence.filter(|own| own.is_unreachable) else { continue };
        if let Some((_, own)) =
            absent.iter_mut().find(|(name, own)| *name == target.name && !own.is_unreachable)
        {
            *own = now;
        }
    }
}
