//! Runs ptxas, NVIDIA's assembler, which compiles PTX to machine code.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use gpuwhy_evidence::{Arch, Assembler};
use gpuwhy_fatbin::Ptx;

use crate::child::{Killed, kill_with_parent, was_killed};

const FILE_OPTIONS: [&str; 5] =
    ["-o", "--output-file", "-optf", "--options-file", "--ext-desc-file"];

/// Asks a ptxas, or the one in a folder, for its version.
pub fn identify_ptxas(program: &Path) -> Result<Assembler> {
    let program = if program.is_dir() { program.join("ptxas") } else { program.to_owned() };
    // It will be run from another folder.
    let program = if program.exists() { std::path::absolute(&program)? } else { program };
    let path = program.to_str().context("its path is not UTF-8")?.to_owned();
    let output = Command::new(&program).arg("--version").stdin(Stdio::null()).output();
    let text = String::from_utf8_lossy(&output.context("it cannot be run")?.stdout).into_owned();
    let after =
        |marker: &str| text.split_once(marker)?.1.split([',', '\n']).next()?.trim().parse().ok();
    let version = after(", V").or_else(|| after("release ")).filter(|_| text.contains("ptxas"));
    Ok(Assembler { path, version: version.context("it does not answer --version as ptxas does")? })
}

/// The first recorded option that names a file. That file was on the build machine, and a
/// downloaded library must not choose what ptxas reads or writes here.
pub(super) fn file_option(options: &str) -> Option<&str> {
    options.split_whitespace().find(|word| {
        word.contains('/') || FILE_OPTIONS.contains(&word.split('=').next().unwrap_or(word))
    })
}

/// Works in `folder` with fixed file names, since a cubin records the command that made it.
pub(super) fn assemble(ptxas: &Assembler, ptx: &Ptx, arch: Arch, folder: &Path) -> Result<Vec<u8>> {
    // ptxas is too slow for fuzzing, so the fuzzer gives the path of a finished cubin instead.
    if cfg!(fuzzing) {
        return Ok(std::fs::read(&ptxas.path)?);
    }
    let (input, output) = ("module.ptx", "module.cubin");
    let run = || {
        std::fs::create_dir_all(folder)?;
        drop(std::fs::remove_file(folder.join(output)));
        std::fs::write(folder.join(input), &ptx.text)?;
        let mut command = Command::new(&ptxas.path);
        command.args(ptx.options.split_whitespace());
        command.args([&format!("-arch={arch}"), "-m64", input, "-o", output]);
        kill_with_parent(command.current_dir(folder).stdin(Stdio::null())).output()
    };
    let std::process::Output { status, stderr, .. } = run().context("ptxas could not be run")?;
    log::debug!("{} ran on {} bytes of PTX for {arch}: {status}", ptxas.path, ptx.text.len());
    ensure!(!was_killed(status), Killed("ptxas"));
    if !status.success() {
        let text = String::from_utf8_lossy(&stderr);
        let cause = text.lines().find(|line| line.contains("error") || line.contains("fatal"));
        let words =
            cause.or(text.lines().next()).unwrap_or("it printed nothing").split_whitespace();
        bail!("ptxas failed for {arch} ({status}): {:.300}", Vec::from_iter(words).join(" "));
    }
    std::fs::read(folder.join(output)).context("ptxas wrote nothing")
}
