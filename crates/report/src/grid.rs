//! The table of files by GPUs, for each format to draw.

use gpuwhy_diagnose::{has_alternatives, words};
use gpuwhy_evidence::{Binary, Coverage, Evidence, Verdict};

pub(crate) struct Grid {
    pub headings: Vec<String>,
    pub rows: Vec<Row>,
    pub legend: Vec<&'static str>,
}

pub(crate) struct Row {
    /// With its closing `/` or `!`.
    pub folder: String,
    pub name: String,
    pub cells: Vec<String>,
    pub details: Vec<String>,
}

impl Grid {
    /// A machine's libraries are only counted in its inventory.
    pub(crate) fn of(evidence: &Evidence) -> Option<Self> {
        // Linking with nvcc leaves a cubin even in a file that has no kernels.
        let has_kernels = |binary: &&Binary| {
            !binary.modules.is_empty()
                || binary.verdicts.values().any(|verdict| *verdict != Verdict::Unknown)
        };
        let binaries = || evidence.binaries.iter().filter(has_kernels);
        let first = binaries().next().filter(|_| evidence.host.is_none())?;
        let archs = first.verdicts.keys().map(ToString::to_string);
        let mut rows: Vec<Row> =
            binaries().map(|binary| row(binary, first, !evidence.gpus.is_empty())).collect();
        rows.sort_by(|a, b| a.folder.cmp(&b.folder));
        let is_unsure = binaries()
            .any(|binary| binary.verdicts.values().any(|verdict| *verdict == Verdict::Unknown));
        let is_partial = binaries()
            .any(|binary| binary.verdicts.values().any(|verdict| *verdict == Verdict::Partial));
        let legend = [
            (
                is_partial,
                "A verdict of partial means that some kernels have no code for that GPU. A file that seems to pick its kernels by GPU gets no finding for that.",
            ),
            (
                is_unsure,
                "A verdict of ? means that no code for that GPU was found, but the file picks or links its code in a way that gpuwhy cannot follow.",
            ),
            (
                has_alternatives(evidence),
                "Files whose paths differ only in a CUDA version or an architecture are alternatives. Only the best of them is judged.",
            ),
        ];
        let legend =
            legend.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text).collect();
        Some(Self {
            legend,
            headings: archs.chain(["CUDA", "Driver"].map(str::to_owned)).collect(),
            rows,
        })
    }
}

/// Partial coverage is worth a line only for a GPU that was asked about.
fn row(binary: &Binary, first: &Binary, is_asked: bool) -> Row {
    let verdicts = first.verdicts.keys().map(|arch| match binary.verdicts.get(arch) {
        Some(Verdict::Unknown) | None => "?",
        Some(verdict) => verdict.name(),
    });
    let toolkit = binary.toolkit.as_ref().map_or("?".to_owned(), ToString::to_string);
    let driver = binary
        .minimum_driver
        .as_ref()
        .map_or("?".to_owned(), |version| format!("{}+", version.major()));
    let details: Vec<_> = binary
        .coverage
        .iter()
        .filter_map(|(arch, coverage)| {
            Some((
                arch,
                detail(
                    *binary
                        .verdicts
                        .get(arch)
                        .filter(|verdict| is_asked || **verdict > Verdict::Partial)?,
                    coverage,
                )?,
            ))
        })
        .collect();
    let archs_with = |text: &String| {
        words::list(details.iter().filter(|(_, other)| other == text).map(|(arch, _)| arch))
    };
    let folder = &binary.path[..binary.path.len() - binary.file_name().len()];
    Row {
        folder: folder.to_owned(),
        name: format!("{}{}", if folder.is_empty() { "" } else { "  " }, binary.file_name()),
        cells: verdicts.map(str::to_owned).chain([toolkit, driver]).collect(),
        details: words::distinct(details.iter().map(|(_, text)| text))
            .iter()
            .map(|text| format!("{}: {text}", archs_with(text)))
            .collect(),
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
            Some(format!(
                "{ptx}{share}, {} to compile, {cache}{missing}",
                words::duration_range(coverage.compile_seconds?)
            ))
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
