//! Temporary folders that are removed even if gpuwhy is interrupted.
//!
//! Ctrl-C and SIGKILL skip the destructor of a [`TempDir`], and these folders can hold gigabytes of
//! half-written libraries beside the user's own. So a shell also waits to remove each one.

use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use tempfile::TempDir;

const PREFIX: &str = ".gpuwhy-scratch-";
/// `read` returns when gpuwhy's end of the pipe closes. A dying compiler may still add a file.
const CLEAN_UP: &str = r#"read _; rm -rf "$0" || { sleep 1; rm -rf "$0"; }"#;

pub(crate) struct ScratchFolder {
    folder: TempDir,
    /// `None` on a system without a shell, and when fuzzing, for speed.
    cleaner: Option<Child>,
}

impl ScratchFolder {
    pub(crate) fn inside(parent: &Path) -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        let folder = builder.prefix(PREFIX).permissions(PermissionsExt::from_mode(0o700));
        let folder = folder
            .tempdir_in(parent)
            .with_context(|| format!("cannot write in {}", parent.display()))?;
        let mut shell = Command::new("/bin/sh");
        // In a process group of its own, it does not get the terminal's Ctrl-C.
        shell.args(["-c", CLEAN_UP]).arg(folder.path()).process_group(0);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { folder, cleaner: if cfg!(fuzzing) { None } else { shell.spawn().ok() } })
    }

    pub(crate) fn in_temp_dir() -> Result<Self> {
        Self::inside(&std::env::temp_dir()).context("set TMPDIR to a folder for temporary files")
    }

    /// On the same file system as `target`, so that a file made here can be renamed to it.
    pub(crate) fn beside(target: &Path) -> Result<Self> {
        Self::inside(gpuwhy_sys::replace::folder_of(target))
    }

    pub(crate) fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }
}

impl Drop for ScratchFolder {
    fn drop(&mut self) {
        // `wait` closes the pipe first.
        drop(self.cleaner.as_mut().map(Child::wait));
    }
}

pub(crate) fn is_scratch_name(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
}
