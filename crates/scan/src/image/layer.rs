//! What a layer hides of the layers below it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;

use tar::EntryType;

use crate::Contents;
use crate::member::is_passed_over;

const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";
/// The largest real layers have a few hundred thousand.
const MAX_MEMBERS: usize = 5_000_000;
/// Every file of a conda environment is a hard link, of which there can be a few hundred thousand.
const MAX_REMEMBERED_BYTES: usize = 64 << 20;

/// Paths are kept as hashes, since there can be very many.
#[derive(Default)]
pub(crate) struct Layer {
    /// Files, links and whiteouts: whatever was at that path, or below it, is gone.
    replaced: HashSet<u64>,
    /// Folders whose earlier contents are gone.
    emptied: HashSet<u64>,
    /// By their target.
    pub hard_links: HashMap<String, Vec<String>>,
    /// Each as its own path and its target's.
    layer_links: Vec<(String, String)>,
    /// The files that say something of the image by being there: cache entries and compat drivers.
    pub telling_files: BTreeSet<String>,
    pub passwd: Option<Vec<u8>>,
    members: usize,
    remembered_bytes: usize,
}

fn hash(path: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    path.hash(&mut hasher);
    hasher.finish()
}

/// Without `./`, `..` and outer slashes.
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

/// The driver names its cache's entries `X/Y/ZZZ...` in hex.
pub(crate) fn cache_folder_of(path: &str) -> Option<&str> {
    let mut parts = path.rsplitn(4, '/');
    let is_hex = |part: Option<&str>, longest| {
        part.is_some_and(|part| {
            part.len() <= longest && part.bytes().all(|byte| byte.is_ascii_hexdigit())
        })
    };
    (is_hex(parts.next(), 16) && is_hex(parts.next(), 1) && is_hex(parts.next(), 1))
        .then(|| parts.next())
        .flatten()
}

pub(crate) fn is_compat_driver(path: &str) -> bool {
    path.contains("/compat/") && path.contains("/libcuda.so.")
}

impl Layer {
    pub(crate) fn note(
        &mut self,
        path: &str,
        kind: EntryType,
        target: Option<String>,
    ) -> io::Result<()> {
        self.members += 1;
        if self.members > MAX_MEMBERS {
            return Err(io::Error::other("it has more than the limit of 5,000,000 members"));
        }
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        if name == OPAQUE {
            self.emptied.insert(hash(folder));
        } else if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            self.replaced.insert(hash(&normalise(&format!("{folder}/{hidden}"))));
        } else if kind != EntryType::Directory {
            self.replaced.insert(hash(path));
        }
        let bytes = path.len() + target.as_ref().map_or(0, String::len);
        match target {
            Some(target) if kind == EntryType::Link && !is_passed_over(path) => {
                self.hard_links.entry(normalise(&target)).or_default().push(path.to_owned())
            }
            Some(target) if name == "layer.tar" => {
                self.layer_links.push((path.to_owned(), normalise(&format!("{folder}/{target}"))))
            }
            None if kind.is_file()
                && (cache_folder_of(path).is_some() || is_compat_driver(path)) =>
            {
                self.telling_files.insert(path.to_owned());
            }
            _ => return Ok(()),
        }
        // A short path costs more to keep than its letters do.
        self.remembered_bytes += bytes.max(128);
        if self.remembered_bytes > MAX_REMEMBERED_BYTES {
            return Err(io::Error::other("the paths of its links are past the limit of 64 MiB"));
        }
        Ok(())
    }

    /// Whether a file of a lower layer is gone.
    pub(crate) fn hides(&self, path: &str) -> bool {
        let folders =
            std::iter::once("").chain(path.match_indices('/').map(|(end, _)| &path[..end]));
        self.replaced.contains(&hash(path))
            || folders
                .map(hash)
                .any(|folder| self.replaced.contains(&folder) || self.emptied.contains(&folder))
    }

    /// `docker save` stores a layer that repeats as a link. It becomes a document that names its target.
    pub(crate) fn with_linked_members(
        self,
        mut members: Vec<(String, Contents)>,
    ) -> Vec<(String, Contents)> {
        let link = |(path, target): (String, String)| {
            (path, Contents { document: serde_json::to_vec(&target).ok(), ..Contents::default() })
        };
        members.extend(self.layer_links.into_iter().map(link));
        members
    }
}
