use crate::rules::prelude::*;
use gpuwhy_evidence::Ecc;

use crate::analysis::recovery::Recovery;
use crate::knowledge::xids::{self, Origin};

pub(crate) const RULE: Rule = Rule {
    id: FindingId::EccErrors,
    title: "GPU memory has had uncorrectable errors",
    detects: "Uncorrectable ECC errors since the driver was loaded, a repair of bad memory that is pending or has failed, CUDA error 214, or a memory Xid. Corrected errors, and errors from before the last driver load, are at most a note.",
    matters: "An uncorrectable error kills the job that meets it, and bad memory stays in use until the GPU is reset.",
    example: Example::Pasted(
        "ECC Errors\n    Volatile\n        DRAM Correctable : 0\n        DRAM Uncorrectable : 3",
    ),
    fix: "Stop the jobs on that GPU and reset it or reboot, which takes the bad memory out of use. If errors return, have the card replaced.\n$ sudo nvidia-smi --gpu-reset -i GPU_NUMBER",
    sources: &[sources::XID_CATALOGUE],
    causes: &[],
    check,
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let error = evidence.error(Api::Cuda, &[214]);
    let reported = error.map(|error| {
        Draft::new(Error, Certain, "the program failed on an uncorrectable error in GPU memory")
            .quote(&error.quote)
    });
    let counted = by_counters(evidence);
    if counted.as_ref().is_some_and(|draft| draft.finding.severity > Note) {
        return counted.map(|draft| {
            draft.quotes(error.map(|error| error.quote.clone())).causes(&[FindingId::XidError])
        });
    }
    reported.or_else(|| by_xid(evidence)).or(counted)
}

fn state(ecc: &Ecc) -> Option<(Severity, String)> {
    let errors = |count| words::count(count, "uncorrectable memory error");
    Some(match (ecc.volatile_uncorrectable, ecc.aggregate_uncorrectable) {
        _ if ecc.repair_failed == Some(true) => {
            (Error, "faulty memory that can no longer be repaired".to_owned())
        }
        (Some(count @ 1..), _) => {
            (Error, format!("had {} since the driver was loaded", errors(count)))
        }
        _ if ecc.repair_pending == Some(true) => {
            (Warning, "bad memory that stays in use until the next reset".to_owned())
        }
        (_, Some(count @ 1..)) => {
            (Note, format!("had {} in its lifetime, none of them recent", errors(count)))
        }
        _ => return None,
    })
}

fn by_counters(evidence: &Evidence) -> Option<Draft> {
    let states = evidence
        .gpus
        .iter()
        .filter_map(|gpu| gpu.ecc.as_ref().and_then(|ecc| Some((gpu, ecc, state(ecc)?))));
    let mut states: Vec<_> = states.collect();
    let severity = states.iter().map(|(.., (severity, _))| *severity).max()?;
    states.retain(|(.., (own, _))| *own == severity);
    let effect = if severity > Note { "; a job that uses the bad memory fails" } else { "" };
    let summary = match states.as_slice() {
        [(gpu, _, (_, text))] => format!("{} has {text}{effect}", words::gpus([*gpu])),
        _ => format!(
            "{} have had uncorrectable memory errors{effect}",
            words::gpus(states.iter().map(|(gpu, ..)| *gpu))
        ),
    };
    let fix = match (severity, words::smi_selection(states.iter().map(|(gpu, ..)| *gpu))) {
        (Note, _) => "Nothing, unless the count grows.".to_owned(),
        _ if states.iter().any(|(_, ecc, _)| ecc.repair_failed == Some(true)) => {
            "Take the GPU out of service, and ask its vendor to replace it.".to_owned()
        }
        (_, gpus) if gpus.is_empty() => RULE.fix.to_owned(),
        (_, gpus) => RULE.fix.replace(" -i GPU_NUMBER", &gpus),
    };
    let quotes = states
        .iter()
        .map(|(gpu, ecc, (_, text))| ecc.quote.saying(format!("{} has {text}", gpu.label())));
    Some(
        Draft::new(severity, Certain, summary)
            .quotes(quotes)
            .subjects(states.iter().map(|(gpu, ..)| gpu.label()))
            .fix(fix),
    )
}

fn by_xid(evidence: &Evidence) -> Option<Draft> {
    // A live GPU's own counters know whether it has been reset since.
    (evidence.host.is_none()).then_some(())?;
    let memory: Vec<_> = evidence
        .xids
        .iter()
        .filter(|xid| xids::find(xid).is_some_and(|known| known.origin == Origin::Memory))
        .filter(|xid| Recovery::since(evidence, xid) != Some(Recovery::None))
        .collect();
    let summary = format!(
        "Xid {} means that GPU memory had an uncorrectable error, which kills the job that meets it",
        memory.first()?.code
    );
    Some(
        Draft::new(Error, Likely, summary)
            .subjects(memory.iter().filter_map(|xid| xid.address))
            .quotes(memory.iter().map(|xid| xid.quote.clone())),
    )
}
