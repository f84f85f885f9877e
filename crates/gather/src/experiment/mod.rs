//! Runs commands in turns, for `compare --run`.

mod attempt;
mod plan;
mod template;

use std::io;
use std::time::SystemTime;

use gpuwhy_evidence::{Evidence, FailedRun, Quote, Repeats, Run};
use gpuwhy_jit::Scratch;

use crate::job::process::signals::Signals;
use attempt::Attempt;
pub use attempt::{ATTEMPT_COMMAND, serve_attempt};
pub use plan::{Contender, MAX_SIDES, Variable, plan};

const QUOTED_CHARS: usize = 160;

pub struct Schedule<'a> {
    pub warm_ups: u32,
    pub runs: u32,
    /// For the child that watches each run.
    pub flags: &'a [&'a str],
}

pub struct Outcome {
    /// One for each contender.
    pub sides: Vec<Evidence>,
    /// The signal that ended it early.
    pub interruption: Option<i32>,
}

#[derive(Default)]
struct Tally {
    repeats: Repeats,
    timed: Vec<Evidence>,
    failed: Option<Evidence>,
    /// The start of its first timed run's output.
    output: Option<Vec<u8>>,
}

/// The first line in which two outputs differ, as each has it.
fn first_difference(outputs: [(&str, &[u8]); 2]) -> Vec<Quote> {
    let [a, b] = outputs.map(|(_, bytes)| bytes);
    let at = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let start = a[..at].iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
    let number = a[..start].iter().filter(|byte| **byte == b'\n').count() + 1;
    let quote = |(whose, bytes): (&str, &[u8])| {
        let line = bytes[start..].split(|byte| *byte == b'\n').next().unwrap_or_default();
        // Masking comes first, since half a secret is not known as one.
        let mut quote =
            Quote::new(format!("line {number} of {whose}"), String::from_utf8_lossy(line));
        quote.text = quote.text.chars().take(QUOTED_CHARS).collect();
        quote
    };
    if a == b { Vec::new() } else { outputs.map(quote).to_vec() }
}

impl Tally {
    fn add(&mut self, number: u32, is_timed: bool, attempt: Attempt) {
        let Attempt { evidence, output_start, last_error_lines: last_lines } = attempt;
        let Some(job) = evidence.job.as_ref().filter(|job| job.has_succeeded()) else {
            let ending = evidence.job.as_ref().and_then(|job| job.ending);
            self.repeats.failure = Some(FailedRun { number, ending, last_lines });
            self.failed = Some(evidence);
            return;
        };
        self.repeats.first.get_or_insert_with(|| Run::of(job));
        if is_timed {
            let first = self.output.get_or_insert_with(|| output_start.clone());
            if self.repeats.unlike_itself.is_empty() {
                self.repeats.unlike_itself =
                    first_difference([("one run", first), ("another", &output_start)]);
            }
            self.timed.push(evidence);
        }
    }

    fn into_evidence(self) -> Evidence {
        match self.failed {
            Some(evidence) => Evidence { repeats: Some(self.repeats), ..evidence },
            None => self.repeats.with_runs(self.timed),
        }
    }
}

/// Each round starts one further on, so that none always follows the same other.
fn order(contenders: &[Contender], round: u32) -> Vec<usize> {
    let mut all: Vec<usize> = (0..contenders.len()).collect();
    for group in all.chunk_by_mut(|a, b| contenders[*a].baseline == contenders[*b].baseline) {
        group.rotate_left(round as usize % group.len());
    }
    all
}

/// Proof that the signals which would end gpuwhy are held.
pub struct Experiment(Signals);

impl Experiment {
    /// It must be called before any thread starts.
    pub fn prepare() -> Self {
        Self(Signals::hold())
    }

    /// `show` is told each round and contender.
    pub fn conduct(
        &self,
        contenders: &[Contender],
        schedule: &Schedule,
        show: impl Fn(u32, usize),
    ) -> io::Result<Outcome> {
        let scratch =
            Scratch::temporary().map_err(|error| io::Error::other(format!("{error:#}")))?;
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().to_string();
        let tally = |own: &Contender| {
            let (template, experiment) = (Some(own.masked_template.clone()), Some(started.clone()));
            Tally {
                repeats: Repeats {
                    template,
                    varied: own.masked.clone(),
                    experiment,
                    ..Repeats::default()
                },
                ..Tally::default()
            }
        };
        let mut tallies: Vec<Tally> = contenders.iter().map(tally).collect();
        let mut interruption = None;
        'rounds: for round in 0..schedule.warm_ups + schedule.runs {
            for position in order(contenders, round) {
                let own = &contenders[position];
                let works = |other: usize| tallies[other].failed.is_none();
                let rivals = (0..tallies.len())
                    .filter(|other| contenders[*other].baseline == own.baseline && works(*other));
                // Each is tried once, so that every broken command is reported at once.
                if round > 0 && !(works(position) && works(own.baseline) && rivals.count() > 1) {
                    continue;
                }
                show(round, position);
                match attempt::make(own, schedule.flags, &scratch, &self.0)? {
                    Ok(made) => tallies[position].add(round + 1, round >= schedule.warm_ups, made),
                    Err(signal) => {
                        interruption = Some(signal);
                        break 'rounds;
                    }
                }
            }
        }
        for (position, own) in contenders.iter().enumerate() {
            if let [Some(theirs), Some(ours)] =
                [own.baseline, position].map(|at| &tallies[at].output)
            {
                tallies[position].repeats.unlike_baseline =
                    first_difference([("the baseline's output", theirs), ("this output", ours)]);
            }
        }
        Ok(Outcome { sides: tallies.into_iter().map(Tally::into_evidence).collect(), interruption })
    }
}
