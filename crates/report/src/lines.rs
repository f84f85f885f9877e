//! A job's costly lines, laid out once for every format.

use gpuwhy_diagnose::{Finding, Location, words};
use gpuwhy_evidence::{Job, SourceLine, Stall};
use itertools::Itertools;

const SHOWN_LOCATIONS: usize = 3;
const SHOWN_LINES: usize = 4;
const SHOWN_AT_START: usize = 3;
/// A line that takes less of the time than this is left to the JSON.
const SHOWN_SHARE: f64 = 0.03;

/// The line's code, and the library call beneath it.
fn code(source: &SourceLine, call: &Option<String>) -> String {
    match (&source.code, call) {
        (Some(code), None) => code.clone(),
        (Some(code), Some(call)) => format!("{code}  → {call}"),
        (None, _) if source.line.is_none() => {
            call.as_ref().map(|call| format!("→ {call}")).unwrap_or_default()
        }
        (None, None) => format!("in {}", source.function),
        (None, Some(call)) => format!("in {}  → {call}", source.function),
    }
}

/// Rows such as `train.py:88 | correct[y.item()] += 1`, for a monospace font.
pub(crate) fn of_finding(finding: &Finding) -> Vec<String> {
    let shown = || finding.locations.iter().take(SHOWN_LOCATIONS);
    let has_times = finding.locations.len() > 1;
    let label = |Location { source, seconds, .. }: &Location| match has_times && *seconds > 0.0 {
        true => format!("{source}, {}", words::seconds(*seconds)),
        false => source.to_string(),
    };
    let width = shown().map(|location| label(location).chars().count()).max().unwrap_or(0);
    let row = |location: &Location| {
        format!("{:width$} | {}", label(location), code(&location.source, &location.call))
    };
    shown().map(row).collect()
}

/// A heading, and a row for each of the costliest lines, for a monospace font.
pub(crate) fn table(job: &Job) -> Vec<String> {
    let least = SHOWN_SHARE * job.steady.seconds;
    let shown = job.lines.iter().filter(|line| line.gpu_seconds + line.idle_seconds >= least);
    let time =
        |seconds: f64| if seconds < 0.005 { "-".to_owned() } else { words::seconds(seconds) };
    let rows = shown.take(SHOWN_LINES).map(|line| {
        let [busy, idle] = [line.gpu_seconds, line.idle_seconds].map(time);
        format!("{busy:>8} {idle:>8}  {} | {}", line.source, code(&line.source, &line.call))
    });
    let rows = rows.collect_vec();
    let heading = (!rows.is_empty()).then(|| "GPU busy GPU idle".to_owned());
    heading.into_iter().chain(rows).collect()
}

/// `import torch at train.py:3, 1.7 s; ...`
pub(crate) fn of_start_up(job: &Job) -> String {
    let describe = |stall: &Stall| {
        let source = stall.source.as_ref()?;
        let what = stall.call.as_ref().map(|call| format!("{call} at ")).unwrap_or_default();
        Some(format!("{what}{source}, {}", words::seconds(stall.seconds)))
    };
    let long =
        job.start_up_stalls.iter().filter(|stall| stall.seconds >= 0.1 * job.start_up.seconds);
    long.filter_map(describe).take(SHOWN_AT_START).join("; ")
}
