use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::JitCacheTooSmall,
    title: "The JIT cache has too little room",
    detects: "A CUDA_CACHE_MAXSIZE under 256 MiB or that is not a number of bytes, the misspelling CUDA_CACHE_MAX_SIZE, a cache that is nearly full, files whose compiled code would not fit, or a profiled job whose compiled modules were not kept. The default is 1 GiB, and 256 MiB in older drivers.",
    matters: "What does not fit is compiled again at every start, and nothing says so.",
    example: Pasted("export CUDA_CACHE_MAXSIZE=1048576"),
    fix: "Give it the most that the driver allows, 4 GiB.\n$ export CUDA_CACHE_MAXSIZE=4294967296",
    sources: &[sources::VARIABLES],
    check: Check::Single(|evidence| storage::scale_to_job(evidence, check(evidence)?)),
};

const OLD_DEFAULT_BYTES: u64 = 256 << 20;

fn check(evidence: &Evidence) -> Option<Draft> {
    if evidence.switch("CUDA_CACHE_DISABLE").is_some() {
        return None;
    }
    by_job(evidence).or_else(|| by_files(evidence)).or_else(|| by_setting(evidence))
}

fn by_job(evidence: &Evidence) -> Option<Draft> {
    let cache = storage::jit_cache(evidence).filter(|cache| cache.directory.writable)?;
    let limit = evidence.variable("CUDA_CACHE_MAXSIZE").filter(|limit| limit.value != "0")?;
    let unsaved = job::profiled(evidence)?
        .jit
        .iter()
        .fold(0, |sum: u64, jit| sum.saturating_add(jit.unsaved));
    let modules = words::count(unsaved, "module");
    let limit_text = words::bytes(storage::limit_bytes(evidence));
    let summary = format!(
        "{modules} did not fit into the JIT cache of {limit_text}, and will be compiled again at every start"
    );
    let draft = Draft::new(Warning, Likely, summary).subjects(["CUDA_CACHE_MAXSIZE"]);
    (unsaved > 0 && storage::limit_bytes(evidence) < storage::MAX_LIMIT_BYTES)
        .then(|| draft.quote(limit).quote(&storage::quote(cache)))
}

fn by_files(evidence: &Evidence) -> Option<Draft> {
    let found = incompatibility::find(evidence, Incompatibility::Jit)
        .filter(|found| found.matters && !code::fits_cache(evidence, found.ptx_bytes()))?;
    let (needed, limit) = (code::cache_bytes(found.ptx_bytes()), storage::limit_bytes(evidence));
    let (needed_text, limit_text) = (words::bytes(needed), words::bytes(limit));
    let summary = format!(
        "compiling everything would fill about {needed_text}, but the JIT cache holds {limit_text}; what does not fit is compiled again at every start"
    );
    (limit > 0).then(|| found.draft(Warning, summary, fix(limit).to_owned()))
}

fn by_setting(evidence: &Evidence) -> Option<Draft> {
    let setting = evidence.variable("CUDA_CACHE_MAXSIZE").filter(|size| !size.value.is_empty());
    let Some(setting) = setting else {
        return nearly_full(evidence).or_else(|| by_misspelling(evidence));
    };
    let (confidence, summary) = match setting.value.parse::<u64>() {
        Ok(0) => return None,
        Ok(OLD_DEFAULT_BYTES..) => return nearly_full(evidence),
        Ok(bytes) => {
            let effect = "less than one large library needs; what does not fit is compiled again at every start";
            (Likely, format!("the JIT cache is limited to {}, {effect}", words::bytes(bytes)))
        }
        Err(_) => {
            let rule = "but must be a plain number of bytes";
            (Possible, format!("CUDA_CACHE_MAXSIZE is {}, {rule}", setting.value))
        }
    };
    Some(Draft::new(Warning, confidence, summary).subjects(["CUDA_CACHE_MAXSIZE"]).quote(setting))
}

fn by_misspelling(evidence: &Evidence) -> Option<Draft> {
    let misspelt = evidence.variable("CUDA_CACHE_MAX_SIZE")?;
    let summary = "CUDA_CACHE_MAX_SIZE has no effect; the driver reads CUDA_CACHE_MAXSIZE";
    let draft = Draft::new(storage::severity(evidence), Certain, summary);
    Some(draft.subjects(["CUDA_CACHE_MAX_SIZE"]).quote(misspelt))
}

fn nearly_full(evidence: &Evidence) -> Option<Draft> {
    let (cache, limit) = (storage::jit_cache(evidence)?, storage::limit_bytes(evidence));
    if cache.size_bytes < limit / 10 * 9 {
        return None;
    }
    let (size, limit_text) = (words::bytes(cache.size_bytes), words::bytes(limit));
    let summary = format!(
        "the JIT cache holds {size} of its {limit_text}, so new entries push out old ones, which must then be compiled again"
    );
    let draft = Draft::new(Warning, Likely, summary).subjects([&cache.directory.path]);
    Some(draft.quote(&storage::quote(cache)).fix(fix(limit)))
}

fn fix(limit: u64) -> &'static str {
    let at_maximum = "The driver allows no larger cache. Give each large program a CUDA_CACHE_PATH of its own, or add the machine code to its files with `gpuwhy bake`.";
    if limit < storage::MAX_LIMIT_BYTES { RULE.fix } else { at_maximum }
}
