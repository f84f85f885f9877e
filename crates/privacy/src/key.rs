//! The key for the digests of masked arguments. Without one, a hash would give a weak password away.

use std::fs::{DirBuilder, File};
use std::io::{Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use gpuwhy_sys::Machine;
use gpuwhy_sys::private_folder::{is_ours, user_folder};
use sha2::{Digest, Sha256};

const FILE: &str = "mask-key";

#[derive(Clone, Copy)]
pub(super) struct Key([u8; 32]);

impl Key {
    /// The key is kept in the home folder, which a cluster's nodes share, and starts as a copy of
    /// one in /tmp, which serves users without a home. A key is only written if `is_saved`, since
    /// otherwise no digest outlives this process.
    pub(super) fn of_this_user(machine: &Machine, is_saved: bool) -> Option<Self> {
        static KEY: OnceLock<Option<Key>> = OnceLock::new();
        let home = gpuwhy_blas_core::settings::cache_folder();
        let in_tmp = || Self::read_or_create(&user_folder(&machine.path("/tmp"))?, Self::random);
        let in_home =
            |folder: &PathBuf| Self::read_or_create(folder, || in_tmp().or_else(Self::random));
        *KEY.get_or_init(|| match is_saved {
            true => home.as_ref().and_then(in_home).or_else(in_tmp),
            false => home.as_deref().and_then(Self::read).or_else(Self::random),
        })
    }

    fn read(folder: &Path) -> Option<Self> {
        Some(Self(std::fs::read(folder.join(FILE)).ok()?.try_into().ok()?))
    }

    fn random() -> Option<Self> {
        let mut bytes = [0; 32];
        File::open("/dev/urandom").ok()?.read_exact(&mut bytes).ok()?;
        Some(Self(bytes))
    }

    fn read_or_create(folder: &Path, new: impl FnOnce() -> Option<Self>) -> Option<Self> {
        // Under sudo the home may be another user's.
        folder.ancestors().find_map(|above| above.metadata().ok()).filter(is_ours)?;
        let file = folder.join(FILE);
        if !file.exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder).ok()?;
            let mut temporary = tempfile::NamedTempFile::new_in(folder).ok()?;
            temporary.write_all(&new()?.0).ok()?;
            // If another gpuwhy has written a key meanwhile, that one is used.
            drop(temporary.persist_noclobber(&file));
        }
        log::debug!("the key for masked arguments is {}", file.display());
        Self::read(folder)
    }

    pub(super) fn id(&self) -> String {
        self.digest("\0")
    }

    pub(super) fn digest(&self, word: &str) -> String {
        format!("{:.8x}", Sha256::new().chain_update(self.0).chain_update(word).finalize())
    }
}
