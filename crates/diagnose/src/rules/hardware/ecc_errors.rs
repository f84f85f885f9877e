use crate::analysis::recovery::Recovery;
use crate::knowledge::xids::{self, Origin};
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::EccErrors,
    title: "GPU memory has had uncorrectable errors",
    detects: "Uncorrectable ECC errors since the driver was loaded, a repair of bad memory that is pending or has failed, CUDA error 214, or a memory Xid. Corrected errors, and errors from before the last driver load, are at most a note.",
    matters: "An uncorrectable error kills the job that meets it, and bad memory stays in use until the GPU is reset.",
    example: Pasted(
        "ECC Errors\n    Volatile\n        DRAM Correctable : 0\n        DRAM Uncorrectable : 3",
    ),
    fix: "Stop the jobs on that GPU and reset it or reboot, which takes the bad memory out of use. If errors return, have the card replaced.\n$ sudo nvidia-smi --gpu-reset -i GPU_NUMBER",
    sources: &[sources::XID_CATALOGUE],
    check: Check::Single(check),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let error = evidence.error(&["cudaErrorECCUncorrectable"]);
    match (by_counters(evidence), error) {
        (Some(draft), _) if draft.finding.severity > Note => {
            Some(draft.quotes(error).causes(&[XidError]))
        }
        (_, Some(error)) => {
            let summary = "the program failed on an uncorrectable error in GPU memory";
            Some(Draft::new(Error, Certain, summary).quote(error))
        }
        (note, None) => by_xid(evidence).or(note),
    }
}

fn state(ecc: &Ecc) -> Option<(Severity, String)> {
    let errors = |count| words::count(count, "uncorrectable memory error");
    if ecc.repair_failed == Some(true) {
        Some((Error, "faulty memory that can no longer be repaired".to_owned()))
    } else if let Some(count @ 1..) = ecc.volatile_uncorrectable {
        Some((Error, format!("had {} since the driver was loaded", errors(count))))
    } else if ecc.repair_pending == Some(true) {
        Some((Warning, "bad memory that stays in use until the next reset".to_owned()))
    } else {
        let count = ecc.aggregate_uncorrectable.filter(|count| *count > 0)?;
        Some((Note, format!("had {} in its lifetime, none of them recent", errors(count))))
    }
}

fn by_counters(evidence: &Evidence) -> Option<Draft> {
    let with_ecc = evidence.gpus.iter().filter_map(|gpu| Some((gpu, gpu.ecc.as_ref()?)));
    let mut states = with_ecc.filter_map(|(gpu, ecc)| Some((gpu, ecc, state(ecc)?))).collect_vec();
    let severity = states.iter().map(|(.., (severity, _))| *severity).max()?;
    states.retain(|(.., (other, _))| *other == severity);
    let gpus = || states.iter().map(|(gpu, ..)| *gpu);
    let effect = if severity > Note { "; a job that uses the bad memory fails" } else { "" };
    let summary = match states.as_slice() {
        [(gpu, _, (_, text))] => format!("{} has {text}{effect}", words::gpus([*gpu])),
        _ => format!("{} have had uncorrectable memory errors{effect}", words::gpus(gpus())),
    };
    let fix = match (severity, words::smi_selection(gpus())) {
        (Note, _) => "Nothing, unless the count grows.".to_owned(),
        _ if states.iter().any(|(_, ecc, _)| ecc.repair_failed == Some(true)) => {
            "Take the GPU out of service, and ask its vendor to replace it.".to_owned()
        }
        (_, gpus) if gpus.is_empty() => RULE.fix.to_owned(),
        (_, gpus) => RULE.fix.replace(" -i GPU_NUMBER", &gpus),
    };
    let quotes = states
        .iter()
        .map(|(gpu, ecc, (_, text))| ecc.quote.with_text(format!("{} has {text}", gpu.label())));
    Some(Draft::new(severity, Certain, summary).quotes(quotes).gpus(gpus()).fix(fix))
}

fn by_xid(evidence: &Evidence) -> Option<Draft> {
    // On a live machine the counters decide, since they know of a reset after the Xid.
    let mut memory: Vec<_> = evidence.xids.iter().filter(|_| !evidence.is_live()).collect();
    memory.retain(|xid| xids::find(xid).is_some_and(|known| known.origin == Origin::Memory));
    memory.retain(|xid| Recovery::since(evidence, xid) != Some(Recovery::None));
    let summary = format!(
        "Xid {} means that GPU memory had an uncorrectable error, which kills the job that meets it",
        memory.first()?.code
    );
    let draft = Draft::new(Error, Likely, summary);
    Some(draft.subjects(memory.iter().filter_map(|xid| xid.address)).quotes(memory))
}
