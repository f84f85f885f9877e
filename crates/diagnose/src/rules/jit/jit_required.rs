use crate::analysis::jit_advice;
use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::JitRequired,
    title: "The driver must compile the program's kernels before they run",
    detects: "A program with PTX but no machine code for the GPU, as shown by its files, its list of architectures, its framework's warning, a toolkit older than the GPU, or CUDA error 223. For a profiled job, the time that the driver really spent; it is a note when all came from the cache.",
    matters: "PTX is GPU code that the driver must first compile (JIT compilation), whereas machine code runs as it is. The first start stalls in silence for seconds to half an hour, and so does every start whose JIT cache is lost, full or off.",
    example: Pasted(
        "TensorFlow was not built with CUDA kernel binaries compatible with compute capability 9.0.",
    ),
    fix: "Install a build that covers this GPU, or build the program for it. Failing that, add the machine code to its files, or have the driver compile them once, on all cores:\n$ gpuwhy bake PATH --in-place\n$ gpuwhy cache warm PATH",
    sources: &[sources::FAT_BINARIES],
    check: Check::Single(check),
};

const KEEP_CACHE: &str = "\nUntil then keep the JIT cache, so that only the first start pays:\n$ export CUDA_CACHE_MAXSIZE=4294967296";
const FIND_FILES: &str = "\nFailing that, this finds the files, and prints the commands that add the code to them:\n$ gpuwhy scan PROGRAM_OR_ENVIRONMENT";

fn check(evidence: &Evidence) -> Option<Draft> {
    if let Some(error) = evidence.error(&["cudaErrorJitCompilationDisabled"]) {
        let summary =
            "the program fails: it has only PTX for this GPU, and JIT compilation is switched off";
        let fix = "Install a build that covers this GPU, or allow the compilation:\n$ unset CUDA_DISABLE_PTX_JIT CUDA_DISABLE_JIT";
        return Some(Draft::new(Error, Certain, summary).quote(error).fix(fix));
    }
    if let Some(job) = job::profiled(evidence) {
        // What the files would need matters only if the job was not allowed to compile it.
        let was_refused = job.has_failed() && evidence.switch("CUDA_DISABLE_PTX_JIT").is_some();
        return if was_refused { by_files(evidence) } else { by_job(evidence, job) };
    }
    if let Some(draft) = by_files(evidence) {
        return Some(draft);
    }
    let (confidence, target, quote) = by_list(evidence)
        .or_else(|| by_announcement(evidence))
        .or_else(|| by_versions(evidence))?;
    let gpu = environment::describe_any(target);
    let summary = format!(
        "the program has no machine code for {gpu}, so the driver compiles its PTX at start-up, which can take minutes"
    );
    let draft =
        Draft::new(Warning, confidence, summary).quote(quote).unless(&[NoKernelImage, PtxTooNew]);
    Some(match target {
        Some((gpu, arch)) => {
            draft.subjects([gpu.model()]).fix(build_advice::rebuild(&[arch]) + FIND_FILES)
        }
        None => draft,
    })
}

fn by_job(evidence: &Evidence, job: &Job) -> Option<Draft> {
    let needs_jit =
        |file: &&Binary| file.coverage.values().any(|gpu| gpu.compile_seconds.is_some());
    let (seconds, is_costly) = (job.time.jit_seconds, storage::jit_was_costly(job));
    // Libraries that took under 5% of the time are left out.
    let main: Vec<&Jit> = job.jit.iter().filter(|jit| jit.seconds >= seconds / 20.0).collect();
    let is_main = |file: &&Binary| main.iter().any(|jit| jit.library.as_ref() == Some(&file.path));
    let files: Vec<&Binary> = evidence.binaries.iter().filter(is_main).collect();
    if !is_costly && !files.iter().any(needs_jit) {
        return None;
    }
    let names: Vec<&str> = main.iter().filter_map(|jit| jit.library_name()).collect();
    let target = environment::archs(evidence)
        .find(|(gpu, _)| job.gpus.iter().any(|used| used.index == gpu.index));
    let gpu = environment::describe_any(target);
    let is_estimate = main.iter().any(|jit| jit.is_estimate);
    let about = if is_estimate { "about " } else { "" };
    let took =
        format!("{about}{} of {}", words::seconds(seconds), words::seconds(job.wall_seconds));
    let lack = match names.len() {
        0 => "the job gave the driver PTX that is in none of its libraries, and so was probably generated at run time".to_owned(),
        _ if code::force_jit_variable(evidence).is_some() => {
            format!("the PTX of {} was used", words::list(&names))
        }
        1 => format!("{} has no machine code for {gpu}", names[0]),
        _ => format!("{} have no machine code for {gpu}", words::list(&names)),
    };
    let work = match main.iter().any(|jit| jit.misses > 0) {
        true => "compiling it",
        false => "this time it all came compiled from the JIT cache, which",
    };
    let summary = format!("{lack}; {work} took {took}");
    let quotes = main.iter().map(|jit| {
        let source = jit.library.as_deref().unwrap_or("made at run time");
        Quote::new(source, format!("{}: {}", words::seconds(jit.seconds), job::modules(jit)))
    });
    let fix = match target.filter(|_| !names.is_empty()) {
        Some((_, arch)) => {
            jit_advice::fix(evidence, &files, &[arch], &build_advice::rebuild(&[arch]))
        }
        None => format!(
            "Have the program build machine code (a cubin) instead of PTX, and store it.{KEEP_CACHE}"
        ),
    };
    let confidence = if is_estimate { Likely } else { Certain };
    let draft = Draft::new(if is_costly { Warning } else { Note }, confidence, summary);
    Some(draft.cost(seconds).charged_to(TimeBucket::Jit).subjects(names).quotes(quotes).fix(fix))
}

