//! Parses the manifests, Docker's or OCI's, that list an image's layers and configuration.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Contents;
use crate::layer::normalise;

const MAX_IMAGES: usize = 256;
/// An OCI index can point at other indexes, or at itself.
const MAX_DOCUMENTS: usize = 4 * MAX_IMAGES;
const MAX_LABEL_CHARS: usize = 256;
const TOO_MANY: &str = "it lists more than the limit of 256 images";

/// What was found in each member of an image's archive or folder, by path.
pub(crate) type Members = BTreeMap<String, Contents>;

/// One image. `config` and `layers` are paths of members, the lowest layer first.
pub(crate) struct Manifest {
    pub(crate) label: Option<String>,
    pub(crate) config: String,
    pub(crate) layers: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerManifest {
    config: String,
    layers: Option<Vec<String>>,
    repo_tags: Option<Vec<String>>,
}

/// An index has `manifests`, and a manifest has the other two fields.
#[derive(Deserialize)]
struct OciDocument {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Platform {
    architecture: String,
}

impl Descriptor {
    fn path(&self) -> String {
        format!("blobs/{}", self.digest.replace(':', "/"))
    }

    fn architecture(&self) -> Option<&str> {
        self.platform.as_ref().map(|platform| platform.architecture.as_str())
    }

    /// The parent index's label, or else this one's tag, followed by the architecture.
    fn label(&self, parent: Option<&str>) -> Option<String> {
        let tag = || Some(&**self.annotations.as_ref()?.get("org.opencontainers.image.ref.name")?);
        let label = Vec::from_iter(parent.or_else(tag).into_iter().chain(self.architecture()));
        (!label.is_empty()).then(|| label.join(" ").chars().take(MAX_LABEL_CHARS).collect())
    }
}

pub(crate) fn parse_member<T: DeserializeOwned>(
    members: &Members,
    name: &str,
) -> Result<T, String> {
    let member = members.get(name);
    if let Some(problem) = member.and_then(|member| member.problems.first()) {
        return Err(format!("its {name} cannot be read: {}", problem.reason));
    }
    let text = member.and_then(|member| member.document.as_ref());
    let text = text.ok_or_else(|| format!("its {name} is missing"))?;
    serde_json::from_slice(text).map_err(|error| format!("its {name} is damaged: {error}"))
}

pub(crate) fn read_all(members: &Members) -> Result<Vec<Manifest>, String> {
    let is_docker = members.contains_key("manifest.json");
    let manifests = if is_docker { read_docker(members) } else { read_oci(members) }?;
    if manifests.len() > MAX_IMAGES { Err(TOO_MANY.to_owned()) } else { Ok(manifests) }
}

fn read_docker(members: &Members) -> Result<Vec<Manifest>, String> {
    let images: Vec<DockerManifest> = parse_member(members, "manifest.json")?;
    let manifest = |image: DockerManifest| Manifest {
        label: image.repo_tags.and_then(|tags| tags.into_iter().next()),
        config: normalise(&image.config),
        layers: image.layers.iter().flatten().map(|layer| normalise(layer)).collect(),
    };
    Ok(images.into_iter().map(manifest).collect())
}

fn read_oci(members: &Members) -> Result<Vec<Manifest>, String> {
    let (mut manifests, mut pending) = (Vec::new(), vec![("index.json".to_owned(), None)]);
    let mut document_count = 0;
    while let Some((name, label)) = pending.pop() {
        document_count += 1;
        if document_count + pending.len() > MAX_DOCUMENTS {
            return Err(TOO_MANY.to_owned());
        }
        let document: OciDocument = parse_member(members, &name)?;
        // An index also lists platforms that were not exported, and attestations as "unknown".
        let children = document.manifests.iter().flatten().rev().filter(|child| {
            child.architecture() != Some("unknown") && members.contains_key(&child.path())
        });
        pending.extend(children.map(|child| (child.path(), child.label(label.as_deref()))));
        if let Some(config) = &document.config {
            let layers = document.layers.iter().flatten().map(Descriptor::path).collect();
            manifests.push(Manifest { label, config: config.path(), layers });
        }
    }
    if manifests.is_empty() {
        return Err("its index.json lists no image that is present".to_owned());
    }
    Ok(manifests)
}
