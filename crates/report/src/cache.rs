//! The JIT cache, and what a `cache` command did to it.

use gpuwhy_diagnose::analysis::{code, storage};
use gpuwhy_diagnose::words::{self, bytes, count};
use gpuwhy_evidence::{
    Binary, CacheAction, CacheBuild, CacheWork, Evidence, JitCache, PackedEntry, WarmedFile,
};

fn parts(evidence: &Evidence) -> Option<(&CacheWork, &JitCache)> {
    evidence.cache.as_ref().zip(evidence.jit_cache())
}

pub(crate) fn lines(evidence: &Evidence) -> Vec<(&'static str, String)> {
    let Some((work, cache)) = parts(evidence) else { return Vec::new() };
    let on =
        cache.directory.file_system.as_ref().map(|kind| format!(", on {kind}")).unwrap_or_default();
    let (size, limit) = (bytes(cache.size_bytes), bytes(work.limit_bytes));
    let mut lines = vec![
        ("JIT cache", format!("{}{on}", cache.directory.path)),
        ("Size", format!("{size} of {limit}, in {}", count(cache.entries, "entry"))),
    ];
    lines.extend(cache.builds.iter().map(|own| ("Entries", build(evidence, cache, own))));
    let known = cache.builds.iter().fold(0, |sum: u64, build| sum.saturating_add(build.entries));
    if let unknown @ 1.. = cache.entries.saturating_sub(known) {
        lines.push(("Entries", format!("{unknown} of an unknown format")));
    }
    if cache.lacks_index == Some(true) {
        let effect = "the driver will delete all entries when it next compiles";
        lines.push((
            "Index",
            format!("missing or damaged, so {effect}; `gpuwhy cache warm` or `import` repairs it"),
        ));
    }
    lines.extend(work.outlives_container.map(|outlives| {
        let text = match (outlives, cache.inherited_bytes) {
            (true, _) => "the cache is on a volume, and outlives this container".to_owned(),
            (false, 0) => "the cache is on no volume, and dies with this container".to_owned(),
            (false, older) => format!(
                "{} came with the image; what is added dies with this container",
                bytes(older)
            ),
        };
        ("Container", text)
    }));
    let bundle = work.bundle.as_ref().zip(work.bundle_origin.as_ref());
    lines.extend(bundle.map(|(file, origin)| ("Bundle", format!("{file}, for {origin}"))));
    let (skipped, done): (Vec<_>, Vec<_>) = work.warmed.iter().partition(|file| is_skipped(file));
    lines.extend(done.into_iter().map(|file| ("Warmed", warmed(file))));
    lines.extend(skipped.into_iter().map(|file| ("Left", warmed(file))));
    lines.extend(work.packed.iter().map(|entry| ("Packed", packed(entry))));
    lines
}

fn build(evidence: &Evidence, cache: &JitCache, build: &CacheBuild) -> String {
    let target =
        build.target.map_or_else(|| "an unknown target".to_owned(), |arch| arch.to_string());
    let gpus = code::targets(evidence);
    let is_foreign = |number: u32| !gpus.is_empty() && gpus.iter().all(|gpu| gpu.number != number);
    let state = match build.stale {
        Some(true) => ": stale",
        None if storage::is_stale(cache, build) => ": probably stale",
        _ if build.target.is_some_and(|own| is_foreign(own.number)) => ": for no GPU here",
        Some(false) => ": current",
        None => "",
    };
    let (entries, size, date) = (build.entries, bytes(build.size_bytes), &build.compiler_date);
    format!("{entries} for {target}, {size}, by the compiler of {date}{state}")
}

fn is_skipped(file: &WarmedFile) -> bool {
    [file.compiled, file.already_cached, file.failed] == [0; 3]
}

fn warmed(file: &WarmedFile) -> String {
    let counts = [
        (file.compiled, "compiled"),
        (file.already_cached, "already cached"),
        (file.failed, "failed"),
    ];
    let counts = counts.iter().filter(|(number, _)| *number > 0);
    let counts: Vec<String> =
        counts.map(|(number, what)| format!("{} {what}", count(*number, "module"))).collect();
    let parts =
        [counts.join(", ")].into_iter().filter(|own| !own.is_empty()).chain(file.reasons.clone());
    format!("{}: {}", file.path, parts.collect::<Vec<_>>().join("; "))
}

fn packed(entry: &PackedEntry) -> String {
    let kernel = entry.kernel.as_deref().map(words::kernel);
    let file = entry.file.as_ref().map(|path| format!("of {}", Binary::file_name_of(path)));
    let target = entry.target.map(|arch| arch.to_string());
    words::joined([Some(entry.name.clone()), Some(bytes(entry.size_bytes)), target, file, kernel])
}

pub(crate) fn conclusion(evidence: &Evidence) -> Option<String> {
    let (work, cache) = parts(evidence)?;
    let sum = |of: fn(&WarmedFile) -> u64| work.warmed.iter().map(of).fold(0, u64::saturating_add);
    let entries = |number: u64| count(number, "entry");
    let mut sentence = match work.action {
        CacheAction::Status if cache.entries == 0 => "The JIT cache is empty.".to_owned(),
        CacheAction::Status => format!(
            "The JIT cache is {} full.",
            words::percent(cache.size_bytes as f64, work.limit_bytes as f64)
        ),
        CacheAction::Warm if !work.warmed.is_empty() && work.warmed.iter().all(is_skipped) => {
            "Nothing was compiled.".to_owned()
        }
        CacheAction::Warm if work.warmed.is_empty() => {
            "Nothing there needs compiling for this GPU.".to_owned()
        }
        CacheAction::Warm => match (sum(|file| file.compiled), sum(|file| file.failed)) {
            (0, 0) => "The cache already has all that needs compiling.".to_owned(),
            (done, 0) => {
                format!("Compiled {} in {}.", count(done, "module"), words::seconds(work.seconds))
            }
            (done, failed) => format!("Compiled {}, and {failed} failed.", count(done, "module")),
        },
        CacheAction::Export => format!(
            "Packed {}. Each holds its PTX source, so share the bundle only as you would the program.",
            entries(work.packed.len() as u64)
        ),
        CacheAction::Import if work.entries_present == 0 => {
            format!("Imported {}.", entries(work.entries_added))
        }
        CacheAction::Import => format!(
            "Imported {}; the cache already had {}.",
            entries(work.entries_added),
            work.entries_present
        ),
    };
    if work.entries_left_out > 0 {
        sentence += &format!(
            " Left out as damaged, or for another driver or GPU: {}.",
            entries(work.entries_left_out)
        );
    }
    if work.entries_evicted > 0 {
        sentence += &format!(" Evicted to make room: {}.", entries(work.entries_evicted));
    }
    Some(sentence)
}
