//! A Python package's RECORD, which lists its files. pip and uv uninstall just what it lists.
//! It is CSV: a path, which may be quoted, its hash and its size.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::Engine;
use sha2::{Digest, Sha256};

use super::backup::Backup;
use super::files;
use crate::Scratch;
use crate::replace::{copy_attributes, folder_of, place_of, put_in_place};

fn path_in(row: &str) -> String {
    let field = row.rsplitn(3, ',').nth(2).unwrap_or_default();
    let quoted = field.strip_prefix('"').and_then(|inner| inner.strip_suffix('"'));
    quoted.map_or_else(|| field.to_owned(), |inner| inner.replace("\"\"", "\""))
}

/// A row for `path` with the contents of `file`, and the line ending of the row `like`.
fn row(path: &str, file: &Path, like: &str) -> io::Result<String> {
    let mut hasher = Sha256::new();
    let bytes = io::copy(&mut File::open(file)?, &mut hasher)?;
    let hash = base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(hasher.finalize());
    let field = match path.contains([',', '"']) {
        true => format!("\"{}\"", path.replace('"', "\"\"")),
        false => path.to_owned(),
    };
    let ending = if like.ends_with("\r\n") { "\r\n" } else { "\n" };
    Ok(format!("{field},sha256={hash},{bytes}{ending}"))
}

/// `baked` has the new file of each member that changes.
pub(crate) fn of_wheel(record: &str, baked: &BTreeMap<String, PathBuf>) -> io::Result<String> {
    let updated = |old: &str| match baked.get_key_value(&path_in(old)) {
        Some((path, file)) => row(path, file, old),
        None => Ok(old.to_owned()),
    };
    record.split_inclusive('\n').map(updated).collect()
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Those that could list a file: of the folders above it, and for one in `bin`, of that environment.
fn records_around(file: &Path) -> BTreeSet<PathBuf> {
    let sites_of = |prefix: &Path| {
        let pythons = ["lib", "lib64"].map(|lib| children(&prefix.join(lib))).into_iter().flatten();
        pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site)))
    };
    let above = file.ancestors().skip(1);
    let sites = above.flat_map(|folder| sites_of(folder).chain([folder.to_owned()]));
    let packages =
        sites.filter_map(|site| site.canonicalize().ok()).flat_map(|site| children(&site));
    let is_metadata = |folder: &PathBuf| folder.extension().is_some_and(|end| end == "dist-info");
    packages.filter(is_metadata).map(|folder| folder.join("RECORD")).collect()
}

/// Makes the RECORD of an installed file's package true of that file and of its backups.
pub(crate) fn update_installed(file: &Path) -> Result<()> {
    // It may be a link into a package cache.
    let Some(file) = place_of(file) else { return Ok(()) };
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    for record in records_around(&file) {
        if std::fs::read_to_string(&record).is_ok_and(|rows| rows.contains(&*name)) {
            rewrite(&record, &file)
                .with_context(|| format!("cannot update {}", record.display()))?;
        }
    }
    Ok(())
}

fn rewrite(record: &Path, file: &Path) -> Result<()> {
    let _turn = files::take_turn(record)?;
    let (site, backups) = (folder_of(folder_of(record)), Backup::files_of(file));
    let names = |path: &Path, target: &Path| {
        path.file_name() == target.file_name()
            && place_of(&site.join(path)).as_deref() == Some(target)
    };
    let (before, mut after) = (std::fs::read_to_string(record)?, String::new());
    for old in before.split_inclusive('\n') {
        let path = PathBuf::from(path_in(old));
        if names(&path, file) {
            for own in std::iter::once(file).chain(backups.iter().map(PathBuf::as_path)) {
                if own.exists() {
                    let listed = path.with_file_name(own.file_name().unwrap_or_default());
                    after += &row(&listed.to_string_lossy(), own, old)?;
                }
            }
        } else if !backups.iter().any(|backup| names(&path, backup)) {
            after += old;
        }
    }
    if after == before {
        return Ok(());
    }
    let scratch = Scratch::beside(record)?;
    let made = scratch.path("RECORD");
    std::fs::write(&made, after)?;
    copy_attributes(record, &made)?;
    put_in_place(&made, record)
}
