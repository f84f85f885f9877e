use crate::analysis::start_up::{self, Stage};
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::CompileCacheEphemeral,
    title: "A framework's kernel cache dies with the container",
    detects: "A non-empty cache of Triton, torch.compile, CuPy, vLLM or PyTorch's extensions in a container's own layer. It is a warning when a profiled job spent long filling it. Also a vLLM log that shows a long compilation into the default folder of root, as in most containers.",
    matters: "Each new container compiles those kernels again, unless the cache came with the image.",
    example: Live("A server that runs torch.compile at each start of its pod."),
    fix: "Put the cache's folder on a volume, or point its variable, such as TRITON_CACHE_DIR, at one.",
    sources: &[sources::CONTAINER_CACHE_CASE],
    check: Check::FirstOf(&[by_container, by_log]),
};

/// A shorter compilation is not worth a volume.
const LOGGED_SECONDS: f64 = 20.0;

fn by_log(evidence: &Evidence) -> Option<Draft> {
    let (folder, quote) =
        storage::logged_compile_cache(evidence).filter(|_| !evidence.is_live())?;
    let (seconds, compiled) = start_up::logged(evidence, MessageKind::ModelCompiled)?;
    let is_exposed = evidence.in_container() || folder.starts_with("/root/.cache/");
    if !is_exposed || seconds < LOGGED_SECONDS || evidence.has(MessageKind::CompileCacheHit) {
        return None;
    }
    let summary = format!(
        "vLLM found nothing in {folder} and compiled for {}; in a container without a volume there, every start pays it again",
        words::seconds(seconds)
    );
    let fix = format!(
        "Keep that folder on a volume, or point VLLM_CACHE_ROOT at one.\n$ docker run -v {} ...",
        words::shell(&format!("vllm-cache:{folder}"))
    );
    let draft = Draft::new(if evidence.in_container() { Warning } else { Note }, Possible, summary);
    let draft = draft.cost(seconds).charged_to(TimeBucket::Compiling);
    Some(draft.subjects([folder]).quote(quote).quote(compiled).fix(fix))
}

fn by_container(evidence: &Evidence) -> Option<Draft> {
    let caches =
        &evidence.host.as_ref().filter(|_| !environment::has_no_gpu(evidence))?.compile_caches;
    let lost: Vec<_> =
        caches.iter().filter(|cache| storage::dies_with_container(evidence, cache)).collect();
    if lost.is_empty() {
        return None;
    }
    let summary = format!(
        "kernels compiled by {} are cached inside the container, so each new container compiles them again",
        words::list(lost.iter().map(|cache| &cache.owner))
    );
    let fix = format!(
        "Keep {} on a volume, or point {} at one.",
        words::list(lost.iter().map(|cache| &cache.path)),
        words::list(lost.iter().map(|cache| &cache.variable))
    );
    let quotes = lost.iter().map(|cache| {
        Quote::new(&cache.path, format!("the cache of {}, not on a volume", cache.owner))
    });
    let job = job::profiled(evidence);
    let is_costly =
        job.is_some_and(|job| Stage::Compiling.is_costly(start_up::compiling_seconds(job), job));
    let draft = Draft::new(if is_costly { Warning } else { Note }, Likely, summary);
    let draft = draft.cost(job.map(start_up::compiling_seconds)).charged_to(TimeBucket::Compiling);
    Some(draft.quotes(quotes).subjects(lost.iter().map(|cache| &cache.path)).fix(fix))
}
