//! NVIDIA's assembler, which turns PTX into machine code.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow};
use gpuwhy_evidence::{Arch, Assembler};
use gpuwhy_fatbin::Ptx;

use crate::scratch::dying_with_us;

/// These name files of the machine that built the library, and a name from a download is not obeyed.
const FILE_OPTIONS: [&str; 5] =
    ["-o", "--output-file", "-optf", "--options-file", "--ext-desc-file"];
const MAX_MESSAGE_LETTERS: usize = 300;

pub(crate) enum Failure {
    Killed,
    Other(anyhow::Error),
}

/// Asks a program which ptxas it is.
pub fn identify(program: &Path) -> Result<Assembler> {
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

/// The first recorded option that cannot be honoured.
pub(crate) fn foreign_option(options: &str) -> Option<&str> {
    options.split_whitespace().find(|word| {
        word.contains('/') || FILE_OPTIONS.contains(&word.split('=').next().unwrap_or(word))
    })
}

/// Works in `folder`, with fixed names, so that the result is the same everywhere.
pub(crate) fn assemble(
    assembler: &Assembler,
    ptx: &Ptx,
    target: Arch,
    folder: &Path,
) -> Result<Vec<u8>, Failure> {
    // A fuzzer has no time for ptxas, and names a finished cubin in its place.
    if cfg!(fuzzing) {
        return std::fs::read(&assembler.path).map_err(|error| Failure::Other(error.into()));
    }
    let (input, output) = ("module.ptx", "module.cubin");
    let run = || {
        std::fs::create_dir_all(folder)?;
        drop(std::fs::remove_file(folder.join(output)));
        std::fs::write(folder.join(input), &ptx.text)?;
        let mut command = Command::new(&assembler.path);
        command.args(ptx.options.split_whitespace());
        command.args([&format!("-arch={target}"), "-m64", input, "-o", output]);
        dying_with_us(command.current_dir(folder).stdin(Stdio::null())).output()
    };
    let done = run().context("ptxas could not be run").map_err(Failure::Other)?;
    if done.status.signal() == Some(9) {
        return Err(Failure::Killed);
    }
    if !done.status.success() {
        let text = String::from_utf8_lossy(&done.stderr);
        let is_cause = |line: &&str| line.contains("error") || line.contains("fatal");
        let line =
            text.lines().find(is_cause).or(text.lines().next()).unwrap_or("it printed nothing");
        let words = line.split_whitespace().collect::<Vec<_>>().join(" ");
        let words: String = words.chars().take(MAX_MESSAGE_LETTERS).collect();
        return Err(Failure::Other(anyhow!(
            "ptxas failed for {target} ({}): {words}",
            done.status
        )));
    }
    std::fs::read(folder.join(output)).context("ptxas wrote nothing").map_err(Failure::Other)
}