fn by_files(evidence: &Evidence) -> Option<Draft> {
    let found = incompatibility::find(evidence, Incompatibility::Jit)?;
    let bytes = found.ptx_bytes();
    // Every environment has a few kilobytes of PTX in NVIDIA's libraries or in object files.
    let files: Vec<&Binary> = found.cases.iter().map(|case| case.binary).collect();
    let has_own_library =
        files.iter().any(|file| file.loadable && !code::is_nvidias(file.file_name()));
    if !found.matters && !has_own_library && bytes < code::NOTICEABLE_PTX_BYTES {
        return None;
    }
    let (files_have, lack) = (found.subject("has", "have"), found.lack());
    let (gpus, size) = (found.gpus(), words::bytes(bytes));
    let time = words::duration_range(code::compile_seconds(bytes));
    let mut summary =
        format!("{files_have} {lack} for {gpus}; compiling all {size} of PTX would take {time}");
    if found.cases.iter().any(|case| case.coverage.missing_modules > 0) {
        summary += ", and some kernels may be missing";
    }
    let is_disabled = evidence.switch("CUDA_DISABLE_PTX_JIT").is_some();
    summary += if is_disabled { "; with CUDA_DISABLE_PTX_JIT=1 it fails instead" } else { "" };
    let fix = jit_advice::fix(evidence, &files, &found.archs(), &found.rebuild());
    Some(found.draft(if is_disabled { Error } else { Warning }, summary, fix))
}

/// How sure it is, the GPU that lacks machine code if known, and the evidence.
type Reason<'a> = (Confidence, Option<(&'a Gpu, Arch)>, &'a Quote);

fn by_list(evidence: &Evidence) -> Option<Reason<'_>> {
    let lacking = environment::lacking_machine_code(evidence);
    let (target, _) = lacking.into_iter().find(|(_, has_ptx)| *has_ptx)?;
    Some((Certain, Some(target), &evidence.message(MessageKind::BuiltArchs)?.quote))
}

fn by_announcement(evidence: &Evidence) -> Option<Reason<'_>> {
    let message = evidence
        .message(MessageKind::JitAnnounced)
        .or(evidence.message(MessageKind::BuiltTooEarly))?;
    let named: Option<Arch> = message.value("capability");
    let target = environment::archs(evidence)
        .find(|(_, arch)| named.is_none_or(|named| named.number == arch.number));
    let built = message.value("built_integer").map(Version::from_cuda_integer);
    let is_refuted = built
        .zip(target)
        .is_some_and(|(built, (_, arch))| architectures::can_serve(&built, arch) == Some(true));
    (!is_refuted).then_some((Likely, target, &message.quote))
}

/// A runtime older than the GPU cannot have machine code for it, and NVIDIA's own libraries carry PTX.
fn by_versions(evidence: &Evidence) -> Option<Reason<'_>> {
    let toolkit = environment::newest_toolkit(evidence).filter(|_| evidence.binaries.is_empty())?;
    let target = environment::archs(evidence).find(|(_, arch)| {
        architectures::can_serve(&toolkit.version, *arch) == Some(false)
            && architectures::find(*arch).is_some_and(|known| toolkit.version < known.first_toolkit)
    })?;
    // On a live machine, a compiler that is merely installed says nothing about any program.
    let is_used = toolkit.role != ToolkitRole::Compiler || !evidence.is_live();
    is_used.then_some((Possible, Some(target), &toolkit.quote))
}
