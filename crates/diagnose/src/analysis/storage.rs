//! What the rules about caches share.

use gpuwhy_evidence::{CacheBuild, Directory, Evidence, JitCache, Job, MessageKind, Quote};

use crate::analysis::incompatibility::{self, Trouble};
use crate::analysis::{code, environment, job};
use crate::finding::{Account, Draft, Severity};
use crate::words;

/// A healthy PyTorch job leaves a few tiny entries. This much means that compiling took many seconds.
const COSTLY_BYTES: u64 = 32 << 20;
const NETWORK_FILE_SYSTEMS: [&str; 12] = [
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "wekafs",
    "panfs",
    "afs",
    "fuse.sshfs",
];

/// A healthy PyTorch job spends about a tenth of a second in the driver's compiler.
const NOTICEABLE_JIT_SECONDS: f64 = 0.3;

/// Whether the driver's compiling was a real part of a watched job.
pub(crate) fn jit_was_costly(job: &Job) -> bool {
    let (seconds, share) = (job.time.jit_seconds, job.time.jit_seconds / job.wall_seconds);
    job.jit.iter().any(|jit| jit.misses > 0)
        && (seconds >= 30.0 || seconds >= 1.0 && share >= 0.02 || seconds >= 0.3 && share >= 0.25)
}

/// For a watched job, a fault of the cache is as grave as the compiling that was measured.
pub(crate) fn weigh(evidence: &Evidence, mut draft: Draft) -> Option<Draft> {
    let Some(job) = job::watched(evidence) else { return Some(draft) };
    if jit_was_costly(job) {
        return Some(draft.cost(job.time.jit_seconds).charged_to(Account::Jit));
    }
    draft.finding.severity = Severity::Note;
    let is_setting = draft.finding.subjects.iter().any(|name| evidence.variable(name).is_some());
    (is_setting || job.time.jit_seconds >= NOTICEABLE_JIT_SECONDS).then_some(draft)
}

/// The folder that holds vLLM's compiled models, by its log.
pub(crate) fn logged_compile_cache(evidence: &Evidence) -> Option<(&str, &Quote)> {
    let message = evidence.message(MessageKind::CompileCacheUsed)?;
    Some((message.text("path")?.split("/torch_compile_cache").next()?, &message.quote))
}

/// The cache of a machine with a GPU, unless it is switched off.
pub(crate) fn jit_cache(evidence: &Evidence) -> Option<&JitCache> {
    let in_use =
        evidence.switch("CUDA_CACHE_DISABLE").is_none() && !environment::has_no_gpu(evidence);
    evidence.jit_cache().filter(|_| in_use)
}

/// Unless the driver was asked, the newest compiler is taken to be its own.
pub fn is_stale(cache: &JitCache, build: &CacheBuild) -> bool {
    let compiler = |own: &CacheBuild| (own.compiler_date.clone(), own.compiler_time.clone());
    build.stale.unwrap_or_else(|| cache.builds.last().map(compiler) != Some(compiler(build)))
}

/// A poor cache costs nothing until something needs compiling.
pub(crate) fn severity(evidence: &Evidence) -> Severity {
    let compiles = jit_cache(evidence).is_some_and(|cache| cache.size_bytes >= COSTLY_BYTES)
        || incompatibility::find(evidence, Trouble::Jit).is_some_and(|found| found.matters)
        || job::watched(evidence).is_some_and(jit_was_costly)
        || evidence.has(MessageKind::JitAnnounced)
        || evidence.switch(code::FORCE_JIT).is_some();
    if compiles { Severity::Warning } else { Severity::Note }
}

/// Whether a container's folder is in its own layer or in memory, and not on a mounted volume.
pub fn dies_with_container(evidence: &Evidence, directory: &Directory) -> bool {
    // A system container's root is as lasting as any machine's.
    let transient = evidence
        .host
        .as_ref()
        .and_then(|host| host.container.as_deref())
        .is_some_and(|kind| kind != "lxc");
    transient
        && (directory.mount_point.as_deref() == Some("/")
            || directory.file_system.as_deref() == Some("tmpfs"))
}

pub(crate) fn is_on_network(directory: &Directory) -> bool {
    directory.file_system.as_deref().is_some_and(|kind| NETWORK_FILE_SYSTEMS.contains(&kind))
}

pub(crate) fn quote(cache: &JitCache) -> Quote {
    let file_system = cache.directory.file_system.as_deref().unwrap_or("an unknown file system");
    let contents =
        format!("{} in {}", words::bytes(cache.size_bytes), words::count(cache.entries, "entry"));
    Quote::new(&cache.directory.path, format!("{contents}, on {file_system}"))
}

pub const MAX_LIMIT_BYTES: u64 = 4 << 30;

/// The size limit of the JIT cache. The default is that of current drivers.
pub fn limit_bytes(evidence: &Evidence) -> u64 {
    let set =
        evidence.variable("CUDA_CACHE_MAXSIZE").and_then(|setting| setting.value.parse().ok());
    set.unwrap_or(1 << 30).min(MAX_LIMIT_BYTES)
}
