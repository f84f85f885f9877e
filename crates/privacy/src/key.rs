//! The key of the digests of masked arguments. A plain hash of a password could be guessed.

use std::fs::DirBuilder;
use std::io::{Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use sha2::{Digest, Sha256};

use gpuwhy_sys::Machine;
use gpuwhy_sys::private_folder::{is_ours, own_corner};

const FILE: &str = "mask-key";

#[derive(Clone, Copy)]
pub(super) struct Key([u8; 32]);

impl Key {
    /// The one in the home serves a cluster's nodes. It starts as a copy of the one in /tmp, which
    /// serves a user without a home. Only digests that are to be saved are worth writing one for.
    pub(super) fn of_this_user(machine: &Machine, is_saved: bool) -> Option<Self> {
        static KEY: OnceLock<Option<Key>> = OnceLock::new();
        let home = gpuwhy_blas_core::settings::cache_folder();
        let of_machine = || Self::kept_in(&own_corner(&machine.path("/tmp"))?, Self::random);
        let at_home =
            |folder: &PathBuf| Self::kept_in(folder, || of_machine().or_else(Self::random));
        *KEY.get_or_init(|| match is_saved {
            true => home.as_ref().and_then(at_home).or_else(of_machine),
            false => home.as_deref().and_then(Self::read).or_else(Self::random),
        })
    }

    fn read(folder: &Path) -> Option<Self> {
        Some(Self(std::fs::read(folder.join(FILE)).ok()?.try_into().ok()?))
    }

    fn random() -> Option<Self> {
        let mut bytes = [0; 32];
        std::fs::File::open("/dev/urandom")
            .and_then(|mut source| source.read_exact(&mut bytes))
            .ok()?;
        Some(Self(bytes))
    }

    fn kept_in(folder: &Path, new: impl FnOnce() -> Option<Self>) -> Option<Self> {
        // Under sudo the home may be another user's.
        folder.ancestors().find_map(|above| above.metadata().ok()).filter(is_ours)?;
        let file = folder.join(FILE);
        if !file.exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder).ok()?;
            let mut draft = tempfile::NamedTempFile::new_in(folder).ok()?;
            draft.write_all(&new()?.0).ok()?;
            // Another gpuwhy may have been quicker.
            drop(draft.persist_noclobber(&file));
        }
        Self::read(folder)
    }

    pub(super) fn id(&self) -> String {
        self.digest("\0")
    }

    pub(super) fn digest(&self, word: &str) -> String {
        format!("{:.8x}", Sha256::new().chain_update(self.0).chain_update(word).finalize())
    }
}
