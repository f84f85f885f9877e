use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::JitCacheStale,
    title: "The JIT cache has entries of another driver",
    detects: "Entries that were written by more than one build of the driver's compiler. The `cache` commands ask the driver which is its own.",
    matters: "A driver uses only its own entries. After an upgrade the others take up room, and the first start compiles again.",
    example: Live("A workstation whose driver was upgraded."),
    fix: "Nothing: old entries make way when the cache fills. It is safe to delete the folder, at the cost of compiling again.",
    sources: &[sources::PLATFORM],
    check: Check::Single(|evidence| storage::scale_to_job(evidence, check(evidence)?)),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    let cache = storage::jit_cache(evidence)?;
    let stale = cache.builds.iter().filter(|build| storage::is_stale(cache, build));
    let bytes = stale.map(|build| build.size_bytes).reduce(u64::saturating_add)?;
    let (stale_size, size) = (words::bytes(bytes), words::bytes(cache.size_bytes));
    let summary = format!(
        "{stale_size} of the JIT cache's {size} was written by other drivers, and this one cannot use it"
    );
    let quotes = cache.builds.iter().map(|build| {
        let (entries, date) = (words::count(build.entries, "entry"), &build.compiler_date);
        Quote::new(&cache.directory.path, format!("{entries} from the compiler of {date}"))
    });
    Some(Draft::new(Note, Likely, summary).subjects([&cache.directory.path]).quotes(quotes))
}
