//! Runs commands in turns, for `compare --run`.

mod attempt;
mod plan;
pub mod template;

use std::io;
use std::time::{Duration, Instant, SystemTime};

use gpuwhy_evidence::{Evidence, FailedRun, Quote, Repeats, Run};
use gpuwhy_jit::Scratch;

use attempt::Attempt;
pub use attempt::{ATTEMPT_COMMAND, serve_attempt};
use gpuwhy_sys::signals::Signals;
pub use plan::{Contender, MAX_SIDES, Variable, plan};

const QUOTED_CHARS: usize = 160;

/// It is given two commands' wall times, and how many tries chance has.
type Judge<'a> = dyn Fn(&[f64], &[f64], usize) -> bool + 'a;

pub struct Schedule<'a> {
    pub warm_ups: u32,
    /// The numbers of timed runs at which it may end. It goes on from one while `is_unclear`.
    pub stops: &'a [u32],
    /// After this long, the first of those is enough.
    pub patience: Duration,
    pub is_unclear: &'a Judge<'a>,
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

/// A side's command as one would type it. A value whose place is masked goes before it.
pub fn name(repeats: &Repeats) -> String {
    let text = repeats.template.as_deref().unwrap_or_default();
    let unplaced = repeats.varied.iter().filter(|value| !template::has(text, &value.name));
    let settings =
        unplaced.map(|value| template::fill(&format!("{0}={{{0}}} ", value.name), &repeats.varied));
    settings.chain([template::fill(text, &repeats.varied)]).collect()
}

pub fn command(repeats: &Repeats) -> Vec<String> {
    vec!["sh".to_owned(), "-c".to_owned(), name(repeats)]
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
        if let Some((end, _)) = quote.text.char_indices().nth(QUOTED_CHARS) {
            quote.text.truncate(quote.text[..end].rfind([' ', ',']).unwrap_or(end));
        }
        quote
    };
    if a == b { Vec::new() } else { outputs.map(quote).to_vec() }
}

impl Tally {
    fn add(&mut self, number: u32, is_timed: bool, attempt: Attempt) {
        let Attempt { evidence, output_start, last_error_lines: last_lines } = attempt;
        let Some(job) = evidence.job.as_ref().filter(|job| job.has_succeeded()) else {
            let exit_status = evidence.job.as_ref().and_then(|job| job.exit_status);
            self.repeats.failure = Some(FailedRun { number, exit_status, last_lines });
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

    fn seconds(&self) -> Vec<f64> {
        self.timed.iter().filter_map(|own| Some(own.job.as_ref()?.wall_seconds)).collect()
    }

    fn into_evidence(self) -> Evidence {
        let command = command(&self.repeats);
        let mut evidence = match self.failed {
            Some(evidence) => Evidence { repeats: Some(self.repeats), ..evidence },
            None => self.repeats.with_runs(self.timed),
        };
        if let Some(job) = &mut evidence.job {
            job.command = command;
        }
        evidence
    }
}

/// The contenders that are held against each other, the baseline first.
fn groups(contenders: &[Contender]) -> Vec<Vec<usize>> {
    let all: Vec<usize> = (0..contenders.len()).collect();
    all.chunk_by(|a, b| contenders[*a].baseline == contenders[*b].baseline).map(Vec::from).collect()
}

impl Schedule<'_> {
    /// Whether a group has another round, after that many with the warm-up.
    fn goes_on(&self, group: &[usize], tallies: &[Tally], rounds: u32, elapsed: Duration) -> bool {
        let baseline = &tallies[group[0]];
        let mut rivals =
            group[1..].iter().map(|own| &tallies[*own]).filter(|own| own.failed.is_none());
        let timed = rounds.saturating_sub(self.warm_ups);
        let tries = (group.len() - 1) * self.stops.len();
        baseline.failed.is_none()
            && self.stops.iter().any(|stop| timed < *stop)
            && (elapsed < self.patience || self.stops.iter().all(|stop| timed < *stop))
            && rivals.any(|own| {
                !self.stops.contains(&timed)
                    || (self.is_unclear)(&baseline.seconds(), &own.seconds(), tries)
            })
    }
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
            let (template, experiment) = (Some(own.template.clone()), Some(started.clone()));
            Tally {
                repeats: Repeats {
                    template,
                    varied: own.varied.clone(),
                    experiment,
                    looks: Some(schedule.stops.len() as u32).filter(|looks| *looks > 1),
                    ..Repeats::default()
                },
                ..Tally::default()
            }
        };
        let mut tallies: Vec<Tally> = contenders.iter().map(tally).collect();
        let (mut open, began, mut interruption) = (groups(contenders), Instant::now(), None);
        'rounds: for round in 0.. {
            open.retain(|group| schedule.goes_on(group, &tallies, round, began.elapsed()));
            if open.is_empty() {
                break;
            }
            // Each round starts one further on, so that none always follows the same other.
            let order =
                open.iter().flat_map(|own| own.iter().cycle().skip(round as usize).take(own.len()));
            let order: Vec<usize> =
                order.copied().filter(|own| tallies[*own].failed.is_none()).collect();
            for position in order {
                let own = &contenders[position];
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_ends_at_a_stop_when_the_result_is_clear_and_anywhere_later_when_time_is_up() {
        let last_round = |is_unclear: bool, seconds_allowed: u32| {
            let schedule = Schedule {
                warm_ups: 1,
                stops: &[10, 20, 40],
                patience: Duration::from_secs(seconds_allowed.into()),
                is_unclear: &|_, _, tries| is_unclear && tries == 3,
                flags: &[],
            };
            let tallies = [Tally::default(), Tally::default()];
            (0..).find(|rounds| {
                !schedule.goes_on(&[0, 1], &tallies, *rounds, Duration::from_secs((*rounds).into()))
            })
        };
        let all = [(false, 99), (true, 99), (true, 15), (true, 2)].map(|(a, b)| last_round(a, b));
        assert_eq!(all, [11, 41, 15, 11].map(Some));
    }
}
