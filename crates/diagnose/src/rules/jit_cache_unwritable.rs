use super::prelude::*;
use crate::storage;

pub const RULE: Rule = Rule {
    id: "jit-cache-unwritable",
    title: "The JIT cache cannot be written",
    detects: "A cache folder that this user can neither write to nor create. It is a note unless something is known to need compiling.",
    matters: "What the driver compiles is not kept, so every start pays again.",
    example: Example::Live("A container that runs as a user whose home folder is read-only."),
    fix: "Name a writable folder on a local disk.\n$ export CUDA_CACHE_PATH=/var/tmp/cuda-cache-$(id -u)",
    sources: &[sources::VARIABLES],
    causes: &[],
    check: |evidence| storage::weigh(evidence, check(evidence)?),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let cache = storage::jit_cache(evidence).filter(|cache| !cache.directory.writable)?;
    let path = &cache.directory.path;
    // A read-only cache that has entries was prepared on purpose.
    let severity = match (cache.entries, evidence.variable("CUDA_CACHE_PATH")) {
        (0, Some(_)) => Warning,
        (0, None) => storage::severity(evidence),
        _ => Note,
    };
    let summary = format!(
        "this user cannot write to the JIT cache in {path}, so nothing new that the driver compiles is kept"
    );
    Some(Draft::new(severity, Likely, summary).subjects([path]).quote(&storage::quote(cache)))
}
