//! The GPU code in the libraries of the active Python environment, within `check`'s time.

use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use gpuwhy_evidence::{Binary, Evidence, FindingId, Skipped};

use super::python::Environment;
use gpuwhy_scan::folder::{self, Entry};
use gpuwhy_scan::{Progress, Scanner};
use gpuwhy_sys::machine::Machine;

/// It runs beside cuInit, and `check` should take under a second.
const LISTING_TIME: Duration = Duration::from_millis(600);
const SEARCH_TIME: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Found {
    environment: String,
    binaries: Vec<Binary>,
    is_incomplete: bool,
}

fn is_library(name: &str) -> bool {
    name.ends_with(".so") || name.contains(".so.")
}

/// What `work` has sent by `deadline`, and whether that is all. It is left to run on its thread.
fn until<T: Send + 'static>(
    deadline: Instant,
    work: impl FnOnce(mpsc::Sender<T>) + Send + 'static,
) -> (Vec<T>, bool) {
    let ((sender, results), mut all) = (mpsc::channel(), Vec::new());
    let has_started = std::thread::Builder::new().spawn(move || work(sender)).is_ok();
    loop {
        match results.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(result) => all.push(result),
            Err(error) => {
                return (all, has_started && error == mpsc::RecvTimeoutError::Disconnected);
            }
        }
    }
}

pub fn gather(machine: &Machine) -> Found {
    let deadline = Instant::now() + machine.time_allowed(LISTING_TIME);
    let Some(environment) = Environment::active(machine) else { return Found::default() };
    let name = environment.prefix.display().to_string();
    let (batches, is_complete) = until(deadline, move |sender| {
        let scanner =
            Scanner { worth_searching: &|_| false, progress: &Progress::default(), spool: None };
        let mut seen = std::collections::HashSet::new();
        // NVIDIA's and PyTorch's own libraries come first, in case the time runs out.
        let usual = environment.library_folders().into_iter().map(|folder| (folder, false));
        for (folder, is_deep) in
            usual.chain(environment.site_packages.iter().map(|site| (site.clone(), true)))
        {
            let mut files =
                if is_deep { folder::walk(&folder, &is_library).0 } else { libraries_in(&folder) };
            files.retain(|file| {
                is_library(&file.name) && seen.insert(file.path.canonicalize().ok())
            });
            if sender.send(scanner.files(&files).binaries).is_err() {
                return;
            }
        }
    });
    Found { environment: name, binaries: batches.concat(), is_incomplete: !is_complete }
}

fn libraries_in(folder: &Path) -> Vec<Entry> {
    let names = gpuwhy_sys::machine::list(folder);
    names.into_iter().filter_map(|name| Entry::resolved(&folder.join(name))).collect()
}

/// Once the GPUs are known, searches the rest of each library that seems to have no code for them.
pub fn finish(
    machine: &Machine,
    mut found: Found,
    evidence: &mut Evidence,
    worth_searching: fn(&Evidence, &Binary) -> bool,
    deadline: Instant,
) {
    if evidence.gpus.is_empty() {
        return;
    }
    // A library with no ordinary kernels, such as cuFFT, can give no finding, and takes long to search.
    let doubtful = found
        .binaries
        .iter()
        .filter(|binary| !binary.modules.is_empty() && worth_searching(evidence, binary));
    let paths: Vec<String> = doubtful.map(|binary| binary.path.clone()).collect();
    let (searched, is_complete) =
        until(deadline.min(Instant::now() + machine.time_allowed(SEARCH_TIME)), move |sender| {
            let scanner =
                Scanner { worth_searching: &|_| true, progress: &Progress::default(), spool: None };
            paths.iter().try_for_each(|path| {
                sender.send(scanner.file(Path::new(path), path, false).binaries).ok()
            });
        });
    for better in searched.concat() {
        found.binaries.retain(|binary| binary.path != better.path);
        found.binaries.push(better);
    }
    found.binaries.sort_by(|a, b| a.path.cmp(&b.path));
    evidence.binaries.extend(
        found
            .binaries
            .into_iter()
            .map(|binary| Binary { found_in: Some(found.environment.clone()), ..binary }),
    );
    if found.is_incomplete || !is_complete {
        let reason = format!(
            "there was no time to read every library; `gpuwhy scan` on {} does",
            found.environment
        );
        evidence.skipped.extend(
            [FindingId::JitRequired, FindingId::NoKernelImage]
                .map(|check| Skipped::new(check, &reason)),
        );
    }
}
