//! A temporary folder that only this user can write to, from which a job can load a library.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, StatVfsMountFlags};
use rustix::process::geteuid;
use tempfile::TempDir;

use crate::Machine;

const OWNER_ONLY: u32 = 0o700;
const WRITABLE_BY_ALL: u32 = 0o002;
const STICKY: u32 = 0o1000;

/// It is removed when dropped.
pub struct PrivateFolder {
    folder: TempDir,
    /// The memfd files that the folder links to, if it is on a noexec mount.
    in_memory: Vec<File>,
}

impl PrivateFolder {
    /// Tries each temporary directory until `populate` succeeds. Those that are noexec or unsafe for
    /// root come last. If all fail, the first error is returned.
    pub fn create<T>(machine: &Machine, populate: impl Fn(Self) -> io::Result<T>) -> io::Result<T> {
        let named =
            ["TMPDIR", "XDG_RUNTIME_DIR"].into_iter().filter_map(|name| machine.folder(name));
        let usual = ["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from);
        let mut places: Vec<PathBuf> = named.chain(usual).collect();
        places.sort_by_cached_key(|place| (is_unsafe_for_root(place), !allows_exec(place)));
        let mut attempts = places.iter().map(|place| populate(Self::inside(place)?));
        let first = attempts.next().unwrap_or(Err(io::ErrorKind::NotFound.into()));
        first.or_else(|error| attempts.find_map(Result::ok).ok_or(error))
    }

    fn inside(place: &Path) -> io::Result<Self> {
        let place = std::path::absolute(place)?;
        let mut builder = tempfile::Builder::new();
        builder.prefix("gpuwhy-").permissions(PermissionsExt::from_mode(OWNER_ONLY));
        let folder = builder.tempdir_in(user_folder(&place).unwrap_or(place))?;
        Ok(Self { folder, in_memory: Vec::new() })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// On a noexec mount the file is a link to a memfd, and works only while this process lives.
    pub fn add_library(&mut self, name: &str, library: &[u8]) -> io::Result<PathBuf> {
        let file = self.path().join(name);
        if allows_exec(self.path()) {
            return std::fs::write(&file, library).map(|()| file);
        }
        let explain = |error| io::Error::other(format!("temporary folders are noexec: {error}"));
        let mut memory =
            File::from(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC).map_err(explain)?);
        memory.write_all(library)?;
        // In a PID namespace, /proc may know this process by another number.
        let process = std::fs::canonicalize("/proc/self")?;
        std::os::unix::fs::symlink(process.join(format!("fd/{}", memory.as_raw_fd())), &file)?;
        self.in_memory.push(memory);
        Ok(file)
    }
}

pub fn allows_exec(folder: &Path) -> bool {
    rustix::fs::statvfs(folder).is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

/// Whether nobody but this user, or their group, can put a file there.
pub fn is_ours(folder: &std::fs::Metadata) -> bool {
    folder.uid() == geteuid().as_raw() && folder.mode() & WRITABLE_BY_ALL == 0
}

/// Whether we are root and another user could replace a folder on the path to `place`. Under sudo,
/// HOME or TMPDIR can be such a path, and that user could then make root load their code.
pub fn is_unsafe_for_root(place: &Path) -> bool {
    let is_exposed = |found: std::fs::Metadata| {
        found.uid() != 0 || found.mode() & (WRITABLE_BY_ALL | STICKY) == WRITABLE_BY_ALL
    };
    let real = place.ancestors().find_map(|path| path.canonicalize().ok()).unwrap_or_default();
    let mut ancestors = place.ancestors().chain(real.ancestors());
    geteuid().is_root() && ancestors.any(|path| path.metadata().is_ok_and(is_exposed))
}

/// This user's permanent subfolder of `place`, if `place` is world-writable. A job can outlive gpuwhy
/// with the library's path in its variables, and this keeps other users from recreating that path.
pub fn user_folder(place: &Path) -> Option<PathBuf> {
    place.metadata().ok().filter(|found| found.mode() & WRITABLE_BY_ALL != 0)?;
    let folder = place.join(format!("gpuwhy-user-{}", geteuid().as_raw()));
    // It may be there already, and its owner is checked either way.
    drop(DirBuilder::new().mode(OWNER_ONLY).create(&folder));
    folder.symlink_metadata().is_ok_and(|found| found.is_dir() && is_ours(&found)).then_some(folder)
}
