//! `gpuwhy compare`: reads the sides from files, or runs and times the commands of `--run`.

mod sides;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::bail;
use clap::{Args, value_parser};
use gpuwhy_diagnose::compare::{self, Side};
use gpuwhy_diagnose::words;
use gpuwhy_evidence::{Evidence, Run};
use gpuwhy_privacy::Lookup;
use gpuwhy_profile::experiment::{self, MAX_SIDES, Schedule, Variable};
use gpuwhy_report::Report;
use gpuwhy_sys::Machine;
use gpuwhy_sys::signals::Signals;

use crate::output::{self, Coverage, Output};
use crate::run::{Trace, duration};
use crate::{inputs, job, progress};

const EXAMPLES: &str = "\
Examples:
  gpuwhy compare before.json after.json
  gpuwhy compare fast-machine.txt slow-machine.txt --report report.md
  gpuwhy compare --run 'old/bin/python a.py' --run 'new/bin/python a.py'
  gpuwhy compare --run './old {SIZE}' --run './new {SIZE}' --vary SIZE=256,1024
  gpuwhy compare --run 'python a.py' --vary CUDA_MODULE_LOADING=LAZY,EAGER

With --fail-on warning it exits with 1 for a regression. A command that fails gives 2.";

/// The numbers of runs after which to stop if the result is clear.
const STOPS: [u32; 5] = [10, 20, 40, 80, 160];

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Saved reports, recordings or pasted text, the baseline first. A folder is one side; `-` is
    /// standard input
    #[arg(value_name = "SIDE", required_unless_present = "run", conflicts_with_all = ["run", "vary", "runs", "patience", "warmup", "output_file", "trace"])]
    sides: Vec<PathBuf>,
    /// A shell command to run and profile, the baseline first; may be repeated
    #[arg(long, value_name = "COMMAND", allow_hyphen_values = true)]
    run: Vec<String>,
    /// Put each value in place of {NAME}, or without one set it as a variable; may be repeated
    #[arg(long, value_name = "NAME=V1,V2,...", value_parser = variable)]
    vary: Vec<Variable>,
    /// How many times to time each command [default: 10, and more while the result is unclear]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=500))]
    runs: Option<u32>,
    /// Without --runs, add no more runs after this long
    #[arg(long, value_name = "TIME", default_value = "3m", value_parser = duration, conflicts_with = "runs")]
    patience: Duration,
    /// How many untimed runs of each command come first
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u32).range(0..=500))]
    warmup: u32,
    /// Also compare a file that the commands write; may be repeated
    #[arg(long, value_name = "FILE")]
    output_file: Vec<String>,
    #[command(flatten)]
    trace: Trace,
    /// How much worse a metric must be to count [default: 5%]
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    threshold: Option<f64>,
}

fn variable(text: &str) -> Result<Variable, String> {
    let (name, values) = (text.split_once('=').filter(|(name, _)| words::is_variable_name(name)))
        .ok_or("give a name and its values, such as SIZE=256,1024")?;
    // A value that contains a comma is in double quotes.
    let mut is_quoted = false;
    let values = values.split(|c| {
        is_quoted ^= c == '"';
        c == ',' && !is_quoted
    });
    let values = words::distinct(values.map(|value| value.trim().trim_matches('"')));
    Ok(Variable { name: name.to_owned(), values })
}

fn percent(text: &str) -> Result<f64, String> {
    let number = text.trim_end_matches('%').trim().parse().ok();
    let number = number.filter(|percent| (0.0..=1e4).contains(percent));
    number.ok_or_else(|| "give a percentage, such as 5 or 5%".into())
}

/// Returns the exit status.
pub fn run(arguments: Arguments, output: &Output) -> anyhow::Result<u8> {
    let (sides, interruption) = match arguments.run.is_empty() {
        true => (read(&arguments.sides, output)?, None),
        false => measure(&arguments, output)?,
    };
    let mut repeats = sides.iter().filter_map(|side| side.evidence.repeats.as_ref());
    let has_failed = !arguments.run.is_empty() && repeats.any(|runs| runs.failure.is_some());
    let report = Report::of_comparison(sides, arguments.threshold);
    let coverage = match report.why_incomplete() {
        _ if has_failed => Coverage::Failed,
        Some(reason) => Coverage::NothingToJudge(reason),
        None => Coverage::Complete,
    };
    let status = output.deliver(report, coverage)?;
    if has_failed {
        output::complain("a command failed, and was not timed");
    }
    Ok(interruption.map_or(status as u8, |signal| job::end_as_by(signal as u8)))
}

fn read(paths: &[PathBuf], output: &Output) -> anyhow::Result<Vec<Side>> {
    let files: Vec<_> = paths.iter().cloned().flat_map(inputs::files_in).collect();
    output.validate("compare", &files)?;
    let mut all = Vec::new();
    for path in paths {
        all.extend(sides::read(path, output)?);
        if all.len() > MAX_SIDES {
            bail!("that is more than {MAX_SIDES} sides; for many machines there is `gpuwhy fleet`");
        }
    }
    if all.len() < 2 {
        bail!("there is only one side: name the baseline, and then what to compare with it");
    }
    Ok(all)
}

fn measure(arguments: &Arguments, output: &Output) -> anyhow::Result<(Vec<Side>, Option<i32>)> {
    let commands = experiment::plan(&arguments.run, &arguments.vary, &arguments.output_file)?;
    let written = commands.iter().flat_map(|command| &command.output_files).map(PathBuf::from);
    output.validate("compare", &written.collect::<Vec<_>>())?;
    let (warm_ups, time_limit) = (arguments.warmup, arguments.patience);
    let stops = if arguments.runs.is_some() { arguments.runs.as_slice() } else { &STOPS };
    let is_unclear = &|before: &[Run], after: &[Run], tests| {
        compare::is_unclear(before, after, tests, arguments.threshold)
    };
    let flags: &[&str] = &["--trace", arguments.trace.mode.into()];
    let schedule = Schedule { warm_ups, stops, time_limit, is_unclear, flags };
    // Before any thread starts, since threads inherit the signal mask.
    let signals = Signals::hold();
    let mut outcome = progress::of_steps(|show| {
        experiment::run(&signals, &commands, &schedule, |round, position| {
            let step = match round.checked_sub(warm_ups) {
                Some(timed) => {
                    let stop = stops.iter().find(|stop| timed < **stop).unwrap_or(&timed);
                    format!("run {} of {stop}", timed + 1)
                }
                None => "warm-up".to_owned(),
            };
            // A log gets a line for each of the first rounds, and then for every tenth.
            let is_logged = round < warm_ups + STOPS[0] || (round - warm_ups).is_multiple_of(10);
            if !io::stderr().is_terminal() && position == 0 && is_logged {
                output::complain(&step);
            }
            show(format!("{step}: {}", compare::label(position)));
        })
    })?;
    let node = Machine::current().name();
    output.mask_commands(&Lookup::new(None), &mut outcome.sides);
    let side = |evidence: Evidence| {
        let name = evidence.repeats.as_ref().map(experiment::command_line).unwrap_or_default();
        Report::new("run", vec![evidence]).into_sides(&name)
    };
    let sides = outcome.sides.into_iter().flat_map(side);
    Ok((sides.map(|side| Side { node: node.clone(), ..side }).collect(), outcome.interruption))
}
