use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::JitCacheUnwritable,
    title: "The JIT cache cannot be written",
    detects: "A cache folder that this user can neither write to nor create, or whose index is read-only. It is a note unless it has entries that go unused, was named on purpose, or something is known to need compiling.",
    matters: "What the driver compiles is not kept, so every start pays again. A driver that cannot write the index does not even read the entries.",
    example: Live("A container that runs as a user whose home folder is read-only."),
    fix: "Name a writable folder on a local disk.\n$ export CUDA_CACHE_PATH=/var/tmp/cuda-cache-$(id -u)",
    sources: &[sources::VARIABLES],
    check: Check::Single(|evidence| storage::scale_to_job(evidence, check(evidence)?)),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let cache = storage::jit_cache(evidence).filter(|cache| !cache.directory.writable)?;
    let path = &cache.directory.path;
    let draft = if cache.entries > 0 && cache.is_index_read_only {
        let summary = format!(
            "this user cannot write to the index of the JIT cache in {path}, so the driver uses none of its entries and compiles again at every start"
        );
        Draft::new(Warning, Likely, summary)
            .fix("Mount that folder writable, and make the user who runs the job its owner.")
    } else {
        let severity = match (cache.entries, evidence.variable("CUDA_CACHE_PATH")) {
            (0, Some(_)) => Warning,
            (0, None) => storage::severity(evidence),
            // A read-only cache that has entries was prepared on purpose.
            _ => Note,
        };
        let summary = format!(
            "this user cannot write to the JIT cache in {path}, so nothing new that the driver compiles is kept"
        );
        Draft::new(severity, Likely, summary)
    };
    Some(draft.subjects([path]).quote(&storage::quote(cache)))
}
