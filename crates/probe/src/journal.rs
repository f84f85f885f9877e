//! Puts each test on disk before it starts, so that after a lockup the next run can name it.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use gpuwhy_evidence::{Evidence, Unfinished};
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use gpuwhy_sys::machine::{Machine, list, read_start};

const PREFIX: &str = "gpuwhy-probe-";
/// One sector, which a disk writes whole or not at all.
const ENTRY_BYTES: usize = 512;
const FORMAT: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Entry {
    format: u32,
    boot_id: String,
    /// A folder may be shared by machines. A container's name changes, and a GPU can vanish, so
    /// either of these shows that the entry is this machine's.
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
    fn is_of(&self, machine: &Machine, evidence: &Evidence) -> bool {
        let mut here = evidence.gpus.iter().filter_map(|gpu| gpu.uuid.as_ref()).peekable();
        self.node == machine.name()
            || self.uuids.is_empty()
            || here.peek().is_none()
            || here.any(|uuid| self.uuids.contains(uuid))
    }
}

/// The home folder may be shared by many machines.
pub(crate) fn usual_folders(machine: &Machine) -> Vec<PathBuf> {
    let node = machine.name().unwrap_or_default().replace('/', "_");
    let in_home = machine.folder("HOME").map(|home| home.join(".cache/gpuwhy/probe").join(node));
    std::iter::once(machine.path("/var/tmp")).chain(in_home).collect()
}

fn boot_id(machine: &Machine) -> String {
    machine.read("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

impl Journal {
    pub(crate) fn create(machine: &Machine, folder: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(folder)?;
        if machine.is_real() && rustix::fs::statfs(folder)?.f_type == libc::TMPFS_MAGIC {
            return Err(io::Error::other("it is in memory, and would not outlast a reboot"));
        }
        let file = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(PermissionsExt::from_mode(0o644))
            .tempfile_in(folder)?;
        // Without locks, another run takes this one for dead and removes the file, and no more.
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

    /// A test that is stuck in the kernel may yet take the machine down, so its entry stays.
    pub(crate) fn close(mut self, is_stuck: bool) {
        if is_stuck && !self.entry.test.addresses.is_empty() {
            self.entry.test.stuck = true;
            drop(self.save());
            drop(self.file.keep());
        } else {
            // The removal may not reach the disk for a while, and the next crash is not ours.
            drop(self.write(""));
        }
    }
}

/// The tests that stuck, or were running when the machine last went down. Journals of runs that
/// were merely killed are removed, lest an ordinary reboot turn them into lockups.
pub(crate) fn unfinished(
    machine: &Machine,
    evidence: &Evidence,
    folders: &[PathBuf],
) -> Vec<Unfinished> {
    let driver_answers = evidence.host.as_ref().is_none_or(|host| host.hung_call.is_none());
    let own = rustix::process::geteuid().as_raw();
    let before_sudo = machine.variable("SUDO_UID").and_then(|id| id.parse().ok());
    let read = |path: PathBuf| {
        let found = path.symlink_metadata().ok().filter(|found| found.is_file())?;
        [Some(own), Some(0), before_sudo].contains(&Some(found.uid())).then_some(())?;
        let entry: Entry = serde_json::from_slice(&read_start(&path, 1 << 16)?).ok()?;
        (entry.format > 0 && entry.is_of(machine, evidence)).then_some(())?;
        if entry.test.stuck || entry.boot_id != boot_id(machine) {
            let needs_root = found.uid() == 0 && (own != 0 || before_sudo.is_some());
            return Some(Unfinished {
                journal: path.display().to_string(),
                needs_root,
                ..entry.test
            });
        }
        driver_answers.then_some(())?;
        flock(File::open(&path).ok()?, FlockOperation::NonBlockingLockShared).ok()?;
        drop(std::fs::remove_file(&path));
        None
    };
    let files = |folder: &PathBuf| {
        let names = list(folder).into_iter().filter(|name| name.starts_with(PREFIX));
        names.map(|name| folder.join(name)).collect::<Vec<_>>()
    };
    folders.iter().flat_map(files).filter_map(read).collect()
}
