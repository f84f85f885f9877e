//! Container images. The manifest can come after the layers, so each layer is scanned as it comes,
//! and they are stacked at the end.

mod layer;
mod manifest;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use gpuwhy_evidence::{Binary, Evidence, Fact, FindingId, Image, Quote, Skipped, redact};

pub(crate) use layer::{Layer, normalise};
use manifest::{Configuration, Recipe, Settings};

use super::Contents;
use super::contents::Problem;
use super::member::{Context, Slice, head_of};

const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
pub(crate) const PASSWD: &str = "etc/passwd";
const TOP_DOCUMENTS: [&str; 2] = ["manifest.json", "index.json"];
const JIT_VARIABLES: [&str; 6] = [
    "CUDA_CACHE_DISABLE",
    "CUDA_CACHE_MAXSIZE",
    "CUDA_CACHE_MAX_SIZE",
    "CUDA_CACHE_PATH",
    "CUDA_FORCE_PTX_JIT",
    "CUDA_DISABLE_PTX_JIT",
];

type Members = BTreeMap<String, Contents>;

pub(crate) fn is_unpacked(folder: &Path) -> bool {
    let has = |name| folder.join(name).is_file();
    has("oci-layout") && has("index.json") || has("manifest.json") && has("repositories")
}

/// Whether these members of a tar archive make an image. Other things have a manifest.json too.
pub(crate) fn is_among(members: &[(String, Contents)]) -> bool {
    let says = |name: &str, key: &str| {
        let documents = members
            .iter()
            .filter(|(inner, _)| inner == name)
            .filter_map(|(_, found)| found.document.as_ref());
        documents.into_iter().any(|text| memchr::memmem::find(text, key.as_bytes()).is_some())
    };
    says("manifest.json", "\"Layers\"") || says("index.json", "\"manifests\"")
}

fn is_blob(inner: &str) -> bool {
    inner.starts_with("blobs/sha") && inner.matches('/').count() == 2
}

fn is_named_like_a_document(inner: &str) -> bool {
    let by_digest = inner.trim_start_matches("sha256:").trim_end_matches(".json");
    let is_digest = by_digest.len() == 64 && by_digest.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_blob(inner) || is_digest || TOP_DOCUMENTS.contains(&inner)
}

/// A user's home by name or by number, as the runtime looks it up.
fn home_in(passwd: &[u8], user: &str) -> Option<String> {
    String::from_utf8_lossy(passwd).lines().find_map(|line| {
        let fields: Vec<&str> = line.split(':').collect();
        let home = fields.get(5).filter(|home| !home.is_empty())?;
        [fields[0], fields[2]].contains(&user).then(|| home.to_string())
    })
}

fn starts_like_json(head: &[u8]) -> bool {
    matches!(head.trim_ascii_start().first(), Some(b'{' | b'[')) && !head.contains(&0)
}

impl Context<'_> {
    pub(crate) fn image_member(self, mut slice: Slice, inner: &str, name: &str) -> Contents {
        let is_json = || head_of(slice.clone()).is_ok_and(|head| starts_like_json(&head));
        if inner == PASSWD || is_named_like_a_document(inner) && is_json() {
            let length = slice.len();
            return self.image_stream(&mut slice, length, inner, name);
        }
        Self { may_be_archive: is_blob(inner), ..self }.slice(slice, name)
    }

    pub(crate) fn image_stream(
        self,
        reader: &mut dyn Read,
        length: u64,
        inner: &str,
        name: &str,
    ) -> Contents {
        if !is_named_like_a_document(inner) && inner != PASSWD {
            return self.stream(reader, length, name);
        }
        let mut text = match head_of(&mut *reader) {
            Ok(head) => head,
            Err(error) => return Contents::problem(name, error),
        };
        if !starts_like_json(&text) && inner != PASSWD {
            let context = Self { may_be_archive: is_blob(inner), ..self };
            return context.stream(&mut text.as_slice().chain(reader), length, name);
        }
        let limit = match length {
            ..=MAX_DOCUMENT_BYTES if self.budget.keep(length) => {
                return match reader.read_to_end(&mut text) {
                    Ok(_) => Contents { document: Some(text), ..Contents::default() },
                    Err(error) => Contents::problem(name, error),
                };
            }
            ..=MAX_DOCUMENT_BYTES => {
                "it is past the limit of 64 MiB for all of an image's documents"
            }
            _ => "it is past the limit of 4 MiB for an image's document",
        };
        // The start of a manifest still shows that this is an image.
        let document = TOP_DOCUMENTS.contains(&inner).then_some(text);
        Contents { document, ..Contents::harmless(name, limit) }
    }
}

pub(crate) fn assemble(name: &str, members: Vec<(String, Contents)>) -> Contents {
    let members: Members = members.into_iter().collect();
    let recipes = match manifest::recipes(&members) {
        Ok(recipes) => recipes,
        Err(reason) => {
            return Contents::problem(name, format!("it is a container image, but {reason}"));
        }
    };
    let mut contents = Contents::default();
    for (number, recipe) in (1..).zip(&recipes) {
        let label = recipe.label.clone().unwrap_or_else(|| format!("image {number}"));
        let path = if recipes.len() == 1 { name.to_owned() } else { format!("{name}[{label}]") };
        contents.absorb(stack(name, path, recipe, &members));
    }
    contents
}

