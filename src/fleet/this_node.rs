//! What runs on each node.

use gpuwhy_diagnose::analysis::code;
use gpuwhy_evidence::{FindingId, Skipped};
use gpuwhy_fleet::{self as fleet, GREETING};
use gpuwhy_host as host;
use gpuwhy_probe::{self as probe, Options, ProbeError};
use gpuwhy_report::Report;
use gpuwhy_sys::Machine;

use crate::output::{self, Output};

/// It exits with 0 whatever it finds, since a scheduler would call anything else a failed job.
pub fn run(name: &str, with_probe: bool, stay: bool, output: &Output) -> anyhow::Result<u8> {
    let machine = Machine::current();
    let node = Some(name.to_owned()).filter(|own| !own.is_empty()).or_else(|| machine.name());
    output::print(&format!(
        "{GREETING}{}\n",
        gpuwhy_evidence::redact::printable(node.as_deref().unwrap_or("unnamed"))
    ))?;
    let check = || host::gather(&machine, code::worth_searching);
    let evidence = match with_probe.then(|| probe::prepare()(&machine, &options(), &drop)) {
        None => check(),
        Some(Ok(evidence)) => evidence,
        Some(Err(ProbeError::Interrupted { signal })) => {
            return Ok(crate::job::end_as_by(signal as u8));
        }
        Some(Err(error)) => {
            let mut evidence = check();
            evidence.skipped.push(Skipped::new(FindingId::GpuUnderperforms, error.to_string()));
            evidence
        }
    };
    let command = if evidence.probe.is_some() { "probe" } else { "check" };
    let report = output.without_ignored(Report { node, ..Report::new(command, vec![evidence]) });
    output::print(&report.on_one_line()?)?;
    if stay {
        fleet::wait_to_be_ended();
    }
    Ok(0)
}

fn options() -> Options {
    Options {
        include_busy: false,
        risky_pairs: false,
        load_seconds: crate::probe::DEFAULT_LOAD_SECONDS,
        data: None,
        journal: None,
        route: gpuwhy_diagnose::analysis::probe::route,
    }
}
