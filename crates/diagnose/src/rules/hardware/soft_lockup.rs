use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::SoftLockup,
    title: "A CPU was stuck in the kernel",
    detects: "The kernel watchdog's soft and hard lockup messages. On a live machine, one that is over a day old is a note.",
    matters: "With GPUs, it often means that the driver is spinning on a device or a transfer that never answers. Processes become unkillable.",
    example: Pasted("watchdog: BUG: soft lockup - CPU#11 stuck for 23s! [python:3141]"),
    fix: "The call trace after that line shows whether it was in nvidia's modules. If so, try the newest driver of the same series, and look for an earlier driver error (Xid) and for PCIe access control (ACS) between the GPUs:\n$ sudo \"$(command -v gpuwhy)\" check",
    sources: &[sources::ACS_CASE],
    check: Check::Single(check),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let seconds = |message: &&Message| message.value::<u64>("size");
    let longest = evidence.messages_of(MessageKind::Lockup).max_by_key(seconds)?;
    let time = words::optional(" for ", seconds(&longest), " s");
    let task = longest.text("name").map(|name| format!(", in {name}")).unwrap_or_default();
    let age: Option<u64> = longest.value("age_seconds");
    let when = match evidence.probe.as_ref().is_some_and(|probe| probe.logged_lockup) {
        true => ", during the probe".to_owned(),
        false => words::optional(", last ", age.map(words::age), " ago"),
    };
    let severity = if age > Some(environment::OLD_SECONDS) { Note } else { Warning };
    let summary = format!(
        "a CPU was stuck in the kernel{time}{task}{when}; a job that meets such a lockup stalls or hangs"
    );
    Some(Draft::new(severity, Certain, summary).subjects(longest.text("name")).quote(longest))
}
