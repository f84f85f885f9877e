use super::prelude::*;
use gpuwhy_evidence::Xid;

use crate::knowledge::xids::{self, Origin, Recovery};

pub(crate) const RULE: Rule = Rule {
    id: "xid-error",
    title: "The driver logged a GPU error",
    detects: "Xid and SXid lines in the kernel log, and a GPU that has fallen off the bus. The gravest leads, and where the driver names a recovery action (Xid 154), the advice follows the last one. Informational codes are notes, and so on a live machine are the faults of earlier jobs' own code.",
    matters: "An Xid says whether a failure was the program's, the driver's or the hardware's, and so whether to debug, upgrade or replace.",
    example: Example::Pasted(
        "NVRM: Xid (PCI:0000:3b:00): 79, pid=2211, name=python, GPU has fallen off the bus.",
    ),
    fix: "It depends on the code, and the finding says which applies: debug the program, reset the GPU, reboot, or call the hardware's vendor.",
    sources: &[sources::XID_CATALOGUE],
    causes: &["soft-lockup"],
    check,
};

const FALLEN_OFF_THE_BUS: u32 = 79;

fn origin(xid: &Xid) -> Origin {
    match (xid.fatal, xids::find(xid)) {
        (Some(false), _) => Origin::Information,
        _ if Recovery::of(xid) == Some(Recovery::None) => Origin::Information,
        (_, Some(known)) => known.origin,
        (Some(true), None) => Origin::Hardware,
        (None, None) => Origin::Driver,
    }
}

/// What the driver last asked for on this Xid's GPU. That all is well counts only if it came later.
fn recovery(evidence: &Evidence, xid: &Xid) -> Option<Recovery> {
    let is_change =
        |other: &&Xid| other.code == Xid::RECOVERY_ACTION_CHANGED && other.address == xid.address;
    let change = evidence.xids.iter().find(is_change).filter(|_| !xid.switch)?;
    let is_later = match change.age_seconds.zip(xid.age_seconds) {
        _ if change.code == xid.code => true,
        Some((change, xid)) => change < xid,
        // The quote is of an Xid's first line.
        None => {
            xid.count == 1
                && change.quote.source == xid.quote.source
                && change.quote.line > xid.quote.line
        }
    };
    Recovery::of(change).filter(|action| *action != Recovery::None || is_later)
}

fn came_during_probe(evidence: &Evidence, xid: &Xid) -> bool {
    evidence.probe.as_ref().is_some_and(|probe| probe.logged_xids.contains(&xid.code))
}

fn severity(evidence: &Evidence, xid: &Xid) -> Severity {
    let answers = evidence.gpus.iter().any(|gpu| {
        gpu.address == xid.address
            && gpu.usage.as_ref().is_some_and(|usage| usage.memory_total_mib.is_some())
    });
    let is_old = xid.age_seconds.is_some_and(|age| age > stack::OLD_SECONDS) && answers
        || recovery(evidence, xid) == Some(Recovery::None);
    match origin(xid) {
        Origin::Information | Origin::HandledMemory => Note,
        Origin::Application if evidence.host.is_some() && !came_during_probe(evidence, xid) => Note,
        Origin::Application | Origin::Consequence | Origin::Driver => {
            if is_old {
                Note
            } else {
                Warning
            }
        }
        Origin::Firmware | Origin::Memory | Origin::Hardware => {
            if is_old {
                Warning
            } else {
                Error
            }
        }
    }
}

fn name(xid: &Xid) -> String {
    format!("{} {}", if xid.switch { "SXid" } else { "Xid" }, xid.code)
}

fn check(evidence: &Evidence) -> Option<Draft> {
    let mut all: Vec<&Xid> = evidence.xids.iter().collect();
    all.sort_by_cached_key(|xid| {
        std::cmp::Reverse((severity(evidence, xid), origin(xid), recovery(evidence, xid)))
    });
    let Some(&worst) = all.first() else { return lost_gpu(evidence) };
    let action = recovery(evidence, worst);
    let alike = || {
        all.iter().filter(|xid| {
            (xid.code, xid.switch) == (worst.code, worst.switch)
                && recovery(evidence, xid) == action
        })
    };
    let devices = words::distinct(alike().filter_map(|xid| xid.address));
    let meaning = match xids::find(worst) {
        Some(known) => known.meaning,
        None if worst.switch => "an NVSwitch error",
        None => "a code that gpuwhy does not know",
    };
    let mut summary = format!("{} ({meaning})", name(worst));
    summary += &match alike().fold(0, |total: u64, xid| total.saturating_add(xid.count)) {
        ..=1 => " was logged".to_owned(),
        count => format!(" was logged {count} times"),
    };
    if !devices.is_empty() {
        summary += &format!(" for {}", words::list(&devices));
    }
    if came_during_probe(evidence, worst) {
        summary += ", during the probe";
    } else if let Some(age) = alike().filter_map(|xid| xid.age_seconds).min() {
        summary += &format!(", last {} ago", words::age(age));
    }
    summary += match origin(worst) {
        _ if xids::find(worst).is_none() => "",
        Origin::Application => "; such an error usually ends the job that meets it",
        Origin::Firmware | Origin::Memory | Origin::Hardware => {
            "; such an error can end or hang the jobs on that GPU"
        }
        _ => "",
    };
    summary.extend(
        action.map(|action| format!("; the driver last said that it needs {}", action.need())),
    );
    let others = words::list(all.iter().map(|xid| name(xid)).filter(|other| *other != name(worst)));
    if !others.is_empty() {
        summary += &format!("; also logged: {others}");
    }
    let by_code = match xids::find(worst) {
        _ if worst.fatal == Some(false) => xids::REPORT,
        Some(known) => known.advice,
        None if worst.switch => {
            "Stop the jobs and reboot the machine. If the error returns, send its vendor the file that nvidia-bug-report.sh writes."
        }
        None => "Look the code up in NVIDIA's catalogue.",
    };
    // A fault of the program's is still to be debugged when the GPU is well.
    let is_programs = origin(worst) == Origin::Application;
    let advice = action
        .filter(|action| *action != Recovery::None || !is_programs)
        .map_or(by_code, Recovery::advice);
    let gpu = worst.address.map_or_else(|| "GPU_NUMBER".to_owned(), |address| address.to_string());
    let gravest = severity(evidence, worst);
    let draft = Draft::new(gravest, Certain, summary).fix(advice.replace("GPU_NUMBER", &gpu));
    let draft =
        if gravest == Error { draft.causes(&["gpu-not-visible", "probe-hung"]) } else { draft };
    Some(draft.subjects(devices).quotes(all.iter().map(|xid| xid.quote.clone())))
}

/// What NVML says after an Xid that the input does not show.
fn lost_gpu(evidence: &Evidence) -> Option<Draft> {
    let fix = "Read the kernel log, which names the cause, and then reboot.\n$ sudo dmesg | gpuwhy explain -";
    let Some(error) = evidence.error(Api::Nvml, &[15, 16]) else {
        let row = evidence.message(Sign::ReadingsFailed)?;
        let summary = "a GPU answers none of nvidia-smi's queries, as happens after a fatal driver error (Xid)";
        return Some(Draft::new(Error, Possible, summary).quote(&row.quote).fix(fix));
    };
    let summary = match error.code {
        15 => format!(
            "a GPU is lost, as after Xid {FALLEN_OFF_THE_BUS} (fallen off the bus), and no job can use it"
        ),
        _ => "a GPU needs a reset before any job can use it, as after a fatal driver error (Xid)"
            .to_owned(),
    };
    Some(Draft::new(Error, Likely, summary).quote(&error.quote).fix(fix))
}
