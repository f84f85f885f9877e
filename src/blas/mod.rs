//! `gpuwhy blas`: the commands that run, measure and install the preloaded BLAS library.

mod bench;
mod calibrate;
mod install;
mod run;
pub mod server;

use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Subcommand};
use gpuwhy_blas_core::settings;
use gpuwhy_sys::Machine;

use crate::output::Output;

/// Built by build.rs.
const LIBRARY: &[u8] = include_bytes!(env!("GPUWHY_BLAS_LIBRARY"));

const EXAMPLES: &str = "\
Examples:
  gpuwhy blas calibrate                Measure this machine, once
  gpuwhy blas run -- Rscript model.R   Run a job, and see where its calls went
  gpuwhy blas bench                    CPU, NVBLAS and gpuwhy by size
  gpuwhy blas install ~/gpu-blas       Launchers for R, RStudio, Python, Octave";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Run a job with its large BLAS and LAPACK calls on the GPU, and list them
    Run(run::Arguments),
    /// Measure where the GPU beats this machine's BLAS, and store that
    Calibrate(calibrate::Arguments),
    /// Time the CPU's BLAS, NVBLAS and gpuwhy by size
    Bench(bench::Arguments),
    /// Write the library, and launchers that preload it
    Install(install::Arguments),
}

/// The options that `run` and `install` share.
#[derive(Args)]
struct Options {
    /// Start CUDA at the first call that gains, so that a call always gives the same last bits
    #[arg(long)]
    reproducible: bool,
    /// The GPU to use, as CUDA numbers them [default: the first that is not exclusive]
    #[arg(long, value_name = "NUMBER")]
    device: Option<u32>,
}

impl Options {
    fn variables(&self) -> Vec<(&'static str, String)> {
        let reproducible = self.reproducible.then(|| (settings::REPRODUCIBLE, "1".to_owned()));
        let device = self.device.map(|number| (settings::DEVICES, number.to_string()));
        reproducible.into_iter().chain(device).collect()
    }
}

/// Returns the exit status.
pub fn run(arguments: Arguments, output: &Output) -> anyhow::Result<u8> {
    let machine = &Machine::current();
    let status = match arguments.action {
        Action::Run(arguments) => return Ok(run::run(machine, &arguments, output)),
        Action::Calibrate(arguments) => calibrate::run(machine, &arguments, output),
        Action::Bench(arguments) => bench::run(machine, arguments, output),
        Action::Install(arguments) => install::run(machine, &arguments, output),
    };
    Ok(status? as u8)
}

/// The files that the user named, or else those that are found.
fn cpu_libraries(machine: &Machine, named: &[PathBuf]) -> anyhow::Result<Vec<PathBuf>> {
    let real = |file: &PathBuf| {
        file.canonicalize().with_context(|| format!("cannot read {}", file.display()))
    };
    let files = match named {
        [] => gpuwhy_blas_tools::cpu_libraries(machine),
        _ => named.iter().map(real).collect::<anyhow::Result<_>>()?,
    };
    anyhow::ensure!(!files.is_empty(), "no BLAS was found; name its file with --library");
    Ok(files)
}
