//! Private folders that go away however gpuwhy ends.
//!
//! A small child process makes each one, and removes it when its input closes. That also covers
//! SIGKILL, which no handler could.
#![cfg_attr(fuzzing, allow(unused_imports))]

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::replace::folder_of;

/// The hidden subcommand that the child runs.
pub const SCRATCH_COMMAND: &str = "__scratch";
const PREFIX: &str = ".gpuwhy-scratch-";
/// Then it has outlived its child too, as when a container is killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

pub struct Scratch {
    path: PathBuf,
    #[cfg(not(fuzzing))]
    keeper: Child,
}

impl Scratch {
    /// A process for each input would take most of a fuzzer's time.
    #[cfg(fuzzing)]
    pub(crate) fn inside(folder: &Path) -> Result<Self> {
        Ok(Self { path: tempfile::tempdir_in(folder)?.keep() })
    }

    #[cfg(not(fuzzing))]
    pub(crate) fn inside(folder: &Path) -> Result<Self> {
        let mut keeper = Command::new(std::env::current_exe()?)
            .arg(SCRATCH_COMMAND)
            .arg(std::path::absolute(folder)?)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .context("cannot start a helper process")?;
        let mut answer = Vec::new();
        BufReader::new(keeper.stdout.take().context("no pipe")?).read_until(0, &mut answer)?;
        let is_path = answer.pop_if(|last| *last == 0).is_some();
        let scratch = Self { path: OsString::from_vec(answer).into(), keeper };
        if !is_path {
            bail!("cannot write in {}: {}", folder.display(), scratch.path.display());
        }
        Ok(scratch)
    }

    pub fn temporary() -> Result<Self> {
        Self::inside(&std::env::temp_dir()).context("set TMPDIR to a folder for temporary files")
    }

    /// On the file system of `target`, so that what is made here can be renamed to it.
    pub(crate) fn beside(target: &Path) -> Result<Self> {
        Self::inside(folder_of(target))
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Waiting closes its input first.
        #[cfg(not(fuzzing))]
        drop(self.keeper.wait());
        #[cfg(fuzzing)]
        drop(std::fs::remove_dir_all(&self.path));
    }
}

pub(crate) fn is_in_scratch(path: &Path) -> bool {
    path.iter().any(|part| part.as_bytes().starts_with(PREFIX.as_bytes()))
}

/// The child's whole life. It answers with the folder's path and a NUL, or with an error.
pub fn serve_scratch(parent: &Path) -> io::Result<()> {
    let mut out = io::stdout();
    let private = PermissionsExt::from_mode(0o700);
    let folder =
        match tempfile::Builder::new().prefix(PREFIX).permissions(private).tempdir_in(parent) {
            Ok(folder) => folder.keep(),
            Err(error) => {
                let cause = error.to_string();
                out.write_all(cause.split(" at path").next().unwrap_or_default().as_bytes())?;
                return out.flush();
            }
        };
    let told = out.write_all(&[folder.as_os_str().as_bytes(), b"\0"].concat());
    if told.and_then(|()| out.flush()).is_ok() {
        remove_abandoned(parent);
        drop(io::copy(&mut io::stdin(), &mut io::sink()));
    }
    // A compiler that is just dying may still add a file.
    for _ in 0..20 {
        if std::fs::remove_dir_all(&folder).is_ok() || !folder.exists() {
            break;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

fn remove_abandoned(parent: &Path) {
    for entry in parent.read_dir().into_iter().flatten().flatten() {
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if is_in_scratch(entry.file_name().as_ref()) && age() > Some(ABANDONED_AFTER) {
            drop(std::fs::remove_dir_all(entry.path()));
        }
    }
}

/// Has a compiler killed when the thread that starts it ends, and so when gpuwhy does.
#[allow(unsafe_code)]
pub(crate) fn dying_with_us(command: &mut Command) -> &mut Command {
    use rustix::process::{Signal, set_parent_process_death_signal};
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) }
}
