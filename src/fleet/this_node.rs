//! `gpuwhy fleet --this-node`, which runs on each node and prints its report on one line.

use std::time::Duration;

use gpuwhy_diagnose::analysis::{code, probe::route};
use gpuwhy_evidence::{FindingId, Skipped, redact};
use gpuwhy_fleet::START_MARKER;
use gpuwhy_probe::{Options, ProbeError};
use gpuwhy_report::Report;
use gpuwhy_sys::Machine;
use gpuwhy_sys::signals::Signals;

use crate::job;
use crate::output::{self, Output};

const PROBE: Options = Options {
    include_busy: false,
    risky_pairs: false,
    load_seconds: crate::probe::DEFAULT_LOAD_SECONDS,
    data: None,
    journal: None,
    route,
};

/// Exits with 0 whatever it finds, since a scheduler would call anything else a failed job.
pub fn run(name: &str, with_probe: bool, stay: bool, output: &Output) -> anyhow::Result<u8> {
    let machine = Machine::current();
    let node = if name.is_empty() { machine.name() } else { Some(name.to_owned()) };
    let shown = redact::printable(node.as_deref().unwrap_or("unnamed"));
    output::print(&format!("{START_MARKER}{shown}\n"))?;
    let check = || gpuwhy_host::gather(&machine, code::worth_searching);
    let probe = || gpuwhy_probe::gather(&machine, &PROBE, Signals::hold(), &drop);
    let evidence = match if with_probe { probe() } else { Ok(check()) } {
        Ok(evidence) => evidence,
        Err(ProbeError::Interrupted { signal }) => return Ok(job::end_as_by(signal as u8)),
        Err(error) => {
            let mut evidence = check();
            evidence.skipped.push(Skipped::new(FindingId::GpuUnderperforms, error.to_string()));
            evidence
        }
    };
    let command = if evidence.probe.is_some() { "probe" } else { "check" };
    let report = output.without_ignored(Report { node, ..Report::new(command, vec![evidence]) });
    output::print(&report.on_one_line()?)?;
    if stay {
        // Process 1 of a container ignores SIGTERM unless it waits for it.
        let signals = Signals::hold();
        while signals.next_request_to_end(Duration::MAX).is_none() {}
    }
    Ok(0)
}
