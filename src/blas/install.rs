//! `gpuwhy blas install`: writes the library, this executable, and a launcher for each program.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::Args;
use gpuwhy_blas_core::{LIBRARY_FILE, nvblas};
use gpuwhy_blas_tools::write_atomically;
use gpuwhy_diagnose::words;
use gpuwhy_evidence::{Blas, BlasAction, BlasInstallation, Evidence};
use gpuwhy_host as host;
use gpuwhy_sys::machine::{Machine, read_start};

use super::{LIBRARY, Options};
use crate::output::{self, Coverage, Output, Status};

const LAUNCHER: &str = include_str!("launcher.sh");
/// The second line of every launcher starts with this.
const SIGNATURE: &str = "\n# A launcher from `gpuwhy blas install`.";
/// Launchers use bash if it exists, since dash drops variables such as `a.b` and Lmod's exported
/// functions. With -p, bash runs no start-up file.
const BASH: &str = "/bin/bash";
/// The programs that get a launcher, each with the folders to search after the PATH.
const PROGRAMS: [(&str, &str); 7] = [
    ("R", ""),
    ("Rscript", ""),
    ("rsession", ":/usr/lib/rstudio-server/bin"),
    ("python", ""),
    ("python3", ""),
    ("octave", ""),
    ("octave-cli", ""),
];

const EXAMPLES: &str = "\
Examples:
  gpuwhy blas install ~/gpu-blas
  export PATH=~/gpu-blas/bin:$PATH    Then R, Rscript and python use the GPU";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Where to install; it gets bin/, lib/ and libexec/
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    #[command(flatten)]
    options: Options,
}

pub fn run(machine: &Machine, arguments: &Arguments, output: &Output) -> anyhow::Result<Status> {
    output.validate("blas install", &[])?;
    let folder = std::path::absolute(&arguments.folder).context("DIR is empty")?;
    let is_plain = |text: &str| !text.contains([':', ';', '$']) && !text.contains(char::is_control);
    ensure!(
        folder.to_str().is_some_and(is_plain),
        "the loader and PATH cannot name {}; choose a folder without :, ; or $",
        folder.display()
    );
    let launchers = PROGRAMS.map(|(name, _)| folder.join("bin").join(name));
    if let Some(file) = launchers.iter().find(|file| is_foreign(file)) {
        let file = file.display();
        bail!("{file} is not gpuwhy's; choose a folder of its own, such as /opt/gpuwhy");
    }

    // A launcher may run in any folder, so it gets the path of the nvblas.conf that applies now.
    let nvblas = host::nvblas::gather(machine).filter(|found| found.file.is_some());
    let readable = nvblas.as_ref().filter(|found| found.file_fault.is_none());
    let mut variables = arguments.options.variables();
    variables.extend(readable.and_then(|found| Some((nvblas::FILE_VARIABLE, found.file.clone()?))));
    let default = |(name, value): &(&str, String)| {
        format!("[ -n \"${{{name}+set}}\" ] || export {name}={}\n", words::shell(value))
    };
    let defaults: String = variables.iter().map(default).collect();

    let library = folder.join("lib").join(LIBRARY_FILE);
    let executable = std::fs::read("/proc/self/exe").context("cannot read this executable")?;
    write(&folder.join("libexec/gpuwhy"), &executable, 0o755)?;
    write(&library, LIBRARY, 0o644)?;
    let launcher = match Path::new(BASH).exists() {
        true => LAUNCHER.replacen("/bin/sh", &format!("{BASH} -p"), 1),
        false => LAUNCHER.to_owned(),
    };
    for (file, (name, places)) in launchers.iter().zip(PROGRAMS) {
        let script = launcher.replace("@NAME@", name).replace("@PLACES@", places);
        write(file, script.replace("@SETTINGS@", &defaults).as_bytes(), 0o755)?;
    }
    let installation = Some(BlasInstallation {
        folder: folder.display().to_string(),
        library: library.display().to_string(),
        launchers: PROGRAMS.map(|(name, _)| name.to_owned()).into(),
    });
    let blas = Blas { installation, ..Blas::default() };
    let evidence = Evidence { nvblas, ..gpuwhy_blas_tools::evidence(BlasAction::Install, blas) };
    output.deliver(output::report("blas install", evidence), Coverage::Complete)
}

/// Whether the file exists and is not one of gpuwhy's launchers.
fn is_foreign(file: &Path) -> bool {
    let is_signed = |start: Vec<u8>| String::from_utf8_lossy(&start).contains(SIGNATURE);
    let is_launcher = || read_start(file, 100).is_some_and(is_signed);
    file.symlink_metadata().is_ok_and(|found| !(found.is_file() && is_launcher()))
}

fn write(file: &Path, bytes: &[u8], mode: u32) -> anyhow::Result<()> {
    write_atomically(file, bytes, mode).with_context(|| format!("cannot write {}", file.display()))
}
