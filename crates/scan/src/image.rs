//! Container images, as `docker save` archives or OCI layouts. In a stream the manifest can come
//! after the layers, so each layer is scanned as it arrives, and they are stacked at the end.

use std::io::Read;
use std::path::Path;

use gpuwhy_evidence::Binary;
use gpuwhy_fatbin::read_head;

use crate::contents::Problem;
use crate::image_config::ConfigFile;
use crate::layer::Layer;
use crate::manifest::{self, Manifest, Members, parse_member};
use crate::{Contents, Context, FileSlice};

const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
pub(crate) const PASSWD: &str = "etc/passwd";
/// Docker's and OCI's top-level manifests, each with a key that tells it from other such files.
const MANIFESTS: [(&str, &str); 2] =
    [("manifest.json", "\"Layers\""), ("index.json", "\"manifests\"")];

pub(crate) fn is_unpacked_image(folder: &Path) -> bool {
    let has = |name| folder.join(name).is_file();
    has("oci-layout") && has("index.json") || has("manifest.json") && has("repositories")
}

/// Whether this member makes its tar archive an image.
pub(crate) fn is_manifest(member: &str, found: &Contents) -> bool {
    let text = found.document.as_deref().unwrap_or_default();
    let has_key = |key: &str| memchr::memmem::find(text, key.as_bytes()).is_some();
    MANIFESTS.iter().any(|(name, key)| member == *name && has_key(key))
}

fn is_blob(member: &str) -> bool {
    member.starts_with("blobs/sha") && member.matches('/').count() == 2
}

fn has_manifest_name(member: &str) -> bool {
    MANIFESTS.iter().any(|(name, _)| member == *name)
}

fn may_be_document(member: &str) -> bool {
    let digest = member.trim_start_matches("sha256:").trim_end_matches(".json");
    let is_digest = digest.len() == 64 && digest.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_digest || is_blob(member) || has_manifest_name(member) || member == PASSWD
}

/// A blob's name does not say whether it is JSON or a layer, so its first bytes decide.
fn is_document(member: &str, head: &[u8]) -> bool {
    member == PASSWD || matches!(head.trim_ascii_start(), [b'{' | b'[', ..]) && !head.contains(&0)
}

impl Context<'_> {
    /// Scans a member of what may be an image. `name` is its full path in the report.
    pub(crate) fn scan_member(self, mut slice: FileSlice, member: &str, name: &str) -> Contents {
        let (length, head) = (slice.len(), || read_head(slice.clone()));
        if may_be_document(member) && head().is_ok_and(|head| is_document(member, &head)) {
            return self.scan_member_stream(&mut slice, length, member, name);
        }
        Self { is_blob: is_blob(member), ..self }.scan_slice(slice, name)
    }

    pub(crate) fn scan_member_stream(
        self,
        reader: &mut dyn Read,
        length: u64,
        member: &str,
        name: &str,
    ) -> Contents {
        if !may_be_document(member) {
            return self.scan_stream(reader, length, name);
        }
        Contents::or_error(name, || {
            let mut text = read_head(&mut *reader)?;
            let reason = if !is_document(member, &text) {
                let context = Self { is_blob: is_blob(member), ..self };
                return Ok(context.scan_stream(&mut text.as_slice().chain(reader), length, name));
            } else if length > MAX_DOCUMENT_BYTES {
                "it is past the limit of 4 MiB for an image's document"
            } else if !self.budget.reserve_document(length) {
                "it is past the limit of 64 MiB for all of an image's documents"
            } else {
                reader.read_to_end(&mut text)?;
                return Ok(Contents { document: Some(text), ..Contents::default() });
            };
            // The start of an oversized manifest still shows that the archive is an image.
            let document = has_manifest_name(member).then_some(text);
            Ok(Contents { document, ..Contents::skipped(name, reason) })
        })
    }
}

fn broken_image(name: &str, reason: String) -> Contents {
    Contents::error(name, format!("it is a container image, but {reason}"))
}

/// Combines the scanned members of the archive or folder `name` into the images that it lists.
pub(crate) fn assemble(name: &str, members: &Members) -> Contents {
    let manifests = match manifest::read_all(members) {
        Ok(manifests) => manifests,
        Err(reason) => return broken_image(name, reason),
    };
    let images = (1..).zip(&manifests).map(|(number, manifest)| {
        let label = manifest.label.clone().unwrap_or_else(|| format!("image {number}"));
        let image = if manifests.len() == 1 { name.to_owned() } else { format!("{name}[{label}]") };
        stack_layers(name, &image, manifest, members)
    });
    images.sum()
}

/// Keeps what a container would see, going from the top layer down.
fn stack_layers(name: &str, image: &str, manifest: &Manifest, members: &Members) -> Contents {
    let (mut contents, mut notable_files) = (Contents::default(), Vec::new());
    let (mut upper_layers, mut passwd) = (Vec::<&Layer>::new(), None);
    for member in manifest.layers.iter().rev() {
        // A repeated layer is a link to the first copy, stored with that path as a JSON string.
        let member = parse_member(members, member).unwrap_or_else(|_| member.clone());
        // A file in a layer was scanned as `archive!member!file`, and is reported as `image!file`.
        let prefix = format!("{member}!");
        let file_in_layer = |path: &str| Some(path.split_once(&prefix)?.1.to_owned());
        let is_visible = |file: &str| {
            !upper_layers.iter().any(|upper| upper.hides(file.split('!').next().unwrap_or(file)))
        };
        let found = members.get(&member);
        for problem in found.iter().flat_map(|found| &found.problems) {
            match file_in_layer(&problem.path) {
                Some(file) if is_visible(&file) => {
                    let path = format!("{image}!{file}");
                    contents.problems.push(Problem { path, ..problem.clone() });
                }
                Some(_) => {}
                None => {
                    contents.add_error(name, format!("in its layer {member}, {}", problem.reason))
                }
            }
        }
        let Some(Contents { binaries, layer: Some(layer), .. }) = found else {
            contents
                .add_error(name, format!("its layer {member} is missing, or is not a tar file"));
            continue;
        };
        for binary in binaries {
            let Some(file) = file_in_layer(&binary.path) else { continue };
            let links = layer.hard_links.get(&file).into_iter().flatten();
            let visible = [&file].into_iter().chain(links).filter(|file| is_visible(file));
            // conda hard-links each installed file to its package cache. Report the installed path.
            if let Some(file) = visible.min_by_key(|file| Binary::is_in_package_cache(file)) {
                let (path, found_in) = (format!("{image}!{file}"), Some(image.to_owned()));
                contents.binaries.push(Binary { path, found_in, ..binary.clone() });
            }
        }
        notable_files.extend(layer.notable_files.iter().filter(|file| is_visible(file)));
        passwd = passwd.or(layer.passwd.as_deref().filter(|_| is_visible(PASSWD)));
        upper_layers.push(layer);
    }
    match parse_member::<ConfigFile>(members, &manifest.config) {
        Ok(config) => contents.images.push(config.into_image(image, passwd, &notable_files)),
        Err(reason) => contents.merge(broken_image(name, reason)),
    }
    contents
}
