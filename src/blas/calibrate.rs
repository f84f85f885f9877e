use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Context;
use clap::Args;
use gpuwhy_blas_core::settings;
use gpuwhy_blas_tools::{self as blas, Calibrator};
use gpuwhy_evidence::{Blas, BlasAction, Evidence, Skipped};
use gpuwhy_sys::Machine;

use super::LIBRARY;
use crate::output::{self, Coverage, Output, Status};
use crate::progress;

const EXAMPLES: &str = "\
Examples:
  gpuwhy blas calibrate
  gpuwhy blas calibrate --library /opt/blas/libopenblas.so.0 --force

It is optional. It takes up to 20 seconds for each library, and needs an idle machine.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// A BLAS or LAPACK to measure; may be repeated [default: those of the system, of R and of the
    /// active Python environment]
    #[arg(long, value_name = "FILE")]
    library: Vec<PathBuf>,
    /// Measure again, although the stored calibration still applies
    #[arg(long)]
    force: bool,
    /// Where to store it [default: ~/.cache/gpuwhy/blas]
    #[arg(long, value_name = "DIR")]
    folder: Option<PathBuf>,
}

pub fn run(machine: &Machine, arguments: &Arguments, output: &Output) -> anyhow::Result<Status> {
    output.validate("blas calibrate", &arguments.library)?;
    let folder = (arguments.folder.clone().or_else(settings::calibration_folder))
        .context("HOME is not set, so name a place with --folder")?;
    let libraries = super::cpu_libraries(machine, &arguments.library)?;
    std::fs::create_dir_all(&folder)
        .and_then(|()| tempfile::tempfile_in(&folder))
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    let mut measured = Blas::default();
    let skipped = calibrate_all(machine, &libraries, &folder, arguments.force, &mut measured);
    let coverage = if skipped.is_empty() { Coverage::Complete } else { Coverage::Failed };
    let evidence = Evidence { skipped, ..blas::evidence(BlasAction::Calibrate, measured) };
    output.deliver(output::report("blas calibrate", evidence), coverage)
}

/// Returns the libraries that could not be calibrated.
pub(super) fn calibrate_all(
    machine: &Machine,
    libraries: &[PathBuf],
    folder: &Path,
    is_forced: bool,
    measured: &mut Blas,
) -> Vec<Skipped> {
    let calibrate = |file: &PathBuf| {
        output::complain(&format!("calibrating {}", file.display()));
        let done = progress::of_steps(|show| {
            let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
            let on_routine = &|routine: gpuwhy_blas_core::Routine| show(routine.to_string());
            let calibrator =
                Calibrator { machine, library: LIBRARY, folder, is_forced, time, on_routine };
            calibrator.calibrate(file, measured)
        });
        done.err().map(|reason| Skipped::new(file.display().to_string(), reason))
    };
    libraries.iter().filter_map(calibrate).collect()
}
