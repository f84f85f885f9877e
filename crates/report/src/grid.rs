//! The table of `scan`: a row for each file with GPU code, and a column for each GPU.

use gpuwhy_diagnose::{has_alternatives, words};
use gpuwhy_evidence::{Binary, Coverage, Evidence, Verdict};

use crate::layout;

const PARTIAL_LEGEND: &str = "A verdict of partial means that some kernels have no code for that GPU. A file that seems to pick its kernels by GPU gets no finding for that.";
const UNKNOWN_LEGEND: &str = "A verdict of ? means that no code for that GPU was found, but the file picks or links its code in a way that gpuwhy cannot follow.";
const ALTERNATIVES_LEGEND: &str = "Files whose paths differ only in a CUDA version or an architecture are alternatives. Only the best of them is judged.";

pub(crate) struct Grid {
    pub headings: Vec<String>,
    pub rows: Vec<FileRow>,
    pub legend: Vec<&'static str>,
}

pub(crate) struct FileRow {
    /// Ends in `/`, or in `!` for an archive.
    pub folder: String,
    pub name: String,
    pub cells: Vec<String>,
    pub details: Vec<String>,
}

impl Grid {
    /// `None` for a live machine, whose libraries the report only counts.
    pub(crate) fn of(evidence: &Evidence) -> Option<Self> {
        // Linking with nvcc leaves a cubin even in a file that has no kernels.
        let has_kernels = |binary: &&Binary| {
            !binary.modules.is_empty()
                || binary.verdicts.values().any(|verdict| *verdict != Verdict::Unknown)
        };
        let binaries = || evidence.binaries.iter().filter(has_kernels);
        let first = binaries().next().filter(|_| !evidence.is_live())?;
        let has_gpus = !evidence.gpus.is_empty();
        let mut rows: Vec<_> = binaries().map(|binary| row(binary, first, has_gpus)).collect();
        rows.sort_by(|a, b| a.folder.cmp(&b.folder));
        let shows = |wanted| {
            binaries().flat_map(|binary| binary.verdicts.values()).any(|verdict| *verdict == wanted)
        };
        let mut legend = Vec::new();
        legend.extend(shows(Verdict::Partial).then_some(PARTIAL_LEGEND));
        legend.extend(shows(Verdict::Unknown).then_some(UNKNOWN_LEGEND));
        legend.extend(has_alternatives(evidence).then_some(ALTERNATIVES_LEGEND));
        let archs = first.verdicts.keys().map(ToString::to_string);
        let headings = archs.chain(["CUDA".into(), "Driver".into()]).collect();
        Some(Self { headings, rows, legend })
    }
}

/// The columns are the architectures of `first`. Unless the user named GPUs (`has_gpus`), only
/// verdicts worse than partial get details.
fn row(binary: &Binary, first: &Binary, has_gpus: bool) -> FileRow {
    let verdicts = first.verdicts.keys().map(|arch| match binary.verdicts.get(arch) {
        Some(Verdict::Unknown) | None => "?",
        Some(verdict) => verdict.name(),
    });
    let toolkit = binary.toolkit.as_ref().map_or("?".to_owned(), ToString::to_string);
    let driver = binary.minimum_driver.as_ref();
    let driver = driver.map_or("?".to_owned(), |version| format!("{}+", version.major()));
    let details = binary.coverage.iter().filter_map(|(arch, coverage)| {
        let verdict = *binary.verdicts.get(arch)?;
        Some((detail(verdict, coverage).filter(|_| has_gpus || verdict > Verdict::Partial)?, arch))
    });
    let with_archs = |(text, archs)| format!("{}: {text}", words::list(archs));
    let folder = &binary.path[..binary.path.len() - binary.file_name().len()];
    FileRow {
        folder: folder.to_owned(),
        name: format!("{}{}", if folder.is_empty() { "" } else { "  " }, binary.file_name()),
        cells: verdicts.map(str::to_owned).chain([toolkit, driver]).collect(),
        details: layout::group(details).into_iter().map(with_archs).collect(),
    }
}

fn detail(verdict: Verdict, coverage: &Coverage) -> Option<String> {
    let Coverage { native_modules: native, jit_modules: jit, missing_modules: missing, .. } =
        *coverage;
    let all = words::count(native.saturating_add(jit).saturating_add(missing), "module");
    let ptx = format!("{} of PTX", words::bytes(coverage.ptx_bytes));
    match verdict {
        Verdict::Jit => {
            let cache = match coverage.fits_cache {
                Some(true) => "fits the cache",
                Some(false) => "too much for the cache",
                None => "never cached",
            };
            let share = if native > 0 { format!(" in {jit} of {all}") } else { String::new() };
            let missing = if missing > 0 { "; some kernels may be missing" } else { "" };
            let time = words::duration_range(coverage.compile_seconds?);
            Some(format!("{ptx}{share}, {time} to compile, {cache}{missing}"))
        }
        Verdict::Native if jit > 0 => {
            Some(format!("machine code in {native} of {all}; {ptx} in {jit}"))
        }
        Verdict::Native if missing > 0 => Some(format!("machine code in {native} of {all}")),
        Verdict::Partial => Some(format!("the kernels in {missing} of {all} have no code for it")),
        Verdict::Fails => {
            Some(format!("its PTX {} is too new for the driver", coverage.ptx_version.as_ref()?))
        }
        _ => None,
    }
}
