use std::path::Path;

use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::JitCacheEphemeral,
    title: "The JIT cache dies with the container",
    detects: "A cache in a container's own layer or in memory, not on a volume, unless it came filled with the image. It is a note unless something is known to need compiling. In `scan`: an image whose code needs compiling, and whose cache is neither on a volume nor shipped filled.",
    matters: "A compilation that a workstation pays for once is paid at every start of the container.",
    example: Live(
        "An image whose libraries have only PTX for the GPU, started with docker run --rm.",
    ),
    fix: "Keep the cache on a volume.\n$ docker run -v cuda-cache:/cuda-cache -e CUDA_CACHE_PATH=/cuda-cache ...\nOr run the job once, export the cache, and import it in the image or an init container:\n$ gpuwhy cache export cuda-cache.tar.gz\n$ gpuwhy cache import cuda-cache.tar.gz",
    sources: &[sources::FAT_BINARIES, sources::CONTAINER_CACHE_CASE],
    check: Check::Single(|evidence| storage::scale_to_job(evidence, check(evidence)?)),
};

fn check(evidence: &Evidence) -> Option<Draft> {
    by_container(evidence).or_else(|| by_image(evidence))
}

fn by_image(evidence: &Evidence) -> Option<Draft> {
    let found =
        incompatibility::find(evidence, Incompatibility::Jit).filter(|found| found.matters)?;
    if evidence.switch("CUDA_CACHE_DISABLE").or(evidence.switch("CUDA_DISABLE_PTX_JIT")).is_some() {
        return None;
    }
    let image = evidence.images.iter().find(|image| {
        let is_kept =
            image.volumes.iter().any(|path| Path::new(&image.cache_path).starts_with(path));
        !is_kept
            && !image.cache_is_filled
            && found.cases.iter().any(|case| image.holds(case.binary))
    })?;
    let summary = format!(
        "the image's JIT cache in {} is not on a volume, so each new container compiles again",
        image.cache_path
    );
    let volumes = match image.volumes.is_empty() {
        true => "declares no volumes".to_owned(),
        false => format!("declares volumes {}", words::list(&image.volumes)),
    };
    let draft = Draft::new(Warning, Likely, summary).subjects([&image.cache_path]);
    Some(draft.observed(&image.path, volumes))
}

fn by_container(evidence: &Evidence) -> Option<Draft> {
    let cache = storage::jit_cache(evidence).filter(|cache| {
        cache.directory.writable && storage::dies_with_container(evidence, &cache.directory)
    })?;
    // An image that ships its cache filled needs no volume, until something is added.
    let added = cache.size_bytes.saturating_sub(cache.inherited_bytes);
    let is_shipped = added < cache.inherited_bytes / 10
        && !job::profiled(evidence).is_some_and(storage::jit_was_costly);
    let is_moved =
        |work: &CacheWork| matches!(work.action, CacheAction::Export | CacheAction::Import);
    if is_shipped || evidence.cache.as_ref().is_some_and(is_moved) {
        return None;
    }
    let path = &cache.directory.path;
    let summary = format!(
        "the JIT cache in {path} is not on a volume, so each new container compiles any PTX again"
    );
    let draft = Draft::new(storage::severity(evidence), Likely, summary);
    Some(draft.subjects([path]).quote(&storage::quote(cache)))
}
