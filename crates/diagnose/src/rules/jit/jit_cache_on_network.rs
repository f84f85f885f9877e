use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::JitCacheOnNetwork,
    title: "The JIT cache is on a network file system",
    detects: "A cache on NFS, Lustre, GPFS or the like. It is a note unless the cache is in real use.",
    matters: "Every process of every node reads and updates the one cache, which lengthens start-up.",
    example: Live("A cluster whose home folders are on NFS."),
    fix: "Name a folder on a local disk.\n$ export CUDA_CACHE_PATH=/var/tmp/cuda-cache-$(id -u)",
    sources: &[sources::FAT_BINARIES],
    check: Check::Single(|evidence| storage::scale_to_job(evidence, check(evidence)?)),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let cache =
        storage::jit_cache(evidence).filter(|cache| storage::is_on_network(&cache.directory))?;
    let (path, file_system) = (&cache.directory.path, cache.directory.file_system.as_ref()?);
    let summary = format!(
        "the JIT cache in {path} is on {file_system}, which can slow the start of jobs that use it"
    );
    let draft = Draft::new(storage::severity(evidence), Possible, summary);
    Some(draft.subjects([path]).quote(&storage::quote(cache)))
}
