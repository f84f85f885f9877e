use crate::rules::prelude::*;

pub(crate) const RULE: Rule = Rule {
    id: FindingId::NvblasMisconfigured,
    title: "NVBLAS's set-up cannot work as written",
    detects: "NVBLAS reporting that it has no configuration, no CPU library or no GPU, or that a call failed. On a machine, a preloaded NVBLAS or an nvblas.conf with a missing file, a missing GPU or a line that cannot be read. Under `gpuwhy blas`, the lines of an nvblas.conf that have no effect.",
    matters: "Without a CPU library to fall back on, the first matrix product crashes the program.",
    example: Pasted("[NVBLAS] Cannot open CPU Library '/usr/lib/libopenblas.so'"),
    fix: "Write a file with the lines `NVBLAS_CPU_BLAS_LIB /path/to/libopenblas.so` and `NVBLAS_GPU_LIST ALL`, and name it in NVBLAS_CONFIG_FILE. Or stop loading libnvblas, and use gpuwhy's replacement, which needs no file:\n$ gpuwhy blas install ~/gpu-blas",
    sources: &[sources::NVBLAS],
    check: Check::Single(check),
};

const FAULTS: [(MessageKind, Severity, &str); 5] = [
    (MessageKind::NvblasConfigUnreadable, Error, "cannot open its configuration file"),
    (MessageKind::NvblasNoCpuLibrary, Error, "has no CPU BLAS to fall back on"),
    (MessageKind::NvblasCallFailed, Error, "failed to run a routine on the GPU"),
    (MessageKind::NvblasNoGpu, Warning, "has no GPU to use"),
    (MessageKind::NvblasBadLine, Warning, "cannot read a line of its configuration"),
];

type Fault = (Severity, String);

fn check(evidence: &Evidence) -> Option<Draft> {
    by_log(evidence).or_else(|| match &evidence.nvblas {
        Some(found) if evidence.blas.is_some() => replaced(evidence, found),
        Some(found) if found.file.is_some() || found.preload_is_missing => in_use(evidence, found),
        _ => without_file(evidence),
    })
}

fn by_log(evidence: &Evidence) -> Option<Draft> {
    let faults = || FAULTS.into_iter().filter(|(kind, ..)| evidence.has(*kind));
    let (_, severity, _) = faults().next()?;
    let effect = if severity == Error { ", so a matrix product can fail or crash" } else { "" };
    let summary = format!("NVBLAS {}{effect}", words::list(faults().map(|(.., what)| what)));
    let quotes = faults().filter_map(|(kind, ..)| evidence.message(kind));
    Some(Draft::new(severity, Certain, summary).subjects(["libnvblas"]).quotes(quotes))
}

fn without_file(evidence: &Evidence) -> Option<Draft> {
    let variable = evidence.variable("LD_PRELOAD").filter(|preload| {
        preload.value.contains("libnvblas") && evidence.variable("NVBLAS_CONFIG_FILE").is_none()
    });
    let preload = evidence.nvblas.as_ref().and_then(|found| found.preload.as_ref());
    let quote = preload.or(variable.map(|variable| &variable.quote))?;
    let summary = "NVBLAS is preloaded without NVBLAS_CONFIG_FILE, so it works only in a folder that has an nvblas.conf";
    Some(Draft::new(Note, Possible, summary).subjects(["libnvblas"]).quote(quote))
}

/// Faults of nvblas.conf that matter both to NVBLAS and to gpuwhy's BLAS, which reads it too.
fn faults_of_file(evidence: &Evidence, found: &Nvblas) -> Vec<Fault> {
    let mut faults = Vec::new();
    faults.extend(found.file_fault.as_ref().map(|why| (Error, format!("cannot be read: {why}"))));
    if let Some((library, why)) = found.cpu_library.as_ref().zip(found.cpu_library_fault.as_ref()) {
        faults.push((Error, format!("names {library} as the CPU's BLAS, but {why}")));
    }
    let present = evidence.host.as_ref().and_then(|host| host.cuda_devices);
    let present = present.map_or(evidence.gpus.len(), |count| count as usize);
    if let Some(number) = found.gpus.iter().find(|gpu| present > 0 && **gpu as usize >= present) {
        faults.push((Warning, format!("lists GPU {number}, but the last is {}", present - 1)));
    }
    if !found.bad_lines.is_empty() {
        let count = words::count(found.bad_lines.len(), "line");
        faults.push((Warning, format!("has {count} that cannot be understood")));
    }
    if let Some(file) = found.log_file.as_ref().filter(|_| found.log_is_unwritable) {
        faults.push((Note, format!("logs to {file}, which cannot be written")));
    }
    faults
}

fn about_file(found: &Nvblas, severity: Severity, faults: &[Fault], end: &str) -> Option<Draft> {
    let file = found.file.as_ref().filter(|_| !faults.is_empty())?;
    let faults = words::join(faults.iter().map(|(_, what)| what), "; it ");
    let summary = format!("{file} {faults}{end}");
    Some(Draft::new(severity, Certain, summary).subjects([file]).quotes(&found.bad_lines))
}

/// The set-up as NVBLAS itself would find it.
fn in_use(evidence: &Evidence, found: &Nvblas) -> Option<Draft> {
    if let Some(entry) = found.preload.as_ref().filter(|_| found.preload_is_missing) {
        let summary =
            format!("{} is preloaded but does not exist, so the GPU is never used", entry.text);
        let fix = format!(
            "Correct the path in {}, or remove it and use gpuwhy's replacement:\n$ gpuwhy blas install ~/gpu-blas",
            entry.source
        );
        let draft = Draft::new(Warning, Certain, summary);
        return Some(draft.subjects(["libnvblas"]).quote(entry).fix(fix));
    }
    let mut faults = faults_of_file(evidence, found);
    if found.file_fault.is_none() && found.cpu_library.is_none() {
        faults.insert(0, (Error, "has no NVBLAS_CPU_BLAS_LIB, which NVBLAS needs".to_owned()));
    }
    // A wrapper script may preload it for one program, or the file may be a leftover.
    let (severity, end) = match found.preload {
        Some(_) => (faults.iter().map(|(severity, _)| *severity).max()?, ""),
        None => {
            (Note, "; that matters to a program that preloads NVBLAS, which this shell does not")
        }
    };
    Some(about_file(found, severity, &faults, end)?.quotes(&found.preload))
}

/// Under `gpuwhy blas`, which replaces NVBLAS.
fn replaced(evidence: &Evidence, found: &Nvblas) -> Option<Draft> {
    let mut faults = faults_of_file(evidence, found);
    if !found.tuning.is_empty() {
        let keywords = words::list(&found.tuning);
        faults.push((Note, format!("sets {keywords}, which gpuwhy does not need and ignores")));
    }
    let fix = "Those lines can be removed. gpuwhy needs no such file, and uses the program's own BLAS unless the file names one that works.";
    Some(about_file(found, Note, &faults, "")?.fix(fix))
}
