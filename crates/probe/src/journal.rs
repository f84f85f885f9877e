//! Puts each test on disk before it starts, so that after a lockup the next run can name it.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use gpuwhy_evidence::{Evidence, Unfinished};
use gpuwhy_sys::machine::{Machine, list_paths, read_start};
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::ProbeError;

const PREFIX: &str = "gpuwhy-probe-";
/// One sector, which a disk writes whole or not at all.
const ENTRY_BYTES: usize = 512;
const FORMAT: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Entry {
    format: u32,
    boot_id: String,
    /// Machines may share a folder. A match of either the name or a UUID marks an entry as this
    /// machine's, since a container's name changes and a GPU can disappear.
    node: Option<String>,
    uuids: Vec<String>,
    #[serde(flatten)]
    test: Unfinished,
}

/// A file for each run, which is removed when the run ends.
pub(crate) struct Journal {
    file: NamedTempFile,
    entry: Entry,
}

impl Entry {
    fn is_from(&self, machine: &Machine, evidence: &Evidence) -> bool {
        let mut here = evidence.gpus.iter().filter_map(|gpu| gpu.uuid.as_ref()).peekable();
        self.node == machine.name()
            || self.uuids.is_empty()
            || here.peek().is_none()
            || here.any(|uuid| self.uuids.contains(uuid))
    }
}

/// The one in the home folder includes the host name, since many machines may share a home.
fn default_folders(machine: &Machine) -> Vec<PathBuf> {
    let node = machine.name().unwrap_or_default().replace('/', "_");
    let in_home = machine.folder("HOME").map(|home| home.join(".cache/gpuwhy/probe").join(node));
    std::iter::once(machine.path("/var/tmp")).chain(in_home).collect()
}

fn boot_id(machine: &Machine) -> String {
    machine.read("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

impl Journal {
    /// Creates it in the folder that the user chose, or else in the first usable default.
    pub(crate) fn create(machine: &Machine, chosen: Option<&Path>) -> Result<Self, ProbeError> {
        let mut failure = (PathBuf::new(), io::ErrorKind::NotFound.into());
        for folder in chosen.map_or_else(|| default_folders(machine), |path| vec![path.into()]) {
            match Self::create_in(machine, &folder) {
                Ok(journal) => return Ok(journal),
                Err(cause) => failure = (folder, cause),
            }
        }
        Err(ProbeError::Journal { folder: failure.0, cause: failure.1 })
    }

    fn create_in(machine: &Machine, folder: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(folder)?;
        if machine.is_real() && rustix::fs::statfs(folder)?.f_type == libc::TMPFS_MAGIC {
            return Err(io::Error::other("it is in memory, and would not outlast a reboot"));
        }
        let mode = PermissionsExt::from_mode(0o644);
        let file = tempfile::Builder::new().prefix(PREFIX).permissions(mode).tempfile_in(folder)?;
        // The lock shows other runs that this one is alive. Without it, they only remove the file.
        let _ = flock(&file, FlockOperation::NonBlockingLockExclusive);
        drop(File::open(folder)?.sync_all());
        let (boot_id, node) = (boot_id(machine), machine.name());
        Ok(Self { file, entry: Entry { format: FORMAT, boot_id, node, ..Entry::default() } })
    }

    pub(crate) fn begin(&mut self, test: Unfinished, evidence: &Evidence) -> io::Result<()> {
        let is_tested = |address| test.addresses.contains(&address);
        let gpus = evidence.gpus.iter().filter(|gpu| gpu.address.is_some_and(is_tested));
        self.entry.uuids = gpus.filter_map(|gpu| gpu.uuid.clone()).collect();
        self.entry.test = test;
        self.save()
    }

    fn save(&self) -> io::Result<()> {
        self.write(&serde_json::to_string(&self.entry)?)
    }

    fn write(&self, text: &str) -> io::Result<()> {
        let padded = format!("{text:width$}\n", width = ENTRY_BYTES - 1);
        self.file.as_file().write_all_at(padded.as_bytes(), 0)?;
        self.file.as_file().sync_data()
    }

    /// A test that is stuck in the kernel may still crash the machine, so its entry stays.
    pub(crate) fn close(mut self, is_stuck: bool) {
        if is_stuck && !self.entry.test.addresses.is_empty() {
            self.entry.test.stuck = true;
            drop(self.save());
            drop(self.file.keep());
        } else {
            // Blank it: the removal reaches the disk later, and a crash until then is not our test's.
            drop(self.write(""));
        }
    }
}

/// The tests that got stuck, or were running when the machine went down. The journals of runs that
/// were only killed are removed, or they would look like lockups after an ordinary reboot.
pub(crate) fn unfinished(
    machine: &Machine,
    evidence: &Evidence,
    chosen: Option<&Path>,
) -> Vec<Unfinished> {
    let driver_answers = evidence.host.as_ref().is_none_or(|host| host.hung_call.is_none());
    let user = rustix::process::geteuid().as_raw();
    let sudo_user = machine.variable("SUDO_UID").and_then(|id| id.parse().ok());
    let read = |path: PathBuf| {
        let owner = path.symlink_metadata().ok().filter(|file| file.is_file())?.uid();
        // Anyone can write to /var/tmp, and must not be able to fake a lockup.
        if ![Some(user), Some(0), sudo_user].contains(&Some(owner)) {
            return None;
        }
        let entry = serde_json::from_slice::<Entry>(&read_start(&path, 1 << 16)?).ok();
        let entry = entry.filter(|entry| entry.format > 0 && entry.is_from(machine, evidence))?;
        if entry.test.stuck || entry.boot_id != boot_id(machine) {
            let needs_root = owner == 0 && (user != 0 || sudo_user.is_some());
            let journal = path.display().to_string();
            return Some(Unfinished { journal, needs_root, ..entry.test });
        }
        // A run that is still alive holds its lock.
        let is_unlocked = |file| flock(file, FlockOperation::NonBlockingLockShared).is_ok();
        if driver_answers && File::open(&path).is_ok_and(is_unlocked) {
            drop(std::fs::remove_file(&path));
        }
        None
    };
    let folders = chosen.map(PathBuf::from).into_iter().chain(default_folders(machine));
    folders.flat_map(|folder| list_paths(&folder, PREFIX)).filter_map(read).collect()
}
