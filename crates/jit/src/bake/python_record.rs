//! Updates a Python package's RECORD file, since pip and uv uninstall only the files that it lists.
//!
//! It is CSV with a path, a hash and a size. It is edited line by line, so that the other rows keep
//! their quoting and line endings.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::Engine;
use gpuwhy_sys::machine::list_paths;
use gpuwhy_sys::replace::{copy_attributes, folder_of, sync_and_rename, with_canonical_parent};
use sha2::{Digest, Sha256};

use super::backup::Backup;
use super::files;
use crate::scratch::ScratchFolder;

fn path_in(row: &str) -> String {
    let field = row.rsplitn(3, ',').nth(2).unwrap_or_default();
    let quoted = field.strip_prefix('"').and_then(|inner| inner.strip_suffix('"'));
    quoted.map_or_else(|| field.to_owned(), |inner| inner.replace("\"\"", "\""))
}

/// A row that lists `file` as `path`, with the line ending of `old_row`.
fn row(path: &str, file: &Path, old_row: &str) -> io::Result<String> {
    let mut hasher = Sha256::new();
    let bytes = io::copy(&mut File::open(file)?, &mut hasher)?;
    let hash = base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(hasher.finalize());
    let field = match path.contains([',', '"']) {
        true => format!("\"{}\"", path.replace('"', "\"\"")),
        false => path.to_owned(),
    };
    let ending = if old_row.ends_with("\r\n") { "\r\n" } else { "\n" };
    Ok(format!("{field},sha256={hash},{bytes}{ending}"))
}

/// Updates a wheel's RECORD. `baked` maps the name of each changed member to its new file.
pub(super) fn update_rows(record: &str, baked: &BTreeMap<String, PathBuf>) -> io::Result<String> {
    let updated = |old: &str| match baked.get_key_value(&path_in(old)) {
        Some((path, file)) => row(path, file, old),
        None => Ok(old.to_owned()),
    };
    record.split_inclusive('\n').map(updated).collect()
}

/// The RECORDs that could list `file`: those in the folders above it, and in their `site-packages`,
/// which covers a program in an environment's `bin`.
fn candidate_records(file: &Path) -> BTreeSet<PathBuf> {
    let sites_of = |prefix: &Path| {
        let pythons =
            ["lib", "lib64"].map(|lib| list_paths(&prefix.join(lib), "")).into_iter().flatten();
        pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site)))
    };
    let above = file.ancestors().skip(1);
    let sites = above.flat_map(|folder| sites_of(folder).chain([folder.to_owned()]));
    let packages =
        sites.filter_map(|site| site.canonicalize().ok()).flat_map(|site| list_paths(&site, ""));
    let is_metadata = |folder: &PathBuf| folder.extension().is_some_and(|end| end == "dist-info");
    packages.filter(is_metadata).map(|folder| folder.join("RECORD")).collect()
}

/// Updates the rows for an installed file and for its backups.
pub(super) fn update_installed(file: &Path) -> Result<()> {
    // The file itself is not resolved, since it may be a link into a package cache.
    let Some(file) = with_canonical_parent(file) else { return Ok(()) };
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    for record in candidate_records(&file) {
        if std::fs::read_to_string(&record).is_ok_and(|rows| rows.contains(&*name)) {
            rewrite(&record, &file)
                .with_context(|| format!("cannot update {}", record.display()))?;
        }
    }
    Ok(())
}

fn rewrite(record: &Path, file: &Path) -> Result<()> {
    let _lock = files::lock(record)?;
    let (site, backups) = (folder_of(folder_of(record)), Backup::files_of(file));
    let refers_to = |path: &Path, target: &Path| {
        path.file_name() == target.file_name()
            && with_canonical_parent(&site.join(path)).as_deref() == Some(target)
    };
    let (before, mut after) = (std::fs::read_to_string(record)?, String::new());
    for old in before.split_inclusive('\n') {
        let path = PathBuf::from(path_in(old));
        if refers_to(&path, file) {
            let all = [file].into_iter().chain(backups.iter().map(PathBuf::as_path));
            for existing in all.filter(|path| path.exists()) {
                let listed = path.with_file_name(existing.file_name().unwrap_or_default());
                after += &row(&listed.to_string_lossy(), existing, old)?;
            }
        } else if !backups.iter().any(|backup| refers_to(&path, backup)) {
            after += old;
        }
    }
    if after == before {
        return Ok(());
    }
    let scratch = ScratchFolder::beside(record)?;
    let draft = scratch.join("RECORD");
    std::fs::write(&draft, after)?;
    copy_attributes(record, &draft)?;
    sync_and_rename(&draft, record)
}
