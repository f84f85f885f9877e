//! Runs commands in turns, for `compare --run`.

mod attempt;
mod plan;
pub mod template;

use std::io;
use std::time::{Duration, Instant, SystemTime};

use gpuwhy_evidence::{Evidence, FailedRun, Quote, Repeats, Run, Varied};
use gpuwhy_sys::signals::Signals;

use attempt::Attempt;
pub use attempt::{ATTEMPT_COMMAND, serve_attempt};
pub use plan::{Candidate, MAX_SIDES, Variable, plan};

const QUOTED_CHARS: usize = 160;

/// Whether it is still unclear which is faster, given two commands' runs and the number of
/// statistical tests that the experiment may make.
type IsUnclear<'a> = dyn Fn(&[Run], &[Run], usize) -> bool + 'a;

pub struct Schedule<'a> {
    pub warm_ups: u32,
    /// The numbers of timed runs at which the result is tested. The runs go on while it `is_unclear`.
    pub stops: &'a [u32],
    /// After this long, it ends as soon as it has the runs of the first stop.
    pub time_limit: Duration,
    pub is_unclear: &'a IsUnclear<'a>,
    /// For the helper that profiles each run.
    pub flags: &'a [&'a str],
}

pub struct Outcome {
    /// One for each candidate.
    pub sides: Vec<Evidence>,
    /// The signal that ended it early.
    pub interruption: Option<i32>,
}

/// One candidate's runs so far.
#[derive(Default)]
struct Runs {
    repeats: Repeats,
    timed: Vec<Evidence>,
    failed: Option<Evidence>,
    /// The start of its first timed run's output.
    output: Option<Vec<u8>>,
}

/// A side's command as one would type it. The compared value goes first if its place is masked.
pub fn command_line(repeats: &Repeats) -> String {
    let text = repeats.template.as_deref().unwrap_or_default();
    let is_hidden = |value: &Varied| !value.is_condition && !template::has(text, &value.name);
    let unplaced = repeats.varied.iter().filter(|value| value.is_exported || is_hidden(value));
    let settings =
        unplaced.map(|value| template::fill(&format!("{0}={{{0}}} ", value.name), &repeats.varied));
    settings.chain([template::fill(text, &repeats.varied)]).collect()
}

pub fn command(repeats: &Repeats) -> Vec<String> {
    vec!["sh".to_owned(), "-c".to_owned(), command_line(repeats)]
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

impl Runs {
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
            if self.repeats.differs_between_runs.is_empty() {
                self.repeats.differs_between_runs =
                    first_difference([("one run", first), ("another", &output_start)]);
            }
            self.timed.push(evidence);
        }
    }

    fn measured(&self) -> Vec<Run> {
        self.timed.iter().filter_map(|run| run.job.as_ref().map(Run::of)).collect()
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

/// The positions of the candidates that are compared with each other, each group's baseline first.
fn groups(candidates: &[Candidate]) -> Vec<Vec<usize>> {
    let all: Vec<usize> = (0..candidates.len()).collect();
    all.chunk_by(|a, b| candidates[*a].baseline == candidates[*b].baseline).map(Vec::from).collect()
}

impl Schedule<'_> {
    /// Whether a group gets another round, after `rounds` of them, the warm-up included.
    fn goes_on(&self, group: &[usize], results: &[Runs], rounds: u32, elapsed: Duration) -> bool {
        let baseline = &results[group[0]];
        let mut others =
            group[1..].iter().map(|at| &results[*at]).filter(|side| side.failed.is_none());
        let timed = rounds.saturating_sub(self.warm_ups);
        let tests = (group.len() - 1) * self.stops.len();
        baseline.failed.is_none()
            && self.stops.iter().any(|stop| timed < *stop)
            && (elapsed < self.time_limit || self.stops.iter().all(|stop| timed < *stop))
            && others.any(|side| {
                !self.stops.contains(&timed)
                    || (self.is_unclear)(&baseline.measured(), &side.measured(), tests)
            })
    }
}

/// `show` is called with the round and the candidate's position, before each run.
pub fn run(
    signals: &Signals,
    candidates: &[Candidate],
    schedule: &Schedule,
    show: impl Fn(u32, usize),
) -> io::Result<Outcome> {
    let folder = tempfile::tempdir().map_err(attempt::no_room)?;
    let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().to_string();
    let no_runs = |candidate: &Candidate| {
        let repeats = Repeats {
            template: Some(candidate.template.clone()),
            varied: candidate.varied.clone(),
            experiment: Some(started.clone()),
            interim_checks: Some(schedule.stops.len() as u32).filter(|checks| *checks > 1),
            ..Repeats::default()
        };
        Runs { repeats, ..Runs::default() }
    };
    let mut results: Vec<Runs> = candidates.iter().map(no_runs).collect();
    let (mut open, began, mut interruption) = (groups(candidates), Instant::now(), None);
    'rounds: for round in 0.. {
        open.retain(|group| schedule.goes_on(group, &results, round, began.elapsed()));
        if open.is_empty() {
            break;
        }
        // The order rotates each round, so that no command always runs after the same one.
        let rotated = |group: &Vec<usize>| {
            let (first, rest) = group.split_at(round as usize % group.len());
            [rest, first].concat()
        };
        for position in open.iter().flat_map(rotated) {
            if results[position].failed.is_some() {
                continue;
            }
            let candidate = &candidates[position];
            show(round, position);
            log::debug!("round {round}: running command {position}");
            match attempt::make(candidate, schedule.flags, folder.path(), signals)? {
                Ok(made) => results[position].add(round + 1, round >= schedule.warm_ups, made),
                Err(signal) => {
                    interruption = Some(signal);
                    break 'rounds;
                }
            }
        }
    }
    for (position, candidate) in candidates.iter().enumerate() {
        if let [Some(theirs), Some(ours)] =
            [candidate.baseline, position].map(|at| &results[at].output)
        {
            results[position].repeats.differs_from_baseline =
                first_difference([("the baseline's output", theirs), ("this output", ours)]);
        }
    }
    Ok(Outcome { sides: results.into_iter().map(Runs::into_evidence).collect(), interruption })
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
                time_limit: Duration::from_secs(seconds_allowed.into()),
                is_unclear: &|_, _, tests| is_unclear && tests == 3,
                flags: &[],
            };
            let results = [Runs::default(), Runs::default()];
            (0..).find(|rounds| {
                !schedule.goes_on(&[0, 1], &results, *rounds, Duration::from_secs((*rounds).into()))
            })
        };
        let all = [(false, 99), (true, 99), (true, 15), (true, 2)].map(|(a, b)| last_round(a, b));
        assert_eq!(all, [11, 41, 15, 11].map(Some));
    }
}