/// The file system that a container of this image would see.
fn stack(name: &str, path: String, recipe: &Recipe, members: &Members) -> Contents {
    let (mut contents, mut telling_files) = (Contents::default(), Vec::new());
    let (mut above, mut passwd) = (Vec::<&Layer>::new(), None);
    for member in recipe.layers.iter().rev() {
        let member =
            &manifest::document::<String>(members, member).unwrap_or_else(|_| member.clone());
        let found = members.get(member);
        // What was found in a layer is named `image!member!file`.
        let within = |shown: &str| {
            shown.split_once(&format!("{member}!")).map(|(_, inner)| inner.to_owned())
        };
        let is_visible = |inner: &str| {
            !above.iter().any(|upper| upper.hides(inner.split('!').next().unwrap_or_default()))
        };
        for problem in found.iter().flat_map(|found| &found.problems) {
            match within(&problem.path) {
                Some(inner) if !is_visible(&inner) => {}
                Some(inner) => contents.problems.push(Problem {
                    path: format!("{path}!{inner}"),
                    reason: problem.reason.clone(),
                    ..*problem
                }),
                None => contents.absorb(Contents::problem(
                    name,
                    format!("in its layer {member}, {}", problem.reason),
                )),
            }
        }
        let Some((found, layer)) = found.and_then(|found| Some((found, found.layer.as_deref()?)))
        else {
            contents.absorb(Contents::problem(
                name,
                format!("its layer {member} is missing, or is no tar archive"),
            ));
            continue;
        };
        for (binary, inner) in
            found.binaries.iter().filter_map(|binary| Some((binary, within(&binary.path)?)))
        {
            let links = layer.hard_links.get(&inner).into_iter().flatten();
            if let Some(inner) = std::iter::once(&inner)
                .chain(links)
                .filter(|inner| is_visible(inner))
                .min_by_key(|inner| Binary::is_in_package_cache(inner))
            {
                contents.binaries.push(Binary {
                    path: format!("{path}!{inner}"),
                    found_in: Some(path.clone()),
                    ..binary.clone()
                });
            }
        }
        telling_files.extend(layer.telling_files.iter().filter(|file| is_visible(file)));
        passwd = passwd.or(layer.passwd.as_deref().filter(|_| is_visible(PASSWD)));
        above.push(layer);
    }
    match manifest::document::<Configuration>(members, &recipe.configuration) {
        Ok(configuration) => configure(
            path,
            configuration.config.unwrap_or_default(),
            passwd,
            &telling_files,
            &mut contents,
        ),
        Err(reason) => contents
            .absorb(Contents::problem(name, format!("it is a container image, but {reason}"))),
    }
    contents
}

fn configure(
    path: String,
    settings: Settings,
    passwd: Option<&[u8]>,
    telling_files: &[&String],
    contents: &mut Contents,
) {
    let variables: BTreeMap<&str, &str> =
        settings.env.iter().flatten().filter_map(|variable| variable.split_once('=')).collect();
    let get = |name: &str| {
        variables
            .get(name)
            .filter(|value| !value.is_empty())
            .map(|value| redact::secrets(value).into_owned())
    };
    let user = settings.user.as_deref().and_then(|user| user.split(':').next());
    let user = user.filter(|user| !user.is_empty()).unwrap_or("0");
    let home = get("HOME").or_else(|| home_in(passwd?, user)).unwrap_or_else(|| match user {
        "root" | "0" => "/root".to_owned(),
        // Docker gives a user that it cannot look up no home.
        _ if user.parse::<u32>().is_ok() => "/".to_owned(),
        _ => format!("/home/{user}"),
    });
    let cache_path = get("CUDA_CACHE_PATH")
        .unwrap_or_else(|| format!("{}/.nv/ComputeCache", home.trim_end_matches('/')));
    // The runtime reads it with Go's ParseBool.
    let is_true = |value: String| ["1", "t", "T", "true", "True", "TRUE"].contains(&value.as_str());
    let is_checked = !get("NVIDIA_DISABLE_REQUIRE").is_some_and(is_true);
    let cache_folder = normalise(&cache_path);
    contents.images.push(Image {
        path,
        cuda_version: get("CUDA_VERSION").and_then(|version| version.parse().ok()),
        requirement: get("NVIDIA_REQUIRE_CUDA").filter(|_| is_checked),
        has_compat_driver: telling_files.iter().any(|file| layer::is_compat_driver(file)),
        cache_is_filled: telling_files
            .iter()
            .any(|file| layer::cache_folder_of(file) == Some(&cache_folder)),
        cache_path,
        variables: JIT_VARIABLES
            .iter()
            .filter_map(|name| Some((name.to_string(), get(name)?)))
            .collect(),
        volumes: settings.volumes.unwrap_or_default().into_keys().collect(),
    });
}

/// Makes the images' variables those of the evidence, where they hold for every file that was found.
pub(crate) fn adopt_variables(evidence: &mut Evidence) {
    let Some(first) = evidence.images.iter().find(|image| !image.variables.is_empty()) else {
        return;
    };
    let is_alike = |binary: &Binary| {
        evidence
            .images
            .iter()
            .any(|image| image.holds(binary) && image.variables == first.variables)
    };
    if !evidence.binaries.iter().all(is_alike) {
        let reason = format!(
            "{} sets cache variables that the other inputs do not; scan it by itself",
            first.path
        );
        evidence.skipped.push(Skipped::new(FindingId::JitCacheDisabled, reason));
        return;
    }
    let fact = |(name, value): (&String, &String)| {
        (name.clone(), Fact::new(value.clone(), Quote::new(&first.path, format!("{name}={value}"))))
    };
    evidence.environment = first.variables.iter().map(fact).collect();
}
