//! What one layer of a container image adds and hides, apart from its GPU code.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;

use tar::EntryType;

use crate::Contents;
use crate::folder::is_ignored;

/// `.wh.NAME` deletes `NAME` from the lower layers, and the opaque marker deletes all its siblings.
const WHITEOUT_PREFIX: &str = ".wh.";
const OPAQUE_MARKER: &str = ".wh..wh..opq";
/// The largest real layers have a few hundred thousand members.
const MAX_MEMBERS: usize = 5_000_000;
/// Every file of a conda environment is a hard link, so there can be a few hundred thousand paths.
const MAX_PATH_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(crate) struct Layer {
    /// The hashes of paths that replace or delete whatever lower layers have at or below them.
    replaced: HashSet<u64>,
    /// The hashes of folders with an opaque marker.
    emptied: HashSet<u64>,
    /// The paths of hard links, by their target.
    pub(crate) hard_links: HashMap<String, Vec<String>>,
    /// The path and target of each link named `layer.tar`.
    layer_links: Vec<(String, String)>,
    /// The files whose presence matters: JIT cache entries and forward-compatibility drivers.
    pub(crate) notable_files: BTreeSet<String>,
    pub(crate) passwd: Option<Vec<u8>>,
    member_count: usize,
    path_bytes: usize,
}

fn hash(path: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(path)
}

/// Resolves `.` and `..`, and removes leading and trailing slashes.
pub(crate) fn normalise(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// If `path` looks like a JIT cache entry, `FOLDER/X/Y/ZZZ...` in hex, returns that folder.
pub(crate) fn cache_folder_of(path: &str) -> Option<&str> {
    let mut parts = path.rsplitn(4, '/');
    for max_digits in [16, 1, 1] {
        let part = parts.next().filter(|part| part.len() <= max_digits)?;
        if !part.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
    }
    parts.next()
}

pub(crate) fn is_compat_driver(path: &str) -> bool {
    path.contains("/compat/") && path.contains("/libcuda.so.")
}

impl Layer {
    /// Records one member of the layer's tar archive. `link` is the target of a link.
    pub(crate) fn add(
        &mut self,
        path: &str,
        kind: EntryType,
        link: Option<Cow<str>>,
    ) -> io::Result<()> {
        self.member_count += 1;
        if self.member_count > MAX_MEMBERS {
            return Err(io::Error::other("it has more than the limit of 5,000,000 members"));
        }
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        if name == OPAQUE_MARKER {
            self.emptied.insert(hash(folder));
        } else if let Some(deleted) = name.strip_prefix(WHITEOUT_PREFIX) {
            self.replaced.insert(hash(&normalise(&format!("{folder}/{deleted}"))));
        } else if kind != EntryType::Directory {
            self.replaced.insert(hash(path));
        }
        match &link {
            Some(target) if kind == EntryType::Link && !is_ignored(path) => {
                self.hard_links.entry(normalise(target)).or_default().push(path.to_owned())
            }
            Some(target) if name == "layer.tar" => {
                self.layer_links.push((path.to_owned(), normalise(&format!("{folder}/{target}"))))
            }
            None if kind.is_file()
                && (cache_folder_of(path).is_some() || is_compat_driver(path)) =>
            {
                self.notable_files.insert(path.to_owned());
            }
            _ => return Ok(()),
        }
        // The minimum allows for the overhead of storing a short path.
        self.path_bytes += (path.len() + link.map_or(0, |target| target.len())).max(128);
        if self.path_bytes > MAX_PATH_BYTES {
            return Err(io::Error::other("the paths of its links are past the limit of 64 MiB"));
        }
        Ok(())
    }

    /// Whether this layer replaces or deletes a file of a lower layer.
    pub(crate) fn hides(&self, path: &str) -> bool {
        let folders = path.match_indices('/').map(|(end, _)| &path[..end]).chain([""]);
        let is_hidden = |folder| self.replaced.contains(&folder) || self.emptied.contains(&folder);
        self.replaced.contains(&hash(path)) || folders.map(hash).any(is_hidden)
    }

    /// `docker save` stores a repeated layer as a link to the first copy. Each such link is
    /// returned as a member whose document is its target, as a JSON string.
    pub(crate) fn into_layer_links(self) -> impl Iterator<Item = (String, Contents)> {
        self.layer_links.into_iter().map(|(path, target)| {
            (path, Contents { document: serde_json::to_vec(&target).ok(), ..Contents::default() })
        })
    }
}
